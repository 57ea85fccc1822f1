"""Steps of a server that batches requests."""

from __future__ import annotations

import struct

from . import _abi, _log, _spans, _switches
from ._abi import ATTRIBUTE, NO_STEP, STEP
from ._slot import CURRENT_STEP, Slot, own_slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, SpanContext

    Request = Span | Context | SpanContext | None
    # A step that is open: the library, its id as a number and packed, and the step that was current before it.
    Handle = tuple[_abi.Api, int, bytes, bytes]

# These are the kinds of `cupti_otel_attribute`.
_TEXT, _INT, _DOUBLE, _BOOL = range(4)


class Step:
    """One step that serves many requests. What is launched inside the `with` block belongs to it.

    The step gets a span, linked to its requests. Each sampled request gets one `gpu steps` span, with its share of the
    GPU time of all its steps. A request that has no span is given as None, and still takes its share.

        with cupti_otel.step("decode", [request.span for request in batch]):
            logits = model(tokens)

    `weights`, `tokens` and `prefill` have one entry for each request. Shares go by `weights`, or else by `tokens`, or
    else are equal. `prefill` is true where the tokens are the prompt's, and false for a request that is decoding.
    `number` and `attributes` go on the step's span.

    Like a span, the step is in the current context: `asyncio.to_thread` carries it, and other tasks that run during an
    `await` are not in it. Where a `with` block does not fit, call `start()` in one place and `end()` in another.
    """

    def __init__(
        self,
        name: str,
        requests: Iterable[Request],
        weights: Iterable[float] | None = None,
        *,
        number: int | None = None,
        tokens: Iterable[int] | None = None,
        prefill: Iterable[bool] | None = None,
        attributes: Mapping[str, object] | None = None,
    ) -> None:
        self._name, self._requests, self._number, self._attributes = name, requests, number, attributes
        self._weights, self._tokens, self._prefill = weights, tokens, prefill
        self._open: list[Handle] = []

    def start(self) -> None:
        """Starts the step, and puts the current context in it."""
        api = _abi.api()
        if api and _switches.follow():
            try:
                step = self._start(api)
            except Exception as error:
                _log.warn("a step is left out", error)
                step = 0
            self._open.append(_enter(api, step))

    def end(self) -> None:
        """Ends the step. It does nothing if the step is not open."""
        if self._open:
            _leave(self._open.pop())

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.end()

    def _start(self, api: _abi.Api) -> int:
        records = [_spans.of_request(request) + NO_STEP for request in self._requests]
        if self._prefill is not None and self._tokens is None:
            raise ValueError("prefill needs tokens")
        name, count = self._name.encode(errors="replace"), len(records)
        # The attributes point into these, which must outlive the call.
        texts: list[bytes] = []
        attributes = [_attribute(key, value, texts) for key, value in (self._attributes or {}).items()]
        return api.start_described_step(
            name,
            len(name),
            -1 if self._number is None else int(self._number),
            count,
            b"".join(records),
            _array("weights", "d", self._weights, count),
            _array("tokens", "I", self._tokens, count),
            _array("prefill flags", "?", self._prefill, count),
            b"".join(attributes),
            len(attributes),
        )


step = Step


def request_finished(request: Request) -> None:
    """The request will be in no more steps, so its `gpu steps` span can be sent. Otherwise it is sent 10 s later."""
    if api := _abi.api():
        try:
            api.end_request(_spans.of_request(request) + NO_STEP)
        except Exception as error:
            _log.warn("a request's `gpu steps` span will be late", error)


def _leave(handle: Handle) -> None:
    api, step, own, outer = handle
    # A step may end in another context than it started in, as an abandoned generator's does.
    if CURRENT_STEP.get() == own:
        CURRENT_STEP.set(outer)
        own_slot().refresh()
    api.end_step(step)


def _enter(api: _abi.Api, step: int) -> Handle:
    # To assign to a class in each step would throw away Python's caches of its attributes.
    if not Slot.steps_are_used:
        Slot.steps_are_used = True
    own, outer = STEP.pack(step), CURRENT_STEP.get()
    CURRENT_STEP.set(own)
    slot = own_slot()
    slot.return_to(slot.entered)
    return api, step, own, outer


def _array(what: str, code: str, values: Iterable[object] | None, count: int) -> bytes | None:
    if values is None:
        return None
    values = list(values)
    if len(values) != count:
        raise ValueError(f"{len(values)} {what} for {count} requests")
    return struct.pack(f"={count}{code}", *values)


def _attribute(key: str, value: object, texts: list[bytes]) -> bytes:
    """Packs one `cupti_otel_attribute`. A value of any other type than OpenTelemetry's plain ones becomes text."""
    from ctypes import c_char_p, c_void_p, cast

    def place(text: str) -> tuple[int | None, int]:
        texts.append(text.encode(errors="replace"))
        return cast(c_char_p(texts[-1]), c_void_p).value, len(texts[-1])

    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return ATTRIBUTE.pack(*place(key), _BOOL if isinstance(value, bool) else _INT, 0, 0, value, 0)
    if isinstance(value, float):
        return ATTRIBUTE.pack(*place(key), _DOUBLE, 0, 0, 0, value)
    return ATTRIBUTE.pack(*place(key), _TEXT, *place(str(value)), 0, 0)
