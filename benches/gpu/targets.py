"""Judges whatever a run has measured against the project's targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import fmean

import stats
from sink import Json
from stats import Estimate

# A row has what is judged, its target, what was measured and the verdict.
Row = tuple[str, str, str, str]
TRAINING = ("train", "train-plain")
# Resident memory wanders by this much with no leak.
SAME_MIB = 4
MAX_MIB = 64


def percent(estimate: Estimate | None) -> str:
    return f"{estimate.value:+.1%} ({estimate.low:+.1%} to {estimate.high:+.1%})" if estimate else ""


def milliseconds(estimate: Estimate | None) -> str:
    return "{:+.0f} ms ({:+.0f} to {:+.0f})".format(*(1e3 * value for value in estimate)) if estimate else ""


def error(pair: list[float]) -> float:
    return pair[0] / pair[1] - 1 if pair[1] else float("inf")


def worst_kernel_error(phase: Json) -> float:
    return max(map(error, phase["top_kernels"].values()), key=abs, default=float("inf"))


def exact(what: str, target: str, measured: str, is_met: bool) -> Row:
    return what, target, measured, "met" if is_met else "MISSED"


def bounded(
    what: str, target: str, estimate: Estimate | None, limit: float, show: Callable[[Estimate], str] = percent
) -> Iterator[Row]:
    if estimate:
        yield what, target, show(estimate), stats.verdict(estimate, limit)


def time_targets(workload: str, times: Json) -> Iterator[Row]:
    untraced, recording, auto, full, torch = (
        times.get(name, {}) for name in ("untraced", "null-recording", "auto", "full", "torch-profiler")
    )
    if workload in TRAINING:
        yield from bounded(f"auto, {workload}", "1% over untraced", stats.excess(auto, untraced), 0.01)
    elif workload != "storm":
        yield from bounded(f"auto, {workload}", "2% over untraced", stats.excess(auto, untraced), 0.02)
    if workload not in (*TRAINING, "graph-queued", "storm"):
        beyond = stats.paired(lambda ours, its, base: (ours - base - (its - base) / 3) / base, auto, torch, untraced)
        yield from bounded(f"auto, {workload}", "0% over a third of what torch-profiler adds", beyond, 0)
    if workload in TRAINING:
        sampling = stats.excess(times.get("pc-sampling", {}), untraced)
        yield from bounded(f"pc-sampling, {workload}", "3% over untraced", sampling, 0.03)
    yield from bounded(f"full, {workload}", "10% over null-recording", stats.excess(full, recording), 0.1)
    if slower := stats.excess(full, torch):
        yield exact(f"full, {workload}", "not measurably over torch-profiler", percent(slower), slower.low <= 0)


def accuracy_targets(phase: Json, before: Json | None) -> Iterator[Row]:
    workload, (ours, launches) = phase["workload"], phase["launches"]
    if workload == "all":
        busy, worst = error(phase["busy"]), worst_kernel_error(phase)
        yield exact("auto against full", "equal launches", f"{ours:,.0f} and {launches:,.0f}", ours == launches > 0)
        yield exact("auto against full", "busy time within 5%", f"{busy:+.1%}", abs(busy) <= 0.05)
        yield exact("auto against full", "ten top kernels within 5%", f"{worst:+.1%} at worst", abs(worst) <= 0.05)
    # Once CUPTI has been detached for decoding, it comes back only in bursts. The table of phases shows that share.
    elif workload in TRAINING and not before:
        measured = f"{phase['measured']:,.0f} of {launches:,.0f}"
        yield exact(f"detail, {workload}", "every kernel measured", measured, phase["measured"] == launches > 0)


def memory_after_turns(turns: Json) -> Iterator[Row]:
    resident = [result["resident_mib"] for result in turns.values()]
    for name in ("auto", "full"):
        if added := [
            mib[name] - mib["null-recording"] for mib in resident if mib.get(name) and mib.get("null-recording")
        ]:
            target = f"{MAX_MIB} MiB over null-recording after each workload"
            yield exact(f"memory, {name}", target, f"{max(added):+.0f} MiB at most", max(added) <= MAX_MIB)


def judge(results: Json) -> Iterator[Row]:
    for workload, turns in results["turns"].items():
        yield from time_targets(workload, turns["seconds"])
        tails = {name: fmean(of_replicates) for name, of_replicates in turns["p99"].items()}
        # A queued launch does not wait for its step, so its time says nothing of that.
        if workload not in ("storm", "graph-queued") and {"auto", "untraced"} <= tails.keys():
            over = tails["auto"] / tails["untraced"] - 1
            yield exact(f"99th percentile, {workload}", "5% over untraced", f"{over:+.1%}", over <= 0.05)
        if threads := turns["cpu"].get("auto"):
            share = sum(threads.values())
            yield exact(f"our threads, {workload}", "5% of a core", f"{share:.1%}", share <= 0.05)
    for phase, before in zip(results["accuracy"], [None, *results["accuracy"]]):
        yield from accuracy_targets(phase, before)
    memory, start_up = results["memory"], results["start_up"]
    for name in ("auto", "full"):
        if name in memory and "null-recording" in memory:
            early, late = (ours - floor for ours, floor in zip(memory[name], memory["null-recording"]))
            target = f"{MAX_MIB} MiB over null-recording, and within {SAME_MIB} MiB after ten times as long"
            is_met = max(early, late) <= MAX_MIB and late - early <= SAME_MIB
            yield exact(f"memory, {name}", target, f"{early:+.0f} then {late:+.0f} MiB", is_met)
    yield from memory_after_turns(results["turns"])
    if "auto" in start_up and "null-recording" in start_up:
        added = stats.difference(start_up["auto"]["first_kernel"], start_up["null-recording"]["first_kernel"])
        yield from bounded("start-up, auto", "50 ms over null-recording", added, 0.05, milliseconds)
