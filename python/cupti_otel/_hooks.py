"""The libraries that we follow once the program imports them."""

from . import _abi, _opentelemetry, _torch
from ._imports import after_import

_installed = False


def install() -> None:
    global _installed
    if _abi.LIBRARY and not _installed:
        _installed = True
        after_import("opentelemetry.trace.propagation", _opentelemetry.follow)
        after_import("torch.autograd.variable", _torch.follow)
