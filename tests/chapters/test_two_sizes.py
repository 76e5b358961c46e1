"""The quick size of `make test`: who chooses it, what it still judges, and what it reports."""

import ast
import re
from types import SimpleNamespace

from d2l_local import checks

import nbformat
import pytest
from nbformat import v4

from tools.course import ROOT, chapter_sources, exercise_source
from tools.kernel import run_in_kernel
from tools.sources import assemble, code_cells
from tools.testing import share

SIZE = "import os; print(os.environ['D2L_LOCAL_QUICK'])"


@pytest.mark.parametrize("source", chapter_sources(), ids=lambda path: path.stem)
def test_one_line_of_settings_chooses_the_size_and_an_output_is_still_compared(source, track):
    chapter, solutions = (assemble(path, track) for path in (source, exercise_source(source)))
    (settings,) = (cell.source for cell in code_cells(chapter) if "QUICK" in cell.source)
    assert settings.startswith("# Sized for") and settings.count("QUICK") == 1
    (branch,) = (node for node in ast.parse(settings).body if "QUICK" in ast.unparse(node))
    assert ast.unparse(branch.test) == "d2l.QUICK" and not branch.orelse
    assert [type(node) for node in branch.body] == [ast.Assign]
    assert {cell.source for cell in code_cells(solutions) if "QUICK" in cell.source} <= {settings}
    for notebook in (chapter, solutions):
        compared = code_cells(notebook, "nbval-check-output")
        assert any("full-size" not in cell.metadata.tags for cell in compared)


def test_a_claim_waits_for_the_full_size(monkeypatch):
    monkeypatch.setattr(checks, "QUICK", True)
    checks.claim(False, "Adam should win")
    monkeypatch.setattr(checks, "QUICK", False)
    checks.claim(True, "Adam should win")
    with pytest.raises(AssertionError, match="Adam should win"):
        checks.claim(False, "Adam should win")


def test_stored_outputs_never_come_from_the_quick_size(monkeypatch, tmp_path):
    monkeypatch.setenv(checks.QUICK_VARIABLE, "1")
    notebook = v4.new_notebook(cells=[v4.new_code_cell(SIZE)])
    run_in_kernel(notebook, tmp_path)
    assert notebook.cells[0].outputs[0].text == "0\n"


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize(("options", "wrong"), [([], [1, 3]), (["--full"], [2, 3])])
def test_what_each_size_compares_and_how_a_failure_is_named(
    python, tmp_path, track, options, wrong
):
    def cell(code, stored, *tags):
        outputs = [v4.new_output("stream", text=f"{stored}\n")]
        tags = ["nbval-check-output", *tags]
        return v4.new_code_cell(code, outputs=outputs, execution_count=1, metadata={"tags": tags})

    cells = [cell(SIZE, 0), cell("print(42)", 43, "full-size"), cell("print(42)", 43)]
    (tmp_path / track).mkdir()
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / track / "07_tiny_one.ipynb")
    ours = ["-c", ROOT / "pyproject.toml", "-p", "conftest", "-p", "no:cacheprovider"]
    done = python("-m", "pytest", *ours, "--rootdir=.", *options, track)
    title = "chapter 07 (tiny one), PyTorch"
    assert done.returncode == 1 and f"Running {title}; 0 notebook(s) left" in done.stdout
    assert re.findall("^FAILED: (.*)", done.stdout, re.M) == [f"{title}, cell [{n}]" for n in wrong]


@pytest.mark.parametrize("count", [1, 23, 25, 29])
def test_every_chapter_comes_round(count):
    chapters = [f"{number:02}" for number in range(count)]
    turns = [share.in_turn(chapters, turn) for turn in range(1000, 1000 + count)]
    assert all(sorted(turn) == chapters for turn in turns)
    assert sorted(turn[0] for turn in turns) == chapters


@pytest.mark.parametrize(("seconds", "broken", "ran"), [(-60, "", 1), (250, "", 3), (250, "08", 2)])
def test_a_share_ends_with_its_time_or_at_a_failure(clock, monkeypatch, seconds, broken, ran):
    started = []

    def passes(chapter):
        started.append(chapter)
        clock.advance(100)
        return chapter != broken

    monkeypatch.setattr(share, "passes", passes)
    monkeypatch.setattr(share, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert share.main(["--turn=2", f"--seconds={seconds}"]) == bool(broken)
    assert started == ["03", "08", "13"][:ran]
