"""Tells the library what PyTorch's allocator holds in each step, and when it runs out.

The driver sees only the large blocks that PyTorch caches, so a leak or a peak shows late there, or not at all. We only
read the allocator's counters. None is reset, and nothing here starts CUDA.
"""

from __future__ import annotations

import os
from time import perf_counter_ns

import torch

from ... import _abi
from ..._patching import Integration
from .growth import Search

# A reading waits until this many times its own cost has passed, so steps of a few milliseconds share one.
READING_SPACING = 400
# The first readings are cold, so they do not yet say what one costs.
UNSPACED_READINGS = 3
DEVICES_INTERVAL_NS = 1_000_000_000

# This has each device and its figures. It is empty if the last reading was too recent.
Reading = list[tuple[int, int, int, int]]


class _Reader:
    def __init__(self) -> None:
        self._due_ns = 0
        self._readings = 0
        # This is the least that a reading has taken, since any one of them may be interrupted.
        self._cost_ns = DEVICES_INTERVAL_NS
        self._devices: list[int] = []
        self._devices_due_ns = 0
        self.search: Search | None = None

    def read(self) -> Reading:
        began = perf_counter_ns()
        if began < self._due_ns:
            return []
        if began >= self._devices_due_ns:
            self._devices = [
                each for each in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(each)
            ]
            self._devices_due_ns = began + DEVICES_INTERVAL_NS
            began = perf_counter_ns()
        reading = [(device, *_figures(device)) for device in self._devices]
        self._cost_ns = min(self._cost_ns, (perf_counter_ns() - began) // max(len(self._devices), 1))
        self._readings += 1
        if self._readings > UNSPACED_READINGS:
            self._due_ns = began + self._cost_ns * len(self._devices) * READING_SPACING
        return reading

    def end_step(self, api: _abi.Api, reading: Reading | None) -> None:
        if self.search:
            self._go_on_searching(api, self.search)
        wishes = [api.step_memory(*figures) for figures in (self.read() if reading is None else reading)]
        if any(wishes) and not self.search:
            self.search = Search(api)

    def _go_on_searching(self, api: _abi.Api, search: Search) -> None:
        began, is_over = perf_counter_ns(), True
        try:
            is_over = search.end_step(sum(_figures(device)[0] for device in self._devices))
        finally:
            if is_over:
                self.stop()
        api.searching_for_growth(perf_counter_ns() - began)

    def stop(self) -> None:
        search, self.search = self.search, None
        if search:
            search.stop()


def _figures(device: int) -> tuple[int, int, int]:
    """Returns the bytes that are allocated and reserved, and the most that were allocated."""
    # `torch.cuda.memory_stats` and its like would flatten these hundred figures in Python, at several times the cost.
    figures = torch._C._cuda_memoryStats(device)
    allocated = figures["allocated_bytes"]["all"]
    return allocated["current"], figures["reserved_bytes"]["all"]["current"], allocated["peak"]


_READER = _Reader()
# If the allocator fails us, steps and phases go on without it.
_INTEGRATION = Integration("training memory", "torch", "steps will lack PyTorch's memory figures")
_guarded_read, _guarded_end_step = _INTEGRATION.guard(_READER.read), _INTEGRATION.guard(_READER.end_step)
# This is true once the program has started CUDA, with an allocator that keeps figures.
_has_figures = False


def after_update() -> Reading:
    """Takes the step's reading now, while the GPU has work queued. At the step's end it often has none."""
    return (_has_figures and _guarded_read()) or []


def end_step(api: _abi.Api, reading: Reading | None) -> None:
    """Must be called just before the library is told that the step has ended. With no `reading`, one is taken."""
    if _has_figures:
        _guarded_end_step(api, reading)


def follow(training: Integration) -> None:
    training.when_off(_READER.stop)
    _INTEGRATION.when_off(_READER.stop)
    os.register_at_fork(after_in_child=_forget_cuda)
    # PyTorch makes this call when the program starts CUDA, or now if it has.
    torch.cuda._lazy_call(_INTEGRATION.guard(_cuda_has_started))


def _cuda_has_started() -> None:
    global _has_figures
    # An allocator that the program plugged in has no figures, and only PyTorch's native one takes an observer.
    backend = torch.cuda.get_allocator_backend()
    _has_figures = backend in ("native", "cudaMallocAsync")
    if backend == "native":
        torch._C._cuda_attach_out_of_memory_observer(_INTEGRATION.guard(_ran_out))


def _ran_out(device: int, asked: int, *_: int) -> None:
    if api := _abi.api():
        api.out_of_memory(device, *_figures(device), asked)


def _forget_cuda() -> None:
    """A forked child cannot use its parent's CUDA, and must not run on with the parent's profile function."""
    global _has_figures
    _has_figures = False
    if _READER.search:
        _READER.search.stop_profiling()
