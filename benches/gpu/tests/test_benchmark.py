"""The benchmark's arithmetic, and its harness on the stand-in CUDA."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest

import accuracy
import measure
import owners
import report
import stand_in
import stats
import targets
import variants
from harness import COMMAND
from relay import Relay

HERE = Path(__file__).parent


def rounds(values):
    return dict(enumerate(values))


def test_a_cost_in_rare_windows_is_seen():
    assert stats.excess(rounds(([1.0] * 9 + [1.5]) * 10), rounds([1.0] * 100)).value == pytest.approx(0.05)


def test_pairing_removes_the_hosts_drift():
    drift = [1 + number / 10 for number in range(40)]
    assert stats.excess(rounds(time * 1.02 for time in drift), rounds(drift)) == pytest.approx((0.02, 0.02, 0.02))


def test_only_shared_rounds_count():
    assert stats.difference({0: 3, 2: 3, 4: 3}, rounds([1, 50, 1, 50, 1])).value == 2
    assert stats.difference({0: 3, 2: 3}, rounds([1, 1, 1])) is None


def test_intervals_hold_the_truth_about_95_times_in_100():
    noise = random.Random(1)
    held = 0
    for _ in range(100):
        estimate = stats.excess(*(rounds(noise.gauss(mean, 0.05) for _ in range(30)) for mean in (1.02, 1)))
        held += estimate.low <= 0.02 <= estimate.high
    assert 88 <= held <= 99


def test_with_several_replicates_intervals_hold_though_processes_differ_for_good():
    noise = random.Random(1)

    def replicate():
        speeds = {"auto": noise.gauss(1.02, 0.03), "idle": noise.gauss(1, 0.03)}
        seconds = {name: rounds(noise.gauss(it, 0.01) for _ in range(10)) for name, it in speeds.items()}
        return {"seconds": seconds, "p99": {}}

    held = 0
    for _ in range(200):
        result = replicate()
        for number in range(1, 5):
            measure.add_replicate(result, number, replicate())
        estimate = stats.excess(*result["seconds"].values())
        held += estimate.low <= 0.02 <= estimate.high
    assert 180 <= held <= 198


def test_the_tail_of_each_variant_is_compared_with_untraced():
    def replicate(tail):
        seconds = {name: rounds([0.1] * 3) for name in ("untraced", "auto")}
        return {"steps_a_turn": 100, "seconds": seconds, "p99": {"untraced": [0.002], "auto": [tail]}}

    result = replicate(0.0021) | {"cpu": {}, "resident_mib": {}}
    measure.add_replicate(result, 1, replicate(0.0023))
    assert "| 2.200 | +10.0% |" in report.turns("eager", result).splitlines()[-1]


def test_a_verdict_needs_the_whole_interval():
    verdicts = [stats.verdict(stats.Estimate(2, 1, 3), limit) for limit in (3, 2, 1, 0)]
    assert verdicts == ["met", "unsure, under", "unsure, over", "MISSED"]


def test_training_is_held_to_one_percent_over_untraced_and_decoding_to_two():
    means = {"untraced": 1.0, "auto": 1.015, "torch-profiler": 1.03}
    times = {name: rounds([mean] * 5) for name, mean in means.items()}
    assert [row[3] for row in targets.time_targets("train", times)] == ["MISSED"]
    assert [row[3] for row in targets.time_targets("eager", times)] == ["met", "MISSED"]


def test_training_must_be_measured_whole_unless_it_follows_decoding():
    train = {"workload": "train", "launches": [100, 100], "measured": 99}
    assert [row[3] for row in targets.accuracy_targets(train, None)] == ["MISSED"]
    assert not list(targets.accuracy_targets(train, {"workload": "eager"}))


def test_the_programs_own_call_is_not_ours_for_passing_through_a_hook():
    stacks = {
        ("driver", "client", "hooks"): "driver",
        ("driver", "CUPTI", "driver", "client", "hooks"): "CUPTI",
        ("client", "hooks"): "client",
        ("hooks",): "client",
    }
    assert {stack: owners.owner([*stack, "program"]) for stack in stacks} == stacks


def test_memory_is_judged_after_the_worst_workload():
    turns = {mib: {"resident_mib": {"auto": 100 + mib, "full": None, "null-recording": 100}} for mib in (30, 70, 50)}
    assert [row[2:] for row in targets.memory_after_turns(turns)] == [("+70 MiB at most", "MISSED")]


def test_mappings_are_shown_only_against_the_recording_client():
    auto, floor = {"[heap]": 30, "anonymous": 50, "libc": 2}, {"[heap]": 25, "anonymous": 10, "libc": 2}
    turns = {"eager": {"mappings": {"auto": auto, "null-recording": floor}}, "storm": {"mappings": {"auto": auto}}}
    assert report.mappings(turns).splitlines()[4:] == ["| eager | auto | `anonymous` +40, `[heap]` +5 |"]


def test_the_stack_sampler_survives_exceptions(tmp_path):
    sources = [HERE / "throwing.cpp", HERE.parent / "stack_sampler.cpp"]
    subprocess.run(["c++", "-O2", *sources, "-o", tmp_path / "throwing"], check=True)
    assert int(subprocess.check_output([tmp_path / "throwing"], timeout=60)) > 100


def test_a_step_is_whole_only_with_every_kernel():
    launches = [[5, 9], [10, 2], [15, 1], [20, 2], [30, 3], [40, 3]]
    assert accuracy.whole_steps([10, 20, 30, 40], launches, kernels=9) == 2


def test_a_sample_belongs_to_whoever_caused_it():
    libc, below = owners.PROGRAM, [owners.CUPTI, owners.DRIVER, owners.PROGRAM]
    assert owners.owner([libc, owners.CLIENT, *below]) == owners.CLIENT
    assert owners.owner([owners.DRIVER, owners.CUPTI, owners.CLIENT, *below]) == owners.ASKED
    assert [owners.owner([libc, owners.DRIVER, *below[at:]]) for at in (0, 1)] == [owners.CUPTI, owners.DRIVER]
    assert owners.owner([libc]) == owners.PROGRAM


def test_an_extra_variants_values_may_hold_commas():
    variant = variants.parse_extra("both=FLOOR=gpu,graph,LD_PRELOAD=/a=b")
    assert (variant.tracer, variant.variables) == ("null", {"FLOOR": "gpu,graph", "LD_PRELOAD": "/a=b"})
    with pytest.raises(ValueError):
        variants.parse_extra("auto=A=1")


def test_a_warm_up_takes_whole_cycles_of_tokens():
    workers = [Mock(variant=variants.KNOWN[name]) for name in ("torch-profiler", "auto")]
    measure.warm_up(workers, "generate-by-token", step=0.013, seconds=0.5)
    assert [worker.ask.call_args.args[-1] for worker in workers] == [8, 40]


def test_a_relay_runs_from_pause_to_pause_on_the_callers_cores_and_passes_errors_on():
    seen, cores = [], os.sched_getaffinity(0)

    def work():
        for token in range(2):
            seen.append((token, os.sched_getaffinity(0)))
            relay.pause()
        if len(seen) == 4:
            raise ValueError("as scripted")

    relay, one = Relay(work), {min(cores)}
    relay.step()
    assert seen == [(0, cores)]
    try:
        os.sched_setaffinity(0, one)
        for _ in range(3):
            relay.step()
    finally:
        os.sched_setaffinity(0, cores)
    assert seen[1:] == [(1, one), (0, one), (1, one)]
    with pytest.raises(ValueError, match="as scripted"):
        relay.step()


def benchmark(folder, options):
    stand_in.build(folder)
    for name in (variants.NULL_CLIENT, variants.STORM, variants.TINY_PROGRAM):
        (folder / name).touch()
    sampler = [HERE.parent / "stack_sampler.cpp", "-o", folder / variants.STACK_SAMPLER]
    subprocess.run(["c++", "-shared", "-fPIC", *sampler], check=True)
    options = (
        f"--command={COMMAND} --build={folder} --out={folder} --nsys=false --workloads=eager --seconds=2 {options}"
    )
    variables = {"BENCH_WORKLOADS": "stand_in_workloads", "PYTHONPATH": str(HERE), "LD_LIBRARY_PATH": str(folder)}
    run = subprocess.run([sys.executable, HERE.parent / "run.py", *options.split()], env=os.environ | variables)
    return run.returncode, json.loads((folder / "results.json").read_text())


def test_each_replicate_has_its_own_processes_and_turns(tmp_path):
    status, results = benchmark(tmp_path, "--parts=turns --variants=control,auto --replicates=2 --thread-seconds=1")
    assert (status, list(results["received"])) == (0, ["auto", "auto-2"])
    control, auto = results["turns"]["eager"]["seconds"].values()
    assert {int(number) // stats.ROUNDS_A_REPLICATE for number in auto} == {0, 1}
    assert control.keys() == auto.keys()


def test_a_process_that_is_slow_for_good_is_baseline_corrected(tmp_path):
    options = "--parts=turns --variants=untraced --extra=slow=BENCH_PAUSE=0.02 --replicates=2 --thread-seconds=1"
    status, results = benchmark(tmp_path, f"{options} --baseline-seconds=2")
    assert (status, list(results["received"])) == (0, ["slow", "slow-2"])
    assert all(replicate["slow"] > 1.3 * replicate["untraced"] for replicate in results["slowness"]["eager"])
    means = {name: fmean(times.values()) for name, times in results["turns"]["eager"]["seconds"].items()}
    assert means["slow"] == pytest.approx(means["untraced"], rel=0.25)


def test_training_that_does_not_go_through_the_hooks_is_no_result(tmp_path):
    status, results = benchmark(tmp_path, "--parts=turns --variants=untraced,auto --workloads=train --thread-seconds=1")
    assert status == 1 and [warning[:28] for warning in results["warnings"]] == ["auto found no training steps"]


def test_variants_that_fail_are_dropped_and_the_rest_are_measured(tmp_path):
    options = """--parts=memory,turns,profile,accuracy
        --variants=untraced,auto,nsys --extra=dies=BENCH_FAULT=die --extra=hangs=BENCH_FAULT=hang
        --extra=absent=CUPTI_OTEL_ENABLED=false --memory-seconds=1
        --accuracy-workloads=eager,train --accuracy-seconds=2 --profile-seconds=1 --thread-seconds=1"""
    status, results = benchmark(tmp_path, options)
    assert status == 1
    assert sorted(warning.split()[0] for warning in results["warnings"]) == ["absent", "dies", "hangs", "nsys"]
    assert list(results["turns"]["eager"]["seconds"]) == ["untraced", "auto"]
    assert sum(results["turns"]["eager"]["cpu"]["auto"].values()) > 0
    samples = results["profiles"]["eager"]["auto"]["owners"]
    assert samples[owners.PROGRAM] > samples[owners.DRIVER] > 0
    assert list(results["memory"]) == ["auto"]
    mappings, resident = (results["turns"]["eager"][key]["auto"] for key in ("mappings", "resident_mib"))
    assert mappings["anonymous"] > 8 and sum(mappings.values()) == pytest.approx(resident, rel=0.1)
    eager, train, both = results["accuracy"]
    assert eager["launches"] == [2 * eager["steps"]] * 2
    assert both["launches"] == [2 * (eager["steps"] + train["steps"])] * 2
    assert eager["whole_steps"] > 0
    assert "| auto against full | equal launches |" in (tmp_path / "report.md").read_text()
