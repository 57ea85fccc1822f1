"""What the integrations of inference engines share.

An engine runs many requests in each step, so no request's span is current when it launches a kernel. An integration
therefore notes each request's span as a record of 32 bytes, carries that to where the model runs, and opens a step
there with the records of its batch.
"""

from __future__ import annotations

import re
import sys
from array import array
from collections import Counter
from ctypes import c_int64, c_size_t
from typing import TYPE_CHECKING

from .. import _abi, _spans, _switches
from .._abi import EMPTY, NO_STEP, SPAN
from .._slot import CURRENT_STEP, Slot, own_slot

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from .._patching import Integration

# An engine that is about to kill its workers waits this long for them to send what is left and exit.
EXIT_SECONDS = 5.0
# Past this, the oldest request is forgotten, and its further steps count for no span.
MAX_REQUESTS = 65_536

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?")
_TRACE_ID = slice(16)


def record_of(span: object) -> bytes:
    """Takes a Span or a Context. Anything else gives the record of a request with no span."""
    return _spans.of_request(span) + NO_STEP


def record_of_headers(headers: Mapping[str, object] | None) -> bytes:
    """Reads a W3C `traceparent`. Any client can send one, so a malformed one only means that there is no span."""
    match = _TRACEPARENT.fullmatch(str(headers.get("traceparent")).strip()) if headers else None
    if match is None:
        return EMPTY
    trace_id, span_id, flags = match.groups()
    return SPAN.pack(bytes.fromhex(trace_id), int(span_id, 16), True, int(flags, 16)) + NO_STEP


def record_of_caller(headers: Mapping[str, object] | None = None) -> bytes:
    """Gives the span that a request's share goes under when the engine makes none: the nearest one in its trace."""
    trace = sys.modules.get("opentelemetry.trace")
    current, remote = record_of(trace and trace.get_current_span()), record_of_headers(headers)
    return current if remote == EMPTY or current[_TRACE_ID] == remote[_TRACE_ID] else remote


def pack(tokens: list[int]) -> bytes:
    """Takes the tokens that each request has in a step, and gives them as `OpenStep.start` takes them."""
    return array("I", tokens).tobytes()


class Requests:
    """The records of the requests that an engine is serving, by the engine's own ids.

    Several requests may share a span, as the prompts of one call do. The span is finished with the last of them.
    """

    def __init__(self) -> None:
        self.records: dict[str, bytes] = {}
        self._sharers: Counter[bytes] = Counter()

    def add(self, request: str, record: bytes) -> None:
        if record == EMPTY or request in self.records:
            return
        if len(self.records) >= MAX_REQUESTS:
            self.remove([next(iter(self.records))])
        self.records[request] = record
        self._sharers[record] += 1

    def remove(self, requests: Iterable[str]) -> list[bytes]:
        """Returns the records that no request has any more, for `finish`."""
        finished = []
        for request in requests:
            if record := self.records.pop(request, None):
                self._sharers[record] -= 1
                if not self._sharers[record]:
                    del self._sharers[record]
                    finished.append(record)
        return finished


def finish(records: Iterable[bytes]) -> None:
    """These spans will be in no more steps, so their `gpu steps` can be sent."""
    if api := _abi.api():
        for record in records:
            api.end_request(record)


class OpenStep:
    """The step that one thread of an engine is in. It is opened in one of the engine's calls and closed in another."""

    def __init__(self) -> None:
        self._api: _abi.Api | None = None
        # This is the slot of the thread that is in the step.
        self._slot: Slot | None = None
        self._step = 0
        # Most steps have the batch of the one before, so its arguments for the library are kept.
        self._batch: tuple[bytes, ...] = ()
        self._number = c_int64()
        self._arguments: tuple[object, ...] = ()
        # A hook sets this if the step goes on after the engine's call has returned.
        self.goes_on = False

    def start(self, records: bytes, tokens: bytes, prefill: bytes, number: int) -> None:
        """For each request, `tokens` has a `uint32_t`, and `prefill` a byte that is 1 if they are its prompt's."""
        if self._slot is not None:
            self.end()
        api = self._api = self._api or (_abi.api() if _switches.follow() else None)
        if api is None:
            return
        if (batch := (records, tokens, prefill)) != self._batch:
            self._arguments, self._batch = self._convert(*batch), batch
        self._number.value = number
        step = api.start_converted_step(*self._arguments)
        slot = self._slot = own_slot()
        self._step = slot.engine_step = slot.step_in_memory.value = step
        slot.step_around_engine = CURRENT_STEP.get()

    def _convert(self, records: bytes, tokens: bytes, prefill: bytes) -> tuple[object, ...]:
        count, name = len(prefill), b"prefill" if 1 in prefill else b"decode"
        if len(records) != count * len(EMPTY) or len(tokens) != count * 4:
            raise ValueError("a step's records, tokens and prefill flags do not match")
        members = (c_size_t(count), records, None, tokens, prefill)
        return name, c_size_t(len(name)), self._number, *members, None, c_size_t(0)

    def end(self, *_: object, **__: object) -> None:
        """Takes any arguments, so that it can be a hook."""
        slot, self._slot, self.goes_on = self._slot, None, False
        if slot is None or self._api is None:
            return
        if slot.engine_step == self._step:
            slot.engine_step = 0
            # Another thread's record may be gone.
            if slot is own_slot():
                slot.step_in_memory.value = 0
                if Slot.steps_are_used:
                    slot.refresh()
        self._api.end_step(self._step)

    def end_unless_it_goes_on(self, *_: object, **__: object) -> None:
        if not self.goes_on:
            self.end()


class WarmUp:
    """The NVTX range around an engine's start, which keeps its loading, compiling and capturing out of the findings.

    Both methods take any arguments, so that they can be hooks.
    """

    def __init__(self, integration: Integration) -> None:
        self._is_open = False
        integration.when_off(self.end)

    def start(self, *_: object, **__: object) -> None:
        torch = sys.modules.get("torch")
        # A build of PyTorch for other devices has no NVTX.
        if torch and torch.version.cuda and not self._is_open:
            torch.cuda.nvtx.range_push("warm-up")
            self._is_open = True

    def end(self, *_: object, **__: object) -> None:
        if self._is_open:
            self._is_open = False
            sys.modules["torch"].cuda.nvtx.range_pop()


def shut_down(*_: object, **__: object) -> None:
    """Sends all that is left and ends tracing, in a worker that is about to be killed or to call `_exit`."""
    if api := _abi.api():
        api.shut_down()
