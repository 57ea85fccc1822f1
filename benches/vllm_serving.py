"""What tracing costs a real vLLM server on a GPU, beside vLLM's own `torch.profiler` option and Nsight Systems.

Servers of one kind differ by several percent, so there are several of each. They share the GPU, and take turns on it in
shuffled order, with their engines on the same core. All have vLLM's own tracing on, and a model of Llama 3.2 1B's shape
with random weights.

One request of each batch is streamed, and the times between its tokens are taken at the client. If all were streamed,
the HTTP server would set the pace.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import re
import shlex
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/engines"))

from engine_server import Server, vllm_on_a_gpu
from receiver import Receiver

BATCHES = (1, 32)
PROMPT_TOKENS, NEW_TOKENS = 128, 128
# The batch fills during a request's first tokens and empties during its last, so this many are left out at each end.
RAGGED_TOKENS = 16
# The profiler keeps all that it records, and stops recording the GPU once its buffers are full.
MAX_PROFILED_ROUNDS = 3
UNTRACED, PROFILER, NSYS = "untraced", "torch.profiler", "nsys"


@dataclass
class Turn:
    tokens_a_second: float
    gaps_ms: list[float]


class Subject:
    """One server, and its turns by batch size."""

    def __init__(self, variant: str, server: Server) -> None:
        self.variant, self.server = variant, server
        self.turns: dict[int, list[Turn]] = {batch: [] for batch in BATCHES}

    def take_turn(self, batch: int) -> Turn:
        streamed, *others = (random.choices(range(3, 100_000), k=PROMPT_TOKENS) for _ in range(batch))
        start = time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(self.server.complete, others, NEW_TOKENS) if others else None
            with self.server.start_completion(streamed, NEW_TOKENS, stream=True) as reply:
                arrivals = [time.perf_counter() for line in reply if line.startswith(b"data: {")]
            if rest:
                rest.result()
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals[RAGGED_TOKENS:-RAGGED_TOKENS])]
        return Turn(batch * NEW_TOKENS / (time.perf_counter() - start), gaps)

    def warm_up(self) -> None:
        self.server.wait_until_ready()
        for batch in BATCHES * 2:
            self.take_turn(batch)

    def pin(self, cores: list[int]) -> None:
        """The cores of a shared host differ in speed, so every server's two main threads get the same two."""
        for process, core in zip(("EngineCore", "APIServer"), cores):
            os.sched_setaffinity(int(re.findall(rf"\({process} pid=(\d+)\)", self.server.output())[0]), {core})

    def stop(self) -> None:
        """A traced server then prints its summary. A profiled one would take minutes to write its file."""
        if self.variant in (PROFILER, NSYS):
            self.server.kill()
        self.server.stop()


def command_of(
    variant: str, settings: list[str], options: argparse.Namespace, scratch: str, receiver: Receiver
) -> list[str]:
    command = vllm_on_a_gpu(f"--otlp-traces-endpoint={receiver.grpc_address}")
    if variant == UNTRACED:
        return command
    if variant == PROFILER:
        # Python's stacks, which it records by default, would cost much more.
        config = {"profiler": "torch", "torch_profiler_dir": scratch, "torch_profiler_with_stack": False}
        return [*command, f"--profiler-config={json.dumps(config)}"]
    if variant == NSYS:
        flags = "--trace=cuda --sample=none --cpuctxsw=none --cuda-graph-trace=node --trace-fork-before-exec=true"
        return ["env", f"TMPDIR={scratch}", options.nsys, "profile", *flags.split(), f"-o{scratch}/nsys", *command]
    return ["env", *settings, options.command, "run", "--summary", f"--endpoint={receiver.url}", "--", *command]


def measure(subjects: list[Subject], rounds: int, deadline: float) -> None:
    cores = sorted(os.sched_getaffinity(0))[::-2]
    for subject in subjects:
        subject.pin(cores)
        if subject.variant == PROFILER:
            subject.server.open("/start_profile", {}).close()
    for number in range(rounds):
        if number and time.monotonic() > deadline:
            break
        for subject in random.sample(subjects, len(subjects)):
            if subject.variant not in (PROFILER, NSYS) or number < MAX_PROFILED_ROUNDS:
                for batch, turns in subject.turns.items():
                    turns.append(subject.take_turn(batch))


def mean_gap(turns: list[Turn]) -> float:
    return statistics.fmean(gap for turn in turns for gap in turn.gaps_ms)


def print_table(subjects: list[Subject]) -> None:
    print("| Batch | Variant | Turns | Tokens a second | ms between tokens | Added | 99th percentile | Each server's |")
    for batch in BATCHES:
        untraced = mean_gap([turn for each in subjects if each.variant == UNTRACED for turn in each.turns[batch]])
        for variant in dict.fromkeys(subject.variant for subject in subjects):
            by_server = [subject.turns[batch] for subject in subjects if subject.variant == variant]
            turns = [turn for own in by_server for turn in own]
            speed, gap = statistics.harmonic_mean([turn.tokens_a_second for turn in turns]), mean_gap(turns)
            tail = statistics.quantiles([gap for turn in turns for gap in turn.gaps_ms], n=100)[-1]
            each = ", ".join(f"{own:.2f}" for own in sorted(map(mean_gap, by_server)))
            figures = f"{speed:,.0f} | {gap:.2f} | {gap / untraced - 1:+.1%} | {tail:.2f} | {each}"
            print(f"| {batch} | {variant} | {len(turns)} | {figures} |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="target/release/cupti-otel", help="the path of cupti-otel")
    parser.add_argument("--servers", type=int, default=3, help="untraced servers, and as many of each traced variant")
    parser.add_argument("--profiled", type=int, default=1, help="servers under torch.profiler")
    parser.add_argument("--nsys", help="Nsight Systems' command, for one more server under that")
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="'VARIABLE=VALUE ...'",
        help="also trace with these settings, such as CUPTI_OTEL_MODE=full",
    )
    parser.add_argument("--rounds", type=int, default=24, help="turns of each server at each batch size")
    parser.add_argument("--seconds", type=float, default=3600, help="start no further round after this long")
    parser.add_argument("--keep", type=Path, help="a folder for the servers' logs and every turn's figures")
    return parser.parse_args()


def main() -> None:
    options, began = parse_options(), time.monotonic()
    settings = {UNTRACED: [], "traced": [], **{variant: shlex.split(variant) for variant in options.variant}}
    variants = list(settings) * options.servers + [PROFILER] * options.profiled + [NSYS] * bool(options.nsys)
    with tempfile.TemporaryDirectory() as scratch, Receiver() as receiver, contextlib.ExitStack() as servers:
        kept, subjects = options.keep or Path(scratch), []
        for number, variant in enumerate(variants):
            command = command_of(variant, settings.get(variant, []), options, scratch, receiver)
            server = Server(command, kept / f"server-{number}.log", {**os.environ, "PYTHONHASHSEED": "0"})
            servers.callback(server.kill)
            subjects.append(Subject(variant, server))
        with ThreadPoolExecutor(len(subjects)) as pool:
            list(pool.map(Subject.warm_up, subjects))
            print(f"{len(subjects)} servers were ready after {time.monotonic() - began:.0f} s.", flush=True)
            measure(subjects, options.rounds, began + options.seconds)
            turns = [{"variant": each.variant, "turns": each.turns} for each in subjects]
            (kept / "turns.json").write_text(json.dumps(turns, default=asdict))
            print_table(subjects)
            list(pool.map(Subject.stop, subjects))


if __name__ == "__main__":
    main()
