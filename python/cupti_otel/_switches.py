"""Rewrites a thread's slot when it switches from one context to another."""

from __future__ import annotations

import sys
from contextvars import Context, copy_context

from . import _abi, _builtin_types, _log, _settings, _spans
from ._abi import NO_STEP
from ._imports import after_import
from ._slot import CURRENT_STEP, THREAD, Slot, own_slot
from ._spans import ABSENT, NO_CONTEXT
from ._tracebacks import hide_creator, hide_frame
from .integrations import greenlet, uvloop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_outcome: dict[str, object] = {}


def follow() -> bool:
    """Starts following switches, once. If this is false, nothing may be published: it would go stale.

    With `python_patches` off nothing is followed, and a step belongs to its thread.
    """
    if not _settings.patches_are_on():
        return True
    if not _outcome and _abi.api():
        # A lock could be copied by `fork` while it is held.
        mine = object()
        if _outcome.setdefault("starter", mine) is mine:
            _start()
    return bool(_outcome) and "failure" not in _outcome


def _start() -> None:
    try:
        _follow_context_run()
    except Exception as error:
        _outcome["failure"] = error
        _log.warn("GPU work will not be under Python's spans", error)
        return
    after_import("uvloop", uvloop.follow)
    after_import("greenlet", greenlet.follow)
    if sys.version_info >= (3, 12):
        after_import("_asyncio", _follow_eager_tasks)


def _follow_context_run() -> None:
    """`Context.run` is how asyncio runs every task and callback, as do `to_thread`, anyio, trio and 3.14's threads."""
    from functools import wraps

    original: Any = Context.run

    @wraps(original)
    def run(context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            slot = THREAD.slot
        except AttributeError:
            slot = own_slot()
            # Nothing has been published on this thread, so nothing is stale.
            slot.joined_late = False
        outer, memory = slot.entered, slot.memory
        before = memory.raw
        try:
            try:
                # This is `Slot.enter`, written out to save the call.
                slot.entered = context
                span = context.get(_spans.variable, NO_CONTEXT).get(_spans.span_key, ABSENT)._cupti_otel
                if not Slot.steps_are_used:
                    memory.raw = span
                elif slot.engine_step:
                    slot.enter(context)
                else:
                    memory.raw = span + context.get(CURRENT_STEP, NO_STEP)
            except Exception:
                slot.enter(context)
            # Passing on no arguments is slow, and a task's step has none.
            if args or kwargs:
                return original(context, function, *args, **kwargs)
            return original(context, function)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            slot.entered, memory.raw = outer, before
            if slot.joined_late:
                slot.refresh()

    _builtin_types.replace_method(Context, "run", run)


def _follow_eager_tasks(asyncio: Any) -> None:
    """An eager task takes its first step inside its constructor, in C."""
    from functools import wraps

    original = asyncio.Task.__init__

    @wraps(original)
    def init(task: object, /, *args: Any, **kwargs: Any) -> None:
        slot = own_slot() if kwargs.get("eager_start") else None
        outer = slot.entered if slot else None
        try:
            if slot:
                if kwargs.get("context") is None:
                    kwargs["context"] = copy_context()
                if isinstance(kwargs["context"], Context):
                    slot.enter(kwargs["context"])
            original(task, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if slot:
                slot.return_to(outer)
        hide_creator(task)

    _builtin_types.replace_init(asyncio.Task, init)
