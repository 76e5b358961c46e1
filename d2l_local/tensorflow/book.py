"""The names of "Dive into Deep Learning" 1.0.3, for TensorFlow."""

from collections.abc import Callable
from typing import Any

from d2l_local.book import helpers, images, regression
from d2l_local.core.arguments import size_of
from d2l_local.tensorflow.native import Batches, Hooks, Timer

import keras
import tensorflow as tf

# The aliases in the source text of the book's optimization chapter.
arange, meshgrid, normal = tf.range, tf.meshgrid, tf.random.normal
tensor, zeros = tf.constant, tf.zeros
cos, cosh, sin, sinh = tf.cos, tf.cosh, tf.sin, tf.sinh


def try_gpu(i: int = 0) -> Any:
    """GPU number `i` if there is one, and otherwise the CPU."""
    present = 0 <= i < len(tf.config.list_physical_devices("GPU"))
    return tf.device(f"/GPU:{i}" if present else "/CPU:0")


def linreg(X: Any, w: Any, b: Any) -> Any:
    """A linear model's predictions."""
    return tf.matmul(X, w) + b


def squared_loss(y_hat: Any, y: Any) -> Any:
    """Half the squared error of each prediction."""
    return 0.5 * tf.square(y_hat - tf.reshape(y, tf.shape(y_hat)))


def by_hand(batches: Any, weights: Any, update: Callable[..., Any]) -> tuple[Any, Any]:
    w = tf.Variable(weights)
    b = tf.Variable(tf.zeros(1))

    def loss(X: Any, y: Any) -> Any:
        return tf.reduce_mean(squared_loss(linreg(_float32(X), w, b), _float32(y)))

    def gradients(X: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            batch_loss = loss(X, y)
        return tape.gradient(batch_loss, [w, b])

    # The gradient is traced, before the clock starts. The reader's update stays eager, since
    # a trace would freeze its Python state, such as a step counter in `hyperparams`.
    specs = [tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in batches.arrays]
    traced = tf.function(gradients, autograph=False).get_concrete_function(*specs)

    def step(X: Any, y: Any) -> None:
        update([w, b], traced(X, y))

    return step, loss


def train_concise_ch11(
    trainer_fn: Callable[..., Any], hyperparams: Any, data_iter: Any, num_epochs: int = 2
) -> None:
    """Fit a dense layer with the Keras optimizer `trainer_fn(**hyperparams)`."""
    if "decay" in hyperparams:  # the one unknown name that Keras lets through, with a warning
        raise ValueError("Keras ignores 'decay': use 'weight_decay', or a learning-rate schedule")
    batches = helpers.as_batches(data_iter, Batches)
    weights = regression.starting_weights(batches)
    layer = tf.keras.layers.Dense(1)
    layer.build((None, len(weights)))
    layer.kernel.assign(weights)
    optimizer = trainer_fn(**hyperparams)

    def loss(X: Any, y: Any) -> Any:
        return tf.reduce_mean(squared_loss(layer(_float32(X)), _float32(y)))

    def step(X: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            batch_loss = loss(X, y)
        params = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(batch_loss, params), params, strict=True))

    regression.fit(Hooks, step, batches, loss, num_epochs)


def _float32(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32)


def evaluate_accuracy_gpu(net: Any, data_iter: Any, device: Any = None) -> float:
    """The share of examples that `net` gets right, on `device` or wherever TensorFlow chooses."""
    with tf.device(device) if device is None or isinstance(device, str) else device:
        return images.share_correct(net, data_iter)


class TrainCallback(keras.callbacks.Callback):
    """Plots and reports `net.fit`, for a model compiled with `metrics=["accuracy"]`."""

    def __init__(
        self, net: Any, train_iter: Any, test_iter: Any, num_epochs: int, device_name: str
    ) -> None:
        super().__init__()
        self.net, self.train_iter, self.test_iter = net, train_iter, test_iter
        self.num_epochs, self.device_name = num_epochs, device_name
        self.timer, self.report = Timer(), images.Report(num_epochs, device_name)
        self.animator = self.report.animator
        self.examples = getattr(getattr(train_iter, "d2l_batches", None), "num_examples", None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.timer.start()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.timer.stop()
        if "accuracy" not in logs:
            raise ValueError('TrainCallback needs a model compiled with metrics=["accuracy"]')
        self.examples = self.examples or sum(map(size_of, self.train_iter))
        test_acc = self.net.evaluate(self.test_iter, verbose=0, return_dict=True)["accuracy"]
        speed = self.examples / self.timer.avg()
        self.report.add(epoch + 1, logs["loss"], logs["accuracy"], test_acc, speed)


def train_ch6(
    net_fn: Any, train_iter: Any, test_iter: Any, num_epochs: int, lr: float, device: Any
) -> Any:
    """Build `net_fn()` on the device, train it by SGD on the cross-entropy, and return it."""
    name = device if isinstance(device, str) else device._device_name  # try_gpu has no public one
    with tf.device(name):
        net = net_fn()
        cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        net.compile(keras.optimizers.SGD(lr), cross_entropy, metrics=["accuracy"])
        reporter = TrainCallback(net, train_iter, test_iter, num_epochs, name)
        net.fit(train_iter, epochs=num_epochs, callbacks=[reporter], verbose=0, shuffle=False)
    return net
