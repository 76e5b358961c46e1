"""Handouts hold the whole lesson and none of the answers."""

import re
import shutil

import nbformat
import pytest

from tools.course import NOTEBOOKS, chapter_sources
from tools.exercises import read_exercises
from tools.handouts import main
from tools.sources import assemble, code_cells


def dead_links(folder):
    texts = {
        p: "\n".join(c.source for c in nbformat.read(p, 4).cells if c.cell_type == "markdown")
        for p in folder.rglob("*.ipynb")
    }
    links = [
        (p, link) for p, text in texts.items() for link in re.findall(r"\]\(([^):#]+)[#)]", text)
    ]
    assert links
    return [link for path, link in links if not (path.parent / link).exists()]


def test_everything_but_solutions_and_outputs(tmp_path):
    assert main([f"--folder={tmp_path}", "--framework=mxnet"]) == 0
    for source in chapter_sources():
        given, whole = (
            nbformat.read(tmp_path / f"mxnet/{source.stem}.ipynb", 4),
            assemble(source, "mxnet"),
        )
        lesson = [c.source for c in code_cells(given) if "it marks exercise" not in c.source]
        assert lesson == [c.source for c in code_cells(whole)]
        text = "\n".join(cell.source for cell in given.cells)
        for exercise in read_exercises(source, "mxnet"):
            secret = [*exercise.tagged("solution"), *exercise.tagged("hidden")]
            assert not any(cell.source in text for cell in secret)
        assert not any(cell.outputs or cell.execution_count for cell in code_cells(given))
        assert "Solution" not in text
    assert not list(tmp_path.rglob("solutions"))
    assert dead_links(tmp_path) == []


def test_an_edited_handout_is_kept(tmp_path, capsys):
    command, path = (
        [f"--folder={tmp_path}", "--chapter=2"],
        tmp_path / "pytorch/02_gradient_noise.ipynb",
    )
    assert main(command) == main(command) == 0 and dead_links(tmp_path) == []
    path.write_text(
        mine := path.read_text("utf-8").replace("raise NotImplementedError", "return 1"), "utf-8"
    )
    assert main(command) == 1 and path.read_text("utf-8") == mine
    assert "has been edited" in capsys.readouterr().err


def test_the_courses_own_notebooks_are_not_overwritten():
    with pytest.raises(SystemExit):
        main([f"--folder={chapter_sources()[0].parents[1]}"])


def test_a_handout_that_was_run_and_a_changed_guide_are_kept(tmp_path, capsys):
    command = [f"--folder={tmp_path}", "--chapter=2", "--framework=pytorch"]
    path, guide = tmp_path / "pytorch/02_gradient_noise.ipynb", tmp_path / "docs/cluster.md"
    main(command)
    notebook = nbformat.read(path, 4)
    code_cells(notebook)[0].outputs = [nbformat.v4.new_output("stream", text="my results")]
    nbformat.write(notebook, path)
    guide.write_text("our own cluster")
    assert main(command) == 1 and "has been run" in capsys.readouterr().err
    assert "my results" in path.read_text("utf-8") and guide.read_text() == "our own cluster"


@pytest.mark.parametrize("inside", ["", "notebooks", "notebooks/pytorch"])
def test_another_copy_of_the_course_is_not_overwritten(tmp_path, inside, capsys):
    shutil.copytree(NOTEBOOKS, tmp_path / "notebooks", ignore=shutil.ignore_patterns("[01][!2]_*"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit):
        main([f"--folder={tmp_path / inside}", "--chapter=2"])
    assert "holds a course" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
