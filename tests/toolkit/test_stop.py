"""Stop ends the work with one line, and what was measured is kept."""

import os
import signal

from d2l_local.display import interrupts
from d2l_local.seeding import Batches

import numpy as np
import pytest
from nbformat import v4

from tests.numpy_model import train
from tools.course import ROOT
from tools.kernel import run_in_kernel

SETUP = """
import signal, time
import numpy as np
get_ipython().set_custom_exc((KeyError,), lambda *_, **__: print("as on Colab"))
from {adapter} import Batches, sweep, train
calls, went_on = [], []
def step(*batch):
    calls.append(1)
    if len(calls) == 3:
        signal.raise_signal(signal.SIGINT)
def fit():
    return train(step, Batches(np.ones(9), batch_size=1), lambda X: 1, plot=False)
"""
# A cell that is stopped, what it says, and what holds afterwards.
CASES = [
    ("for _ in range(9): step()\nwent_on += [1]", "did not finish", "len(calls) == 3"),
    ("history = fit()", "up to step 3", "history.interrupted and history.steps[-1] == 3"),
    ("kept = fit()\nwent_on += [1]\nkept", "up to step 3", "kept.interrupted"),
    ("runs = [fit() for _ in range(4)]", "up to step 3", "len(calls) == 3"),
    (
        "timed = sweep(lambda b: step, [1, 2])\nwent_on += [1]",
        "sweep",
        "timed.status != 'finished'",
    ),
    (
        "class Array:\n    def __del__(self): step()\n"
        "for _ in range(3): Array()\ntime.sleep(60)\nwent_on += [1]",
        "did not finish",
        "len(calls) == 3",
    ),
]


@pytest.mark.usefixtures("warm")
def test_in_a_notebook_stop_fails_the_cell_with_one_line(d2l):
    cells = [v4.new_code_cell(SETUP.format(adapter=d2l.__name__))]
    for code, _, holds in CASES:
        cells.append(v4.new_code_cell(code, metadata={"tags": ["raises-exception"]}))
        cells.append(v4.new_code_cell(f"assert {holds} and not went_on\ncalls.clear()"))
    cells.append(v4.new_code_cell("calls += [1] * 9; assert fit().status == 'finished'"))
    cells.append(v4.new_code_cell("{}[0]", metadata={"tags": ["raises-exception"]}))
    run_in_kernel(v4.new_notebook(cells=cells), ROOT)
    assert cells[-1].outputs[0].text == "as on Colab\n"
    for cell, (_, said, _) in zip(cells[1::2], CASES, strict=False):
        (error,) = (out for out in cell.outputs if out.output_type != "display_data")
        (line,) = error.traceback
        assert line.startswith("Stopped. ") and said in line


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.usefixtures("warm")
def test_run_all_ends_at_a_stopped_last_statement(d2l):
    from nbclient.exceptions import CellExecutionError

    sources = [SETUP.format(adapter=d2l.__name__), "history = fit()", "print('went on')"]
    notebook = v4.new_notebook(cells=[*map(v4.new_code_cell, sources)])
    with pytest.raises(CellExecutionError, match="Training was interrupted"):
        run_in_kernel(notebook, ROOT)
    assert notebook.cells[2].outputs == []


@pytest.fixture
def ctrl_c():
    """A background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "steps", "halves"), [(1, 3, 6), (2, 2, 5)])
def test_stop_lets_a_step_finish_unless_it_is_pressed_again(ctrl_c, presses, steps, halves):
    done = []

    def step(X):
        done.append("gradient")
        for _ in range(presses if len(done) == 5 else 0):
            ctrl_c()
        done.append("update")

    with pytest.raises(KeyboardInterrupt) as caught:
        train(step, Batches(np.ones(9), batch_size=1), lambda X: 1, plot=False)
    history = caught.value.history
    assert (history.status, history.place.steps, len(done)) == ("interrupted", steps, halves)


@pytest.mark.skipif(os.name != "posix", reason="a sleeping call is woken by a signal")
def test_a_step_that_hangs_is_stopped_all_the_same(ctrl_c, monkeypatch):
    def step(X):
        ctrl_c()
        signal.pause()

    monkeypatch.setattr(interrupts, "GRACE", 0.2)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(step, Batches(np.ones(9), batch_size=1), lambda X: 1, plot=False)
    history = caught.value.history
    assert (history.status, history.steps) == ("interrupted", [0])
