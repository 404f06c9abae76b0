"""Every name that fedlean needs from outside the public interfaces of TFF, TensorFlow and Keras."""

# ruff: noqa: F401
import operator

import fed_core.imports

# isort: split
from keras.src.backend.common import global_state as keras_state
from keras.src.losses.losses import LossFunctionWrapper
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.data.ops.batch_op import _BatchDataset as BatchDataset
from tensorflow.python.data.ops.from_tensor_slices_op import (
    _TensorSliceDataset as TensorSliceDataset,
)
from tensorflow.python.data.ops.shuffle_op import _ShuffleDataset as ShuffleDataset
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager.cancellation import CancellationManager
from tensorflow.python.eager.execute import execute, execute_with_cancellation
from tensorflow.python.eager.polymorphic_function import eager_function_run
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
from tensorflow.python.pywrap_tfe import TFE_SetLogicalCpuDevices as add_cpu_devices
from tensorflow.python.util.nest import flatten_up_to, get_traverse_shallow_structure, list_to_tuple
from tensorflow_federated.python.core.backends.native.compiler import (
    desugar_and_transform_to_native,
)
from tensorflow_federated.python.core.impl.compiler.array import from_proto as array_from_proto
from tensorflow_federated.python.core.impl.compiler.transformations import to_call_dominant
from tensorflow_federated.python.core.impl.types.type_conversions import (
    type_to_tf_structure,
)
from tensorflow_federated.python.core.impl.utils.tensorflow_utils import make_data_set_from_elements

# An eager tensor's values, with no copy.
array_view = EagerTensor._numpy
# The graph of a While op's body.
loop_body = operator.attrgetter("_body_graph")
# The factory that `tff.aggregators.as_weighted_aggregator` was given.
unweighted_factory = operator.attrgetter("_factory")
# A model and all its layers, however deep.
layers_of = fed_core.imports.keras.Layer._flatten_layers
