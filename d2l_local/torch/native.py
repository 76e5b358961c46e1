"""What the core needs of PyTorch: its tensors, queue, modes, generators and loaders."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from d2l_local import hooks, seeding
from d2l_local.core import timer
from d2l_local.data import loaders

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

# On recent GPUs, convolutions would round float32 inputs to 10 bits, unlike NumPy and the CPU.
torch.backends.cudnn.allow_tf32 = False


def synchronize() -> None:
    """Wait for queued work. PyTorch queues work on a GPU, and never on the CPU."""
    if torch.cuda.is_initialized():
        for card in range(torch.cuda.device_count()):
            if card == torch.cuda.current_device() or torch.cuda.memory_reserved(card):  # in use
                torch.cuda.synchronize(card)
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def usable_gpus() -> int:
    """PyTorch also counts the GPUs that it cannot use, as when their driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def about() -> tuple[str, list[str]]:
    gpus = [torch.cuda.get_device_name(i) for i in range(usable_gpus())]
    gpus += ["Apple MPS"] if torch.backends.mps.is_available() else []
    return f"PyTorch {torch.__version__}", gpus


class Timer(timer.Timer):
    """A stopwatch that waits for PyTorch before it reads the clock."""

    def wait(self) -> None:
        synchronize()


class Batches(seeding.Batches):
    """Minibatches of one or more arrays, as tensors. Each `for` loop over it is one epoch."""

    @staticmethod
    def to_tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    @staticmethod
    def to_device(tensor: Any, device: Any) -> Any:
        return tensor.to(device)


def as_rule(optimizer_class: Any) -> Callable[..., Any]:
    """A built-in optimizer as an update rule for `descend`, which passes its options on."""

    def rule(theta: Any, grad: Any, state: dict[str, Any], lr: float, **options: Any) -> Any:
        if not state:
            state["param"] = theta.clone()
            state["optimizer"] = optimizer_class([state["param"]], lr=lr, **options)
        state["optimizer"].param_groups[0]["lr"] = lr
        state["param"].grad = grad
        state["optimizer"].step()
        return state["param"].clone()

    return rule


class Loader(loaders.Loader):
    def __init__(self, name: str, data: Any) -> None:
        super().__init__(name, data)
        workers = getattr(getattr(data, "_iterator", None), "_workers", ())
        if not all(worker.is_alive() for worker in workers):  # Stop kills persistent workers
            data._iterator = None

    def survey(self) -> Iterable[Any]:
        if type(self.data) is DataLoader and self.data.persistent_workers and self.place.epochs:
            iter(self.data)  # starting them draws a number, which this run drew in its first epoch
        return self._afresh(loaders.spread) or super().survey()

    def whole(self, training: Any) -> Iterable[Any]:
        return (self.data is training.data and self._afresh(range)) or super().whole(training)

    def _afresh(self, choose: Callable[[int], Iterable[int]]) -> Any:
        """Another DataLoader, of the chosen batches, if this one is PyTorch's or torchdata's."""
        data = self.data
        plain = isinstance(data, DataLoader) and type(data).__module__.startswith("torch")
        if not plain or isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
            return None
        rows = list(data.batch_sampler) if self.length else []
        chosen = [rows[i] for i in choose(len(rows))]
        options = {x: getattr(data, x) for x in ("collate_fn", "num_workers", "worker_init_fn")}
        return DataLoader(data.dataset, batch_sampler=chosen, **options)


class Hooks(hooks.Hooks):
    model_type, model_name = torch.nn.Module, "torch.nn.Module"
    timer, other_loader = Timer, Loader
    batches, with_graph, without_graph = None, torch.enable_grad, torch.no_grad

    def loader(self, name: str, data: Any) -> Any:
        self.batches = data if name == "batches" else self.batches
        return super().loader(name, data)

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Switch the models, and any other module as it is called. Then switch each one back."""
        thread, stack, seen = threading.get_ident(), ExitStack(), set()

        def switch(model: torch.nn.Module, *_: Any) -> None:
            if threading.get_ident() == thread and (model.training or model not in seen):
                for module in model.modules():
                    if module not in seen:
                        seen.add(module)
                        stack.callback(setattr, module, "training", module.training)
                        for param in module.parameters(recurse=False):  # a loss may call backward
                            stack.callback(setattr, param, "grad", param.grad)
                            param.grad = None
                    module.training = False

        with stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(switch))
            if "torch._dynamo" in sys.modules:  # compiled code would not call its modules
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for model in self.models:
                switch(model)
            yield

    def random_state(self) -> dict[str, Any]:
        states = {name: generator.get_state() for name, generator in self._generators().items()}
        return super().random_state() | {k: v.numpy().tobytes().hex() for k, v in states.items()}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        super().set_random_state(state)
        for name, generator in self._generators().items():
            if name in state:
                saved = bytearray.fromhex(state[name])
                generator.set_state(torch.frombuffer(saved, dtype=torch.uint8))

    def _generators(self) -> dict[str, torch.Generator]:
        found = {"cpu": torch.default_generator}
        found |= {f"cuda:{i}": each for i, each in enumerate(torch.cuda.default_generators)}
        if torch.backends.mps.is_available():
            found["mps"] = torch.mps._get_default_mps_generator()
        owners = {"loader": self.batches, "sampler": getattr(self.batches, "sampler", None)}
        for name, owner in owners.items():
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                found[name] = generator
        return found
