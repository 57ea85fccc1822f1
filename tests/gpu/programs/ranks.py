"""One of the ranks that share a GPU and all-reduce through Gloo. Rank 1 has four times the work."""

import os
import sys

import torch
import torch.distributed as dist
from torch.cuda import nvtx

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def step() -> None:
    with nvtx.range("forward"):
        for _ in range(16 if rank == 1 else 4):
            gradient = (weights @ weights)[0].float()
    with nvtx.range("all_reduce"):
        dist.all_reduce(gradient)


with nvtx.range("warm-up"):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
    weights = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    step()
for _ in range(20):
    step()
dist.destroy_process_group()
