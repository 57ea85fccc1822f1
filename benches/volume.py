"""How much telemetry a recording makes, and what it costs the gateway. Usage: volume.py COMMAND RECORDING

COMMAND is the path of `cupti-otel`. The gateway's line needs `otelcol` on PATH.
"""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

GATEWAY = Path(__file__).resolve().parents[1] / "deploy/gateway/collector.yaml"
GATEWAY_ROUNDS = 20
Bodies = defaultdict[str, list[bytes]]


@contextlib.contextmanager
def receiver() -> Iterator[tuple[str, Bodies]]:
    """Gives its URL, and the bodies that it has taken, by signal."""
    bodies: Bodies = defaultdict(list)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            bodies[self.path.rsplit("/", 1)[1]].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def replay(**settings: str) -> None:
    variables = {f"CUPTI_OTEL_{key.upper()}": value for key, value in settings.items()}
    # One export of metrics, at the end, when every series exists.
    variables["CUPTI_OTEL_METRIC_INTERVAL"] = "24h"
    subprocess.run([sys.argv[1], "replay", sys.argv[2]], env=variables, check=True, stderr=subprocess.DEVNULL)


def sent(**settings: str) -> Bodies:
    with receiver() as (url, bodies):
        replay(endpoint=url, **settings)
    return bodies


def count_spans(bodies: Bodies) -> int:
    resources = [each for body in bodies["traces"] for each in json.loads(body)["resourceSpans"]]
    return sum(len(scope["spans"]) for resource in resources for scope in resource["scopeSpans"])


def count_series(bodies: Bodies) -> tuple[int, int]:
    """Prometheus' series, and the kernel names among them."""
    resources = [each for body in bodies["metrics"] for each in json.loads(body)["resourceMetrics"]]
    metrics = [metric for each in resources for scope in each["scopeMetrics"] for metric in scope["metrics"]]
    numbers = [
        point for metric in metrics for point in metric.get("sum", metric.get("gauge", {})).get("dataPoints", [])
    ]
    histograms = [point for metric in metrics for point in metric.get("histogram", {}).get("dataPoints", [])]
    return len(numbers) + sum(len(point["bucketCounts"]) + 2 for point in histograms), len(histograms)


def gateway_cpu_seconds() -> float:
    """For one replay in full, from zstd over gRPC to gzip over HTTP, less the Collector's start and stop."""

    def serve(rounds: int) -> float:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = probe.getsockname()
        endpoint = f"127.0.0.1:{address[1]}"
        overrides = {
            "receivers::otlp::protocols::grpc::endpoint": endpoint,
            "service::telemetry::metrics::level": "none",
        }
        command = ["otelcol", f"--config={GATEWAY}", *(f"--set={key}={value}" for key, value in overrides.items())]
        with receiver() as (url, _):
            variables = os.environ | {"POD_IP": "127.0.0.1", "TRACES_ENDPOINT": url, "METRICS_ENDPOINT": url}
            gateway = subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL)
            try:
                while not listens(address):
                    if gateway.poll() is not None:
                        sys.exit(f"otelcol did not start: {command}")
                    time.sleep(0.1)
                for _round in range(rounds):
                    replay(endpoint=f"grpc://{endpoint}", compression="zstd", mode="full")
            finally:
                gateway.terminate()
            usage = os.wait4(gateway.pid, 0)[2]
        return usage.ru_utime + usage.ru_stime

    return (serve(GATEWAY_ROUNDS) - serve(0)) / GATEWAY_ROUNDS


def listens(address: tuple[str, int]) -> bool:
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    readable, plain, packed = sent(protocol="http/json"), sent(), sent(compression="zstd")
    spans, (series, kernels) = count_spans(readable), count_series(readable)
    for name, bodies in [("protobuf", plain), ("with zstd", packed)]:
        span_bytes, metric_bytes = (sum(map(len, bodies[signal])) for signal in ("traces", "metrics"))
        print(f"{name}: {span_bytes / spans:.0f} bytes a span, {metric_bytes / 1000:.1f} kB an export of metrics")
    print(f"{series} series, for {kernels} kernel names")
    if shutil.which("otelcol"):
        spans = count_spans(sent(protocol="http/json", mode="full"))
        print(f"gateway: {spans / gateway_cpu_seconds():.0f} spans a second of CPU time")
    else:
        print("gateway: NOT MEASURED, since otelcol is not on PATH")


if __name__ == "__main__":
    main()
