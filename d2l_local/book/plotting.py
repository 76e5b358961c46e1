"""The book's plotting calls, and its two-dimensional demonstrations."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

from d2l_local.core.arguments import to_numpy, whole_number
from d2l_local.display.live import LiveFigure, notebook_shell
from d2l_local.display.style import PALETTE

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

FORMATS = ("-", "m--", "g-.", "r:")


def use_svg_display() -> None:
    """In a notebook, show later pyplot figures as SVG."""
    if notebook_shell():
        from matplotlib_inline.backend_inline import set_matplotlib_formats

        set_matplotlib_formats("svg")


def set_figsize(figsize: Sequence[float] = (3.5, 2.5)) -> None:
    """Set the size of later figures, in inches."""
    plt.rcParams["figure.figsize"] = figsize


def plot(
    X: Any,
    Y: Any = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    legend: Sequence[str] | None = [],  # the book's default, which is never changed
    xlim: Any = None,
    ylim: Any = None,
    xscale: str = "linear",
    yscale: str = "linear",
    fmts: Sequence[str] = FORMATS,
    figsize: tuple[float, float] = (3.5, 2.5),
    axes: Axes | None = None,
) -> None:
    """Draw curves. X and Y are each one series or several; without Y, X holds the heights."""
    heights = _series(X if Y is None else Y)
    positions = [np.arange(len(y)) for y in heights] if Y is None else _series(X)
    if len(positions) == 1:
        positions *= len(heights)
    if len(positions) != len(heights):
        raise ValueError(f"X has {len(positions)} series, but Y has {len(heights)}")
    set_figsize(figsize)
    axes = axes or plt.gca()
    axes.clear()
    for x, y, fmt in zip(positions, heights, cycle(fmts)):
        axes.plot(x, y, fmt)
    _decorate(axes, xlabel, ylabel, xlim, ylim, xscale, yscale)
    if legend:
        axes.legend(legend)


class Animator:
    """Curves that grow point by point, redrawn in place. `X` and `Y` hold their points."""

    def __init__(
        self,
        xlabel: str | None = None,
        ylabel: str | None = None,
        legend: Sequence[str] | None = None,
        xlim: Any = None,
        ylim: Any = None,
        xscale: str = "linear",
        yscale: str = "linear",
        fmts: Sequence[str] = FORMATS,
        nrows: int = 1,
        ncols: int = 1,
        figsize: tuple[float, float] = (3.5, 2.5),
    ) -> None:
        self._live = LiveFigure(figsize, nrows, ncols)
        self.fig, self.axes = self._live.figure, np.atleast_1d(self._live.axes)
        self.fmts, self._legend = fmts, legend
        self.X: list[list[float]] = []
        self.Y: list[list[float]] = []
        self._lines: list[Any] = []
        _decorate(self.axes.flat[0], xlabel, ylabel, xlim, ylim, xscale, yscale)

    def add(self, x: Any, y: Any) -> None:
        """Add a point to each curve. One x serves them all, and None skips a curve."""
        ax, heights = self.axes.flat[0], _numbers(y)
        positions = _numbers(x)
        if len(positions) == 1:
            positions *= len(heights)
        if len(positions) != len(heights):
            raise ValueError(f"x has {len(positions)} values, but y has {len(heights)}")
        for i, (position, height) in enumerate(zip(positions, heights, strict=True)):
            if i == len(self._lines):
                self._lines += ax.plot([], [], self.fmts[i % len(self.fmts)])
                self.X.append([])
                self.Y.append([])
                if self._legend:
                    ax.legend(self._lines[: len(self._legend)], self._legend[: i + 1])
            if position is not None and height is not None:
                self.X[i].append(position)
                self.Y[i].append(height)
                self._lines[i].set_data(self.X[i], self.Y[i])
        ax.relim()
        ax.autoscale_view()
        self._live.changed()


def _numbers(values: Any) -> list[float | None]:
    if not isinstance(values, list | tuple):
        values = to_numpy(values).ravel().tolist()
    return [None if value is None else float(to_numpy(value).item()) for value in values]


def _series(values: Any) -> list[np.ndarray]:
    """One series or several, which may differ in length, as a list of arrays."""
    if isinstance(values, list | tuple) and values and to_numpy(values[0]).ndim:
        return [to_numpy(series) for series in values]
    return list(np.atleast_2d(to_numpy(values)))


def _decorate(ax: Axes, *settings: Any) -> None:
    """A limit that is not given goes on following the data."""
    given = zip(("xlabel", "ylabel", "xlim", "ylim", "xscale", "yscale"), settings, strict=True)
    ax.set(**{name: value for name, value in reversed([*given]) if value is not None})
    ax.grid(True)


START = (-5, -2)
WINDOW = ((-5.5, 1.0), (-3.0, 1.0))  # where the contours are drawn


def train_2d(
    trainer: Callable[..., Any], steps: int = 20, f_grad: Callable[..., Any] | None = None
) -> list[tuple[Any, Any]]:
    """The points that `trainer(x1, x2, s1, s2[, f_grad])` visits; s1 and s2 are its state."""
    extra = [f_grad] if f_grad else []
    points, state = [START], [0, 0]
    for _ in range(whole_number("steps", steps)):
        x1, x2, *state = trainer(*points[-1], *state, *extra)
        points.append((x1, x2))
    print("epoch {}, x1: {:f}, x2: {:f}".format(steps, *_floats(points[-1])))
    return points


def show_trace_2d(f: Callable[..., Any], results: Sequence[Any], *, grid_of: Any = np.copy) -> None:
    """Draw the points from `train_2d` on the contours of `f`."""
    set_figsize()
    ax = plt.gca()
    ax.plot(*np.transpose([_floats(point) for point in results]), "o-", color=PALETTE[1])
    grid = np.meshgrid(*(np.linspace(*ends, 66, dtype=np.float32) for ends in WINDOW))
    ax.contour(*grid, to_numpy(f(*map(grid_of, grid))), colors=PALETTE[0])
    ax.set(xlabel="x1", ylabel="x2")


def _floats(point: Sequence[Any]) -> list[float]:
    return [float(to_numpy(coordinate).item()) for coordinate in point]
