"""Cuts work that cannot return halfway into steps, so that its turns can be short."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class Relay:
    """Repeats `work` on a thread of its own, which runs only during a `step`, and on the caller's cores."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.starts: SimpleQueue[set[int]] = SimpleQueue()
        self.ends: SimpleQueue[Exception | None] = SimpleQueue()
        self.cores = os.sched_getaffinity(0)
        threading.Thread(target=self.repeat, args=[work], daemon=True).start()

    def step(self) -> None:
        """Returns when the work next calls `pause`."""
        self.starts.put(os.sched_getaffinity(0))
        if error := self.ends.get():
            raise error

    def pause(self) -> None:
        self.ends.put(None)
        self.await_step()

    def await_step(self) -> None:
        if (cores := self.starts.get()) != self.cores:
            os.sched_setaffinity(0, cores)
            self.cores = cores

    def repeat(self, work: Callable[[], object]) -> None:
        self.await_step()
        try:
            while True:
                work()
        except Exception as error:
            self.ends.put(error)
