"""A client that protoc generates from our .proto, with gRPC's own library and its default settings."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import stand_in
from harness import COMMAND, ROOT, needs


@needs("grpc_tools")
def test_a_generated_client_gets_samples_under_python_frames(tmp_path, monkeypatch):
    import grpc

    monkeypatch.syspath_prepend(ROOT / "proto")
    messages, services = grpc.protos_and_services("gpu_profiling.proto")
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "CUDA_INJECTION64_PATH": COMMAND,
            "CUPTI_OTEL_PC_SAMPLING": "armed",
            "CUPTI_OTEL_TRACES": "false",
            "CUPTI_OTEL_METRICS": "false",
            "LD_LIBRARY_PATH": str(stand_in.build(tmp_path)),
            "STAND_IN_CUBIN": str(ROOT / "tests/data/stalls-sm90.cubin"),
            "TMPDIR": folder,
        }
        launcher = [sys.executable, ROOT / "tests/stand_in/host/launcher.py"]
        with subprocess.Popen(launcher, env=environment, stdin=subprocess.PIPE) as program:
            socket, deadline = Path(folder, f"cupti-otel-{os.geteuid()}/{program.pid}.sock"), time.monotonic() + 60
            while not socket.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            with grpc.insecure_channel(f"unix:{socket}") as channel:
                profile = services.GPUProfilingServiceStub(channel).PerformGPUProfiling
                response = profile(messages.GPUProfilingRequest(duration=1000), timeout=60, wait_for_ready=True)
                pprof = services.PprofServiceStub(channel).Profile(messages.GPUProfilingRequest(duration=300))
                with pytest.raises(grpc.RpcError, match="a profile lasts from 1ms to 5m"):
                    profile(messages.GPUProfilingRequest())
    assert program.returncode == 0
    assert pprof.pprof.startswith(b"\x1f\x8b") and "chase" in pprof.summary[1]

    (tree,), (data,) = response.cpuCallingCtxTree, response.pcSamplingData
    assert tree.root.childs[0].funcName == "<module>"
    assert data.totalSamples == sum(stall.samples for pc in data.pPcData for stall in pc.stallReason) > 0
    assert set(response.stallReasonNames.values()) == {"barrier", "long_scoreboard", "selected"}
    assert {edge.dstFuncName for edge in response.gpuCallingGraphs[0].edges} == {"inner", "outer"}
    for pc in data.pPcData:
        node, names = tree.nodeMap[pc.parentCPUPCID], []
        while node.id != tree.rootID:
            names.append(node.funcName)
            node = tree.nodeMap[node.parentID]
        assert (pc.functionName, pc.fileName, names[-2:]) == ("chase", "/src/stalls.cuh", ["serve", "<module>"])
