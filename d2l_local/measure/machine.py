"""What the operating system says about this machine, and about this process."""

import platform
import re
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
MACOS_CACHES = {"L1": "hw.l1dcachesize", "L2": "hw.l2cachesize", "L3": "hw.l3cachesize"}


def describe_machine(*, about: Any = lambda: ("none", [])) -> dict[str, object]:
    """The hardware and the versions, to report beside a timing. It names no user, host or path."""
    import psutil

    framework, gpus = about()
    return {
        "processor": processor(),
        "logical cores": psutil.cpu_count(),
        "memory (GB)": round(psutil.virtual_memory().total / 1e9),
        "GPUs": ", ".join(gpus) or "none",
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "framework": framework,
    }


def processor() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            return subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()


def cache_sizes() -> dict[str, int]:
    """Bytes in each data cache that one core can use, such as {"L1": 32768, "L2": ...}.

    Empty where the system does not report them (Windows, and some virtual machines).
    """
    try:
        sizes = _macos_caches() if sys.platform == "darwin" else _linux_caches()
    except (OSError, ValueError):
        return {}
    return {level: size for level, size in sorted(sizes.items()) if size > 0}


def _linux_caches() -> dict[str, int]:
    sizes = {}
    for cache in LINUX_CACHES.glob("index*"):
        kind, level, size = ((cache / f).read_text().strip() for f in ("type", "level", "size"))
        if kind != "Instruction":
            sizes[f"L{level}"] = int(size.removesuffix("K")) * 1024
    return sizes


def _macos_caches() -> dict[str, int]:
    def ask(key: str) -> int:
        return int(subprocess.run(["sysctl", "-n", key], capture_output=True).stdout or 0)

    # On Apple silicon the plain keys describe the efficiency cores. Level 0 is the fast ones.
    fast = {level: ask(key.replace("hw.", "hw.perflevel0.")) for level, key in MACOS_CACHES.items()}
    return fast if any(fast.values()) else {level: ask(key) for level, key in MACOS_CACHES.items()}


# Where Linux's `struct tcp_info` keeps the bytes that wait, were sent, and were sent again.
TCP_INFO = struct.Struct("144xI52xQQ")


def bytes_sent() -> float:
    """All that this process has written to the TCP connections that it has open.

    Call it twice, and subtract. It is NaN on any system but Linux.
    """
    import psutil

    if sys.platform != "linux":
        return float("nan")
    total, process = 0, psutil.Process()
    connections = getattr(process, "net_connections", None) or process.connections  # psutil 5.9
    for each in connections("tcp"):  # one may have just closed
        with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
            if len(info) < TCP_INFO.size:  # a kernel from before 2018
                return float("nan")
            waiting, sent, repeated = TCP_INFO.unpack(info)
            total += waiting + sent - repeated
    return total


def peak_memory(fn: Callable[[], Any]) -> int:
    """The most resident memory of this process while `fn()` runs, in bytes.

    It looks once a millisecond, so it can miss a briefer peak. A GPU's memory is not included.
    """
    import psutil

    process, done = psutil.Process(), Event()

    def watch() -> int:
        peak: int = process.memory_info().rss
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)
        return max(peak, int(process.memory_info().rss))

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            fn()
        finally:
            done.set()
    return peak.result()
