"""The measurements of cost: time, our threads' CPU, memory and start-up. Each returns plain data."""

from __future__ import annotations

import itertools
import random
import statistics
import subprocess
import time
from collections.abc import Callable

from crew import Worker, in_parallel
from sink import Json, Sink
from stats import ROUNDS_A_CREW
from variants import TINY_PROGRAM, TOKENS_GENERATED, Tools, Variant

LONGEST_TURN = 10.0
CALIBRATION_SECONDS = 0.04
MIX_SECONDS = 0.05
PROFILED_TURN_SECONDS = 0.1
# Steps that differ. Untimed work takes whole cycles, so that each variant has met all and is at the same one.
STEPS_A_CYCLE = {"generate-by-token": TOKENS_GENERATED}


def step_seconds(workers: list[Worker], workload: str) -> float | None:
    """How long a step takes in the first worker that can say."""
    for worker in workers:
        for count in (STEPS_A_CYCLE.get(workload, 1) * 4**power for power in range(10)):
            if (seconds := worker.ask(LONGEST_TURN, "turn", workload, count)) is None:
                break
            if seconds >= CALIBRATION_SECONDS:
                return float(seconds / count)
    return None


def warm_up(workers: list[Worker], workload: str, step: float, seconds: float) -> None:
    for worker in workers:
        work_for(worker, workload, step, seconds if worker.variant.has_governor else CALIBRATION_SECONDS)


def work_for(worker: Worker, workload: str, step: float, seconds: float) -> None:
    cycle = STEPS_A_CYCLE.get(workload, 1)
    worker.ask(LONGEST_TURN + 3 * seconds, "turn", workload, cycle * max(1, round(seconds / step / cycle)))


def our_threads(worker: Worker, workload: str, step: float, warm_up_seconds: float, seconds: float) -> dict[str, float]:
    """Each one's share of a core. In one long turn, since flushes, exports and the span budget go by the wall clock."""
    work_for(worker, workload, step, warm_up_seconds)
    before, began = worker.our_cpu_seconds(), time.monotonic()
    work_for(worker, workload, step, seconds)
    after, took = worker.our_cpu_seconds(), time.monotonic() - began
    return {thread: (used - before.get(thread, 0)) / took for thread, used in after.items()}


def turns(workers: list[Worker], workload: str, steps: int, seconds: float) -> Json:
    """Rounds of one turn each, in shuffled order."""
    times: dict[str, dict[int, float]] = {worker.name: {} for worker in workers}
    began = time.monotonic()
    # If only rare variants were chosen, they take every turn.
    stride = min(worker.variant.every for worker in workers)
    for number in itertools.count(0, stride):
        if time.monotonic() - began > seconds or not any(worker.is_alive for worker in workers):
            break
        for worker in random.sample(workers, len(workers)):
            if number % worker.variant.every == 0 and (took := worker.ask(LONGEST_TURN, "turn", workload, steps)):
                times[worker.name][number] = took
                worker.settle()
    resident = {worker.name: worker.resident_mib() for worker in workers}
    mappings = {worker.name: worker.resident_mib_by_mapping() for worker in workers if worker.is_alive}
    return {"steps_a_turn": steps, "seconds": times, "resident_mib": resident, "mappings": mappings}


def slowness(workers: list[Worker], workload: str, steps: int, seconds: float) -> dict[str, float]:
    """How long each process takes before any is traced, with 1 for the mean of them all."""
    sums, began = dict.fromkeys((worker.name for worker in workers), 0.0), time.monotonic()
    while time.monotonic() - began <= seconds:
        for worker in random.sample(workers, len(workers)):
            sums[worker.name] += worker.ask(LONGEST_TURN, "turn", workload, steps) or 0
    living = {worker.name: sums[worker.name] for worker in workers if worker.is_alive}
    return {name: took / statistics.fmean(living.values()) for name, took in living.items()}


def level(its_turns: Json, slowness: dict[str, float]) -> None:
    for name, times in its_turns["seconds"].items():
        times.update({number: took / slowness.get(name, 1) for number, took in times.items()})


def add_crew(result: Json, crew: int, its_turns: Json) -> None:
    for name, times in its_turns["seconds"].items():
        result["seconds"].setdefault(name, {}).update({crew * ROUNDS_A_CREW + n: took for n, took in times.items()})


def profiles(workers: list[Worker], workload: str, steps: int, seconds: float) -> Json:
    """Turns of their own, since sampling disturbs the times."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(worker.is_alive for worker in workers):
        for worker in random.sample(workers, len(workers)):
            worker.ask(LONGEST_TURN, "profiled_turn", workload, steps)
            worker.settle()
    return {worker.name: profile for worker in workers if (profile := worker.ask(LONGEST_TURN, "take_profile"))}


def memory(workers: list[Worker], step_times: dict[str, float], seconds: float) -> Json:
    """Resident memory after a tenth of some work and after all of it. The workers share the GPU meanwhile."""
    counts = {name: max(1, round(MIX_SECONDS / step)) for name, step in step_times.items()}
    lap = sum(counts[name] * step for name, step in step_times.items()) * len(workers)
    laps = max(1, round(seconds / 10 / lap))
    resident: Json = {worker.name: [] for worker in workers}
    for share in (laps, 9 * laps):
        timeout = LONGEST_TURN + 3 * lap * share
        in_parallel(lambda worker: worker.ask(timeout, "mix", counts, share), workers)  # noqa: B023
        time.sleep(0.3)
        for worker in workers:
            resident[worker.name].append(worker.resident_mib())
    return {name: sizes for name, sizes in resident.items() if None not in sizes}


def start_up(variants: list[Variant], tools: Tools, sink: Sink, seconds: float, note: Callable[[str], None]) -> Json:
    """Seconds from starting a tiny program to the end of its first kernel, and to its exit."""
    results: Json = {variant.name: {"first_kernel": {}, "exit": {}} for variant in variants}
    deadline = time.monotonic() + seconds
    for number in itertools.count():
        if time.monotonic() > deadline or not results:
            break
        for variant in (variant for variant in random.sample(variants, len(variants)) if variant.name in results):
            sender = f"start-{variant.name}-{number}"
            command, variables = tools.launch(variant, [str(tools.built / TINY_PROGRAM)], sink.endpoint(sender))
            limited, began = ["timeout", "-s", "KILL", str(LONGEST_TURN), *command], time.monotonic()
            run = subprocess.run(limited, env=variables, capture_output=True, text=True)
            ended = time.monotonic()
            if variant.tracer == "ours":
                was_traced = sink.received(sender)["requests"] > 0
            else:
                was_traced = variant.tracer != "null" or "floor:" in run.stderr
            if run.returncode or not was_traced:
                note(f"{variant.name} failed or traced nothing at start-up: {run.returncode}, {run.stderr[-600:]!r}")
                del results[variant.name]
                continue
            results[variant.name]["first_kernel"][number] = float(run.stdout) - began
            results[variant.name]["exit"][number] = ended - began
    return results
