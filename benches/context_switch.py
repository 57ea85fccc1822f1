"""What following Python's context adds to each kind of switch. Usage: context_switch.py [COMMAND]

COMMAND is the built `cupti-otel`. The cases run in fresh processes, plain and under `cupti-otel run` by turns. A figure
is the best of many short batches of thread time, which leaves out other load on the machine. No GPU is needed.
"""

import asyncio
import contextlib
import contextvars
import json
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import uvloop
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

BUDGET_NS = 1000
ROUNDS, BATCHES, SWITCHES = 5, 30, 2000
TASKS = 8

tracer = TracerProvider().get_tracer("bench")


def new_context() -> context.Context:
    return trace.set_span_in_context(tracer.start_span("request"))


def attach() -> float:
    """Every span is new, as in a real program."""
    contexts = [new_context() for _ in range(SWITCHES // 10)]
    start = time.thread_time_ns()
    for each in contexts:
        context.attach(each)
    return (time.thread_time_ns() - start) / len(contexts)


def detach() -> float:
    tokens = [context.attach(new_context()) for _ in range(SWITCHES // 10)][::-1]
    start = time.thread_time_ns()
    for token in tokens:
        context.detach(token)
    return (time.thread_time_ns() - start) / len(tokens)


def context_run() -> float:
    other = contextvars.copy_context()
    other.run(context.attach, new_context())
    start = time.thread_time_ns()
    for _ in range(SWITCHES):
        other.run(int)
    return (time.thread_time_ns() - start) / SWITCHES


async def switch_tasks() -> float:
    async def request() -> None:
        context.attach(new_context())
        for _ in range(SWITCHES // TASKS):
            await asyncio.sleep(0)

    requests = asyncio.gather(*(request() for _ in range(TASKS)))
    await asyncio.sleep(0)
    start = time.thread_time_ns()
    await requests
    return (time.thread_time_ns() - start) / SWITCHES


def in_step(case: Callable[[], float]) -> float:
    cupti_otel = sys.modules.get("cupti_otel")
    with cupti_otel.step("bench", []) if cupti_otel else contextlib.nullcontext():
        return case()


CASES: dict[str, Callable[[], float]] = {
    "attach": attach,
    "detach": detach,
    "Context.run, in and out": context_run,
    "task switch, asyncio": lambda: asyncio.run(switch_tasks()),
    "task switch, uvloop": lambda: uvloop.run(switch_tasks()),
    # Last, since a process pays for steps once it has used one.
    "in a step, asyncio": lambda: in_step(lambda: asyncio.run(switch_tasks())),
    "in a step, uvloop": lambda: in_step(lambda: uvloop.run(switch_tasks())),
}


def measure(followed: bool) -> None:
    assert hasattr(contextvars.Context.run, "__wrapped__") == followed
    print(json.dumps({name: min(case() for _ in range(BATCHES)) for name, case in CASES.items()}))


def compare(command: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        prefixes = {"plain": [], "followed": [command, "run", "--no-summary", "--endpoint", endpoint, "--"]}
        runs: dict[str, list[dict[str, float]]] = {kind: [] for kind in prefixes}
        for _ in range(ROUNDS):
            for kind, prefix in prefixes.items():
                output = subprocess.check_output([*prefix, sys.executable, __file__, f"--{kind}"])
                runs[kind].append(json.loads(output))
    print(f"{'Python ' + platform.python_version() + ', ns':26}{'plain':>8}{'followed':>10}{'added':>8}")
    for name in CASES:
        plain, followed = (min(run[name] for run in runs[kind]) for kind in prefixes)
        verdict = "  over budget" if followed - plain > BUDGET_NS else ""
        print(f"{name:26}{plain:8.0f}{followed:10.0f}{followed - plain:8.0f}{verdict}")


if __name__ == "__main__":
    argument = sys.argv[1] if len(sys.argv) > 1 else "target/release/cupti-otel"
    if argument in ("--plain", "--followed"):
        measure(argument == "--followed")
    else:
        compare(argument)
