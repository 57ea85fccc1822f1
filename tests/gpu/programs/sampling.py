"""PyTorch and Triton programs for PC sampling: `sampling.py gather | late SECONDS | serve BATCH`."""

import os
import select
import statistics
import sys
import threading
import time

import torch
import triton
import triton.language as tl


@triton.jit
def gather(order, out, steps):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    for _ in range(steps):
        at = tl.load(order + at)  # LOAD
    tl.store(out + tl.program_id(0), tl.sum(at))


def run_gather():
    order = torch.randperm(1 << 25, device="cuda", dtype=torch.int32)
    gather[(1024,)](order, torch.empty(1024, device="cuda", dtype=torch.int32), 20_000)


def make_model(size=8):
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, dropout=0.0)
    return torch.nn.TransformerEncoder(layer, 4).cuda().half(), torch.randn(size, 256, 512, device="cuda").half()


def run_late(seconds):
    model, batch = make_model()
    until = time.monotonic() + float(seconds)
    while time.monotonic() < until:
        model(batch).sum().item()
    large = torch.rand(1 << 26, device="cuda")
    until = time.monotonic() + 1
    while time.monotonic() < until:
        large.lgamma().cumsum(0)[0].item()


def answer_request(model, batch):
    with torch.no_grad():
        return model(batch).sum().item()


def run_serve(size):
    """Each line on stdin is answered with the median seconds of a request since the last."""
    model, batch = make_model(int(size))
    answer_request(model, batch)
    stop, times = threading.Event(), []

    def serve():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                began = time.perf_counter()
                answer_request(model, batch)
                times.append(time.perf_counter() - began)

    def watch():
        """As NCCL's watchdog does. Its queries pass the sampler's gate."""
        stream, event = torch.cuda.Stream(), torch.cuda.Event()
        while not stop.wait(0.001):
            event.record(stream)
            event.query()
            stream.query()

    threads = [threading.Thread(target=work) for work in [serve] * 4 + [watch]]
    for thread in threads:
        thread.start()
    print(os.getpid(), flush=True)
    while select.select([0], [], []) and os.read(0, 1):
        print(statistics.median(times), flush=True)
        times.clear()
    stop.set()
    for thread in threads:
        thread.join()


globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
torch.cuda.synchronize()
