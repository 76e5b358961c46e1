"""A line for each file as it starts, in place of a dot for each test and each cell."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from tools.testing.notebooks import title_of


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.waiting: set[str] = set()

    def _expect(self, tests: Iterable[str]) -> None:
        self.waiting = {test.partition("::")[0] for test in tests}

    def _say(self, line: str, **style: bool) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(line, **style)

    def pytest_sessionstart(self) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.showfspath = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if (file := nodeid.partition("::")[0]) in self.waiting:
            self.waiting.remove(file)
            notebooks = sum(name.endswith(".ipynb") for name in self.waiting)
            left = f"{notebooks} notebook(s)"
            if others := len(self.waiting) - notebooks:
                left += f" and {others} file(s) of unit tests"
            self._say(f"Running {title_of(Path(file))}; {left} left")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._say(f"FAILED: {report.head_line}", red=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, _, word = yield
        return category, "", word
