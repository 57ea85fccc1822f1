"""Each thread's slot: the record that the library reads at every CUDA call.

The truth is in two context variables, OpenTelemetry's and the step's. The slot is a copy, written when one of them
changes and when the thread switches to another `contextvars.Context`. An inference engine's step belongs to its thread,
and is kept in the slot itself, which costs each step much less.

C code can enter a context unseen, and will then leave it unseen too. A value published in between would stay behind as
a wrong parent. So a value is published only if it also holds in the last context that we saw the thread enter.
"""

from __future__ import annotations

import sys
from _thread import _local
from contextvars import ContextVar

from . import _abi, _spans
from ._abi import NO_STEP, STEP
from ._spans import ABSENT, NO_CONTEXT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    class Entered(Protocol):
        def get(self, variable: ContextVar[Any], default: Any, /) -> Any: ...


CURRENT_STEP = ContextVar("cupti_otel.step", default=NO_STEP)
THREAD = _local()
# These are called on a thread when it gets its slot.
ON_EACH_THREAD: list[Callable[[Slot], None]] = []


class Slot:
    __slots__ = ("engine_step", "entered", "joined_late", "memory", "step_around_engine", "step_in_memory")

    # Until a step is used, a switch writes only the span.
    steps_are_used = False

    def __init__(self, api: _abi.Api) -> None:
        self.memory, self.step_in_memory = api.thread_context()
        # This is the id of the engine's step that the thread is in, or 0.
        self.engine_step = 0
        # The program's own step at that time. One that it starts later is inside the engine's, and takes its place.
        self.step_around_engine = NO_STEP
        # The last context that we saw the thread enter. None is the thread's own context.
        self.entered: Entered | None = None
        # A slot that is made inside a task's step will not see that step end, so its content cannot be trusted later.
        running_loop = getattr(sys.modules.get("asyncio.events"), "_get_running_loop", None)
        self.joined_late = bool(running_loop and running_loop())

    def enter(self, context: Entered) -> None:
        self.entered = context
        current, step = context.get(_spans.variable, NO_CONTEXT), context.get(CURRENT_STEP, NO_STEP)
        if self.engine_step and step is self.step_around_engine:
            step = STEP.pack(self.engine_step)
        try:
            self.memory.raw = current.get(_spans.span_key, ABSENT)._cupti_otel + step
        except Exception:
            self.memory.raw = _spans.of_request(current) + step

    def return_to(self, entered: Entered | None) -> None:
        self.entered = entered
        current, step = _spans.variable.get(NO_CONTEXT), CURRENT_STEP.get()
        if entered is not None:
            if entered.get(_spans.variable, NO_CONTEXT) is not current:
                current = NO_CONTEXT
            if entered.get(CURRENT_STEP, NO_STEP) is not step:
                step = NO_STEP
        if self.engine_step and step is self.step_around_engine:
            step = STEP.pack(self.engine_step)
        try:
            self.memory.raw = current.get(_spans.span_key, ABSENT)._cupti_otel + step
        except Exception:
            self.memory.raw = _spans.of_request(current) + step

    def refresh(self) -> None:
        self.return_to(self.entered)


def own_slot() -> Slot:
    """The calling thread's slot. Hot paths try `THREAD.slot` themselves, to save this call."""
    try:
        slot: Slot = THREAD.slot
    except AttributeError:
        api = _abi.api()
        assert api, "nothing is followed without the library"
        slot = THREAD.slot = Slot(api)
        for prepare in ON_EACH_THREAD:
            prepare(slot)
    return slot
