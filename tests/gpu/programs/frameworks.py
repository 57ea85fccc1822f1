"""Fixed amounts of work in each framework. Usage: frameworks.py NAME [KERNEL_TIMES.json]

With a second argument the work runs under torch.profiler, and each kernel's total seconds go to that file.
"""

import collections
import json
import sys


def transformer():
    import torch

    torch.manual_seed(0)
    options = {"dropout": 0.0, "batch_first": True, "device": "cuda", "dtype": torch.bfloat16, "activation": "gelu"}
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(1024, 16, 4096, **options), 4)
    return model, torch.randn(16, 1024, 1024).to("cuda", torch.bfloat16)


def eager():
    import torch

    model, batch = transformer()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(30):
        loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.isfinite().item()


def graphs():
    import torch

    model, batch = transformer()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(graph):
            output = model(batch).clone()
    for _ in range(50):
        graph.replay()
    return output.float().abs().mean().item()


def compiled():
    import torch

    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.compile_threads = 1
    step = torch.compile(lambda x: torch.nn.functional.gelu(x * 0.5) + 1, mode="reduce-overhead")
    values = torch.ones(1 << 20, device="cuda")
    for _ in range(20):
        values = step(values).clone()
    return values[0].item()


def triton_add():
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(values, BLOCK: tl.constexpr):
        at = values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + 1)

    values = torch.zeros(1 << 20, device="cuda")
    for _ in range(100):
        add_one[(1024,)](values, BLOCK=1024)
    return values.sum().item()


def cupy_sum():
    import cupy
    import numpy

    values = cupy.asarray(numpy.ones(1 << 20, dtype="float32")) + cupy.zeros(1 << 20, dtype="float32")
    for _ in range(100):
        values = values * 0.5 + 1
    return float(values.sum())


def jax_steps():
    import jax
    import jax.numpy as jnp

    step = jax.jit(lambda x: jnp.tanh(x @ x / 256) + jnp.sort(x, axis=0))
    values = jnp.ones((256, 256))
    for _ in range(20):
        values = step(values)
    return float(values[0, 0])


def profiled(work, path):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = work()
        torch.cuda.synchronize()
    seconds = collections.Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.name.startswith(("Memcpy", "Memset")):
            seconds[event.name] += event.device_time / 1e6
    with open(path, "w") as file:
        json.dump(seconds, file)
    return result


if __name__ == "__main__":
    work = {f.__name__: f for f in (eager, graphs, compiled, triton_add, cupy_sum, jax_steps)}[sys.argv[1]]
    print("result", profiled(work, sys.argv[2]) if len(sys.argv) > 2 else work())
