"""The training loop: batches, the clock, evaluation and the history around a reader's step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from d2l_local.core.evaluation import Evaluator
from d2l_local.core.feed import Feed
from d2l_local.core.history import History
from d2l_local.core.hooks import Hooks
from d2l_local.core.run import Run


def loop(step: Callable[..., Any], feed: Feed, run: Run, after_epoch: Any) -> None:
    run.record()  # the loss before the first step
    while run.goes_on():
        with run.on_the_clock():
            for batch in feed.rest_of_epoch():
                step(*batch)
                feed.count()
                if run.record_is_due() or not run.goes_on():
                    break
        epoch_ended = feed.end_epoch()
        if run.record_is_due() or (epoch_ended and after_epoch):
            run.record()
        if epoch_ended and after_epoch and not run.history.diverged:
            after_epoch(feed.place.epochs, run.history)
    run.record()  # and after the last


def train(
    step: Callable[..., Any],
    batches: Iterable[Any],
    loss: Callable[..., Any],
    epochs: int | None = None,
    *,
    steps: int | None = None,
    target: float | None = None,
    model: Any = None,
    validation: Iterable[Any] | None = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    history: Any = None,
    eval_batches: Iterable[Any] | None = None,
    record_every: int | None = None,
    after_epoch: Callable[[int, Any], Any] | None = None,
    plot: bool = True,
    quiet: bool = False,
    hooks: type[Hooks] = Hooks,
) -> Any:
    """Call `step(X, y)` on every batch of any loader, and return the History.

    Training ends after `epochs` epochs or `steps` steps (one epoch, given neither), or at the
    first record with a loss of `target` or less: the validation loss, if there is one.
    `history` continues an earlier run, whose epochs and steps count towards these totals.

    `loss(X, y)` and each of the `metrics` give a batch's mean, or a value for each example or
    token. Labels of -100 are padding. They are recorded before the first step, after the last, and
    up to ten times an epoch or every `record_every` examples: on all of `validation`, and on the
    training data (a sample, if it is large) or `eval_batches`. Evaluation uses no dropout and
    changes no model. Name the `model` so that a resumed run gets the dropout masks of one run.

    `after_epoch(epochs_done, history)` runs after each epoch, once its last loss is recorded.
    Only fetching batches and `step` are on the clock. A run that diverges stops, and says so.
    An error, or Ctrl-C, carries the history as its `history`. `quiet` draws and prints nothing.
    """
    history = hooks.history() if history is None else history
    if not isinstance(history, History):
        raise TypeError("history must be a History. Give a saved one to its load_state_dict.")
    if not callable(step):
        raise TypeError(f"step must be a function of (X, y), not {type(step).__name__}")
    feed = Feed(batches, history.place, hooks(model, plot, quiet))
    evaluator = Evaluator(loss, metrics, validation, eval_batches, feed, steps)
    run = Run(history, evaluator, epochs, steps, target, record_every)
    with feed.hooks.watching(run), run.resumable():
        loop(step, feed, run, after_epoch)
    return history
