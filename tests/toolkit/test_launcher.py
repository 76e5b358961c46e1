"""Workers that finish, raise, are killed, hang or are interrupted. None may be left behind."""

import _thread
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import xml.dom.minidom
from functools import partial, wraps
from pathlib import Path

from d2l_local.workers import network
from d2l_local.workers.launcher import WorkerError, launch
from d2l_local.workers.script import script_of

import numpy as np
import psutil
import pytest

from tools.course import ROOT

SCALE = 10
ARRAY = np.arange(3)
LOCK = threading.Lock()
KILLED = "exited with status" if sys.platform == "win32" else "was killed by SIGKILL"


def marked(mark):
    """The live processes that have this mark in their environment."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if (process.info["environ"] or {}).get("LAUNCHER_TEST") == mark:
            found += [process] if process.pid != os.getpid() else []
    return found


def wait_until(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch, tmp_path):
    monkeypatch.setenv("LAUNCHER_TEST", str(tmp_path))
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    yield
    assert wait_until(lambda: not marked(str(tmp_path)))
    assert not list((tmp_path / "temp").glob("tmp*"))


def scaled(x):
    return partial(math.prod, start=SCALE)([x])


def report(change, offset=0):
    ARRAY = int(os.environ["RANK"])  # a local name, whatever the global one holds
    print("µ", ARRAY)
    return change(ARRAY) + offset, np.ones(2), os.environ["OMP_NUM_THREADS"]


def test_results_come_back_in_order_of_rank_with_what_was_printed(capsys):
    results = launch(report, 3, change=scaled, offset=1, threads=5)
    assert [(a, b.tolist(), c) for a, b, c in results] == [(n, [1, 1], "5") for n in (1, 11, 21)]
    assert capsys.readouterr().out == "".join(f"worker {i}: µ {i}\n" for i in range(3))


def test_the_script_runs_without_the_launcher(python, tmp_path):
    (tmp_path / "job.py").write_text(script_of(report, change=scaled), encoding="utf-8")
    assert python("job.py", RANK="4", OMP_NUM_THREADS="1").stdout == "µ 4\n"


def parses():
    return xml.dom.minidom.parseString("<a/>").firstChild.tagName


def test_a_submodule_is_imported_too():
    assert launch(parses, 1) == ["a"]


def opens():
    return open


def test_a_notebooks_wrapped_builtin_is_left_to_python(monkeypatch):
    monkeypatch.setitem(globals(), "open", wraps(open)(lambda *arguments: None))
    assert script_of(opens).startswith("def opens():")


def uses_a_lock():
    return LOCK.locked()


@pytest.mark.parametrize(
    ("worker", "options", "message"),
    [
        (uses_a_lock, {}, "inside the worker.*`LOCK` is a lock"),
        (scaled, {"x": (i for i in "ab")}, "`x` is a generator"),
        (3, {}, "must be a function"),
        (scaled, {"y": 1}, "argument: 'x'"),
        (scaled, {"x": 1, "workers": 0}, "at least 1"),
        (scaled, {"x": 1, "timeout": 0}, "positive"),
        (scaled, {"x": 1, "engine": "jax"}, "not 'jax'"),
    ],
)
def test_what_cannot_be_launched_is_named(worker, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        launch(worker, **options)


def misbehave(how, ready=None):
    """Worker 1 does so. Each also has a child of its own, and worker 0 would wait for ever."""
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    if os.environ["RANK"] == "1":
        if how == "raise":
            raise KeyError("no such layer")
        if how == "kill":
            psutil.Process().kill()
        if how == "exit":
            sys.exit(0)
        if how == "unpicklable":
            return threading.Lock()
        if ready:
            Path(ready).touch()
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"^worker 1 raised KeyError: 'no such layer'\n(.|\n)*raise KeyError\("),
        ("kill", f"^worker 1 {KILLED}"),
        ("exit", "^worker 1 exited with status 0, before it had a result"),
        ("unpicklable", "^worker 1 raised .*pickle"),
    ],
)
def test_one_failure_stops_the_rest_and_is_reported(how, message):
    with pytest.raises(WorkerError, match=message):
        launch(misbehave, how=how)


def test_a_deadline():
    with pytest.raises(
        WorkerError, match=r"^worker 0 and worker 1 had not finished after 3 s"
    ) as e:
        launch(misbehave, how="hang", timeout=3)
    assert "in misbehave" in str(e.value).partition("worker 1 was at:")[2]


@pytest.fixture
def interruptible():
    """A kernel sets this handler for each cell. A shell's background job inherits none."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited or signal.SIG_DFL)


def test_an_interrupt(tmp_path, interruptible):
    ready = tmp_path / "ready"
    threading.Thread(target=lambda: wait_until(ready.exists) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        launch(misbehave, how="hang", ready=str(ready))


def test_workers_die_with_a_kernel_that_is_killed(tmp_path):
    ready = tmp_path / "ready"
    code = f"from {__name__} import *; launch(misbehave, how='hang', ready={str(ready)!r})"
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=env) as kernel:
        assert wait_until(ready.exists) and len(marked(str(tmp_path))) >= 4
        kernel.kill()


def never_says_farewell(ready):
    """Worker 0 has its result, and would hang as Python shuts down. Worker 1 is still busy."""

    class Engine:
        def __del__(self, sleep=time.sleep):
            sleep(600)

    if os.environ["RANK"] == "0":
        sys.engine = Engine()
        return
    time.sleep(3)
    Path(ready).touch()
    time.sleep(600)


def test_a_worker_that_has_finished_dies_with_the_kernel_too(tmp_path):
    ready = tmp_path / "ready"
    code = f"from {__name__} import *; launch(never_says_farewell, ready={str(ready)!r})"
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=env) as kernel:
        assert wait_until(ready.exists) and len(marked(str(tmp_path))) == 3
        kernel.kill()


def join_and_sum(track):
    """Join the engine, and return a function that adds a 1 from every worker."""
    from d2l_local import frameworks

    frameworks.load(track)
    if track == "pytorch":
        import torch

        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        torch.distributed.init_process_group("gloo", os.environ["INIT_METHOD"], **place)
        return lambda: (torch.distributed.all_reduce(x := torch.ones(1)), x.item())[1]
    if track == "mxnet":
        import mxnet as mx

        store = mx.kv.create("dist_sync")
        store.init(0, mx.nd.zeros(1))
        return lambda: (store.pushpull(0, x := mx.nd.ones(1)), x.asscalar())[1]
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    return lambda: float(strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), axis=None))


def killed_in_the_second_round(track):
    total = join_and_sum(track)
    if track == "tensorflow":  # its Timer must wait for this worker's devices alone
        from d2l_local.tensorflow import Timer

        Timer().stop()
    me = psutil.Process()
    connections = getattr(me, "net_connections", None) or me.connections
    listening = [c for c in connections() if c.status == "LISTEN"]
    loopback = {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    print(total(), loopback or list(psutil.net_if_addrs()) == ["lo"])
    total()  # now both have printed
    if os.environ["RANK"] == "1":
        psutil.Process().kill()
    total()  # under MXNet's dist_sync, this never returns


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    def name_it(name):
        (tmp_path / name).mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / name))

    return name_it


def test_each_engine_sums_despite_a_proxy_and_reports_a_killed_worker(
    d2l, track, capsys, site, monkeypatch, temporary_folder
):
    temporary_folder("my temp %20 é")
    monkeypatch.delenv("no_proxy")
    for name in ("https_proxy", "http_proxy", "grpc_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, site.url)  # a server that is no proxy
    with pytest.raises(d2l.WorkerError, match=f"^worker 1 {KILLED}"):
        d2l.launch(killed_in_the_second_round, track=track)
    assert capsys.readouterr().out == "".join(f"worker {i}: 2.0 True\n" for i in (0, 1))


def is_reached_from_outside(folder):
    """Listen on every interface, as TensorFlow does, while the test tries to connect."""
    with socket.create_server(("", 0)) as server:
        Path(folder, "port.part").write_text(str(server.getsockname()[1]))
        Path(folder, "port.part").rename(Path(folder, "port"))
        return wait_until(Path(folder, "tried").exists)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has network namespaces")
@pytest.mark.parametrize("opened", ["", "1"])
def test_tensorflows_ports_are_closed_unless_opened(monkeypatch, tmp_path, opened):
    monkeypatch.setenv("D2L_LOCAL_OPEN_PORTS", opened)

    def knock():
        wait_until((tmp_path / "port").exists)
        with socket.socket() as caller:
            answers.append(caller.connect_ex(("127.0.0.1", int((tmp_path / "port").read_text()))))
        (tmp_path / "tried").touch()

    answers = []
    threading.Thread(target=knock).start()
    assert launch(is_reached_from_outside, 1, engine="tensorflow", folder=str(tmp_path)) == [True]
    assert (answers == [0]) == bool(opened)


def test_without_a_private_network_the_choice_is_the_readers(monkeypatch, tmp_path):
    monkeypatch.setattr(network.sys, "platform", "darwin")
    with pytest.raises(OSError, match="D2L_LOCAL_OPEN_PORTS"):
        network.enter(tmp_path / "note", True, 0)


def sums(track):
    return join_and_sum(track)()


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.usefixtures("warm")
def test_a_temporary_folder_whose_name_would_end_a_url(d2l, track, temporary_folder):
    temporary_folder("a#b")
    assert d2l.launch(sums, track=track) == [2, 2]


def limits():
    return {os.environ[f"{name}_THREADS"] for name in ("VECLIB_MAXIMUM", "MKL_NUM", "OMP_NUM")}


def test_every_library_of_arithmetic_is_told_its_threads():
    assert launch(limits, 1, threads=3) == [{"3"}]


def test_workers_share_only_the_cores_that_are_allowed(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")  # which joblib takes as it takes a quota
    assert launch(limits, 2) == [{"1"}] * 2


def grumbles():
    np.float32(1) / np.float32(0)
    print("nearly out of disk", file=sys.stderr)
    os.write(2, b"an engine's log\n")
    return 1


def test_what_successful_workers_warn_of_is_passed_on(capsys):
    with pytest.warns(RuntimeWarning, match="^worker 0 and worker 1: divide by zero") as caught:
        assert launch(grumbles) == [1, 1]
    assert len(caught) == 1
    assert capsys.readouterr().err == "".join(f"worker {i}: nearly out of disk\n" for i in (0, 1))


def one_never_comes(track):
    total = join_and_sum(track)
    if os.environ["RANK"] == "1":
        raise ValueError("a bad batch")
    total()


@pytest.mark.parametrize("track", ["mxnet"])
@pytest.mark.usefixtures("warm")
def test_a_workers_error_does_not_leave_several_servers_hanging(d2l, track, monkeypatch):
    monkeypatch.setenv("DMLC_NUM_SERVER", "2")
    with pytest.raises(d2l.WorkerError, match=r"^worker 1 raised ValueError: a bad batch"):
        d2l.launch(one_never_comes, track=track)


def with_two_servers():
    total = join_and_sum("mxnet")
    team = psutil.Process().parent().children()
    servers = [p for p in team if p.environ().get("DMLC_ROLE") == "server"]
    print(total(), len(servers))
    total()
    if os.environ["RANK"] == "1":
        servers[0].kill()
    while True:
        total()


@pytest.mark.parametrize("track", ["mxnet"])
def test_a_death_among_several_servers(d2l, monkeypatch, capsys):
    monkeypatch.setenv("DMLC_NUM_SERVER", "2")
    with pytest.raises(d2l.WorkerError, match=r"^server \d was killed by SIGKILL"):
        d2l.launch(with_two_servers)
    assert capsys.readouterr().out == "worker 0: 2.0 2\nworker 1: 2.0 2\n"


@pytest.mark.parametrize("count", ["0", "two", "1.5", "-1"])
def test_a_bad_number_of_servers_is_named(count, monkeypatch):
    monkeypatch.setenv("DMLC_NUM_SERVER", count)
    with pytest.raises(ValueError, match=f"DMLC_NUM_SERVER.*not '{count}'"):
        launch(parses, engine="mxnet")


def killed_between_gathers(track):
    """Each worker holds a shard, which the other is waiting for when worker 1 dies."""
    rank = int(os.environ["RANK"])
    if track == "pytorch":
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        join_and_sum(track)
        layer = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        gather = layer.weight.full_tensor
    else:
        import tensorflow as tf
        from tensorflow.experimental import dtensor

        addresses = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]
        os.environ.update(DTENSOR_JOBS=",".join(addresses), DTENSOR_CLIENT_ID=f"{rank}")
        os.environ.update(DTENSOR_JOB_NAME="worker")
        dtensor.initialize_accelerator_system("CPU")
        mesh = dtensor.create_distributed_mesh([("w", 2)], device_type="CPU")
        shard = dtensor.pack([tf.ones(1)], dtensor.Layout(["w"], mesh))
        gather = partial(dtensor.relayout, shard, dtensor.Layout.replicated(mesh, 1))
    gather()
    if rank == 1:
        psutil.Process().kill()
    while True:
        gather()


@pytest.mark.parametrize("track", ["pytorch", "tensorflow"])
@pytest.mark.usefixtures("warm")
def test_a_worker_killed_while_it_holds_a_shard(d2l, track):
    with pytest.raises(d2l.WorkerError, match=f"^worker 1 {KILLED}"):
        d2l.launch(killed_between_gathers, track=track)
