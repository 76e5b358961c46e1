"""The names that every adapter passes on unchanged."""

from d2l_local.arguments import to_numpy
from d2l_local.book.data import DATA_HUB, DATA_URL, download
from d2l_local.book.images import accuracy
from d2l_local.book.plotting import Animator, plot, set_figsize, use_svg_display
from d2l_local.book.regression import Accumulator
from d2l_local.book.timing import Benchmark
from d2l_local.book.traces import train_2d
from d2l_local.checks import QUICK, check, claim, expect
from d2l_local.data import (
    AIRFOIL_COLUMNS,
    CIFAR_CLASSES,
    FASHION_CLASSES,
    load_airfoil,
    load_cifar10,
    load_fashion_mnist,
)
from d2l_local.data.airfoil import airfoil_path
from d2l_local.data.recorded import recorded_on_a_gpu
from d2l_local.data.slow import SlowBatches
from d2l_local.data.table.loader import load_table
from d2l_local.data.text import Vocabulary, load_austen, load_text
from d2l_local.display.graphs import draw_graph
from d2l_local.display.live import progress
from d2l_local.display.style import legend_beside, plain_ticks, plot_spread, set_style
from d2l_local.display.tables import Table, format_seconds
from d2l_local.measure.machine import cache_sizes
from d2l_local.measure.process import bytes_sent, peak_memory
from d2l_local.seeding import initial_weights
from d2l_local.training.history import History, plot_histories
from d2l_local.training.rules import descend
from d2l_local.workers.launcher import WorkerError
from d2l_local.workers.script import script_of

import matplotlib.pyplot as plt

__all__ = [
    "AIRFOIL_COLUMNS",
    "CIFAR_CLASSES",
    "DATA_HUB",
    "DATA_URL",
    "FASHION_CLASSES",
    "QUICK",
    "Accumulator",
    "Animator",
    "Benchmark",
    "History",
    "SlowBatches",
    "Table",
    "Vocabulary",
    "WorkerError",
    "accuracy",
    "airfoil_path",
    "bytes_sent",
    "cache_sizes",
    "check",
    "claim",
    "descend",
    "download",
    "draw_graph",
    "expect",
    "format_seconds",
    "initial_weights",
    "legend_beside",
    "load_airfoil",
    "load_austen",
    "load_cifar10",
    "load_fashion_mnist",
    "load_table",
    "load_text",
    "peak_memory",
    "plain_ticks",
    "plot",
    "plot_histories",
    "plot_spread",
    "plt",
    "progress",
    "recorded_on_a_gpu",
    "script_of",
    "set_figsize",
    "set_style",
    "to_numpy",
    "train_2d",
    "use_svg_display",
]
