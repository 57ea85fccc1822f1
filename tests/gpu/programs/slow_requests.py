"""A CuPy image service with requests of two sizes, a few of which are slow for a known reason.

It uses OpenTelemetry as any program would, and nothing of ours. Each line of output has a request's span id, its cause
or `none`, and the seconds that its one slow kernel ran.
"""

import gc
import itertools
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
from opentelemetry.sdk.trace import TracerProvider

SOURCE = """
extern "C" __global__ void settle(float *image, const long long *cycles) {
  for (long long began = clock64(); clock64() - began < *cycles;) {}
  image[threadIdx.x] += VARIANT;
}
"""
PLANTED = ["slow kernel", "large image", "compile", "backlog", "garbage", "neighbour", "slow lookup"]
CAUSES = ["gpu_work", "gpu_work", "code_load", "queued", "garbage_collection", "other_process", "host"]
ROUNDS, USUAL_BETWEEN = 5, 30

variants = itertools.count(random.randrange(1 << 20))
matrix = cupy.ones((4096, 4096), dtype=cupy.float32)


def compile_settle():
    return cupy.RawKernel(SOURCE.replace("VARIANT", str(next(variants))), "settle")


def multiply(times):
    for _ in range(times):
        matrix @ matrix


def be_a_neighbour():
    """Keeps the GPU busy from one line of input to the next, and answers each."""
    for _ in sys.stdin:
        multiply(2)
        print(flush=True)
        multiply(15)
        cupy.cuda.Device().synchronize()
        print(flush=True)


def handle(kind, passes):
    """Sharpens an image by Richardson and Lucy's method. Returns the events around the slow kernel, if there is one."""
    side = 8192 if kind == "large image" else 256
    blurred, events = cupy.full((side, side), 0.5, dtype=cupy.float32), None
    image = blurred.copy()
    for index in range(passes):
        image *= cupy.fft.irfft2(cupy.fft.rfft2(blurred / (image + 1e-3)) * 0.9, image.shape)
        if index % 3 == 2:
            float(cupy.abs(image - blurred).max())
        if index != passes // 2:
            continue
        if kind == "slow kernel":
            events = cupy.cuda.Event(), cupy.cuda.Event()
            events[0].record()
            settle((1,), (32,), (image, many_cycles))
            events[1].record()
        else:
            (compile_settle() if kind == "compile" else settle)((1,), (32,), (image, few_cycles))
        if kind == "backlog":
            background.submit(multiply, 15).result()
        elif kind == "garbage":
            gc.collect()
        elif kind == "slow lookup":
            time.sleep(0.05)
    image[:16].get()
    return events


def serve(kind, cause):
    with tracer.start_as_current_span("POST /smooth") as span:
        events = handle(kind, random.choice([9, 18]) if cause == "none" else 18)
    seconds = cupy.cuda.get_elapsed_time(*events) / 1000 if events else 0
    print(f"{span.get_span_context().span_id:016x} {cause} {seconds}")
    time.sleep(0.002)


if sys.argv[1:] == ["neighbour"]:
    be_a_neighbour()
    sys.exit()

tracer = TracerProvider().get_tracer("images")
settle, background = compile_settle(), ThreadPoolExecutor(1)
few_cycles, many_cycles = cupy.array([10_000]), cupy.array([100_000_000])
cache = [[number] for number in range(700_000)]
neighbour = subprocess.Popen(
    ["env", "-u", "CUDA_INJECTION64_PATH", sys.executable, __file__, "neighbour"],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    text=True,
)
print(file=neighbour.stdin, flush=True)
neighbour.stdout.readline(), neighbour.stdout.readline()
background.submit(multiply, 1).result()
for kind in ["large image", "usual", "usual"]:
    handle(kind, 9)

for kind, cause in list(zip(PLANTED, CAUSES)) * ROUNDS:
    for _ in range(USUAL_BETWEEN):
        serve("usual", "none")
    if kind == "neighbour":
        print(file=neighbour.stdin, flush=True)
        neighbour.stdout.readline()
    serve(kind, cause)
    if kind == "neighbour":
        neighbour.stdout.readline()
for _ in range(USUAL_BETWEEN):
    serve("usual", "none")
neighbour.communicate()
