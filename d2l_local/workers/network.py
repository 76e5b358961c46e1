"""Give workers a network of their own, with nothing in it but loopback. Only Linux can."""

import ctypes
import os
import socket
import struct
import sys
import time
from pathlib import Path

NEW_USER, NEW_NETWORK, SET_FLAGS, UP = 0x10000000, 0x40000000, 0x8914, 1  # from Linux's headers
REFUSAL = (
    "TensorFlow's workers would accept connections from other machines, with no password, and "
    "this system gives them no private network. On a network that you trust, or behind a firewall, "
    "set os.environ['D2L_LOCAL_OPEN_PORTS'] = '1'. If they need not talk, pass engine=None."
)


def enter(note: Path, first: bool, deadline: float) -> None:
    """The first worker makes the network, and notes its process id. The rest join that process."""
    if sys.platform != "linux":
        raise OSError(REFUSAL)
    import fcntl

    system, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if not first:
        while not note.is_symlink() and time.time() < deadline:
            time.sleep(0.01)
        for kind in ("user", "net"):
            if not (note / kind).samefile(f"/proc/self/ns/{kind}"):
                with (note / kind).open() as space:
                    if system.setns(space.fileno(), 0):
                        raise OSError(REFUSAL)
        return
    try:
        if system.unshare(NEW_NETWORK):  # only root may, so become the owner of a new user space
            if system.unshare(NEW_USER | NEW_NETWORK):
                raise OSError("unshare failed")
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as handle:
            fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    except OSError:
        raise OSError(REFUSAL) from None
    note.symlink_to(f"/proc/{os.getpid()}/ns")
