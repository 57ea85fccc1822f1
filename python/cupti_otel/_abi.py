"""Calls the injected library through the C ABI of `include/cupti_otel.h`, so that this package needs no compiling."""

from __future__ import annotations

import os
import struct

from . import _log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from ctypes import Array, c_char, c_uint32

    Items = bytes | None
    StartStep = Callable[[bytes, int, int, int, bytes, Items, Items, Items, Items, int], int]

# `cupti_otel_context` is 32 bytes, which we call a record: a span, then a step.
SPAN = struct.Struct(">16sQ?B2x")
STEP = struct.Struct("=I")
ATTRIBUTE = struct.Struct("@PNIPNqd")
NO_SPAN = bytes(SPAN.size)
NO_STEP = bytes(STEP.size)
EMPTY = NO_SPAN + NO_STEP


class Api:
    """The functions of `cupti_otel_api`."""

    def __init__(self, path: str) -> None:
        from ctypes import (
            CDLL,
            CFUNCTYPE,
            POINTER,
            PYFUNCTYPE,
            c_char,
            c_char_p,
            c_int,
            c_int64,
            c_size_t,
            c_uint32,
            c_uint64,
        )
        from operator import itemgetter

        get_table = CDLL(path).cupti_otel_get_api
        get_table.restype = POINTER(c_size_t)
        table = get_table()
        if table[0] < 28 * struct.calcsize("P"):
            raise OSError(f"{path} is older than this module")
        # Only calls that wait give up the GIL: getting it back can take milliseconds.
        waits, quick = CFUNCTYPE, PYFUNCTYPE
        self._record, self._step = c_char * len(EMPTY), c_uint32
        self._thread_context = quick(c_size_t)(table[1])
        self.set_collecting: Callable[[int], None] = waits(None, c_int)(table[2])
        self.flush: Callable[[int], int] = waits(c_int, c_uint32)(table[3])
        self.end_step: Callable[[int], None] = quick(None, c_uint32)(table[5])
        self.end_request: Callable[[bytes], None] = quick(None, c_char_p)(table[6])
        self.backward: Callable[[int], None] = quick(None, c_int)(table[7])
        self.name_thread: Callable[[bytes, int], None] = quick(None, c_char_p, c_size_t)(table[8])
        self.name_service: Callable[[bytes, int], None] = quick(None, c_char_p, c_size_t)(table[9])
        self.share_cupti: Callable[[], None] = waits(None)(table[10])
        self.python_patches: Callable[[], int] = waits(c_int)(table[11])
        # These two turn the arguments of a callback in `gc.callbacks` into integers, and run no Python code to do so.
        phase = type("Phase", (), {"from_param": "start".__eq__})
        info = type("Info", (), {"from_param": itemgetter("generation")})
        self.garbage_collection: Callable[[str, dict[str, int]], None] = quick(None, phase, info)(table[12])
        start_step = quick(c_uint32, c_char_p, c_size_t, c_int64, c_size_t, *[c_char_p] * 5, c_size_t)
        self.start_described_step: StartStep = start_step(table[13])
        # This is the same function for arguments that have their C types already, which halves the cost of a call.
        self.start_converted_step: Callable[..., int] = quick(c_uint32)(table[13])
        self.start_training_step: Callable[[], None] = quick(None)(table[14])
        self.name_training_step: Callable[[bytes, int, int], None] = quick(None, c_char_p, c_size_t, c_int64)(table[15])
        self.end_training_step: Callable[[], None] = quick(None)(table[16])
        self.set_phase: Callable[[int], None] = quick(None, c_int)(table[17])
        define_layer = quick(c_uint32, c_char_p, c_size_t, c_char_p, c_size_t, c_uint32)
        self.define_layer: Callable[[bytes, int, bytes, int, int], int] = define_layer(table[18])
        self.set_layer: Callable[[int], None] = quick(None, c_uint32)(table[19])
        self.record_layers: Callable[[int], int] = quick(c_int, c_uint64)(table[20])
        self.integration_is_on: Callable[[bytes, int], int] = waits(c_int, c_char_p, c_size_t)(table[21])
        self.shut_down: Callable[[], None] = waits(None)(table[22])
        figures = (c_uint32, c_uint64, c_uint64, c_uint64)
        self.step_memory: Callable[[int, int, int, int], int] = quick(c_int, *figures)(table[23])
        self.out_of_memory: Callable[[int, int, int, int, int], None] = quick(None, *figures, c_uint64)(table[24])
        self.searching_for_growth: Callable[[int], None] = quick(None, c_uint64)(table[25])
        found_growth = quick(None, c_char_p, c_uint32, c_char_p, c_uint32)
        self.found_growth: Callable[[bytes | None, int, bytes | None, int], None] = found_growth(table[26])
        self.is_own_code: Callable[[bytes], int] = quick(c_int, c_char_p)(table[27])

    def thread_context(self) -> tuple[Array[c_char], c_uint32]:
        """Gives the calling thread's record, and the step within it."""
        address = self._thread_context()
        return self._record.from_address(address), self._step.from_address(address + SPAN.size)


def _library_path() -> str | None:
    path = os.environ.get("CUDA_INJECTION64_PATH", "")
    name = os.path.basename(path)
    # Another tool's library is not ours to load.
    return path if "cupti_otel" in name or "cupti-otel" in name else None


LIBRARY = _library_path()
_api: Api | None = None
_failed = False
_hooks: list[Callable[[Api], None]] = []


def api() -> Api | None:
    """Loads the injected library at the first call. Threads that race to do so get the same one."""
    global _api, _failed
    if _api is None and LIBRARY and not _failed:
        try:
            _api = Api(LIBRARY)
            _call_hooks(_api)
        except Exception as error:
            _failed = True
            _log.warn("GPU work will not be under Python's spans", error)
    return _api


def after_loading(hook: Callable[[Api], None]) -> None:
    """Calls `hook` once the library is loaded, which may be now. The library calls `api` itself when CUDA starts."""
    _hooks.append(hook)
    if _api is not None:
        _call_hooks(_api)


def _call_hooks(loaded: Api) -> None:
    while True:
        try:
            # Of the threads that race here, only one gets each hook.
            hook = _hooks.pop()
        except IndexError:
            return
        hook(loaded)
