"""The names of "Dive into Deep Learning" 1.0.3, for MXNet."""

from collections.abc import Callable
from typing import Any

from d2l_local.book import helpers, images, regression
from d2l_local.mxnet.native import Batches, Hooks, Timer

import mxnet as mx

# The aliases in the source text of the book's optimization chapter.
arange, meshgrid, normal = mx.np.arange, mx.np.meshgrid, mx.np.random.normal
tensor, zeros = mx.np.array, mx.np.zeros
cos, cosh, sin, sinh = mx.np.cos, mx.np.cosh, mx.np.sin, mx.np.sinh


def try_gpu(i: int = 0) -> Any:
    """GPU number `i` if there is one, and otherwise the CPU."""
    return mx.gpu(i) if 0 <= i < mx.context.num_gpus() else mx.cpu()


def linreg(X: Any, w: Any, b: Any) -> Any:
    """A linear model's predictions."""
    return mx.np.dot(X, w) + b


def squared_loss(y_hat: Any, y: Any) -> Any:
    """Half the squared error of each prediction."""
    return 0.5 * mx.np.square(y_hat - y.reshape(y_hat.shape))


def by_hand(batches: Any, weights: Any, update: Callable[..., Any]) -> tuple[Any, Any]:
    w, b = mx.np.array(weights), mx.np.zeros(1)
    w.attach_grad()
    b.attach_grad()

    def loss(X: Any, y: Any) -> Any:
        return squared_loss(linreg(_float32(X), w, b), _float32(y)).mean()

    def step(X: Any, y: Any) -> None:
        with mx.autograd.record():
            batch_loss = loss(X, y)
        batch_loss.backward()
        update([w, b])

    return step, loss


def train_concise_ch11(tr_name: Any, hyperparams: Any, data_iter: Any, num_epochs: int = 2) -> None:
    """Fit a dense layer with the Gluon optimizer called `tr_name`."""
    batches = helpers.as_batches(data_iter, Batches)
    weights = regression.starting_weights(batches).T
    layer = mx.gluon.nn.Dense(1, in_units=weights.shape[1])
    layer.initialize()
    layer.weight.set_data(mx.np.array(weights))
    trainer = mx.gluon.Trainer(layer.collect_params(), tr_name, hyperparams)

    def losses(X: Any, y: Any) -> Any:
        return squared_loss(layer(_float32(X)), _float32(y))

    def step(X: Any, y: Any) -> None:
        with mx.autograd.record():
            batch_losses = losses(X, y)
        batch_losses.backward()
        trainer.step(len(X))

    regression.fit(Hooks, step, batches, losses, num_epochs)


def _float32(array: Any) -> Any:
    return array.astype("float32", copy=False)


def evaluate_accuracy_gpu(net: Any, data_iter: Any, device: Any = None) -> float:
    """The share of examples that `net` gets right, on `device` or wherever its weights are."""
    device = device or next(iter(net.collect_params().values())).list_ctx()[0]
    return images.share_correct(lambda X: net(X.as_in_ctx(device)), data_iter)


def train_ch6(
    net: Any, train_iter: Any, test_iter: Any, num_epochs: int, lr: float, device: Any
) -> None:
    """Give `net` new Xavier weights, and train it by SGD on the cross-entropy."""
    report = images.Report(num_epochs, device)
    net.initialize(mx.init.Xavier(), device, force_reinit=True)
    trainer = mx.gluon.Trainer(net.collect_params(), mx.optimizer.SGD(learning_rate=lr))
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    def step(X: Any, y: Any) -> tuple[Any, Any]:
        with mx.autograd.record():
            scores = net(X.as_in_ctx(device))
            losses = cross_entropy(scores, y.as_in_ctx(device))
        losses.backward()
        trainer.step(len(X))
        return losses, scores

    images.fit(step, train_iter, lambda: evaluate_accuracy_gpu(net, test_iter), report, Timer())
