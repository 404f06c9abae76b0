"""The base class of fedlean's contexts, which can be made the default or used in a `with` block."""

import abc
from typing import Self

from fed_core.imports import tff


class Context(tff.framework.SyncContext):
    """In a `with` block, it runs TFF computations until the block ends, and is then closed."""

    _replaced: tff.framework.SyncContext | None = None
    _in_block = False

    def set_default(self) -> Self:
        """Makes this the context of the calling thread."""
        current = tff.framework.get_context_stack().current
        if isinstance(current, Context) and not current._in_block:
            current._replaced = None  # Nothing will return to that one, so its worker can end.
        if current is not self:
            self._replaced = current
        tff.framework.set_default_context(self)
        return self

    @abc.abstractmethod
    def describe(self) -> str:
        """Says in one line what the context runs on."""

    def close(self) -> None:
        """Ends the context's threads and processes."""

    def __enter__(self) -> Self:
        self._in_block = True
        return self.set_default()

    def __exit__(self, *exception: object) -> None:
        self._in_block = False
        tff.framework.set_default_context(self._replaced)
        self.close()
