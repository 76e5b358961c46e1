"""A forked Python must be as good as a new one, or the quick run would judge something else."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tools.testing.warm import CAN_FORK

pytestmark = [
    pytest.mark.usefixtures("warm"),
    pytest.mark.parametrize("track", ["pytorch"]),
    pytest.mark.skipif(not CAN_FORK, reason="only Linux forks"),
]


@pytest.mark.parametrize("form", [["-c"], ["-u", "-m", "mine"], ["mine.py"]])
def test_a_program_gets_its_arguments_folder_variables_and_streams(python, tmp_path, form):
    code = "import os, sys; print(__name__, sys.argv[1:], os.environ['X'], 'torch' in sys.modules)"
    code += "; open('left', 'w').close(); sys.exit('the end')"
    (tmp_path / "mine.py").write_text(code)
    done = python(*form, *[code] * (form == ["-c"]), "a b", "-c", X="é $y")
    assert (done.stdout, done.stderr) == ("__main__ ['a b', '-c'] é $y True\n", "the end\n")
    assert done.returncode == 1 and (tmp_path / "left").exists()


@pytest.mark.parametrize(
    ("code", "status"), [("pass", 0), ("1 / 0", 1), ("sys.exit(7)", 7), ("os.kill(0, 9)", -9)]
)
def test_the_exit_status_is_the_programs(python, code, status):
    assert python("-c", f"import os, sys; {code}").returncode == status


@pytest.mark.parametrize(("options", "threads"), [(["-O"], "1"), ([], "2")])
def test_what_a_fork_cannot_honour_starts_from_cold(python, options, threads):
    code = "import sys; print('torch' in sys.modules)"
    assert python(*options, "-c", code, OMP_NUM_THREADS=threads).stdout == "False\n"


def test_the_program_dies_with_its_stand_in():
    command = [sys.executable, "-c", "import os, time; print(os.getpid()); time.sleep(600)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as standin:
        program = psutil.Process(int(standin.stdout.readline()))
        os.kill(standin.pid, signal.SIGKILL)
    assert program.pid != standin.pid and not psutil.wait_procs([program], timeout=60)[1]


def test_two_programs_draw_different_numbers(python):
    """PyTorch and NumPy seed themselves as they are imported."""
    code = "import numpy, torch; print(numpy.random.rand(), torch.rand(1, dtype=float).item())"
    first, second = (python("-c", code).stdout.split() for _ in range(2))
    assert len(first) == 2 and not set(first) & set(second)
