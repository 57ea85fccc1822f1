"""A CuPy service that solves the heat equation by conjugate gradients. A few requests are slow for a known reason."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
from planting import be_a_neighbour_if_asked, serve_all

CAUSES = {
    "stiff boundary": "gpu_work",
    "fine mesh": "gpu_work",
    "new material": "code_load",
    "batch job": "queued",
    "garbage": "garbage_collection",
    "neighbour": "other_process",
    "slow storage": "host",
}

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


def solve(kind):
    """Returns the events around the boundary's kernel, if that is slow."""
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
        # A neighbour adds about a millisecond to each wait, so with fewer it would not make a request an outlier.
        if iteration % 2 == 1:
            error.item()
        if iteration == 9:
            disturb(kind)
    heat[:side].get()
    return events if kind == "stiff boundary" else None


def disturb(kind):
    if kind == "batch job":
        batch_jobs.submit(transform, 60).result()
    elif kind == "garbage":
        gc.collect()
    elif kind == "slow storage":
        time.sleep(0.06)


be_a_neighbour_if_asked(transform, cupy.cuda.Device().synchronize)
material = compile_material()
meshes = [{"nodes": [number]} for number in range(700_000)]
batch_jobs = ThreadPoolExecutor(1)
batch_jobs.submit(transform, 2).result()
serve_all(solve, CAUSES, ["fine mesh", "usual", "usual"], cupy.cuda.get_elapsed_time)
