"""A CuPy service that solves the heat equation by conjugate gradients. A few requests are slow for a known reason.

It uses OpenTelemetry as any program would, and nothing of ours. Each line of output has a request's span id, its cause
or `none`, and the seconds that its one slow kernel ran.
"""

import gc
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
from opentelemetry.sdk.trace import TracerProvider

CAUSES = {
    "stiff boundary": "gpu_work",
    "fine mesh": "gpu_work",
    "new material": "code_load",
    "batch job": "queued",
    "garbage": "garbage_collection",
    "neighbour": "other_process",
    "slow storage": "host",
}
ROUNDS, USUAL_BETWEEN = 5, 40

laplacian = cupy.ElementwiseKernel(
    "raw float32 u, int32 side",
    "float32 out",
    "int n = side * side; out = 4.1f * u[i] - u[(i + 1) % n] - u[(i + n - 1) % n] - u[(i + side) % n]"
    " - u[(i + n - side) % n]",
    "laplacian",
)
relax_boundary = cupy.ElementwiseKernel(
    "int64 sweeps, float32 u",
    "float32 out",
    "float v = u; for (long long n = 0; n < sweeps; n++) v = 0.5f * v + 0.25f * sinf(v); out = v",
    "relax_boundary",
)
spectra = cupy.ones((64, 1 << 20), dtype=cupy.complex64)


def transform(times):
    for _ in range(times):
        cupy.fft.fft(spectra)


def compile_material():
    return cupy.ElementwiseKernel("float32 u", "float32 out", f"out = u * {random.random() + 1}f", "material")


def be_a_neighbour():
    """Keeps the GPU busy from a line of input until the next, and answers each."""
    for _ in sys.stdin:
        stop = threading.Thread(target=sys.stdin.readline)
        stop.start()
        transform(4)
        print(flush=True)
        while stop.is_alive():
            transform(8)
            cupy.cuda.Device().synchronize()
        print(flush=True)


def tell_neighbour():
    print(file=neighbour.stdin, flush=True)
    neighbour.stdout.readline()


def solve(kind):
    """Returns the events around the boundary's kernel."""
    side = 12_288 if kind == "fine mesh" else 128
    residual = cupy.ones(side * side, dtype=cupy.float32)
    residual[:side] = cupy.asarray(numpy.linspace(0, 1, side, dtype=numpy.float32))
    events = cupy.cuda.Event(), cupy.cuda.Event()
    events[0].record()
    relax_boundary(1_500_000 if kind == "stiff boundary" else 10, residual[:32], residual[:32])
    events[1].record()
    residual = (compile_material() if kind == "new material" else material)(residual)
    heat, direction, error = cupy.zeros_like(residual), residual.copy(), residual @ residual
    for iteration in range(24):
        flow = laplacian(direction, side, size=side * side)
        step = error / (direction @ flow)
        heat += step * direction
        residual -= step * flow
        error, before = residual @ residual, error
        direction = residual + error / before * direction
        if iteration % 4 == 3:
            error.item()
        if iteration == 9:
            disturb(kind)
    heat[:side].get()
    return events


def disturb(kind):
    if kind == "batch job":
        batch_jobs.submit(transform, 60).result()
    elif kind == "garbage":
        gc.collect()
    elif kind == "slow storage":
        time.sleep(0.06)


def serve(kind):
    with tracer.start_as_current_span("POST /solve") as span:
        events = solve(kind)
    seconds = cupy.cuda.get_elapsed_time(*events) / 1000 if kind == "stiff boundary" else 0
    print(f"{span.get_span_context().span_id:016x} {CAUSES.get(kind, 'none')} {seconds}")
    time.sleep(0.001)


if sys.argv[1:] == ["neighbour"]:
    be_a_neighbour()
    sys.exit()

untraced = ["env", "-u", "CUDA_INJECTION64_PATH", sys.executable, __file__, "neighbour"]
neighbour = subprocess.Popen(untraced, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
tracer, material = TracerProvider().get_tracer("solver"), compile_material()
meshes = [{"nodes": [number]} for number in range(700_000)]
batch_jobs = ThreadPoolExecutor(1)
batch_jobs.submit(transform, 2).result()
for kind in ["fine mesh", "usual", "usual"]:
    solve(kind)
tell_neighbour(), tell_neighbour()

for kind in list(CAUSES) * ROUNDS:
    for _ in range(USUAL_BETWEEN):
        serve("usual")
    if kind == "neighbour":
        tell_neighbour()
    serve(kind)
    if kind == "neighbour":
        tell_neighbour()
for _ in range(USUAL_BETWEEN):
    serve("usual")
neighbour.communicate()
