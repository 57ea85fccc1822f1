"""What a launch would see, read through the C ABI with no help from the module under test."""

import collections
import ctypes
import functools
import os
import sys

Seen = collections.namedtuple("Seen", "span step")


@functools.cache
def thread_context():
    get_api = ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).cupti_otel_get_api
    get_api.restype = ctypes.POINTER(ctypes.c_void_p)
    return ctypes.CFUNCTYPE(ctypes.c_void_p)(get_api()[1])


def seen():
    record = ctypes.string_at(thread_context()(), 32)
    span = (record[:16].hex(), record[16:24].hex(), record[25]) if record[24] == 1 else None
    return Seen(span, int.from_bytes(record[28:], sys.byteorder))


def ids(span):
    context = span.get_span_context()
    return f"{context.trace_id:032x}", f"{context.span_id:016x}", int(context.trace_flags)


def expect(span):
    found, wanted = seen().span, span and ids(span)
    assert found == wanted, f"a launch would see {found}, not {wanted}"


@functools.cache
def tracer():
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider().get_tracer("test")


def span():
    return tracer().start_as_current_span("request")


def run_loop(kind, main):
    import asyncio

    return (__import__("uvloop") if kind == "uvloop" else asyncio).run(main())
