//! CUPTI comes and goes, and the hooks count meanwhile. The stand-in aborts where detaching crashes a real program.

use cupti_otel::internal::model::event::{AttachmentState, CallKind, Event};

use super::annotations::recorded::Recorded;
use crate::support::stand_in::{Cuda, built};
use crate::support::traced::{Outcome, Program, counts, span_id};

fn hooked(scenario: &str) -> Program {
    Program::scenario(scenario).hooked()
}

fn restless(scenario: &str) -> Program {
    hooked(scenario).set("internal_restless", "bursts")
}

/// What the summary and the metric last said, which must agree.
#[track_caller]
fn attachment(outcome: &Outcome) -> AttachmentState {
    let state = outcome.summary().coverage.attachment.unwrap();
    let mut shown = outcome.metrics.by("cupti_otel.attachment", "cupti_otel.attachment.state");
    shown.retain(|_, processes| *processes > 0.0);
    let (_, name) = cupti_otel::internal::semconv::ATTACHMENT_STATES.into_iter().find(|it| it.0 == state).unwrap();
    assert_eq!(shown, counts(&[(name, 1.0)]));
    state
}

#[test]
fn counts_bytes_and_times_stay_right_through_cycles_however_the_driver_is_found() {
    for (cuda, run) in Cuda::RELEASES.map(|cuda| (cuda, restless("cycles").on(cuda).start())) {
        let outcome = run.finish();
        let (rounds, metrics) = (outcome.stderr.parse::<f64>().expect(&outcome.stderr), &outcome.metrics);
        let launches = metrics.by("gpu.kernel.launches", "gpu.kernel.name");
        assert_eq!(launches, counts(&[("node", 3.0 * rounds), ("plain", rounds)]), "{cuda:?}");
        let bytes = metrics.by("gpu.memcpy.io", "gpu.memcpy.direction");
        assert_eq!(bytes, counts(&[("device_to_host", 8.0 * rounds), ("host_to_device", 8.0 * rounds)]));
        let times = metrics.by("gpu.kernel.time", "gpu.kernel.name");
        let of_true_time = (times["plain"] + times["node"]) / (rounds * 11e-6);
        assert!((of_true_time - 1.0).abs() < 0.05, "{cuda:?}: {of_true_time}");
        let coverage = outcome.summary().coverage;
        assert!(coverage.detachments >= 25 && coverage.counted > 100 && coverage.measured > 100, "{coverage:?}");
        assert_eq!((outcome.anomalies(), metrics.total("gpu.memory.allocated")), (vec![], 32.0), "{cuda:?}");
    }
}

#[test]
fn a_launch_that_is_in_the_runtime_for_a_whole_cycle_is_counted_once() {
    let launches = hooked("launch_across_a_cycle").trace().metrics.by("gpu.kernel.launches", "gpu.kernel.name");
    assert_eq!([launches["node"], launches["plain"]], [6.0, 500.0]);
}

#[test]
fn the_budget_detaches_cupti_and_work_that_is_new_by_then_is_still_named_timed_and_owned() {
    let outcome = hooked("new_work_while_detached").trace();
    let launches = outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name");
    assert_eq!([launches["late"], launches["node"]], [30.0, 30.0]);
    assert!(outcome.metrics.by("gpu.kernel.time", "gpu.kernel.name")["late"] >= 30.0 * 10e-6 * 0.5);
    assert!(outcome.spans.kernels_by_owner()[&span_id(1)] > 0);
    assert_eq!((attachment(&outcome), outcome.summary().coverage.detachments), (AttachmentState::Detached, 2));
}

#[test]
fn new_graphs_are_counted_and_timed_whole_and_do_not_bring_cupti_back_ahead_of_the_budget() {
    let outcome = hooked("new_graphs_while_detached").trace();
    assert_eq!(outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name")["node"], 60.0);
    let seconds = outcome.metrics.by("gpu.kernel.time", "gpu.kernel.name")["(not timed singly)"];
    assert!((0.03..0.07).contains(&seconds), "{seconds}");
}

#[test]
fn cupti_stays_attached_where_it_must_and_the_metric_says_why() {
    use AttachmentState::{NoHooks, Profiler, RecordsSwitched, Settings, SeveralContexts, UnhookedCalls};
    let runs = [
        (restless("calls_past_the_hooks"), UnhookedCalls),
        (restless("two_devices"), SeveralContexts),
        (restless("two_devices").set("mode", "full"), Settings),
        (restless("two_devices").env("LD_PRELOAD", ""), NoHooks),
        (restless("paused_once"), RecordsSwitched),
        (hooked("profiled_between_bursts"), Profiler),
    ];
    for (run, state) in runs.map(|(program, state)| (program.start(), state)) {
        assert_eq!(attachment(&run.finish().silent()), state);
    }
}

#[test]
fn cupti_goes_only_when_a_capture_has_ended() {
    assert!(restless("open_capture").trace().summary().coverage.detachments > 0);
}

#[test]
fn a_graph_that_is_made_while_cupti_cannot_come_back_is_still_counted() {
    let launches = hooked("capture_beside_a_long_wait").trace().metrics.by("gpu.kernel.launches", "gpu.kernel.name");
    assert_eq!([launches["slow"], launches["node"]], [1.0, 11.0 + 18.0]);
}

#[test]
fn a_program_may_fork_and_exit_at_any_point_of_a_cycle() {
    for run in Cuda::RELEASES.map(|cuda| restless("forks_and_an_exit_amid_cycles").on(cuda).start()) {
        let outcome = run.finish().silent();
        assert!(outcome.summary().ended && outcome.summary().coverage.detachments >= 3);
    }
}

#[test]
fn the_exit_waits_for_an_attachment_that_is_under_way() {
    let outcome = hooked("exit_while_attaching").set("shutdown_timeout", "100ms").start().finish();
    assert!(outcome.status.success(), "{}", outcome.stderr);
}

#[test]
fn the_cycles_and_so_their_memory_have_a_cap() {
    let outcome = restless("cycles_to_the_cap").start().finish();
    assert_eq!(attachment(&outcome), AttachmentState::MemoryCap);
    let rounds = outcome.stderr.parse::<f64>().expect(&outcome.stderr);
    assert_eq!(outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name"), counts(&[("node", 3.0 * rounds)]));
}

#[test]
fn the_memory_that_cupti_takes_in_a_burst_goes_back_to_the_system() {
    assert_eq!(hooked("memory_across_a_cycle").trace().summary().coverage.detachments, 2);
}

#[test]
fn a_fault_and_a_shutdown_need_no_cupti() {
    let faulted = hooked("fault_while_detached").start().finish();
    assert_eq!(faulted.summary().failed_calls.len(), 1, "{:?}", faulted.summary().failed_calls);
    let ended = hooked("shut_down_while_detached").trace();
    assert!(!ended.metrics.by("gpu.kernel.launches", "gpu.kernel.name").contains_key("after"));
}

#[test]
fn a_graphs_copy_stays_a_copy_although_a_later_burst_reports_it_as_a_kernel() {
    let metrics = hooked("graph_with_a_copy_across_bursts").trace().metrics;
    assert_eq!(metrics.by("gpu.kernel.launches", "gpu.kernel.name").keys().collect::<Vec<_>>(), ["filler"]);
    assert_eq!(metrics.by("gpu.memcpy.io", "gpu.memcpy.direction"), counts(&[("device_to_device", 80.0)]));
}

#[test]
fn launches_after_a_graph_leak_nothing_in_either_mode() {
    for (mode, detach, leaked) in [("auto", "auto", "0"), ("full", "auto", "0"), ("full", "off", "3200")] {
        let outcome = hooked("launches_after_a_graph").set("mode", mode).set("detach", detach).start().finish();
        assert_eq!((&*outcome.stderr, outcome.kernels()), (leaked, counts(&[("node", 3), ("plain", 100)])), "{mode}");
        assert_eq!(outcome.spans.all.iter().filter(|span| span.name.contains("GraphInstantiate")).count(), 1, "{mode}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn under_run_cupti_is_detached_by_default() {
    let outcome = Program::scenario("shut_down_while_detached").set("mode", "auto").under_run(&[]).trace();
    assert_eq!(outcome.stdout, "done\n");
}

#[test]
#[cfg(target_arch = "aarch64")]
fn under_run_cupti_stays_attached_on_this_processor_and_leaks_nothing() {
    let outcome = Program::scenario("launches_after_a_graph").set("mode", "auto").under_run(&[]).start().finish();
    assert_eq!((&*outcome.stderr, attachment(&outcome)), ("0", AttachmentState::Unsupported));
}

#[test]
fn a_program_that_links_to_checkpoints_never_gets_cupti_and_is_still_counted_and_timed() {
    let program = || Program::new([built("checkpointing").into()]).set("mode", "auto");
    let outcome = program().under_run(&[]).trace();
    let metrics = &outcome.metrics;
    let launches = metrics.by("gpu.kernel.launches", "gpu.kernel.name");
    assert_eq!(launches, counts(&[("after", 20.0), ("before", 30.0), ("node", 5.0)]));
    assert_eq!(metrics.by("gpu.memcpy.io", "gpu.memcpy.direction"), counts(&[("device_to_device", 40.0)]));
    assert!(metrics.by("gpu.kernel.time", "gpu.kernel.name")["after"] >= 20.0 * 10e-6 * 0.5);
    assert_eq!((attachment(&outcome), outcome.summary().coverage.detachments), (AttachmentState::Detached, 0));
    // With no hooks to count in CUPTI's place, the checkpoint comes first.
    assert_eq!(program().start().finish().said_once("being checkpointed").state(), "failed");
}

#[test]
fn detach_always_does_the_same_for_a_checkpoint_from_outside() {
    let outcome = hooked("never_attached").set("detach", "always").trace();
    assert_eq!(
        outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name"),
        counts(&[("node", 3.0), ("plain", 100.0)])
    );
}

#[test]
fn with_no_cupti_a_context_is_forgotten_only_when_it_has_ended() {
    let metrics = hooked("context_released_in_a_capture_and_then_reset").set("detach", "always").trace().metrics;
    assert_eq!(metrics.by("gpu.kernel.launches", "gpu.kernel.name"), counts(&[("plain", 1.0)]));
    assert_eq!(metrics.total("gpu.memory.allocated"), 8.0);
}

#[test]
fn with_no_cupti_a_green_context_takes_its_memory_along() {
    let metrics = hooked("green_context_destroyed").set("detach", "always").trace().metrics;
    assert_eq!(metrics.total("gpu.memory.allocated"), 8.0);
}

#[test]
fn with_no_cupti_a_captured_host_function_or_free_is_known_not_to_have_run() {
    let recorded = Recorded::new();
    recorded.of(hooked("host_functions_and_frees_in_a_capture").set("detach", "always")).trace();
    let is_captured = |event| match event {
        Event::Call(call) if matches!(call.kind, CallKind::HostFunction | CallKind::Free) => Some(call.captured),
        _ => None,
    };
    let calls: Vec<_> = recorded.events().into_iter().filter_map(is_captured).collect();
    assert_eq!(calls, [true, true, false, false]);
}

#[test]
fn with_no_cupti_a_graph_that_was_changed_is_counted_as_an_estimate() {
    let outcome = hooked("changed_before_its_first_launch").set("detach", "always").trace();
    assert_eq!((outcome.metrics.total("gpu.kernel.launches"), outcome.summary().coverage.estimated), (12.0, 9));
}

#[test]
fn a_launch_that_fails_or_changes_stream_on_the_hooks_fast_path_is_told_as_it_was() {
    let outcome = hooked("unusual_launches_while_detached").trace();
    assert_eq!(outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name")["plain"], 1.0 + 2.0 * 20.0);
    assert_eq!(outcome.summary().failed_calls.values().sum::<u64>(), 20);
}
