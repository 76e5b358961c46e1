"""The environment variables by which each framework's processes find each other on loopback."""

import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from d2l_local.frameworks import TRACKS

HOST = "127.0.0.1"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

Variables = dict[str, str]


def roles(engine: str | None, workers: int, folder: Path) -> dict[str, Variables]:
    """The variables of each process by its name: the workers, then any that only serve them."""
    if engine is not None and engine not in TRACKS:
        raise ValueError(f"engine must be one of {list(TRACKS)} or None, not {engine!r}")
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], f"{workers}")
    team = {
        f"worker {rank}": {"RANK": f"{rank}", "LOCAL_RANK": f"{rank}"} | sizes
        for rank in range(workers)
    }
    if engine == "pytorch":
        # A file as the meeting place: the usual TCP store listens on every interface.
        store = folder / "store"  # PyTorch undoes percent-encoding only on Windows
        shared = {"INIT_METHOD": store.as_uri() if sys.platform == "win32" else f"file://{store}"}
        shared |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _loopback())
        team = {name: own | shared for name, own in team.items()}
    elif engine == "tensorflow":
        cluster = {"worker": [f"{HOST}:{port}" for port in _free_ports(workers)]}
        # gRPC would send even loopback's traffic to a proxy, except for these hosts.
        not_proxied = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
        for rank, own in enumerate(team.values()):
            task = {"type": "worker", "index": rank}
            own["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
            own["no_grpc_proxy"] = f"{HOST},{not_proxied}".strip(",")
            if os.environ.get("D2L_LOCAL_OPEN_PORTS") != "1":  # it listens on every interface
                own["D2L_LOCAL_NETWORK"] = str(folder / "network")
    elif engine == "mxnet":
        asked = os.environ.get("DMLC_NUM_SERVER", "").strip() or "1"
        if not asked.isdecimal() or (servers := int(asked)) < 1:
            raise ValueError(f"DMLC_NUM_SERVER must be a whole number, at least 1, not {asked!r}")
        shared = {"DMLC_PS_ROOT_URI": HOST, "DMLC_PS_ROOT_PORT": f"{_free_ports(1)[0]}"}
        shared |= {"DMLC_NODE_HOST": HOST, "DMLC_INTERFACE": LOOPBACK}
        shared |= {"DMLC_NUM_WORKER": f"{workers}", "DMLC_NUM_SERVER": f"{servers}"}
        team = {name: own | shared | {"DMLC_ROLE": "worker"} for name, own in team.items()}
        team["the scheduler"] = shared | {"DMLC_ROLE": "scheduler"}
        for i in range(servers):
            team["the server" if servers == 1 else f"server {i}"] = shared | {"DMLC_ROLE": "server"}
    return team


def _loopback() -> str:
    """The interface's name. On Windows, it can depend on the system's language."""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    found = (name for name, own in interfaces if HOST in [each.address for each in own])
    return next(found, LOOPBACK)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:  # all held at once, so that they differ
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]
