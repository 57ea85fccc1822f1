"""Time for each kernel launch: untraced, under the null client, and under cupti-otel with a collector receiving.

Hosts are noisy, so each variant is one long-lived process, and they take many short turns in shuffled order.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).parent
# Long enough that every turn includes one of cupti-otel's flushes.
LAUNCHES_A_TURN = 40_000
RESAMPLES = 2000


class Collector(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class Variant:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True)

    def turn(self) -> float:
        assert self.process.stdin and self.process.stdout
        print(LAUNCHES_A_TURN, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def excess(times: list[float], baseline: list[float]) -> str:
    """The median of the rounds' ratios, with a 95% bootstrap interval."""
    ratios = [time / base - 1 for time, base in zip(times, baseline)]
    medians = [statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(RESAMPLES)]
    cuts = statistics.quantiles(medians, n=40)
    return f"{statistics.median(ratios):+.1%} ({cuts[0]:+.1%} to {cuts[-1]:+.1%})"


def measure(command: str, null_client: str, rounds: int, folder: str) -> dict[str, list[float]]:
    storm, floor = f"{folder}/launch_storm", f"{folder}/null_client.so"
    subprocess.run(["nvcc", "-O2", "-arch=native", str(HERE / "launch_storm.cu"), "-o", storm], check=True)
    shared = ["-O2", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "-lcupti", "-lcuda"]
    subprocess.run(["nvcc", null_client, *shared, "-o", floor], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    traced = [command, "run", "--summary", "--endpoint", f"http://127.0.0.1:{server.server_port}", "--mode"]
    variants = {
        "untraced": Variant([storm], {}),
        "null client": Variant([storm], {"CUDA_INJECTION64_PATH": floor, "FLOOR": "gpu,launches"}),
        "--mode full": Variant([*traced, "full", "--", storm], {}),
        "--mode auto": Variant([*traced, "auto", "--", storm], {}),
    }
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(1 + rounds):
        for name in random.sample(list(variants), len(variants)):
            times[name].append(variants[name].turn())
    for variant in variants.values():
        variant.process.communicate()
    return {name: turns[1:] for name, turns in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="target/release/cupti-otel")
    parser.add_argument("--null-client", default=str(HERE / "null_client.cpp"))
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        times = measure(options.command, options.null_client, options.rounds, folder)
    print(f"{'':12} {'ns a launch':>11}  {'over untraced':28} over the null client")
    for name, turns in times.items():
        over = [excess(turns, times[baseline]) for baseline in ("untraced", "null client")]
        print(f"{name:12} {statistics.median(turns):11.0f}  {over[0]:28} {over[1]}")


if __name__ == "__main__":
    main()
