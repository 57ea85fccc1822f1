//! `auto` while it switches the records. The stand-in aborts at the switches that hang or crash the real CUPTI.

use cupti_otel::internal::model::event::{Call, CorrelationId, Event, Recorded, Stream, ThreadId, Time};
use cupti_otel::internal::model::summary::Anomaly;
use cupti_otel::internal::semconv::UNTIMED_KERNELS;

use super::annotations::recorded;
use crate::support::stand_in::{Cuda, built};
use crate::support::telemetry::SpanExt;
use crate::support::traced::{Outcome, Program, counts};

fn restless_on(cuda: Cuda, scenario: &str) -> Program {
    Program::scenario(scenario).on(cuda).set("mode", "auto").set("internal_restless", "1")
}

fn restless(scenario: &str) -> impl Iterator<Item = Outcome> {
    Cuda::RELEASES.map(|cuda| restless_on(cuda, scenario).start()).into_iter().map(|run| run.finish().silent())
}

#[test]
fn counts_and_bytes_stay_exact_while_four_threads_capture_update_and_destroy_graphs() {
    for cuda in Cuda::RELEASES {
        // Behind the gate, the wait after a switch that was given up can outlast the program. Every run must be exact.
        let tries = if cuda.deadlocks_at_a_switch() { 30 } else { 1 };
        let has_switched_often = (0..tries).map(|_| churn_and_check(cuda)).any(|outcome| {
            let coverage = outcome.summary().coverage;
            coverage.costs.switches > 100 && coverage.counted > 0 && coverage.estimated > 0
        });
        assert!(has_switched_often, "{cuda:?}");
    }
}

fn churn_and_check(cuda: Cuda) -> Outcome {
    let outcome = restless_on(cuda, "graph_churn").trace();
    let (metrics, coverage) = (&outcome.metrics, outcome.summary().coverage);
    let launches = metrics.by("gpu.kernel.launches", "gpu.kernel.name");
    // Behind the gate, a thread that loses its core in the driver keeps the records off, and some graphs unknown.
    let mut anomalies = outcome.anomalies();
    let unknown = anomalies.pop_if(|(anomaly, _)| *anomaly == Anomaly::UncountedReplay && cuda.deadlocks_at_a_switch());
    let replays = 4800.0 - unknown.map_or(0, |(_, replays)| replays.min(2400)) as f64;
    assert_eq!(launches, counts(&[("first", 3.0 * replays), ("plain", 4801.0)]), "{cuda:?}, {coverage:?}");
    let bytes = metrics.by("gpu.memcpy.io", "gpu.memcpy.direction");
    assert_eq!(bytes, counts(&[("device_to_device", 8.0 * replays), ("host_to_device", 19_200.0)]));
    // On a busy machine a thread can lose its core in a wait, which looks like a long run of several kernels.
    let mut times = metrics.by("gpu.kernel.time", "gpu.kernel.name");
    times.remove(UNTIMED_KERNELS);
    let of_true_time = times.values().sum::<f64>() / (coverage.launches() as f64 * 1e-6);
    assert!((of_true_time - 1.0).abs() < 0.01, "{cuda:?}: {of_true_time}");
    assert_eq!(anomalies, []);
    outcome
}

#[test]
fn a_graph_is_instantiated_while_no_other_is_in_use_even_during_a_pause() {
    for (cuda, mode) in Cuda::RELEASES.into_iter().flat_map(|cuda| [(cuda, "auto"), (cuda, "full")]) {
        let outcome = Program::scenario("instantiations_side_by_side").on(cuda).set("mode", mode).trace();
        let launches = outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name");
        assert_eq!((outcome.stdout.as_str(), launches["first"]), ("done\n", 90.0), "{cuda:?}, {mode}");
    }
}

#[test]
fn a_new_graph_is_counted_though_a_windows_switch_was_just_put_off() {
    // A run in which the other thread loses its core for longer than any launch may wait proves nothing.
    let mut outcomes = (0..3).map(|_| restless_on(Cuda::V12_8, "new_graph_after_a_switch_was_put_off").trace());
    assert!(outcomes.any(|it| it.metrics.by("gpu.kernel.launches", "gpu.kernel.name").get("node") == Some(&2.0)));
}

#[test]
fn a_conditional_graphs_kernels_are_marked_as_estimated() {
    for outcome in restless("conditional_graph") {
        let coverage = outcome.summary().coverage;
        assert!(
            coverage.launches() - coverage.estimated == 1 && (450..550).contains(&coverage.estimated),
            "{coverage:?}"
        );
    }
}

#[test]
fn other_counts_stay_exact_beside_a_conditional_graph() {
    for cuda in [Cuda::V13_0, Cuda::V13_5] {
        let outcome = restless_on(cuda, "graph_churn_beside_a_conditional_graph").trace();
        let launches = outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name");
        assert_eq!((launches["first"], launches["plain"]), (14_400.0, 4801.0), "{cuda:?}");
    }
}

#[test]
fn counts_are_estimates_once_a_graph_may_be_launched_from_the_device() {
    for outcome in restless("device_launched_graph") {
        let coverage = outcome.summary().coverage;
        assert_eq!((coverage.launches(), coverage.estimated), (1201, 600), "{coverage:?}");
    }
}

#[test]
fn conditional_graphs_are_launched_one_at_a_time_even_during_a_pause() {
    let outcome = Program::scenario("conditional_graphs_side_by_side").on(Cuda::V13_5).trace();
    assert_eq!((outcome.stdout.as_str(), outcome.spans.of("graph").len()), ("done\n", 400));
}

#[test]
fn nor_is_a_conditional_graph_launched_beside_a_launch_that_is_only_counted() {
    let program = Program::scenario("conditional_graph_beside_a_storm").on(Cuda::V13_5).set("mode", "auto");
    let outcome = program.set("overhead_budget", "0.1%").trace();
    assert_eq!(outcome.stdout, "done\n");
}

#[test]
fn replays_are_timed_by_events_that_do_not_outlive_their_context() {
    for outcome in restless("replays_then_reset") {
        assert_eq!(outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name")["node"], 1200.0);
        let graphs = outcome.spans.of("graph");
        let timed: Vec<_> = graphs.iter().filter(|it| it.attribute("gpu.timing.source").unwrap() == "event").collect();
        // The nodes take 22 µs, of which some pass during the launch.
        assert!(timed.iter().any(|graph| (10_000..100_000).contains(&graph.nanos())), "{timed:?}");
        assert!(timed.iter().all(|graph| graph.number("gpu.stream.id") == 7.0));
    }
}

#[test]
fn an_older_cupti_is_not_switched_off_while_a_kernel_may_be_waiting_for_the_host() {
    for outcome in restless("launches_beside_an_endless_kernel") {
        assert_eq!(outcome.metrics.total("gpu.kernel.launches"), 202.0);
    }
}

#[test]
fn launches_that_pile_up_behind_an_endless_kernel_count_once() {
    for cuda in Cuda::RELEASES {
        let program = Program::scenario("a_flood_beside_an_endless_kernel").on(cuda).set("mode", "auto");
        let outcome = program.set("overhead_budget", "100%").trace();
        let launches = outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name");
        assert_eq!((launches["first"], launches["endless"]), (40_000.0, 1.0), "{cuda:?}");
        assert!(outcome.summary().coverage.measured > 39_000, "{cuda:?}: {:?}", outcome.summary().coverage);
    }
}

#[test]
fn a_switch_that_is_stuck_in_cupti_does_not_hang_other_threads() {
    let outcome = restless_on(Cuda::V13_0, "new_graph_during_a_stuck_switch").trace();
    assert_eq!((outcome.stdout.as_str(), outcome.state().as_str()), ("done\n", "tracing"));
}

#[test]
fn a_storm_is_sampled_once_its_starting_credit_is_spent() {
    let outcome = Program::scenario("launch_storm").set("mode", "auto").set("overhead_budget", "0.5%").trace();
    let (metrics, coverage) = (&outcome.metrics, outcome.summary().coverage);
    assert_eq!(metrics.total("gpu.kernel.launches"), 60_001.0);
    assert!(coverage.measured > 10_000 && coverage.counted > 5_000, "{coverage:?}");
    // A wait that the machine drags out counts as the GPU's time.
    let waits = metrics.by("gpu.api.time", "gpu.api.function")["cudaDeviceSynchronize"];
    assert!((0.0594..0.0606 + waits).contains(&metrics.total("gpu.busy.time")));
    assert!(metrics.by("cupti_otel.overhead", "cupti_otel.cost")["tracing"] > 0.0);
}

/// The calls that were made in a span.
fn calls_in_spans(scenario: &str, cuda: Cuda, budget: &str) -> Vec<Call> {
    let recording = recorded::Recorded::new();
    let program = Program::scenario(scenario).on(cuda).env("VARIABLE_LIBRARY", built("thread_context.so"));
    recording.of(program).set("mode", "auto").set("overhead_budget", budget).trace();
    let in_a_span = |event| match event {
        Event::Call(call) if call.parent.is_some() => Some(call),
        _ => None,
    };
    recording.events().into_iter().filter_map(in_a_span).collect()
}

#[test]
fn a_launch_that_is_only_counted_is_described_as_a_recorded_one_is() {
    let lasting = |call: &Call| {
        let (correlation, thread) = (CorrelationId(0), ThreadId(0));
        assert!(call.start <= call.end && call.correlation != correlation && call.thread != thread, "{call:?}");
        // A stream that was created has another address in each run.
        let stream = if call.stream == Stream::One([0, 0]) { call.stream } else { Stream::Unknown };
        Call {
            start: Time(0),
            end: Time(0),
            correlation,
            thread,
            stream,
            recorded: Recorded::No,
            is_probed: false,
            ..*call
        }
    };
    for (scenario, cuda) in [
        ("odd_launches_after_a_storm", Cuda::V12_8),
        ("odd_launches_after_a_storm", Cuda::V13_0),
        ("odd_launches_after_a_storm", Cuda::V13_5),
        ("scopes_after_a_storm", Cuda::V13_0),
        ("thread_contexts_after_a_storm", Cuda::V13_0),
    ] {
        let [counted, recorded] = ["0.1%", "100%"].map(|budget| calls_in_spans(scenario, cuda, budget));
        let unrecorded =
            [&counted, &recorded].map(|calls| calls.iter().filter(|call| !call.recorded.is_whole()).count());
        assert!(unrecorded[0] > 1000 && unrecorded[1] < 100, "{scenario}, {cuda:?}: {unrecorded:?}");
        assert_eq!(counted.len(), recorded.len(), "{scenario}, {cuda:?}");
        counted.iter().zip(&recorded).for_each(|(counted, recorded)| assert_eq!(lasting(counted), lasting(recorded)));
    }
}
