"""`slow.py` with each of its problems fixed as its finding suggests.

cupti-otel run --mode full --start range:warm-up:1 --record mended.rec -- python examples/mended.py
cupti-otel report mended.rec --baseline slow.rec --fail-on any
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor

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
    """Other threads read ahead."""
    return batches[index].result()


@nvtx.range("upload")
def upload(batch: torch.Tensor) -> torch.Tensor:
    """The batch is pinned, and the host does not wait for the copy."""
    return batch.cuda(non_blocking=True)


@nvtx.range("smooth")
def smooth() -> None:
    """One launch replays all the kernels."""
    smoothing.replay()


@nvtx.range("forward")
def forward(hidden: torch.Tensor) -> torch.Tensor:
    for _ in range(16):
        hidden = torch.tanh(hidden @ weights)
    return hidden


@nvtx.range("normalize")
def normalize(hidden: torch.Tensor) -> None:
    """A stream keeps its order with no help from the host."""
    hidden.mul_(0.5)


@nvtx.range("score")
def score(hidden: torch.Tensor) -> torch.Tensor:
    """The sum stays on the GPU until the end."""
    return hidden[:128].sum(dtype=torch.float32)


@nvtx.range("augment")
def augment(hidden: torch.Tensor) -> None:
    """PyTorch's allocator reuses the workspace."""
    for index in range(16):
        workspace = hidden.new_empty(32, *hidden.shape)
        hidden.add_(workspace[index].normal_(), alpha=0.01)
        del workspace


@nvtx.range("running_total")
def running_total() -> torch.Tensor:
    """A scan in one dimension is spread over many blocks."""
    return torch.stack([column.cumsum(0) for column in series.unbind(1)], dim=1)


@nvtx.range("similarity")
def similarity() -> torch.Tensor:
    """bfloat16 runs on the tensor cores."""
    return embeddings @ embeddings.T


@nvtx.range("calibrate")
def calibrate() -> torch.Tensor:
    """The warm-up has compiled it."""
    return torch.erfinv(state * 0.5)


@nvtx.range("step")
def step(index: int) -> torch.Tensor:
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
    dataset = [torch.randn(4096, 8192).bfloat16().pin_memory() for _ in range(2)]
    weights = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) / 64
    embeddings = torch.randn(16384, 16384, device="cuda").bfloat16()
    series = torch.rand(65536, 4, device="cuda")
    state = torch.zeros(1024, device="cuda")
    smoothing = torch.cuda.CUDAGraph()
    with torch.cuda.graph(smoothing):
        for _ in range(200):
            state.mul_(0.99).add_(0.01)
    readers = ThreadPoolExecutor(4)
    batches: list[Future[torch.Tensor]] = [readers.submit(read, index) for index in range(STEPS)]
    calibrate()
    sum(step(index) for index in range(2)).item()

began = time.perf_counter()
total = sum(step(index) for index in range(STEPS)).item()
print(f"score {total:.0f} in {time.perf_counter() - began:.2f} s")
