"""Finds how idle a training loop leaves the GPU, by `torch.profiler`."""

import torch

# The first steps load code and take memory, which is start-up.
START_UP_STEPS = 5


def measure_if(is_wanted, train, device):
    """Calls `train`, which gives the times at which its steps began. Counts up to the end of the GPU's last work."""
    if not is_wanted:
        train()
        return None
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as profiler:
        start = train()[START_UP_STEPS]
    events = profiler.profiler.kineto_results.events()
    work = [it for it in events if it.device_type().name.lower() == device and not it.is_user_annotation()]
    idle, busy_until = 0, start
    for begin, end in sorted((it.start_ns(), it.start_ns() + it.duration_ns()) for it in work):
        idle += max(begin - busy_until, 0)
        busy_until = max(busy_until, end)
    return idle / (busy_until - start)
