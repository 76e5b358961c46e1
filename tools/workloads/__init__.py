"""What the benchmark times: the book's four airfoil runs, by its calls or by a bare loop.

There is a module for each track, to be imported after its framework. Its `sgd` is an update
function for `train_ch11`, and its `bare_model` gives a step and a loss on NumPy batches.
"""

from types import ModuleType

from d2l_local.data.airfoil import load_airfoil

import matplotlib.pyplot as plt
import numpy as np

RUNS = [(1500, 1.0, 10), (1, 0.005, 2), (100, 0.4, 2), (10, 0.05, 2)]  # batch, rate, epochs


def book_run(
    d2l: ModuleType, workload: ModuleType, batch_size: int, lr: float, epochs: int
) -> float:
    """One run through the book's calls, on either package. Returns the final loss."""
    batches, width = d2l.get_data_ch11(batch_size)
    _, losses = d2l.train_ch11(workload.sgd, None, {"lr": lr}, batches, width, epochs)
    return losses[-1]


def bare_run(workload: ModuleType, batch_size: int, lr: float, epochs: int) -> float:
    """The least that a run can do: slice, step eagerly, evaluate at once, and draw once."""
    X, y = load_airfoil()
    rng = np.random.default_rng()
    step, loss = workload.bare_model(rng.normal(0, 0.01, X.shape[1]).astype(np.float32), lr)
    losses, seen = [], 0
    for _ in range(epochs):
        order = rng.permutation(len(y))
        X, y = X[order], y[order]
        for start in range(0, len(y), batch_size):
            step(X[start : start + batch_size], y[start : start + batch_size])
            seen += batch_size
            if seen % 200 == 0:
                losses.append(float(loss(X, y)))
    plt.subplots(figsize=(3.5, 2.5))[1].plot(losses)
    plt.show()
    return losses[-1]
