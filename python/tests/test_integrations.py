"""An integration never breaks its library. `tests/engines` has the real engines; these are made up, to be broken."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import COMMAND, RUN, TESTS, execute, in_child, python

PACKAGE = "transformers/generation/continuous_batching"
FILES = {
    "transformers/__init__.py": "__version__ = '9.9'",
    "transformers/generation/__init__.py": "",
    f"{PACKAGE}/__init__.py": "from . import continuous_api",
    f"{PACKAGE}/requests.py": """
        class RequestState:
            request_id, position_offset, initial_tokens = "a", 0, [1]
            def __post_init__(self): pass
            def create_equivalent_initial_request(self): pass
    """,
    f"{PACKAGE}/input_outputs.py": """
        class ContinuousBatchingIOs:
            def prepare_batch_tensors(self, requests_in_batch): pass
    """,
    f"{PACKAGE}/continuous_api.py": """
        from types import SimpleNamespace
        from . import input_outputs, requests
        class ContinuousBatchProcessor:
            scheduler = SimpleNamespace(active_requests={}, waiting_requests={})
            def prepare_next_batch(self):
                batch = [SimpleNamespace(state=requests.RequestState(), query_length=1)]
                input_outputs.ContinuousBatchingIOs().prepare_batch_tensors(batch)
                return True
            def _generation_step(self, model):
                return model()
            def warmup(self): pass
    """,
}
# It prints the step that each of two turns is in, and the step after them.
SERVES = """
    import probe
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
    processor = ContinuousBatchProcessor()
    steps = [processor.prepare_next_batch() and processor._generation_step(probe.seen).step for _ in range(2)]
    print(*steps, probe.seen().step)
    with probe.span() as span:
        probe.expect(span)
"""
OFF = "cupti-otel: the transformers integration is off for transformers 9.9, so requests get no share"


def library(folder, old="", new=""):
    """Writes the library with one word changed. Returns a search path that has it."""
    for name, text in FILES.items():
        (file := folder / name.replace(old, new)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).replace(old, new))
    return f"{folder}:{TESTS}"


def test_a_release_that_has_all_is_followed(tmp_path):
    done = execute(*RUN, *python(SERVES), PYTHONPATH=library(tmp_path))
    assert (done.stdout, done.stderr) == ("1 2 0\n", "")


@pytest.mark.parametrize(
    ("renamed", "reason"),
    [
        ("input_outputs", "transformers.generation.continuous_batching.input_outputs is missing"),
        ("prepare_batch_tensors", "input_outputs.ContinuousBatchingIOs.prepare_batch_tensors is missing"),
        ("query_length", "has no attribute 'query_length'"),
        # This one is read when a step is already open.
        ("active_requests", "has no attribute 'active_requests'"),
    ],
)
def test_a_release_that_lacks_something_costs_one_line_and_only_that_integration(tmp_path, renamed, reason):
    done = execute(*RUN, *python(SERVES), PYTHONPATH=library(tmp_path, renamed, "other"))
    assert done.stdout == "0 0 0\n"
    assert done.stderr.startswith(OFF) and reason in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons keep our frame")
def test_the_librarys_own_exception_passes_unchanged_and_ends_the_step(tmp_path):
    code = """
    import traceback
    try:
        processor.prepare_next_batch() and processor._generation_step(lambda: 1 / 0)
    except ZeroDivisionError:
        print(probe.seen().step, "cupti_otel" in traceback.format_exc())
    """
    done = execute(*RUN, *python(SERVES + code), PYTHONPATH=library(tmp_path))
    assert (done.stdout, done.stderr) == ("1 2 0\n0 False\n", "")


@pytest.mark.parametrize(
    ("variable", "file", "steps"),
    [("vllm, Transformers", None, "0 0 0"), (None, "[transformers]", "0 0 0"), ("vllm", None, "1 2 0")],
)
def test_the_setting_turns_off_those_that_it_names(tmp_path, variable, file, steps):
    (tmp_path / "settings.yaml").write_text(f"disabled_integrations: {file}")
    settings = {"CUPTI_OTEL_DISABLED_INTEGRATIONS": variable, "CUPTI_OTEL_CONFIG": file and tmp_path / "settings.yaml"}
    done = execute(*RUN, *python(SERVES), PYTHONPATH=library(tmp_path), **settings)
    assert (done.stdout, done.stderr) == (f"{steps}\n", "")


@pytest.mark.parametrize(
    ("module", "loaded"),
    [("transformers", []), (PACKAGE.replace("/", "."), ["_patching", "_serving", "transformers"])],
)
def test_nothing_is_loaded_for_an_engine_that_is_not_used(tmp_path, module, loaded):
    code = f"""
        import sys, {module}
        ours = {{name.rpartition(".")[2] for name in sys.modules if name.startswith("cupti_otel.")}}
        print(sorted(ours & {{"_patching", "_serving", "sglang", "transformers", "vllm"}}))
    """
    assert execute(*RUN, *python(code), PYTHONPATH=library(tmp_path)).stdout == f"{loaded}\n"


def doctor(folder, path, **variables):
    """Gives the status of the check, and the state of each integration."""
    (folder / "python").write_text(f'#!/bin/sh\nexec "{Path(sys.executable).resolve()}" -s "$@"\n')
    (folder / "python").chmod(0o755)
    environment = {"PATH": folder, "PYTHONPATH": path, **variables}
    environment |= {"CUPTI_OTEL_TRACES": "false", "CUPTI_OTEL_METRICS": "false"}
    report = json.loads(subprocess.run([COMMAND, "doctor", "--json"], env=environment, capture_output=True).stdout)
    (check,) = (check for check in report["checks"] if check["name"] == "integrations")
    return check["status"], dict(line.split(": ", 1) for line in check["details"])


def test_doctor_lists_each_integration_with_its_state(tmp_path):
    status, states = doctor(tmp_path, library(tmp_path), CUPTI_OTEL_DISABLED_INTEGRATIONS="vllm,training")
    assert (status, states["transformers"]) == ("ok", "on, for transformers 9.9")
    assert (states["vllm"], states["sglang"]) == ("off, by disabled_integrations", "not installed")
    code = "from cupti_otel._integrations import INTEGRATIONS; print(*INTEGRATIONS)"
    assert set(execute(*RUN, *python(code)).stdout.split()) == set(states)


def test_doctor_warns_of_a_release_that_lacks_something(tmp_path):
    status, states = doctor(tmp_path, library(tmp_path, "_generation_step", "other"))
    assert status == "warning" and states["transformers"].startswith("off for transformers 9.9: ")
    assert states["transformers"].endswith("ContinuousBatchProcessor._generation_step is missing")


@in_child
def test_an_engines_step_outlasts_spans_contexts_and_the_programs_own_steps_inside_it():
    import contextvars
    from contextlib import nullcontext

    import cupti_otel
    from cupti_otel.integrations._serving import OpenStep
    from probe import seen, span

    engine = OpenStep()
    for around in (nullcontext(), cupti_otel.step("outer", [])):
        with around:
            outer = seen().step
            engine.start(b"", b"", b"", 1)
            own = seen().step
            with span():
                assert seen().step == contextvars.copy_context().run(seen).step == own != outer
            with cupti_otel.step("inner", []):
                assert seen().step not in (0, own, outer)
            assert seen().step == own
            engine.end()
            assert seen().step == outer


@in_child
def test_only_a_whole_traceparent_names_a_span():
    from cupti_otel._abi import EMPTY
    from cupti_otel.integrations._serving import record_of_headers

    trace, span = "12" * 16, "34" * 8
    for header in (f"00-{trace}-{span}-01", f" 00-{trace}-{span}-01\r", f"01-{trace}-{span}-01-more"):
        assert record_of_headers({"traceparent": header}).hex().startswith(f"{trace}{span}0101")
    wrong = [None, 7, "", f"ff-{trace}-{span}-01", f"00-{'0' * 32}-{span}-01", f"00-{trace}-{'0' * 16}-01"]
    for header in [*wrong, f"00-{trace}-{span}", f"00-{trace[1:]}-{span}-01", f"00-{trace}-{span}-zz"]:
        assert record_of_headers({"traceparent": header}) == EMPTY


@in_child
def test_a_span_is_finished_with_its_last_request_and_the_table_is_bounded():
    from cupti_otel.integrations._serving import MAX_REQUESTS, Requests

    requests = Requests()
    for name in "abb":
        requests.add(name, b"shared")
    assert (requests.remove(["a", "unknown"]), requests.remove(["b"]), requests.remove(["b"])) == ([], [b"shared"], [])
    for number in range(MAX_REQUESTS + 10):
        requests.add(str(number), b"%d" % number)
    assert len(requests.records) == len(requests._sharers) == MAX_REQUESTS and "10" in requests.records
