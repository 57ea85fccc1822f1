"""Runs real Python processes under the real command."""

import functools
import importlib.util
import inspect
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[1]
COMMAND = str(Path(os.environ.get("CUPTI_OTEL_TEST_COMMAND", ROOT / "target/debug/cupti-otel")).resolve())


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"NOT TESTED: {module} is not installed")


def execute(*command, cwd=None, **variables):
    """In a clean environment, less the variables that are None. The command must succeed."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        defaults = {"PATH": os.environ["PATH"], "PYTHONPATH": TESTS, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        environment = {name: str(value) for name, value in {**defaults, **variables}.items() if value is not None}
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


RUN = (COMMAND, "run", "--")


def python(code, *options):
    return (sys.executable, *options, "-c", textwrap.dedent(code))


def call(function, **arguments):
    """The command that calls a function of a test module."""
    return python(f"import {function.__module__} as m, inspect; inspect.unwrap(m.{function.__name__})(**{arguments!r})")


def in_child(test):
    """Runs the test's body under `cupti-otel run`, where it must also leave stderr empty."""
    assert not inspect.iscoroutinefunction(test)

    @functools.wraps(test)
    def parent(**arguments):
        assert execute(*RUN, *call(test, **arguments)).stderr == ""

    return parent
