"""The library's side of a training loop, through the C ABI and with no framework."""

import json
import time

import stand_in
from harness import COMMAND, call, execute

LAUNCHES = 1000


def loop(most_steps=60, rest=0):
    """Launches faster than the budget can record. It asks for layers from step 31 on, at a cost that only two get."""
    from cupti_otel import _abi

    api, cuda = _abi.api(), stand_in.cuda()
    kernel = cuda.stand_in_kernel(b"tiny", 1000)
    block = api.define_layer(b"block", 5, b"Block", 5, 0)
    layered = []
    for number in range(1, most_steps + 1):
        if number > 60 and len(layered) == 2:
            break
        api.start_training_step()
        api.name_training_step(b"train step", 10, -1)
        # The first steps use up the credit that a program starts with.
        has_layers = number > 30 and api.record_layers(100_000_000)
        api.set_phase(2)
        if has_layers:
            layered.append(number)
            api.set_layer(block)
        for _ in range(LAUNCHES):
            cuda.stand_in_launch(kernel)
        api.set_phase(0)
        cuda.cudaDeviceSynchronize()
        time.sleep(rest)
    api.end_training_step()
    stand_in.finish(layered)


def loop_until_two_have_layers():
    """It rests, or a debug build's worker could not keep up for so long."""
    loop(100_000, rest=0.015)


def trace(tmp_path, function, **variables):
    """Gives the steps that had layers, each step's basis, and the spans."""
    folder = stand_in.build(tmp_path)
    with stand_in.collector() as (url, received):
        done = execute(
            *(COMMAND, "run", "--protocol", "http/json", "--", *call(function)),
            OTEL_EXPORTER_OTLP_ENDPOINT=url,
            CUPTI_OTEL_SHUTDOWN_TIMEOUT="60s",
            LD_LIBRARY_PATH=folder,
            CUPTI_OTEL_CUPTI_PATH=folder / "libcupti.so.13",
            **variables,
        )
    spans = stand_in.Spans(received)
    steps = {span["spanId"]: int(span["values"]["gpu.step.number"]) for span in spans.of_type("step")}
    in_steps = [work for work in spans.of_type("work") if work["parentSpanId"] in steps]
    basis = {steps[work["parentSpanId"]]: work["values"]["gpu.work.basis"] for work in in_steps}
    return json.loads(done.stdout), basis, spans


def test_steps_that_were_to_have_layers_while_cupti_was_detached_get_them_in_the_next_burst(tmp_path):
    (first, second), basis, spans = trace(tmp_path, loop_until_two_have_layers)
    assert first > 36 and second == first + 1
    assert basis[first] == basis[second] == "measured" and basis[first - 20] == "estimated"
    assert [int(span["values"]["gpu.work.kernels"]) for span in spans.of_type("layer")] == [LAUNCHES] * 2


def test_the_steps_that_get_layers_are_recorded_whole_while_others_are_not(tmp_path):
    # On a busy machine the loop is slow enough for the default budget to record it all.
    layered, basis, spans = trace(tmp_path, loop, CUPTI_OTEL_OVERHEAD_BUDGET="0.1%", CUPTI_OTEL_DETACH="off")
    assert layered == [33, 36]
    assert sorted(basis) == list(range(1, 61))
    assert basis[33] == basis[36] == "measured"
    assert [basis[number] for number in range(37, 61)].count("estimated") > 12
    assert [int(span["values"]["gpu.work.kernels"]) for span in spans.of_type("layer")] == [LAUNCHES] * 2
