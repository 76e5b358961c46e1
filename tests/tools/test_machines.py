"""Set-up and measurement on systems that we can only simulate."""

import platform
import subprocess
import sys
from types import SimpleNamespace

from d2l_local import frameworks
from d2l_local.measure import machine

import pytest

from tools import setup_env

X64 = "3.12.9 [MSC v.1942 64 bit (AMD64)]"


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Run set-up on a made-up system, and return its status and the commands that it started."""

    def run(system, processor, *arguments, python=(3, 12), release="", build="", inside=False):
        commands, venv = [], tmp_path / ".venv"
        if inside:
            venv.mkdir()
        with monkeypatch.context() as patch:
            for name, value in {
                "platform": system,
                "version_info": python,
                "version": build,
            }.items():
                patch.setattr(sys, name, value)
            patch.setattr(sys, "argv", ["setup", *arguments])
            patch.setattr(sys, "prefix", str(venv if inside else tmp_path))
            patch.setattr(platform, "machine", lambda: processor)
            patch.setattr(platform, "mac_ver", lambda: (release, (), processor))
            patch.setattr(platform, "libc_ver", lambda: ("glibc", release or "2.36"))
            for name, path in {"VENV": "", "PYTHON": "python", "STAMP": "stamp"}.items():
                patch.setattr(setup_env, name, venv / path)
            patch.setattr(setup_env, "installed", lambda *_: {"tracks": [], "extras": []})
            patch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
            return setup_env.main(), commands

    return run


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("system", "options", "advice"),
    [
        (["linux", "x86_64"], {"python": (3, 15)}, "PYTHON=python3.12"),
        (["linux", "x86_64"], {"release": "2.17"}, "glibc 2.28"),
        (["win32", "ARM64"], {}, "x64 Python"),
        (["darwin", "arm64"], {"release": "11.7"}, "macOS 12"),
        (["darwin", "x86_64"], {"release": "13.6", "python": (3, 13)}, "Python 3.11 or 3.12"),
        (["win32", "AMD64", "--framework=mxnet"], {}, "only on x86-64 Linux"),
    ],
)
def test_set_up_says_what_to_do_before_it_starts_anything(
    set_up, system, options, advice, inside, capsys
):
    assert set_up(*system, **options, inside=inside) == (1, [])
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("system", "options", "pinned"),
    [
        (["darwin", "arm64"], {"release": "13.6"}, False),
        (["darwin", "arm64"], {"release": "14.0"}, True),
        (["win32", "ARM64"], {"build": X64}, True),
    ],
)
def test_set_up_installs_what_fits(set_up, system, options, pinned, tmp_path):
    status, commands = set_up(*system, **options, inside=True)
    assert status == 0 and commands[0][-1] == ".[pytorch,tensorflow,lab,test,lint]"
    pins = (tmp_path / commands[0][commands[0].index("-c") + 1]).read_text()
    assert ("\ntorch==" in pins) == pinned and "\nnumpy==" in pins


@pytest.mark.parametrize(
    ("fast", "want"),
    [
        ({"l1dcachesize": b"131072", "l2cachesize": b"12582912"}, {"L1": 2**17, "L2": 12 * 2**20}),
        ({}, {"L1": 2**16, "L2": 2**22}),
    ],
)
def test_a_mac_reports_the_caches_of_its_fast_cores(monkeypatch, fast, want):
    known = {"hw.l1dcachesize": b"65536", "hw.l2cachesize": b"4194304"}
    known |= {f"hw.perflevel0.{name}": size for name, size in fast.items()}
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: SimpleNamespace(stdout=known.get(command[-1], b""))
    )
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    assert machine.cache_sizes() == want


@pytest.mark.parametrize("track", ["tensorflow"])
def test_tensorflow_keeps_all_the_bits_of_float32(d2l, track):
    tf = sys.modules[frameworks.TRACKS[track]]
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


def test_an_intel_mac_gets_the_newest_builds_that_it_has(set_up, tmp_path):
    status, commands = set_up("darwin", "x86_64", release="13.6", inside=True)
    assert status == 0 and commands[0][-1] == ".[mxnet,lab,test,lint]"
    assert (tmp_path / ".venv/constraints.txt").read_text() == "--only-binary=:all:\n"
