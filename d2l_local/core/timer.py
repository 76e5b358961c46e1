"""The stopwatch. Chapter 01 shows this class as it stands here."""

import itertools
import time
from typing import Self


class Timer:
    """A stopwatch that keeps every lap, in seconds. It starts when it is made."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.start()

    def wait(self) -> None:
        """Return once queued work is done. A framework's subclass fills this in."""

    def start(self) -> None:
        self.wait()  # earlier work does not belong to this lap
        self.tik = time.perf_counter()

    def stop(self) -> float:
        self.wait()  # this lap's work does
        self.times.append(time.perf_counter() - self.tik)
        return self.times[-1]

    def sum(self) -> float:
        return sum(self.times)

    def avg(self) -> float:
        if not self.times:
            raise ValueError("the timer has no laps yet: call stop() first")
        return self.sum() / len(self.times)

    def cumsum(self) -> list[float]:
        return list(itertools.accumulate(self.times))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
