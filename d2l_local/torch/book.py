"""The names of "Dive into Deep Learning" 1.0.3, for PyTorch."""

from collections.abc import Callable
from typing import Any

from d2l_local.book import helpers, images, regression
from d2l_local.torch.native import Batches, Hooks, Timer, usable_gpus

import torch
from torch import nn

# The aliases in the source text of the book's optimization chapter.
arange, meshgrid, normal = torch.arange, torch.meshgrid, torch.normal
tensor, zeros = torch.tensor, torch.zeros
cos, cosh, sin, sinh = torch.cos, torch.cosh, torch.sin, torch.sinh


def try_gpu(i: int = 0) -> Any:
    """GPU number `i` if there is one, and otherwise the CPU."""
    return torch.device("cuda", i) if 0 <= i < usable_gpus() else torch.device("cpu")


def linreg(X: Any, w: Any, b: Any) -> Any:
    """A linear model's predictions."""
    return X @ w + b


def squared_loss(y_hat: Any, y: Any) -> Any:
    """Half the squared error of each prediction."""
    return 0.5 * (y_hat - y.reshape_as(y_hat)).square()


def evaluate_loss(net: Callable[..., Any], data_iter: Any, loss: Callable[..., Any]) -> float:
    """The mean of `loss(net(X), y)` over the examples."""

    def matched(y_hat: Any, y: Any) -> Any:
        return loss(y_hat, y.reshape_as(y_hat) if y.numel() == y_hat.numel() else y)

    with torch.no_grad():
        return regression.evaluate_loss(net, data_iter, matched)


def by_hand(batches: Any, weights: Any, update: Callable[..., Any]) -> tuple[Any, Any]:
    w = torch.tensor(weights, requires_grad=True)
    b = torch.zeros(1, dtype=w.dtype, requires_grad=True)

    def loss(X: Any, y: Any) -> Any:
        return nn.functional.mse_loss(torch.addmm(b, X.float(), w), y.float().reshape(-1, 1)) / 2

    def step(X: Any, y: Any) -> None:
        loss(X, y).backward()
        update([w, b])

    return step, loss


def train_concise_ch11(
    trainer_fn: Callable[..., Any], hyperparams: Any, data_iter: Any, num_epochs: int = 4
) -> None:
    """Fit a linear layer with the optimizer `trainer_fn(parameters, **hyperparams)`."""
    batches = helpers.as_batches(data_iter, Batches)
    weights = torch.tensor(regression.starting_weights(batches).T)
    layer = nn.Linear(weights.shape[1], 1, dtype=weights.dtype)
    layer.load_state_dict({"weight": weights, "bias": torch.zeros(1)})
    optimizer = trainer_fn(layer.parameters(), **hyperparams)

    def loss(X: Any, y: Any) -> Any:
        return squared_loss(layer(X.float()), y.float()).mean()

    def step(X: Any, y: Any) -> None:
        optimizer.zero_grad()
        loss(X, y).backward()
        optimizer.step()

    regression.fit(Hooks, step, batches, loss, num_epochs)


def evaluate_accuracy_gpu(net: Any, data_iter: Any, device: Any = None) -> float:
    """The share of examples that `net` gets right. It leaves `net` in evaluation mode."""
    if isinstance(net, nn.Module):
        net.eval()
        device = device or next((param.device for param in net.parameters()), None)

    @torch.no_grad()
    def predict(X: Any) -> Any:
        return net([part.to(device) for part in X] if isinstance(X, list) else X.to(device))

    return images.share_correct(predict, data_iter)


def train_ch6(
    net: Any, train_iter: Any, test_iter: Any, num_epochs: int, lr: float, device: Any
) -> None:
    """Give `net` new Xavier weights, and train it by SGD on the cross-entropy."""
    report = images.Report(num_epochs, device)
    for layer in net.modules():
        if type(layer) in (nn.Linear, nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
    print(f"training on {device}")
    optimizer = torch.optim.SGD(net.to(device).parameters(), lr)

    def step(X: Any, y: Any) -> tuple[Any, Any]:
        if not net.training:
            net.train()
        scores = net(X.to(device))
        losses = nn.functional.cross_entropy(scores, y.to(device), reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        return losses, scores

    net.train()
    images.fit(step, train_iter, lambda: evaluate_accuracy_gpu(net, test_iter), report, Timer())
