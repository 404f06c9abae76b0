"""Stops TensorFlow 2.14 from leaking 48 bytes with every eager tensor under Python 3.11.

That Python makes room for an object's attributes as it creates the object, and the tensor's
destructor, written in C for older versions, never frees it. A round makes hundreds of tensors. See
https://github.com/tensorflow/tensorflow/issues/62551.
"""

import ctypes
import types

_TP_NEW_OFFSET = 312  # In a type object of CPython 3.11 on x86-64, the one platform supported.
_TP_NEW_SLOT = 65  # The same field's number in CPython's stable interface.


def stop(tf: types.ModuleType) -> None:
    """Makes tensors use `PyType_GenericNew`, which allocates attribute storage only on demand."""
    tensor_type = tf.__internal__.EagerTensor
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    get_slot = signature(("PyType_GetSlot", ctypes.pythonapi))
    field = ctypes.c_void_p.from_address(id(tensor_type) + _TP_NEW_OFFSET)
    if field.value == get_slot(tensor_type, _TP_NEW_SLOT) == get_slot(object, _TP_NEW_SLOT):
        field.value = ctypes.cast(ctypes.pythonapi.PyType_GenericNew, ctypes.c_void_p).value
