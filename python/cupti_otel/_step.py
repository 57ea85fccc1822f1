"""Steps of a server that batches requests."""

from __future__ import annotations

from . import _abi, _log, _spans, _switches
from ._abi import MEMBER, NO_STEP, STEP
from ._slot import CURRENT_STEP, Slot, own_slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from contextlib import AbstractContextManager

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, SpanContext

    Request = Span | Context | SpanContext | None


def step(
    name: str, requests: Iterable[Request], weights: Iterable[float] | None = None
) -> AbstractContextManager[None, None]:
    """One step that serves many requests. What is launched inside the `with` block belongs to it.

    The step gets a span, linked to its requests. Each sampled request gets one `gpu steps` span, with its share of the
    GPU time of all its steps. Shares are equal, or by `weights`, such as numbers of tokens. A request that has no span
    is given as None, and still takes its share.

    Like a span, the step is in the current context: `asyncio.to_thread` carries it, and other tasks that run during an
    `await` are not in it.

        with cupti_otel.step("decode", [request.span for request in batch]):
            logits = model(tokens)
    """
    return _Step(name, requests, weights)


def request_finished(request: Request) -> None:
    """The request will be in no more steps, so its `gpu steps` span can be sent. Otherwise it is sent 10 s later."""
    if api := _abi.api():
        try:
            api.end_request(_spans.of_request(request) + NO_STEP)
        except Exception as error:
            _log.warn("a request's `gpu steps` span will be late", error)


class _Step:
    def __init__(self, name: str, requests: Iterable[Request], weights: Iterable[float] | None) -> None:
        self._name, self._requests, self._weights = name, requests, weights
        # For each `with` that is open: its step, and the one around it.
        self._open: list[tuple[int, bytes]] = []

    def __enter__(self) -> None:
        api = _abi.api()
        if api and _switches.follow():
            Slot.steps_are_used = True
            step = self._start(api)
            self._open.append((step, CURRENT_STEP.get()))
            CURRENT_STEP.set(STEP.pack(step))
            own_slot().refresh()

    def __exit__(self, *exception: object) -> None:
        api = _abi.api()
        if api and self._open:
            step, outer = self._open.pop()
            # An abandoned generator is closed in some other context.
            if CURRENT_STEP.get() == STEP.pack(step):
                CURRENT_STEP.set(outer)
                own_slot().refresh()
            api.end_step(step)

    def _start(self, api: _abi.Api) -> int:
        try:
            records = [_spans.of_request(request) + NO_STEP for request in self._requests]
            weights = [1.0] * len(records) if self._weights is None else list(self._weights)
            if len(weights) != len(records):
                raise ValueError(f"{len(weights)} weights for {len(records)} requests")
            name = self._name.encode(errors="replace")
            return api.start_step(name, len(name), b"".join(map(MEMBER.pack, records, weights)), len(records))
        except Exception as error:
            _log.warn("a step is left out", error)
            return 0
