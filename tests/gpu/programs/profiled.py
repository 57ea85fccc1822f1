"""Profiles 50 kernels between other launches, and prints how many the profiler counted.

The arguments are `proton` or `torch`, where a profile may go, and how many hundreds of launches come before it.
"""

import json
import sys
import time

import torch
import triton
import triton.language as tl


@triton.jit
def before(total):
    tl.atomic_add(total, 0)


@triton.jit
def during(total):
    tl.atomic_add(total, 1)


@triton.jit
def after(total):
    tl.atomic_add(total, 100)


def run(kernel, launches):
    for _ in range(launches):
        kernel[(1,)](total)
    torch.cuda.synchronize()


def with_proton():
    import triton.profiler as proton

    proton.start(sys.argv[2])
    run(during, 50)
    proton.finalize()
    with open(f"{sys.argv[2]}.hatchet") as file:
        nodes = json.load(file)[:1]
    for node in nodes:
        nodes.extend(node["children"])
    return sum(node["metrics"].get("count", 0) for node in nodes if node["frame"]["name"] == "during")


def with_torch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(during, 50)
    return sum(event.count for event in profile.key_averages() if event.key == "during")


total = torch.zeros(1, dtype=torch.int32, device="cuda")
for _ in range(int(sys.argv[3])):
    run(before, 100)
time.sleep(0.3)
print({"proton": with_proton, "torch": with_torch}[sys.argv[1]]())
run(after, 20)
assert total.item() == 2050
