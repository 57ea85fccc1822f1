//! The host's process stays its own. Its scenarios print or require what a rude guest would change.

use crate::support::stand_in::Cuda;
use crate::support::telemetry::{SpanExt, tally};
use crate::support::traced::{Program, counts};

#[test]
fn a_warning_into_a_closed_pipe_kills_nothing() {
    let outcome = Program::scenario("closed_stderr").env("STAND_IN_OTHER_TOOL", "Nsight").trace();
    assert_eq!((outcome.status.code(), outcome.state().as_str()), (Some(0), "other_tool"));
}

#[test]
fn a_warning_onto_a_full_disk_kills_nothing() {
    let outcome = Program::scenario("full_stderr").env("STAND_IN_OTHER_TOOL", "Nsight").trace();
    assert_eq!((outcome.status.code(), outcome.state().as_str()), (Some(0), "other_tool"));
}

#[test]
fn the_host_may_change_its_environment_all_the_time() {
    let outcome = Program::scenario("setenv_in_a_loop").trace();
    assert_eq!(outcome.kernels(), counts(&[("add", 21)]));
}

#[test]
fn debug_logging_takes_no_lock_that_cupti_needs() {
    let outcome = Program::scenario("many_threads").set("log_level", "debug").start().finish();
    assert!(outcome.stderr.contains("using "), "{}", outcome.stderr);
    assert_eq!(outcome.kernels(), counts(&[("add", 2560)]));
}

#[test]
fn errno_is_kept() {
    assert_eq!(Program::scenario("errno_is_kept").trace().spans.named("cudaLaunchKernel").len(), 3);
}

#[test]
fn our_threads_take_no_signals_and_we_install_no_handler() {
    assert_eq!(Program::scenario("signals_are_left_alone").trace().kernels(), counts(&[("add", 3)]));
}

#[test]
fn launches_from_256_threads_all_arrive_in_bounded_memory() {
    for cuda in [Cuda::V12_8, Cuda::V13_0] {
        let outcome = Program::scenario("many_threads").on(cuda).trace();
        let threads = tally(outcome.spans.named("cudaLaunchKernel").iter().map(|span| span.attribute("thread.id")));
        assert_eq!(tally(threads.into_values()), [(10, 256)].into());
        assert_eq!((outcome.kernels(), outcome.anomalies()), (counts(&[("add", 2560)]), vec![]));
    }
}

#[test]
fn a_launch_neither_allocates_nor_waits_in_the_steady_state() {
    let outcome = Program::scenario("steady_state").set("mode", "auto").trace();
    assert_eq!(outcome.metrics.total("gpu.kernel.launches"), 8.0 * 400.0 * 3.0);
}
