"""What the book's image classifiers share across frameworks."""

from collections.abc import Callable, Iterable
from typing import Any

from d2l_local.book.plotting import Animator
from d2l_local.core.arguments import size_of, to_numpy, whole_number
from d2l_local.core.evaluation import Count
from d2l_local.core.timer import Timer
from d2l_local.data import fashion_mnist
from d2l_local.seeding import Batches

import numpy as np

SIDE = 28


def accuracy(y_hat: Any, y: Any) -> float:
    """How many predictions are right: a count, not a share.

    `y_hat` holds a score for each class along its second axis, or the classes themselves.
    """
    guesses, labels = to_numpy(y_hat), to_numpy(y)
    if guesses.ndim > 1 and guesses.shape[1] > 1:
        guesses = guesses.argmax(axis=1)
    if guesses.size != labels.size:
        raise ValueError(f"there are {guesses.size} predictions for {labels.size} labels")
    return Count(np.sum(guesses.ravel().astype(labels.dtype) == labels.ravel()))


def share_correct(predict: Callable[[Any], Any], data_iter: Iterable[Any]) -> float:
    correct, total = 0.0, 0
    for X, y in data_iter:
        correct, total = correct + accuracy(predict(X), y), total + to_numpy(y).size
    if total == 0:
        raise ValueError("the data is empty: there are no examples to classify")
    return correct / total


def load_data_fashion_mnist(
    batch_size: int, resize: Any = None, *, kind: Any = Batches, picture: Any = (1, "int64")
) -> tuple[Any, Any]:
    """Shuffled training batches and test batches, of one channel and sides of 28 or `resize`."""
    channel_axis, labels = picture
    sides = resize if isinstance(resize, tuple | list) else (resize or SIDE,) * 2
    down, across = (_stretch(whole_number("resize", side)) for side in sides)

    def to_tensor(array: np.ndarray) -> Any:
        if array.ndim == 4 and resize:
            images = down @ array.squeeze(channel_axis) @ across.T
            array = np.expand_dims(images, channel_axis)
        return kind.to_tensor(array)

    folder = fashion_mnist.downloaded()
    splits = fashion_mnist.load_fashion_mnist(full=folder is not None, folder=folder)
    train, test = (
        kind(np.expand_dims(X, channel_axis), y.astype(labels), batch_size=batch_size, order=order)
        for (X, y), order in zip(splits, ("shuffle", "sequential"), strict=True)
    )
    vars(train)["to_tensor"] = vars(test)["to_tensor"] = to_tensor
    if folder is None:
        print(
            f"Using the bundled {train.num_examples:,} of Fashion-MNIST's 60,000 training images. "
            "For all of them, call d2l.load_fashion_mnist(full=True) once."
        )
    return train.as_in_the_book(), test.as_in_the_book()


def _stretch(side: int) -> np.ndarray:
    """The matrix that interpolates linearly from a row of 28 pixels to one of `side`."""
    from scipy.ndimage import zoom

    identity = np.eye(SIDE, dtype=np.float32)
    return zoom(identity, (side / SIDE, 1), order=1, mode="nearest", grid_mode=True)


class Report:
    """The book's plot of a classifier's training, and the two lines that it prints at the end."""

    def __init__(self, num_epochs: int, device: Any) -> None:
        self.num_epochs, self.device = whole_number("num_epochs", num_epochs), device
        self.animator = Animator(xlabel="epoch", legend=["train loss", "train acc", "test acc"])

    def add(self, epoch: int, loss: float, train_acc: float, test_acc: float, speed: float) -> None:
        self.animator.add(epoch, (loss, train_acc, test_acc))
        if epoch == self.num_epochs:
            print(f"loss {loss:.3f}, train acc {train_acc:.3f}, test acc {test_acc:.3f}")
            print(f"{speed:.1f} examples/sec on {self.device}")


def fit(step: Any, train_iter: Any, test_accuracy: Any, report: Report, timer: Timer) -> None:
    """`step` returns its batch's losses and scores, which are averaged over each epoch."""
    examples = 0
    for epoch in range(1, report.num_epochs + 1):
        rows = []
        for X, y in train_iter:
            with timer:
                losses, scores = step(X, y)
            rows.append((to_numpy(losses).sum(dtype=float), accuracy(scores, y), size_of(y)))
        if not rows:
            raise ValueError(f"train_iter gave no batches in epoch {epoch}")
        loss, correct, count = np.sum(rows, axis=0)
        examples += count
        report.add(epoch, loss / count, correct / count, test_accuracy(), examples / timer.sum())
