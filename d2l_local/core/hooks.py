"""What `train` is handed: a display, and a framework's modes and generators."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from d2l_local.core.batches import Batches
from d2l_local.core.history import History
from d2l_local.core.loaders import BatchesLoader, Loader
from d2l_local.core.timer import Timer


class Hooks:
    """These do nothing. The course's subclass adds plots and Stop, and each adapter's the rest."""

    history, timer, other_loader, stop_pressed = History, Timer, Loader, False

    def __init__(self, model: Any, plot: bool, quiet: bool) -> None: ...

    def loader(self, name: str, data: Any) -> Loader:
        data = getattr(data, "d2l_batches", data)  # what is behind the book's load_array
        return (BatchesLoader if isinstance(data, Batches) else self.other_loader)(name, data)

    def watching(self, run: Any) -> AbstractContextManager[Any]:
        return nullcontext()  # around the whole run

    def evaluating(self) -> AbstractContextManager[Any]:
        return nullcontext()  # inside it, nothing that training depends on changes

    def evaluate(self, fn: Callable[..., Any], *batch: Any) -> Any:
        return fn(*batch)

    def random_state(self) -> dict[str, Any]:
        return {}  # whatever decides the next shuffle and the next dropout mask, in plain values

    def set_random_state(self, state: Mapping[str, Any]) -> None: ...
    def before_step(self, step: int) -> None: ...
    def recorded(self, history: Any) -> None: ...
    def warn(self, remark: str) -> None: ...
