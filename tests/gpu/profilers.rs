//! A profiler that reaches CUPTI by its newer calls, or through a copy of its own, gets its records, and we resume.

use crate::harness::{GPU, MODES, PROGRAMS, Run, nvcc, other_cuptis, scratch};

#[test]
fn tritons_proton_counts_all_its_launches_and_we_resume_after_it() {
    let _shared = GPU.read();
    let run = Run::in_mode("auto", &["python", &format!("{PROGRAMS}/profiled.py"), "proton", &scratch("proton"), "1"]);
    assert_eq!(run.stdout(), "50\n");
    let [launched, timed] =
        ["gpu.kernel.launches", "gpu.kernel.duration"].map(|it| run.metrics.by(it, "gpu.kernel.name"));
    assert_eq!(["before", "during", "after"].map(|kernel| launched[kernel]), [100.0, 50.0, 20.0]);
    assert_eq!(["before", "after"].map(|kernel| timed[kernel]), [100.0, 20.0]);
    assert_eq!(run.metrics.total("cupti_otel.anomalies"), 0.0, "the later kernels must have their calls");
}

#[test]
fn a_client_of_the_v2_calls_gets_its_records_and_we_resume_after_it() {
    let program = nvcc("v2_client", &[&format!("{PROGRAMS}/v2_client.cu"), "-ldl"]);
    let _shared = GPU.read();
    let mut clients = 0;
    for library in other_cuptis() {
        for mode in MODES {
            let variables = [("CUPTI_OTEL_MODE", mode), ("CUPTI_OTEL_CUPTI_PATH", &library)];
            let run = Run::of(&[], &variables, &[&program, &library]);
            assert!(run.output.status.success());
            if run.stdout() == "too old\n" {
                break;
            }
            assert_eq!(run.stdout(), "100 kernels\n");
            assert_eq!((run.spans.of("kernel").len(), run.metrics.total("gpu.kernel.launches")), (30, 130.0));
            clients += 1;
        }
    }
    assert!(clients > 0, "CUPTI_OTEL_TEST_CUPTIS must name a libcupti of 13.2 or later");
}
