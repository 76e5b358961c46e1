"""What the operating system counts for a process: bytes sent, and resident memory."""

import math
import mmap
import socket
import sys
import threading
import time

from d2l_local.measure.machine import bytes_sent, peak_memory

import pytest


@pytest.mark.parametrize("size", [1, 1000, 5_000_000])
def test_bytes_are_counted_once_and_only_at_the_sender(size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        with sender, server.accept()[0] as receiver, receiver.makefile("rb") as stream:
            before = bytes_sent()
            reader = threading.Thread(target=stream.read, args=(size,))
            reader.start()
            sender.sendall(bytes(size))
            reader.join()
            counted = bytes_sent() - before
    assert counted == size if sys.platform == "linux" else math.isnan(counted)


def test_another_system_gives_no_number(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert math.isnan(bytes_sent())


def test_a_peak_is_seen_after_its_memory_has_gone():
    def borrow():
        with mmap.mmap(-1, 200_000_000) as memory:
            memory[:: mmap.PAGESIZE] = b"x" * math.ceil(len(memory) / mmap.PAGESIZE)
            time.sleep(0.5)

    peak = peak_memory(borrow)
    assert peak - peak_memory(lambda: None) == pytest.approx(200e6, rel=0.1)


def test_an_error_comes_through_and_the_watcher_ends():
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        peak_memory(lambda: 1 / 0)
    assert threading.active_count() == threads
