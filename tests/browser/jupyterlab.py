"""The course in a real JupyterLab, on loopback. `make browser` runs this, with Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import page  # noqa: F401
from tools.course import NOTEBOOKS, chapter_sources
from tools.exercises import read_exercises
from tools.sources import assemble, code_cells

# ruff: noqa: F811

# Draw every cell, and not only those in sight, so that what is absent really is absent.
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
pytestmark = pytest.mark.parametrize("track", ["pytorch"])
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The folder that JupyterLab serves, with a copy of the notebooks, and its address."""
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    root = shutil.copytree(NOTEBOOKS, home / "root")
    for name, values in SETTINGS.items():
        path = home / f"settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
    }
    env = os.environ | {name: str(home / folder) for name, folder in folders.items()}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen([*command, "--LabApp.news_url="], cwd=root, env=env) as process:
        try:
            deadline = time.monotonic() + 120
            while not (notes := list(home.glob("runtime/jpserver-*-open.html"))):
                assert process.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.2)
            port = json.loads(next(notes[0].parent.glob("jpserver-*.json")).read_text())["port"]
            yield root, f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}&reset"
        finally:
            process.terminate()


def open_notebook(page, address):
    page.goto(address)
    expect(page.locator("#jp-bottom-panel")).to_contain_text("| Idle")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    return page.locator(".jp-Notebook").last


def choose(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def run_all(page):
    choose(page, "Edit", "Clear Outputs of All Cells")
    choose(page, "Run", "Run All Cells")


def test_run_all_shows_no_solution_and_a_link_leads_to_it(server, page, track):
    (source,) = chapter_sources(chapter="02")
    notebook = open_notebook(page, server[1].format(f"{track}/{source.stem}.ipynb"))
    run_all(page)
    exercises = read_exercises(source, track)
    coding = [exercise for exercise in exercises if exercise.name]
    verdicts = notebook.locator(".jp-OutputArea-output", has_text="not attempted")
    expect(verdicts).to_have_count(len(coding))
    shown = notebook.inner_text()
    assert not any(f"def {exercise.judge}(" in shown for exercise in coding)  # still folded
    notebook.get_by_role("link", name="Solution 2").click()
    expect(notebook).to_contain_text("Solutions to 02.")
    for words in ("which turns it back into a sum", "total / sum(sizes)"):
        assert words not in shown
        expect(notebook).to_contain_text(words)


@pytest.mark.parametrize(("chapter", "call"), [("07", "d2l.progress("), ("06", "d2l.sweep(")])
def test_stop_ends_run_all_with_one_line(server, page, track, chapter, call):
    (source,) = chapter_sources(chapter=chapter)
    cells = code_cells(assemble(source, track))
    place = next(i for i, cell in enumerate(cells) if call in cell.source)
    notebook = open_notebook(page, server[1].format(f"{track}/{source.stem}.ipynb"))
    run_all(page)
    shown = notebook.locator(".jp-CodeCell")
    shown.nth(place).locator(".jp-OutputArea-output").first.wait_for(state="attached")
    page.locator('[data-command="notebook:interrupt-kernel"]').click()
    stopped = notebook.locator(".jp-OutputArea-output", has_text="Stopped.")
    expect(stopped).to_have_count(1)
    expect(notebook.locator(".jp-InputPrompt", has_text="[*]")).to_have_count(0)
    assert len(stopped.inner_text().strip().splitlines()) == 1
    assert "Traceback" not in notebook.inner_text()
    assert notebook.locator(".jp-OutputArea-output", has_text="not attempted").count() == 0


def test_a_diagram_shows_in_a_notebook_copied_elsewhere(server, page, track, tmp_path):
    root, address = server
    (tmp_path / "src").mkdir()
    (tmp_path / "src/index.py").write_text("# %% [markdown]\n# ![A $5 box](box.svg)\n")
    (tmp_path / "src/box.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="90" height="40"/>'
    )
    (root / "copied.ipynb").write_text(json.dumps(assemble(tmp_path / "src/index.py", None)))
    picture = open_notebook(page, address.format("copied.ipynb")).get_by_alt_text("A $5 box")
    expect(picture).to_have_js_property("naturalWidth", 90)
