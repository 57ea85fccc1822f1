"""A PyTorch loop with one planted problem of each kind that cupti-otel finds. `mended.py` is the same loop, fixed.

cupti-otel run --mode full --start range:warm-up:1 --record slow.rec -- python examples/slow.py
cupti-otel report slow.rec --html slow.html
"""

import time

import torch
from torch.cuda import nvtx

STEPS = 24
torch.manual_seed(0)
torch.set_grad_enabled(False)


def read(index: int) -> torch.Tensor:
    time.sleep(0.04)  # Stands for a disk and a decoder.
    return dataset[index % len(dataset)]


@nvtx.range("load_batch")
def load_batch(index: int) -> torch.Tensor:
    """idle_gap: the GPU has nothing to do while the batch is read."""
    return read(index)


@nvtx.range("upload")
def upload(batch: torch.Tensor) -> torch.Tensor:
    """pageable_copy: the batch is not pinned."""
    return batch.cuda()


@nvtx.range("smooth")
def smooth() -> None:
    """launch_bound: each kernel is shorter than its launch."""
    for _ in range(200):
        state.mul_(0.99).add_(0.01)


@nvtx.range("forward")
def forward(hidden: torch.Tensor) -> torch.Tensor:
    for _ in range(16):
        hidden = torch.tanh(hidden @ weights)
    return hidden


@nvtx.range("normalize")
def normalize(hidden: torch.Tensor) -> None:
    """sync_in_loop: the host waits for each chunk."""
    for chunk in hidden.chunk(128):
        chunk.mul_(0.5)
        torch.cuda.synchronize()


@nvtx.range("score")
def score(hidden: torch.Tensor) -> float:
    """readback_in_loop: each number comes back by itself."""
    return sum(row.sum(dtype=torch.float32).item() for row in hidden[:128])


@nvtx.range("augment")
def augment(hidden: torch.Tensor) -> None:
    """allocation_churn: each workspace is handed back to the driver."""
    for index in range(16):
        workspace = hidden.new_empty(32, *hidden.shape)
        hidden.add_(workspace[index].normal_(), alpha=0.01)
        del workspace
        torch.cuda.empty_cache()


@nvtx.range("running_total")
def running_total() -> torch.Tensor:
    """small_grid: a scan down four columns runs in one block."""
    return series.cumsum(0)


@nvtx.range("similarity")
def similarity() -> torch.Tensor:
    """long_kernel: a huge product in float32, which leaves the tensor cores out."""
    return embeddings @ embeddings.T


@nvtx.range("calibrate")
def calibrate() -> torch.Tensor:
    """late_load: PyTorch compiles erfinv at its first use, and the warm-up leaves it out."""
    return torch.erfinv(state * 0.5)


@nvtx.range("step")
def step(index: int) -> float:
    batch = upload(load_batch(index))
    smooth()
    hidden = forward(batch)
    normalize(hidden)
    total = score(hidden)
    augment(hidden)
    running_total()
    if index == 0:
        similarity()
    if index == STEPS - 2:
        calibrate()
    return total


with nvtx.range("warm-up"):
    dataset = [torch.randn(4096, 8192).bfloat16() for _ in range(2)]
    weights = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) / 64
    embeddings = torch.randn(16384, 16384, device="cuda")
    series = torch.rand(65536, 4, device="cuda")
    state = torch.zeros(1024, device="cuda")
    step(0)
    torch.cuda.synchronize()

began = time.perf_counter()
total = sum(step(index) for index in range(STEPS))
torch.cuda.synchronize()
print(f"score {total:.0f} in {time.perf_counter() - began:.2f} s")
