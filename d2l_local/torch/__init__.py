"""The toolkit for PyTorch: `from d2l_local import torch as d2l`."""

from d2l_local import frameworks as _frameworks
from d2l_local.display import interrupts as _interrupts

_interrupts.shorten_tracebacks()
_frameworks.load("pytorch")

# fmt: off
# isort: off
from d2l_local.toolkit import (
    AIRFOIL_COLUMNS, CIFAR_CLASSES, DATA_HUB, DATA_URL, FASHION_CLASSES, QUICK, Accumulator,
    Animator, Benchmark, History, SlowBatches, Table, Vocabulary, WorkerError, accuracy,
    airfoil_path, bytes_sent, cache_sizes, check, claim, descend, download, draw_graph, expect,
    format_seconds, initial_weights, legend_beside, load_airfoil, load_austen, load_cifar10,
    load_fashion_mnist, load_table, load_text, peak_memory, plain_ticks, plot, plot_histories,
    plot_spread, plt, progress, recorded_on_a_gpu, script_of, set_figsize, set_style, to_numpy,
    train_2d, use_svg_display,
)
from d2l_local.torch.native import (
    Batches, Timer, as_rule, benchmark, compare, describe_machine, launch, load_recorded, set_seed,
    sweep, synchronize, text_batches, to_tensor, train,
)
from d2l_local.torch.transformer import gpt
from d2l_local.torch.mobilenet import mobilenet_v3
from d2l_local.torch.profiler import profile
from d2l_local.torch.book import (
    evaluate_loss, get_data_ch11, linreg, load_array, show_trace_2d, squared_loss, train_ch11,
    train_concise_ch11, try_gpu,
)
from d2l_local.torch.book_images import (
    evaluate_accuracy_gpu, load_data_fashion_mnist, train_ch6,
)
from d2l_local.torch.aliases import (
    arange, cos, cosh, meshgrid, normal, numpy, sin, sinh, tensor, zeros,
)

__all__ = [
    "AIRFOIL_COLUMNS",
    "CIFAR_CLASSES",
    "DATA_HUB",
    "DATA_URL",
    "FASHION_CLASSES",
    "QUICK",
    "Accumulator",
    "Animator",
    "Batches",
    "Benchmark",
    "History",
    "SlowBatches",
    "Table",
    "Timer",
    "Vocabulary",
    "WorkerError",
    "accuracy",
    "airfoil_path",
    "arange",
    "as_rule",
    "benchmark",
    "bytes_sent",
    "cache_sizes",
    "check",
    "claim",
    "compare",
    "cos",
    "cosh",
    "descend",
    "describe_machine",
    "download",
    "draw_graph",
    "evaluate_accuracy_gpu",
    "evaluate_loss",
    "expect",
    "format_seconds",
    "get_data_ch11",
    "gpt",
    "initial_weights",
    "launch",
    "legend_beside",
    "linreg",
    "load_airfoil",
    "load_array",
    "load_austen",
    "load_cifar10",
    "load_data_fashion_mnist",
    "load_fashion_mnist",
    "load_recorded",
    "load_table",
    "load_text",
    "meshgrid",
    "mobilenet_v3",
    "normal",
    "numpy",
    "peak_memory",
    "plain_ticks",
    "plot",
    "plot_histories",
    "plot_spread",
    "plt",
    "profile",
    "progress",
    "recorded_on_a_gpu",
    "script_of",
    "set_figsize",
    "set_seed",
    "set_style",
    "show_trace_2d",
    "sin",
    "sinh",
    "squared_loss",
    "sweep",
    "synchronize",
    "tensor",
    "text_batches",
    "to_numpy",
    "to_tensor",
    "train",
    "train_2d",
    "train_ch6",
    "train_ch11",
    "train_concise_ch11",
    "try_gpu",
    "use_svg_display",
    "zeros",
]
# fmt: on
