"""What all our contexts share: being made the default, for good or for a `with` block."""

import abc
from typing import Self

from fed_core.imports import tff


class Context(tff.framework.SyncContext):
    """In a `with` block, it runs TFF computations until the block ends, and is then closed."""

    _replaced: tff.framework.SyncContext | None = None

    def set_default(self) -> Self:
        """Makes this the context of the calling thread."""
        self._replaced = tff.framework.get_context_stack().current
        tff.framework.set_default_context(self)
        return self

    @abc.abstractmethod
    def describe(self) -> str:
        """Says in one line what the context runs on."""

    def close(self) -> None:
        """Ends the context's threads and processes."""

    def __enter__(self) -> Self:
        return self if tff.framework.get_context_stack().current is self else self.set_default()

    def __exit__(self, *exception: object) -> None:
        tff.framework.set_default_context(self._replaced)
        self.close()
