"""Which systems the course can be set up on at all."""

import platform
import sys


def macos_version() -> int | None:
    release = platform.mac_ver()[0] if sys.platform == "darwin" else ""
    return int(release.split(".")[0]) if release else None


def why_nothing_fits() -> str | None:
    """What to do, if the libraries that every track needs have no builds for this system."""
    if sys.version_info[:2] >= (3, 15):
        return "Use Python 3.11 to 3.14, as in `make setup PYTHON=python3.12`"
    if sys.maxsize < 2**32:
        return "Use a 64-bit Python"
    if sys.platform == "win32" and platform.machine() == "ARM64" and "AMD64" not in sys.version:
        return "On Arm Windows, use the x64 Python, which Windows emulates, or use WSL"
    if (macos_version() or 12) < 12:
        return "It needs macOS 12 or later"
    if sys.platform == "linux":
        library, release = platform.libc_ver()
        if library != "glibc" or tuple(map(int, release.split(".")[:2])) < (2, 28):
            return "It needs a Linux with glibc 2.28 or later, such as Ubuntu 20.04"
    return None
