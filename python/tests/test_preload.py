"""The library that a pod loads into every process. Here LD_PRELOAD names it; `integration/pods` has the real file."""

import json
import os
import signal
import subprocess
import sys

import pytest

import stand_in
from harness import COMMAND, TESTS, call, execute, python

SEES = """
    import json, os, sys
    print(json.dumps([os.environ.get("PYTHONPATH"), sys.path, "cupti_otel" in sys.modules]))
"""


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume")
    execute(COMMAND, "install", folder)
    return folder


@pytest.fixture
def pod(volume):
    return {
        "LD_PRELOAD": ":".join((volume / "ld.so.preload").read_text().splitlines()),
        "CUPTI_OTEL_PYTHONPATH": volume / "python",
        "CUPTI_OTEL_DEFAULT_CUDA_INJECTION64_PATH": volume / "libcupti_otel.so",
    }


def compiled(path, source, *flags):
    subprocess.run(["cc", "-xc", "-", "-xnone", "-o", path, *flags], input=source, text=True, check=True)
    return path


def test_it_needs_no_library_and_no_release_of_glibc(pod):
    preload, hooks = pod["LD_PRELOAD"].split(":")
    assert "NEEDED" not in execute("readelf", "--dynamic", preload, hooks).stdout
    symbols = [line.split()[-2:] for line in execute("nm", "--dynamic", preload).stdout.splitlines()]
    assert {name for kind, name in symbols if kind == "U"} == {"__errno_location", "mmap"}
    assert {name for kind, name in symbols if kind == "T"} == {
        "getenv",
        "sigaction",
        "signal",
        "__asan_default_options",
    }


@pytest.mark.parametrize("own", [None, "", "/app", "/app::relative"])
def test_python_gets_the_module_and_keeps_its_own_path_and_variable(pod, own):
    plain, traced = (execute(*python(SEES), PYTHONPATH=own, **variables) for variables in ({}, pod))
    assert (json.loads(traced.stdout), traced.stderr) == ([own, json.loads(plain.stdout)[1], True], "")


def test_a_script_that_sets_its_own_path_is_followed_too(pod):
    done = execute("bash", "-c", 'PYTHONPATH=/app exec "$@"', "bash", *python(SEES), **pod)
    assert json.loads(done.stdout)[::2] == ["/app", True]


@pytest.mark.parametrize("option", ["-I", "-E", "-S"])
def test_a_python_that_keeps_to_itself_is_left_to(pod, option):
    plain, traced = (execute(*python(SEES, option), **variables) for variables in ({}, pod))
    variable, path, is_imported = json.loads(traced.stdout)
    if option == "-S":
        # No `sitecustomize` runs to take our folder off the path again.
        path.remove(str(pod["CUPTI_OTEL_PYTHONPATH"]))
    assert ([variable, path, is_imported], traced.stderr) == (json.loads(plain.stdout), "")


def test_an_old_python_starts_silently(pod):
    found = os.environ.get("CUPTI_OTEL_TEST_OLD_PYTHONS", "").split()
    if not found:
        pytest.skip("NOT TESTED: name Pythons older than 3.9 in CUPTI_OTEL_TEST_OLD_PYTHONS")
    for old in found:
        plain, traced = (execute(old, "-B", *python(SEES)[1:], **variables) for variables in ({}, pod))
        assert (traced.stdout, traced.stderr) == (plain.stdout, "")


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_default_gives_way_to_a_value_and_is_inherited_like_one(pod, shell):
    defaults = {f"CUPTI_OTEL_DEFAULT_{name}": "a default" for name in ("NAME", "NAME_SET", "EMPTY")}
    script = """
        printenv NAME NAME_SET EMPTY
        env -u NAME printenv NAME || echo unset
        env -i LD_PRELOAD="$LD_PRELOAD" printenv | cut -d = -f 1
    """
    done = execute(shell, "-c", script, NAME_SET="own", EMPTY="", **pod, **defaults)
    assert (done.stdout, done.stderr) == ("a default\nown\n\nunset\nLD_PRELOAD\n", "")


def test_a_c_program_finds_its_variables_where_they_were(pod, tmp_path):
    """setproctitle looks for the command line just before the first variable, and PYTHONPATH is only Python's."""
    source = """
        #include <errno.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        extern char **environ;
        int main(int count, char **words) {
          printf("%d %d %s ", errno, environ[0] == strchr(words[count - 1], 0) + 1, getenv("PYTHONPATH"));
          setenv("NEW", "1=2", 1), unsetenv("PATH");
          printf("%s %d ", getenv("NEW"), getenv("PATH") || getenv("NE") || getenv("NEWER") || getenv(""));
          clearenv();
          printf("%d", getenv("NEW") != NULL);
        }
    """
    done = execute(compiled(tmp_path / "program", source), PYTHONPATH="/app", **pod)
    assert (done.stdout, done.stderr) == ("0 1 /app 1=2 0 0", "")


def test_getenv_can_be_called_while_libraries_are_still_being_relocated(pod, tmp_path):
    library = """
        #include <stdlib.h>
        static int answer(void) { return 0; }
        static void *choose(void) { return getenv("SLOWLY") ? NULL : answer; }
        static int chosen(void) __attribute__((ifunc("choose")));
        int call(void) { return chosen(); }
    """
    library = compiled(tmp_path / "libchoosy.so", library, "-shared", "-fPIC", "-Wl,-z,now")
    program = compiled(tmp_path / "program", "int call(void); int main(void) { return call(); }", library)
    assert execute(program, **pod).stderr == ""


def test_a_program_with_address_sanitizer_runs(pod, tmp_path):
    try:
        program = compiled(tmp_path / "program", "int main(void) { return 0; }", "-fsanitize=address")
        execute(program)
    except (subprocess.CalledProcessError, AssertionError):
        pytest.skip("NOT TESTED: AddressSanitizer does not work here")
    assert execute(program, **pod).stderr == ""


def ends_as_uvicorn_does():
    given = signal.signal(signal.SIGTERM, lambda *_: None)
    stand_in.launch()
    stand_in.finish()
    assert signal.signal(signal.SIGTERM, given) != given == signal.SIG_DFL
    signal.raise_signal(signal.SIGTERM)
    sys.exit("the signal was survived")


def test_a_program_that_gives_sigterm_its_default_action_back_still_sends_everything(pod, tmp_path):
    with stand_in.collector() as (url, spans):
        variables = pod | {"PYTHONPATH": TESTS, "LD_LIBRARY_PATH": stand_in.build(tmp_path)}
        variables |= {"CUPTI_OTEL_SHUTDOWN_TIMEOUT": "60s"}
        variables |= {"CUPTI_OTEL_ENDPOINT": url, "CUPTI_OTEL_PROTOCOL": "http/json"}
        done = subprocess.run(call(ends_as_uvicorn_does), env=variables, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
    assert stand_in.Spans(spans).kernels() == {(None, "add"): 1}
