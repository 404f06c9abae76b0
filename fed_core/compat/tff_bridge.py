"""Lets TFF 0.87, which was released for TensorFlow 2.14, be imported on a current stack.

`fedlean.pth` installs the bridge when Python starts, so a program may import TFF first. That only
adds an import hook for the three packages below, and this module must import nothing heavy.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_Initialize = Callable[[ModuleType], None]  # Runs a package's own `__init__.py`.

# The public names of TensorFlow Privacy that still work, by their module in `privacy.dp_query`.
_QUERIES = {
    "discrete_gaussian_query": ["DiscreteGaussianSumQuery"],
    "distributed_discrete_gaussian_query": ["DistributedDiscreteGaussianSumQuery"],
    "distributed_skellam_query": ["DistributedSkellamSumQuery"],
    "dp_query": ["DPQuery", "SumAggregationDPQuery"],
    "gaussian_query": ["GaussianSumQuery"],
    "nested_query": ["NestedQuery"],
    "no_privacy_query": ["NoPrivacyAverageQuery", "NoPrivacySumQuery"],
    "normalized_query": ["NormalizedQuery"],
    "quantile_adaptive_clip_sum_query": ["QuantileAdaptiveClipSumQuery"],
    "quantile_adaptive_clip_tree_query": ["QAdaClipTreeResSumQuery"],
    "quantile_estimator_query": ["NoPrivacyQuantileEstimatorQuery", "QuantileEstimatorQuery"],
    "restart_query": ["RestartQuery", "restart_query"],
    "tree_aggregation": ["tree_aggregation"],
    "tree_aggregation_query": ["TreeCumulativeSumQuery", "TreeResidualSumQuery"],
    "tree_range_query": ["TreeRangeSumQuery"],
}


def _import_privacy(package: ModuleType, initialize: _Initialize) -> None:
    """Offers TensorFlow Privacy's queries. Its `__init__.py` imports the removed estimators."""

    def look_up(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("tensorflow_privacy.version").__version__
        for home, names in _QUERIES.items():
            if name in names:
                module = importlib.import_module(f"tensorflow_privacy.privacy.dp_query.{home}")
                return module if name == home else getattr(module, name)
        raise AttributeError(
            f"tensorflow_privacy.{name} is not available: only its DP queries run on a current "
            f"TensorFlow. For DP-SGD, give simple_fedavg.build_fed_avg its dp_sgd."
        )

    vars(package)["__getattr__"] = look_up


def _import_model_optimization(package: ModuleType, initialize: _Initialize) -> None:
    """Puts off the package's `__init__.py` until one of its names is used.

    That file needs Keras 2, and sets TF_USE_LEGACY_KERAS. TFF uses only `tensor_encoding`.
    """

    def look_up(name: str) -> object:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        initialize(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = look_up


def _import_tff(package: ModuleType, initialize: _Initialize) -> None:
    """Imports TFF, and then makes the parts of it that cannot work say so."""
    import jax.lib

    from fed_core.compat import tff_limits

    # TFF's annotations name this module of JAX, which has moved.
    vars(jax.lib)["xla_client"] = importlib.import_module("jaxlib.xla_client")
    try:
        initialize(package)
    finally:
        del vars(jax.lib)["xla_client"]
    tff_limits.refuse_what_cannot_work(package)


_IMPORTS = {
    "tensorflow_federated": _import_tff,
    "tensorflow_model_optimization": _import_model_optimization,
    "tensorflow_privacy": _import_privacy,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _IMPORTS[self.name](module, super().exec_module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, *_: object) -> ModuleSpec | None:
        if name not in _IMPORTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = _Loader(name, str(spec.origin))
        return spec


def install() -> None:
    """Adds the import hook, once."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
