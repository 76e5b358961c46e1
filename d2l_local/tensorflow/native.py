"""What the core needs of TensorFlow: its tensors, queue, modes, generators and loaders."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from d2l_local import hooks, seeding
from d2l_local.adapting import intercepted
from d2l_local.core import timer
from d2l_local.data import loaders

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

# On recent GPUs, TensorFlow would round the inputs of float32 products to 10 bits. Then they
# disagree with NumPy and the other frameworks from the fourth digit on.
tf.config.experimental.enable_tensor_float_32_execution(False)


def synchronize() -> None:
    """Wait for queued work. TensorFlow queues work on a GPU, and by default not on the CPU."""
    devices = [device.name for device in tf.config.list_logical_devices()]
    if not any(name.startswith("/job:") for name in devices):
        tf.test.experimental.sync_devices()
        return
    # In a cluster that call would try the other workers' devices too, and fail.
    here = tf.constant(0).device.partition("/device:")[0]
    for name in devices:
        if name.startswith(f"{here}/"):
            with tf.device(name):
                tf.raw_ops.SyncDevice()


def about() -> tuple[str, list[str]]:
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    gpus = [gpu.get("device_name", "GPU") for gpu in details]
    return f"TensorFlow {tf.__version__}", gpus


class Timer(timer.Timer):
    """A stopwatch that waits for TensorFlow before it reads the clock."""

    def wait(self) -> None:
        synchronize()


class Batches(seeding.Batches):
    """Minibatches of one or more arrays, as tensors. Each `for` loop over it is one epoch."""

    @staticmethod
    def to_tensor(array: np.ndarray) -> tf.Tensor:
        return tf.constant(array)

    @staticmethod
    def to_device(tensor: Any, device: Any) -> Any:
        name = device if isinstance(device, str) else device._device_name  # from try_gpu()
        wanted = tf.DeviceSpec.from_string(name)
        if len(tf.config.list_logical_devices(wanted.device_type)) <= (wanted.device_index or 0):
            raise ValueError(f"there is no device {name}. d2l.try_gpu() falls back to the CPU.")
        with tf.device(name):
            return tf.identity(tensor)

    def as_in_the_book(self) -> Any:
        """The book's code calls tf.data on its loaders, so they have to be real Datasets."""
        first = next(iter(self.in_order(1)))
        specs = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in first)
        dataset = tf.data.Dataset.from_generator(self.__iter__, output_signature=specs)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(self)))
        dataset.d2l_batches = self  # the trainers read these directly, which is faster
        return dataset


def as_rule(optimizer_class: Any) -> Callable[..., Any]:
    """A built-in optimizer as an update rule for `descend`, which passes its options on."""

    def rule(theta: Any, grad: Any, state: dict[str, Any], lr: float, **options: Any) -> Any:
        if not state:
            state["param"] = tf.Variable(theta)
            state["optimizer"] = optimizer_class(**options)
        state["optimizer"].learning_rate = lr
        state["optimizer"].apply([grad], [state["param"]])
        return tf.identity(state["param"])

    return rule


class Dataset(loaders.Loader):
    """Its state is its iterator's checkpoint as the epoch begins, before any buffer is filled.

    The used batches are read again. Unless the last of them is the same, there is no way back.
    """

    def __init__(self, name: str, data: Any) -> None:
        super().__init__(name, data)
        self.endless = bool(data.cardinality() == tf.data.INFINITE_CARDINALITY)
        self.latest: deque[Any] = deque([()], maxlen=2)

    def begin(self) -> Iterator[Any]:
        if self.begun is None:
            self.begun, self.start = iter(self.data), {}
            if _caches(self.data):  # whose checkpoint would hold all of the data
                return self.begun
            with suppress(tf.errors.OpError):
                saved = tf.raw_ops.SerializeIterator(
                    resource_handle=self.begun._iterator_resource, external_state_policy=1
                )
                self.start = {"iterator": tf.io.serialize_tensor(saved).numpy().hex()}
        return self.begun

    def open(self) -> Iterator[Any]:
        for batch in super().open():
            self.latest.append(batch)
            yield batch

    def state(self, ahead: list[Any] | None) -> dict[str, Any]:
        if ahead is None:
            self.begin()
        used = tf.nest.flatten(self.latest[0 if ahead else -1], expand_composites=True)
        content = b"".join(tf.io.serialize_tensor(x).numpy() for x in used if x is not None)
        return self.start and self.start | {"last": zlib.crc32(content)}

    def restore(self, state: Mapping[str, Any]) -> bool:
        if "iterator" not in state or _caches(self.data):
            return False
        saved = tf.io.parse_tensor(bytes.fromhex(state["iterator"]), tf.variant)
        self.begun, self.start = iter(self.data), dict(state)
        try:
            tf.raw_ops.DeserializeIterator(
                resource_handle=self.begun._iterator_resource, serialized=saved
            )
        except tf.errors.OpError:  # it is the state of another pipeline
            self.begun = None
        return self.begun is not None

    def resume(self) -> tuple[int, Iterator[Any] | None]:
        rows, rest = super().resume()
        if rest is not None:
            deque(islice(rest, self.place.batch), maxlen=0)
        return (rows, rest) if rest is None or self.state([]) == self.place.order else (0, None)


def _caches(data: Any) -> bool:
    return type(data).__name__ == "CacheDataset" or any(map(_caches, data._inputs()))


class Hooks(hooks.Hooks):
    model_type, model_name, timer = (keras.layers.Layer, tf.Module), "Keras model", Timer
    asks_for_training = warned = False
    keeps_its_graph: tuple[Any, ...] = ()  # functions that need not, or cannot, run eagerly

    def other_loader(self, name: str, data: Any) -> Any:  # type: ignore[override]
        return (Dataset if isinstance(data, tf.data.Dataset) else loaders.Loader)(name, data)

    def evaluate(self, fn: Callable[..., Any], *batch: Any) -> Any:
        """Turn every `training=True` into False, which takes running `tf.function`s eagerly."""
        if fn in self.keeps_its_graph:
            return fn(*batch)

        def call(original: Any, layer: Any, /, *args: Any, **options: Any) -> Any:
            if options.get("training"):
                self.asks_for_training, options["training"] = True, False
            return original(layer, *args, **options)

        eagerly, self.asks_for_training, result = tf.config.functions_run_eagerly(), False, None
        tf.config.run_functions_eagerly(True)
        try:
            with suppress(RuntimeError), intercepted(keras.Operation, "__call__", call):
                result = fn(*batch)  # tf.gradients raises, because it works only in a graph
        finally:
            tf.config.run_functions_eagerly(eagerly)
        if result is None or not self.asks_for_training:
            self.keeps_its_graph += (fn,)
        return fn(*batch) if result is None else result

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """A finished graph cannot be changed, so any statistics that it updates are put back."""
        kept: dict[int, tuple[Any, Any]] = {}

        def run(original: Any, graph: Any, /, *args: Any, **options: Any) -> Any:
            for variable in graph.variables if tf.executing_eagerly() else ():
                if not variable.trainable and id(variable) not in kept:
                    kept[id(variable)] = variable, tf.identity(variable)
            return original(graph, *args, **options)

        try:
            with intercepted(ConcreteFunction, "_call_flat", run):
                yield
        finally:
            changed = [(now, old) for now, old in kept.values() if tf.reduce_any(now != old)]
            for variable, old in changed:
                variable.assign(old)
        if changed and not self.warned:
            self.warned = True
            self.warn("This loss was traced for training, so it is recorded in training mode.")

    def random_state(self) -> dict[str, Any]:
        return super().random_state() | {"keras": [x.numpy().tolist() for x in self._seeds()]}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        super().set_random_state(state)
        if len(seeds := self._seeds()) == len(state.get("keras", [])):
            for variable, value in zip(seeds, state.get("keras", []), strict=True):
                variable.assign(value)

    def _seeds(self) -> list[Any]:
        """Each dropout layer keeps its own generator, which saved weights leave out."""
        variables = [variable for model in self.models for variable in model.variables]
        return [variable for variable in variables if variable.name == "seed_generator_state"]
