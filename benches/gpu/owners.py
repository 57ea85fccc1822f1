"""Tells our cost from CUPTI's, by sampling the launching thread's stack to see whose code it runs."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

PROGRAM, DRIVER, CUPTI, ASKED, CLIENT = OWNERS = ("program", "driver", "CUPTI", "client's requests", "client")
HOOKS = "hooks"
# A library is known by how its name starts. Our command is also our library.
LIBRARIES = {
    "libcupti_otel_hooks": HOOKS,
    "cupti-otel": CLIENT,
    "libcupti_otel": CLIENT,
    "null_client": CLIENT,
    "libcupti": CUPTI,
    "libcuda.": DRIVER,
}
DEPTH = 24
MAX_SAMPLES = 1 << 12
# The period is prime, so that it keeps step with no workload.
PERIOD_NANOS = 499_979


def owner(libraries: Sequence[str]) -> str:
    """Returns a stack's owner from those of its frames, innermost first. Each owner pays for the libc that it calls."""
    known = [library for library in libraries if library != PROGRAM]
    if HOOKS in known:
        # The program's own calls pass through the client here, so the client's requests cannot be told from them.
        return CLIENT if known[0] in (CLIENT, HOOKS) else CUPTI if CUPTI in known else DRIVER
    if CLIENT in known:
        return CLIENT if known[0] == CLIENT else ASKED
    return CUPTI if CUPTI in known else DRIVER if known else PROGRAM


class Profile:
    def __init__(self) -> None:
        self.sampler = ctypes.CDLL(os.environ["BENCH_STACK_SAMPLER"])
        self.buffer = (ctypes.c_uint64 * (MAX_SAMPLES * DEPTH))()
        self.addresses: list[int] = []

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        if self.sampler.start_sampling(self.buffer, MAX_SAMPLES, DEPTH, ctypes.c_long(PERIOD_NANOS)):
            raise OSError("the stack sampler has no timer")
        try:
            yield
        finally:
            self.addresses += self.buffer[: self.sampler.stop_sampling() * DEPTH]

    def take(self) -> dict[str, Counter[str]]:
        """Returns the samples by owner, and the client's own by their offset in its library, for `addr2line`."""
        starts, libraries, bases = [], [], dict[str, int]()
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, name = int(line.partition("-")[0], 16), line.rpartition("/")[2]
            starts.append(start)
            libraries.append(next((it for prefix, it in LIBRARIES.items() if name.startswith(prefix)), PROGRAM))
            bases.setdefault(libraries[-1], start)
        owners, offsets = Counter[str](), Counter[str]()
        for at in range(0, len(self.addresses), DEPTH):
            stack = list(filter(None, self.addresses[at : at + DEPTH]))
            frames = [libraries[bisect.bisect_right(starts, address) - 1] for address in stack]
            owners[owner(frames)] += 1
            if CLIENT in frames:
                offsets[hex(stack[frames.index(CLIENT)] - bases[CLIENT])] += 1
        self.addresses.clear()
        return {"owners": owners, "offsets": offsets}
