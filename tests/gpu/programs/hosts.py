"""Python programs that are hard on a tracer. The argument names one. Each prints a line of JSON."""

import glob
import gzip
import json
import os
import signal
import sys
import tempfile
import time

from opentelemetry.sdk.trace import TracerProvider

tracer = TracerProvider().get_tracer("hosts")


def in_span(work, times):
    """Returns the span's id and times."""
    with tracer.start_as_current_span("phase") as span:
        work(times)
    return {"span_id": f"{span.get_span_context().span_id:016x}", "start": span.start_time, "end": span.end_time}


def around_two_profiles(work, profile):
    work(1)
    phases, seen = [in_span(work, 100)], []
    for _ in range(2):
        seen.append(profile(lambda: work(1000)))
        phases.append(in_span(work, 100))
    return {"seen": seen, "phases": phases}


def torch_profiler():
    import torch

    values = torch.empty(1 << 26, device="cuda")

    def work(times):
        for _ in range(times):
            values.add_(1)
        torch.cuda.synchronize()

    def profile(run):
        with torch.profiler.profile() as profiler:
            run()
        on_gpu = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        return sum(event.device_time > 0 for event in on_gpu)

    return around_two_profiles(work, profile)


def jax_profiler():
    import jax

    values, step = jax.numpy.ones(1 << 26), jax.jit(lambda x: x + 1)

    def work(times):
        for _ in range(times):
            step(values).block_until_ready()

    def profile(run):
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                run()
            (path,) = glob.glob(f"{folder}/**/*.trace.json.gz", recursive=True)
            with gzip.open(path) as file:
                return sum("kernel_details" in event.get("args", {}) for event in json.load(file)["traceEvents"])

    return around_two_profiles(work, profile)


def data_loader():
    import torch

    total = torch.empty(4, device="cuda").fill_(0)
    loader = torch.utils.data.DataLoader(torch.ones(400), batch_size=4, num_workers=4, multiprocessing_context="fork")
    for _ in range(2):
        for batch in loader:
            total.add_(batch.cuda())
    return total.tolist()


def killed():
    import torch

    values = torch.empty(8, device="cuda")
    for _ in range(500):
        values.add_(1)
    torch.cuda.synchronize()
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    print(json.dumps({f.__name__: f for f in (torch_profiler, jax_profiler, data_loader, killed)}[sys.argv[1]]()))
