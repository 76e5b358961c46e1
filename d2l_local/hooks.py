"""What the course hands to `train` in every framework: plots, Stop, remarks and generators."""

import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from d2l_local.core import hooks
from d2l_local.core.arguments import copy_of
from d2l_local.core.run import Run
from d2l_local.data.loaders import Loader
from d2l_local.display import interrupts
from d2l_local.display.history import History, live_curves

import numpy as np

_one_at_a_time = threading.RLock()  # an evaluation mode is switched on for the whole process


class Hooks(hooks.Hooks):
    history, other_loader = History, Loader
    model_type: Any = object
    model_name, needs_graph = "model", False
    with_graph: Any = nullcontext
    without_graph: Any = nullcontext

    def __init__(self, model: Any, plot: bool = False, quiet: bool = False) -> None:
        several = isinstance(model, list | tuple)
        self.models = list(model) if several else [] if model is None else [model]
        for each in self.models:
            if not isinstance(each, self.model_type):
                raise TypeError(
                    f"model must be a {self.model_name} or a list of them, not a "
                    f"{type(each).__name__}. If your model is plain tensors, leave it out."
                )
        self.plot, self.quiet = plot and not quiet, quiet
        self.curves: Any = None

    def random_state(self) -> dict[str, Any]:
        state: Any = np.random.get_state(legacy=False)
        state["state"] = {name: np.asarray(x).tolist() for name, x in state["state"].items()}
        version, words, spare = random.getstate()
        return {"numpy": state, "python": [version, list(words), spare]}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        if state:
            np.random.set_state(state["numpy"])
            version, words, spare = state["python"]
            random.setstate((version, tuple(words), spare))

    def evaluation_mode(self) -> AbstractContextManager[Any]:
        """Inside it, no layer drops anything out or updates its running statistics."""
        return nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with _one_at_a_time:
            state = self.random_state()
            try:
                with self.evaluation_mode():
                    yield
            finally:
                self.set_random_state(state)

    def evaluate(self, fn: Callable[..., Any], *batch: Any) -> Any:
        """Without a graph, unless that fails because the function takes a derivative."""
        if not self.needs_graph:
            with suppress(RuntimeError), self.without_graph():
                return fn(*copy_of(batch))
        self.needs_graph = True
        with self.with_graph():
            return fn(*batch)

    def recorded(self, history: Any) -> None:
        if self.plot:
            self.curves = self.curves or live_curves(history)
            self.curves.changed()

    def warn(self, remark: str) -> None:
        warnings.warn(remark, stacklevel=2) if self.quiet else print(remark)

    @contextmanager
    def watching(self, run: Run) -> Iterator[None]:
        """Stop waits for the step to finish, and every way out keeps the history."""
        interrupts.refuse_if_stopped()
        history, first = run.history, run.place.steps
        try:
            with interrupts.deferred(lambda: setattr(self, "stop_pressed", True)):
                yield
        except KeyboardInterrupt as stop:
            if not self.stop_pressed and run.place.steps > first:  # else it has waited enough
                with suppress(KeyboardInterrupt):
                    run.record()
            history.status, vars(stop)["history"] = "interrupted", history
            if self.quiet:
                raise
            said = f"Training was interrupted. The history is kept up to step {run.place.steps}."
            interrupts.end_cell(stop, said)
        except BaseException as error:
            history.status, vars(error)["history"] = "failed", history
            if run.place.steps:
                error.add_note(
                    f"This happened after step {run.place.steps}. The history so far is this "
                    "error's `history`: in a notebook, `sys.last_value.history`."
                )
            raise
        else:
            if not self.quiet and (remark := _shortfall(run, first)):
                print(remark)
        finally:
            for part, epoch in getattr(run.feed.loader, "samplers", ()):
                part.set_epoch(epoch)  # as it was, for the next run
            if self.curves:
                self.curves.finish()


def _shortfall(run: Run, first: int) -> str:
    """Why the run did not end as it was asked to, if it did not."""
    history, steps = run.history, run.place.steps
    if history.diverged:
        return (
            f"Training diverged at step {steps}: the loss went from {history.loss[0]:.2g} to "
            f"{history.loss[-1]:.2g}. Try a smaller learning rate, and check that the features "
            "are standardised."
        )
    if history.status == "reached":
        return ""
    if steps == first and run.is_complete():
        return (
            f"Nothing was left to train: the history is at step {steps}, epoch "
            f"{history.epochs[-1]:.3g}. steps= and epochs= count from its start."
        )
    if not run.is_complete():
        return f"The batches ran out after {steps} of the {run.steps} steps."
    if run.target is not None:
        missed = f"The target of {run.target:g} was not reached in {steps} steps"
        return f"{missed}: the {run.watched} is {run.watched_loss():.4g}."
    return ""
