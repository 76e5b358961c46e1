"""What the book's linear-regression trainers share across frameworks."""

from collections.abc import Callable
from typing import Any

from d2l_local.book.helpers import as_batches
from d2l_local.core.arguments import to_numpy
from d2l_local.core.evaluation import means
from d2l_local.core.run import RECORDS_PER_EPOCH
from d2l_local.core.train import train
from d2l_local.seeding import Batches, initial_weights

import numpy as np

BOOK_RECORD_EVERY = 200  # examples


def evaluate_loss(net: Callable[..., Any], data_iter: Any, loss: Callable[..., Any]) -> float:
    """The mean of `loss(net(X), y)` over the examples."""
    batches = getattr(data_iter, "d2l_batches", data_iter)
    if isinstance(batches, Batches):  # read in order, which leaves the shuffling alone
        data_iter = batches.in_order(batches.batch_size)
    averaged = {"loss": lambda X, y: to_numpy(loss(net(X), y)).mean(dtype=np.float64)}
    return means(averaged, data_iter)[0]["loss"]


def starting_weights(batches: Batches, feature_dim: int | None = None) -> np.ndarray:
    """A column of small random weights, after checking that the data suits the model."""
    shapes = [array.shape for array in batches.arrays]
    if len(shapes) != 2 or len(shapes[0]) != 2 or shapes[1][1:] not in ((), (1,)):
        wanted = "features of shape (n, d) and targets of shape (n,) or (n, 1)"
        raise ValueError(f"linear regression needs {wanted}, but the data has shapes {shapes}")
    if feature_dim not in (None, shapes[0][1]):
        raise ValueError(f"feature_dim is {feature_dim}, but there are {shapes[0][1]} features")
    return initial_weights((shapes[0][1], 1))


def train_ch11(
    trainer_fn: Callable[..., Any],
    states: Any,
    hyperparams: Any,
    data_iter: Any,
    feature_dim: int,
    num_epochs: int = 2,
    *,
    kind: Any = None,
    hooks: Any = None,
    by_hand: Any = None,
) -> tuple[list[float], list[float]]:
    """Fit a linear model, and return the training times and the losses.

    The update is `trainer_fn(params, states, hyperparams)`. In PyTorch it has to clear the
    gradients, and in TensorFlow they are passed after `params`.
    """
    batches = as_batches(data_iter, kind)
    weights = starting_weights(batches, feature_dim)
    step, loss = by_hand(batches, weights, lambda *now: trainer_fn(*now, states, hyperparams))
    return fit(hooks, step, batches, loss, num_epochs)


def fit(hooks: Any, step: Any, batches: Any, loss: Any, num_epochs: int) -> tuple[Any, Any]:
    """Train, and report as the book does: a printed line, and the times and losses."""
    everything = batches.in_order(2048)  # this loss does not depend on the batch
    every = max(BOOK_RECORD_EVERY, everything.num_examples // RECORDS_PER_EPOCH)
    options = {"record_every": every, "eval_batches": everything, "hooks": hooks}
    history = train(step, batches, loss, num_epochs, **options)
    if history.steps and history.steps[-1]:
        per_epoch = history.seconds[-1] / history.epochs[-1]
        print(f"loss: {history.loss[-1]:.3f}, {per_epoch:.3f} sec/epoch")
    return history.seconds[1:], history.loss[1:]  # time 0 has no place on the book's log axis
