"""Reads one client's value, or a group's, out of a column's tensors inside a compiled function."""

from collections.abc import Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime.backends.tf_graph.sequences import Packed
from fed_runtime.backends.tf_graph.vectorize import Stacked
from fed_runtime.execution.columns import Form, ListForm, PackedForm


def one(form: Form, tensors: Sequence[tf.Tensor], client: tf.Tensor) -> Any:
    """Returns one client's value."""
    if isinstance(form, PackedForm):
        first, starts, *rows = tensors
        batches = tf.gather(first, client), tf.gather(first, client + 1)
        return Packed(form.element, rows, starts, *batches)
    return form.item(tensors, client) if isinstance(form, ListForm) else tensors[0][client]


def group(form: Form, tensors: Sequence[tf.Tensor], first: tf.Tensor, stop: tf.Tensor) -> Any:
    """Returns the values of the clients from `first` to `stop`, of a form other than a list."""
    if not isinstance(form, PackedForm):
        return Stacked(tensors[0][first:stop])
    leader = one(form, tensors, first)
    begin, end = (leader.starts[batch, 0] for batch in (leader.first, leader.stop))
    width, size = stop - first, end - begin
    rows = [
        tf.reshape(leaf[begin : begin + width * size], [width, size, *leaf.shape[1:]])
        for leaf in leader.leaves
    ]
    return leader._replace(leaves=rows, stacked=True)
