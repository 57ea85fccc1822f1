"""Workloads for the stand-in CUDA. BENCH_FAULT makes the process die or hang once it is taking turns."""

import contextlib
import ctypes
import functools
import itertools
import os
import time

on_one_thread = contextlib.nullcontext
token_starts = []
steps = itertools.count()


@functools.cache
def cuda():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_kernel.restype = ctypes.c_void_p
    assert library.cuInit(0) == 0
    return library


def synchronize():
    assert cuda().cudaDeviceSynchronize() == 0


def eager():
    kernels = [ctypes.c_void_p(cuda().stand_in_kernel(name, ctypes.c_uint64(500_000))) for name in (b"add", b"mul")]

    def step():
        if next(steps) == 10 and (fault := os.environ.get("BENCH_FAULT")):
            os._exit(1) if fault == "die" else time.sleep(600)
        for kernel in kernels:
            assert cuda().stand_in_launch(kernel) == 0
        synchronize()
        time.sleep(float(os.environ.get("BENCH_PAUSE", "0.01")))

    return step


BUILDERS = {"eager": eager, "train": eager}
