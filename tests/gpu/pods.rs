//! What a pod asks of the real driver. `integration/tests/test_pods.py` runs the pods themselves, on the stand-in.

use std::os::unix::process::ExitStatusExt;

use crate::harness::{built, command, scratch, succeed};
use crate::support::receiver::Receiver;
use crate::support::telemetry::{Metrics, Spans};

const PROGRAM: &str = "
import os, subprocess, sys, torch
assert 'cupti_otel' in sys.modules
matrix = torch.ones(256, 256, device='cuda')
(matrix @ matrix).sum().item()
subprocess.Popen(['sh', '-c', f'sleep 0.2; kill {os.getpid()}'])
while True:
    (matrix @ matrix).sum().item()
";

#[test]
fn the_driver_sees_the_preloaded_defaults_and_sigterm_leaves_whole_counts() {
    let (volume, receiver) = (scratch("volume"), Receiver::start());
    succeed(&mut command(&[&built("cupti-otel"), "install", &volume]));
    let mut program = command(&["python", "-c", PROGRAM]);
    program.envs([
        ("LD_PRELOAD", format!("{volume}/libcupti_otel_preload.so:{volume}/libcupti_otel_hooks.so")),
        ("CUPTI_OTEL_PYTHONPATH", format!("{volume}/python")),
        ("CUPTI_OTEL_DEFAULT_CUDA_INJECTION64_PATH", format!("{volume}/libcupti_otel.so")),
        ("CUPTI_OTEL_DEFAULT_CUPTI_OTEL_ENDPOINT", receiver.url()),
    ]);
    program.env("CUPTI_OTEL_MODE", "full");
    let output = program.env("CUPTI_OTEL_METRIC_INTERVAL", "1h").output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGTERM), "{}", String::from_utf8_lossy(&output.stderr));
    let launches = Metrics::new(&receiver.metric_requests()).total("gpu.kernel.launches");
    assert!(launches > 100.0);
    assert_eq!(Spans::new(receiver.spans()).of("kernel").len() as f64, launches);
}
