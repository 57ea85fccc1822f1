"""Concurrent requests that each launch a known number of kernels. Usage: contexts.py MODE [DEVICE]

It uses OpenTelemetry as any program would, and nothing of ours. The last line of output lists each request's ids and
kernels. DEVICE is `cuda`, or `cpu` for a dry run.
"""

import asyncio
import json
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from opentelemetry.sdk.trace import TracerProvider

REQUESTS = 64
SPAWNED_REQUESTS, WORKERS = 8, 2
TRAINING_STEPS = 3
PATIENCE_S = 120
# A spawned worker gets the same arguments.
DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cuda"

tracer = TracerProvider().get_tracer("contexts")


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def make_tensors(count):
    tensors = [torch.zeros(1024, device=DEVICE).add_(1) for _ in range(count)]
    synchronize()
    return tensors


def describe(span, kernels):
    ids = span.get_span_context()
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}", "kernels": kernels}


def on_threads(indices):
    """The threads take turns: none launches again until all have had their go."""
    turn = threading.Barrier(len(indices), timeout=PATIENCE_S)

    def request(index, tensor):
        with tracer.start_as_current_span("request") as span:
            for launched in range(max(indices) + 1):
                turn.wait()
                if launched <= index:
                    tensor.add_(1)
        return describe(span, index + 1)

    with ThreadPoolExecutor(len(indices)) as pool:
        requests = list(pool.map(request, indices, make_tensors(len(indices))))
    synchronize()
    return requests


async def in_tasks(to_thread=False):
    async def request(index, tensor):
        with tracer.start_as_current_span("request") as span:
            for _ in range(index + 1):
                await asyncio.sleep(0)
                if to_thread:
                    await asyncio.to_thread(tensor.add_, 1)
                else:
                    tensor.add_(1)
        return describe(span, index + 1)

    requests = await asyncio.gather(*map(request, range(REQUESTS), make_tensors(REQUESTS)))
    synchronize()
    return requests


def on_uvloop():
    import uvloop

    return uvloop.run(in_tasks())


def in_workers():
    # A pool each, since one quick worker could otherwise take both shares.
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(WORKERS)]
    shares = [pool.submit(on_threads, range(first, SPAWNED_REQUESTS, WORKERS)) for first, pool in enumerate(pools)]
    requests = [request for share in shares for request in share.result()]
    for pool in pools:
        pool.shutdown()
    return sorted(requests, key=lambda request: request["kernels"])


def training():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, targets = torch.randn(64, 256).to(DEVICE), torch.randn(64, 8).to(DEVICE)
    synchronize()
    steps = []
    for _ in range(TRAINING_STEPS):
        with tracer.start_as_current_span("training step") as span:
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            synchronize()
        steps.append(describe(span, None))
    return steps


MODES = {
    "threads": lambda: on_threads(range(REQUESTS)),
    "asyncio": lambda: asyncio.run(in_tasks()),
    "uvloop": on_uvloop,
    "to_thread": lambda: asyncio.run(in_tasks(to_thread=True)),
    "spawn": in_workers,
    "training": training,
}

if __name__ == "__main__":
    print(json.dumps({"requests": MODES[sys.argv[1]]()}))
