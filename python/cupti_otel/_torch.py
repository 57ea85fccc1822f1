"""Tells the library who calls PyTorch's backward pass, whose kernels are launched from another thread."""

from __future__ import annotations

from . import _abi
from ._imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def follow(variable: Any) -> None:
    """Swaps the engine's handle for a subclass. There is one real engine, whatever the handle.

    Every backward pass goes through it, also those of frameworks that skip `torch.autograd`, such as Megatron. No
    function is replaced, so `torch.compile`, `__torch_function__` and functorch still find the ones that they know.
    """
    base: Any = type(variable.Variable._execution_engine)
    original = base.run_backward

    class Engine(base):  # type: ignore[misc]
        def run_backward(self, /, *args: Any, **kwargs: Any) -> Any:
            api = _abi.api()
            if api is None:
                return original(self, *args, **kwargs)
            api.backward(1)
            try:
                return original(self, *args, **kwargs)
            finally:
                api.backward(0)

    variable.Variable._execution_engine = Engine()
    after_import("torch._dynamo.trace_rules", _hide_from_dynamo)


def _hide_from_dynamo(trace_rules: Any) -> None:
    """It tries to compile every frame that runs after a graph break, and ours would cause more."""
    trace_rules.add(__name__.rpartition(".")[0])
