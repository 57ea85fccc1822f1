"""Serves a service's requests, a few of which are slow for a known reason.

It uses OpenTelemetry as any program would, and nothing of ours. Each line of output has a request's span id, its cause
or `none`, and the seconds that its one slow kernel ran.
"""

import subprocess
import sys
import threading
import time

from opentelemetry.sdk.trace import TracerProvider

ROUNDS, USUAL_BETWEEN = 5, 30


def be_a_neighbour_if_asked(launch, wait):
    """In the service's untraced twin, keeps the GPU busy from a line of input until the next, and answers each."""
    if sys.argv[1:] != ["neighbour"]:
        return
    for _ in sys.stdin:
        stop = threading.Thread(target=sys.stdin.readline)
        stop.start()
        launch(4)
        print(flush=True)
        while stop.is_alive():
            launch(8)
            wait()
        print(flush=True)
    sys.exit()


def serve_all(handle, causes, warm_up, milliseconds_between):
    """`handle` takes a kind of request, and gives the two events around its slow kernel if it has one."""
    untraced = ["env", "-u", "CUDA_INJECTION64_PATH", sys.executable, sys.argv[0], "neighbour"]
    neighbour = subprocess.Popen(untraced, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    tracer = TracerProvider().get_tracer("service")

    def tell_neighbour():
        print(file=neighbour.stdin, flush=True)
        neighbour.stdout.readline()

    def serve(kind):
        if kind == "neighbour":
            tell_neighbour()
        with tracer.start_as_current_span("POST /") as span:
            events = handle(kind)
        if kind == "neighbour":
            tell_neighbour()
        seconds = milliseconds_between(*events) / 1000 if events else 0
        print(f"{span.get_span_context().span_id:016x} {causes.get(kind, 'none')} {seconds}")
        time.sleep(0.001)

    for kind in warm_up:
        handle(kind)
    tell_neighbour(), tell_neighbour()
    for kind in [*causes] * ROUNDS + ["usual"]:
        for _ in range(USUAL_BETWEEN):
            serve("usual")
        serve(kind)
    neighbour.communicate()
