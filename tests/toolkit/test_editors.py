"""What help(), an editor and a type checker see of an adapter."""

import inspect
import pickle
import pydoc

from d2l_local.frameworks import TRACKS

import jedi
import pytest

from tools.course import ROOT
from tools.site.api import NAMES

TIED = {"train": "after_epoch", "sweep": "csv", "benchmark": "warmup", "compare": "baseline"}
TIED |= {"launch": "engine"}


def test_an_adapter_exports_the_documented_names_and_no_helpers(d2l):
    constants = "AIRFOIL_COLUMNS CIFAR_CLASSES FASHION_CLASSES DATA_HUB DATA_URL QUICK plt"
    aliases = "arange cos cosh meshgrid normal numpy sin sinh tensor zeros"
    documented = {name for name in NAMES if "." not in name} | {*f"{constants} {aliases}".split()}
    assert set(d2l.__all__) - {"TrainCallback"} == documented
    assert all(hasattr(d2l, name) for name in documented)


@pytest.mark.parametrize("name", TIED)
def test_jedi_shows_a_signature_and_a_description(d2l, track, name):
    code = f"from d2l_local import {TRACKS[track]} as d2l\nd2l.{name}("
    for script in (jedi.Script(code, project=jedi.Project(ROOT)), jedi.Interpreter(code, [{}])):
        (shown,) = script.get_signatures()
        real = inspect.signature(getattr(d2l, name)).parameters.values()
        kinds = {p.name: p.kind for p in shown.params}
        assert all(kinds[p.name] == p.kind for p in real)
        assert TIED[name] in [p.name for p in shown.params]
        assert shown.docstring(raw=True) == inspect.getdoc(getattr(d2l, name))


def test_help_shows_the_true_defaults(d2l, track):
    def default(fn, name):
        return inspect.signature(fn).parameters[name].default

    for name, option in TIED.items():
        text = pydoc.render_doc(getattr(d2l, name), renderer=pydoc.plaintext)
        assert f"\n{name}(" in text and option in text and "partial" not in text
        assert "timer=" not in text.replace(":", "=") and "hooks" not in text
        assert pickle.loads(pickle.dumps(getattr(d2l, name))) is getattr(d2l, name)
    assert default(d2l.launch, "engine") == track


def test_a_type_checker_refuses_a_misspelt_option(python, tmp_path):
    lines = [f"from d2l_local import {', '.join(TRACKS.values())}"]
    for module in TRACKS.values():
        lines += [f"{module}.{name}(1, epocs=3)" for name in TIED]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    config = ("--config-file", ROOT / "pyproject.toml")
    said = python("-m", "mypy", *config, "mine.py", MYPYPATH=str(ROOT)).stdout
    assert said.count('Unexpected keyword argument "epocs"') == 3 * 4  # launch passes them on
    assert said.count('"launch" has incompatible type "int"') == 3
