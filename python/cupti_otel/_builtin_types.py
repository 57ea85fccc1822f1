"""Replaces methods of CPython's own types, which refuse assignment.

CPython tells Python code nothing about context switches. The watchers of 3.14 are for C: they may be called while an
exception is being raised, which a ctypes callback would destroy.
"""

import struct

_IMMUTABLE = 1 << 8
# `tp_flags` is this many words after the object's header, in every release.
_FLAGS_WORD = 19


def replace_method(owner: type, name: str, function: object) -> None:
    """For a method that is looked up by name."""
    import ctypes
    import gc

    # Looked up first, so that an interpreter without it is left unchanged.
    forget_cached_methods = ctypes.pythonapi["PyType_Modified"]
    (methods,) = gc.get_referents(vars(owner))
    methods[name] = function
    forget_cached_methods(ctypes.py_object(owner))


def replace_init(owner: type, function: object) -> None:
    """`__init__` is called through a C pointer, which only a real assignment updates."""
    import ctypes

    flags = ctypes.c_ulong.from_address(id(owner) + object.__basicsize__ + _FLAGS_WORD * struct.calcsize("P"))
    if flags.value != owner.__flags__:
        raise TypeError("this interpreter lays its types out in an unknown way")
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        owner.__init__ = function  # type: ignore[misc]
    finally:
        flags.value |= immutable
