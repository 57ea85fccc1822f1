//! What is said of work that has no records.

use cupti_otel::internal::model::event::*;

use super::program::{Program, span};
use crate::support::collected::Collected;
use crate::support::telemetry::SpanExt;

fn define(program: &mut Program, number: u32, replaces: u32, is_dynamic: bool) {
    program.event(Event::Graph(Graph { number, replaces, nodes: 3, is_dynamic }));
}

/// With records of these nodes.
fn replay(program: &mut Program, number: u32, recorded: Recorded, nodes: &[&str]) {
    let call = program.call("cudaGraphLaunch", CallKind::Graph);
    program.event(Event::Call(Call { launched: Launched::Graph { number }, recorded, ..call }));
    for node in nodes {
        let work = program.kernel(node);
        let op = program.op(work, 9);
        program.undelivered.push(op);
    }
}

fn launches(collected: &Collected) -> Vec<(String, f64)> {
    collected.metrics.by("gpu.kernel.launches", "gpu.kernel.name").into_iter().collect()
}

/// Measured, counted and estimated.
fn bases(collected: &Collected) -> [f64; 3] {
    let bases = collected.metrics.by("cupti_otel.launches", "cupti_otel.basis");
    ["measured", "counted", "estimated"].map(|basis| bases[basis])
}

#[test]
fn a_group_with_unmeasured_work_is_marked_and_claims_no_idle_time() {
    let mut program = Program::auto();
    program.parent = Some(span(1));
    program.launch("add", 1);
    program.parent = Some(span(2));
    program.launch("add", 1);
    program.recorded = Recorded::No;
    (0..3).for_each(|_| _ = program.launch_held("add"));
    let collected = program.finish();
    let [measured, mixed] = collected.spans.of("work")[..] else { panic!() };
    let keys = ["basis", "coverage", "kernels", "kernel_time", "busy"];
    let said = |work: &&_| keys.map(|key| SpanExt::attribute(*work, &format!("gpu.work.{key}")).unwrap_or_default());
    assert_eq!(said(&measured), ["measured", "", "1", "0.00001", "0.00001"]);
    assert_eq!(said(&mixed), ["estimated", "0.25", "4", "0.00004", "0.00004"]);
    assert!(measured.attribute("gpu.work.idle").is_some() && mixed.attribute("gpu.work.idle").is_none());
    assert_eq!((bases(&collected), collected.metrics.total("cupti_otel.coverage")), ([2.0, 3.0, 0.0], 0.4));
}

#[test]
fn an_unrecorded_copy_is_charged_the_time_of_its_own_direction() {
    // A call that leaves the direction to CUDA is asked for it only if it gets no record.
    for is_inferred in [false, true] {
        let mut program = Program::auto();
        for recorded in [Recorded::Always, Recorded::No, Recorded::No] {
            for (direction, nanos) in [(Direction::HostToDevice, 8000), (Direction::DeviceToDevice, 1000)] {
                let said = if is_inferred && recorded.is_whole() { Direction::Unknown } else { direction };
                let call = program.call("cudaMemcpyAsync", CallKind::Memcpy);
                program.event(Event::Call(Call { bytes: 64, direction: said, recorded, ..call }));
                let op = program.op(Work::Memcpy { bytes: 64, direction, pageable: false, peers: None, copies: 1 }, 0);
                program.undelivered.extend((recorded.is_whole()).then_some(Op { end: Time(op.start.0 + nanos), ..op }));
            }
        }
        let collected = program.finish();
        let times = collected.summary.devices[0].copies.iter().map(|copies| (copies.direction, copies.nanos));
        let times: Vec<_> = times.filter(|&(_, nanos)| nanos > 0).collect();
        assert_eq!(times, [(Direction::HostToDevice, 24_000), (Direction::DeviceToDevice, 3000)]);
    }
}

#[test]
fn an_unrecorded_replay_counts_its_graphs_nodes_even_before_they_are_known() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::No, &[]);
    replay(&mut program, 1, Recorded::Always, &["a", "b", "a"]);
    replay(&mut program, 1, Recorded::No, &[]);
    let collected = program.finish();
    assert_eq!(launches(&collected), [("a".into(), 6.0), ("b".into(), 3.0)]);
    assert_eq!((bases(&collected), collected.metrics.total("gpu.busy.time")), ([3.0, 6.0, 0.0], 90e-6));
}

#[test]
fn replays_of_a_graph_that_is_never_recorded_are_said_to_be_uncounted() {
    let mut program = Program::auto();
    // The first is destroyed and the second outlives the program. The third has no node that gets a record.
    for (number, launches) in
        [(1, [Recorded::No, Recorded::No]), (2, [Recorded::No, Recorded::No]), (3, [Recorded::No, Recorded::Always])]
    {
        define(&mut program, number, 0, false);
        launches.into_iter().for_each(|recorded| replay(&mut program, number, recorded, &[]));
    }
    program.event(Event::GraphDestroyed { number: 1 });
    assert_eq!(program.finish().metrics.by("cupti_otel.anomalies", "cupti_otel.anomaly")["uncounted_replay"], 4.0);
}

#[test]
fn a_replay_that_overlapped_a_switch_is_counted_once_and_whole() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::Always, &["a", "b", "a"]);
    replay(&mut program, 1, Recorded::No, &["a"]);
    program.recorded = Recorded::No;
    program.wait(200);
    program.event(Event::CallDuringPause { correlation: CorrelationId(program.correlation + 1) });
    let late = program.launch_held("plain");
    program.wait_withholding(program.now, 400);
    program.undelivered.push(late);
    assert_eq!(launches(&program.finish()), [("a".into(), 4.0), ("b".into(), 2.0), ("plain".into(), 1.0)]);
}

#[test]
fn a_replay_that_outlasts_its_graph_and_its_next_version_is_still_counted() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::Always, &["a"]);
    program.wait(200);
    let running = program.now;
    replay(&mut program, 1, Recorded::No, &[]);
    define(&mut program, 2, 1, false);
    replay(&mut program, 2, Recorded::No, &[]);
    program.event(Event::GraphDestroyed { number: 2 });
    program.wait_withholding(running, 200);
    program.event(Event::Flush);
    assert_eq!(launches(&program.finish()), [("a".into(), 3.0)]);
}

#[test]
fn an_overwritten_replay_tells_its_nodes_and_not_their_times() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    for is_overwritten in [true, false, true] {
        replay(&mut program, 1, Recorded::Always, &["a", "b"]);
        if is_overwritten {
            program.undelivered.iter_mut().rev().take(2).for_each(|op| op.end.0 += 100_000_000);
            program.event(Event::Overwritten { correlation: CorrelationId(program.correlation) });
        }
    }
    let collected = program.finish();
    assert_eq!((bases(&collected), collected.metrics.total("gpu.kernel.time")), ([2.0, 4.0, 0.0], 60e-6));
    assert_eq!(collected.spans.of("kernel").len(), 2);
}

#[test]
fn nodes_that_were_never_timed_take_as_long_as_in_another_graph_until_they_are() {
    for (later_nanos, expected) in [(None, 70e-6), (Some(20_000), 170e-6)] {
        let mut program = Program::auto();
        define(&mut program, 1, 0, false);
        replay(&mut program, 1, Recorded::Always, &["a"]);
        program.event(Event::GraphDestroyed { number: 1 });
        define(&mut program, 2, 0, false);
        replay(&mut program, 2, Recorded::No, &[]);
        replay(&mut program, 2, Recorded::Always, &["a", "a"]);
        program.event(Event::Overwritten { correlation: CorrelationId(program.correlation) });
        replay(&mut program, 2, Recorded::No, &[]);
        if let Some(nanos) = later_nanos {
            replay(&mut program, 2, Recorded::OnDemand, &["a", "a"]);
            program.undelivered.iter_mut().rev().take(2).for_each(|op| op.end.0 = op.start.0 + nanos);
        }
        program.event(Event::GraphDestroyed { number: 2 });
        assert_eq!(program.finish().metrics.total("gpu.kernel.time"), expected);
    }
}

#[test]
fn under_full_an_overwritten_replays_nodes_have_spans_with_no_times() {
    let mut program = Program::full();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::Always, &["a", "b"]);
    program.event(Event::Overwritten { correlation: CorrelationId(program.correlation) });
    let collected = program.finish();
    let kernels = collected.spans.of("kernel");
    assert_eq!((kernels.len(), collected.metrics.total("gpu.kernel.launches")), (2, 2.0));
    assert!(kernels.iter().all(|kernel| kernel.attribute("gpu.timing.source").unwrap() == "none"));
}

#[test]
fn a_long_wait_for_unrecorded_work_is_a_stall() {
    let mut program = Program::auto();
    program.recorded = Recorded::No;
    ["first", "endless"].into_iter().for_each(|kernel| _ = program.launch_held(kernel));
    let since = program.now;
    for _ in 0..310 {
        program.event(Event::Waiting { since });
        program.wait(200);
    }
    let spans = program.finish().spans;
    assert_eq!(spans.only("gpu stall").attribute("gpu.work.unfinished_kernels").unwrap(), "first; endless");
}

#[test]
fn a_changed_graphs_counts_are_estimates_until_it_is_recorded_again() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::Always, &["old"]);
    replay(&mut program, 1, Recorded::No, &[]);
    define(&mut program, 2, 1, false);
    replay(&mut program, 2, Recorded::No, &[]);
    replay(&mut program, 2, Recorded::InWindow { one_in: 5 }, &["new", "new"]);
    replay(&mut program, 2, Recorded::No, &[]);
    program.event(Event::GraphDestroyed { number: 2 });
    let collected = program.finish();
    assert_eq!(launches(&collected), [("new".into(), 4.0), ("old".into(), 3.0)]);
    assert_eq!(bases(&collected), [3.0, 3.0, 1.0]);
}

#[test]
fn graphs_whose_work_the_device_decides_are_marked_as_estimated() {
    for (is_dynamic, second, expected) in [(true, &["a"][..], [0.0, 0.0, 3.0]), (false, &["a"; 3], [4.0, 0.0, 2.0])] {
        let mut program = Program::auto();
        define(&mut program, 1, 0, is_dynamic);
        replay(&mut program, 1, Recorded::Always, &["a"]);
        replay(&mut program, 1, Recorded::Always, second);
        replay(&mut program, 1, Recorded::No, &[]);
        let collected = program.finish();
        assert_eq!(bases(&collected), expected);
        assert_eq!(collected.spans.only("gpu work").attribute("gpu.work.counts_estimated").unwrap(), "true");
    }
}

#[test]
fn a_replay_timed_whole_has_a_span_and_is_not_taken_to_be_busy_throughout() {
    let mut program = Program::auto();
    define(&mut program, 1, 0, false);
    replay(&mut program, 1, Recorded::Always, &["a"]);
    replay(&mut program, 1, Recorded::No, &[]);
    let op = program.op(Work::Graph, 0);
    program.undelivered.push(Op { timing: Timing::Event, end: Time(op.start.0 + 50_000), ..op });
    let collected = program.finish();
    let whole = collected.spans.of("graph").into_iter().find(|graph| graph.nanos() == 50_000).unwrap();
    assert_eq!(collected.spans.path(whole), "gpu work > cudaGraphLaunch > graph");
    assert_eq!(["gpu.timing.source", "gpu.graph.id"].map(|key| whole.attribute(key).unwrap()), ["event", "9"]);
    assert_eq!(collected.metrics.total("gpu.busy.time"), 20e-6);
}

#[test]
fn a_listed_graphs_whole_time_is_divided_between_its_nodes_and_a_later_record_adds_nothing() {
    let untimed = "(not timed singly)";
    for (nodes, whole, expected) in [
        (["a", "new"], 50_000, vec![(untimed, 80), ("a", 40), ("new", 10)]),
        (["a", "new"], 4000, vec![("a", 28), ("new", 10)]),
        (["a", "a"], 50_000, vec![(untimed, 60), ("a", 70)]),
    ] {
        let mut program = Program::auto();
        define(&mut program, 1, 0, false);
        replay(&mut program, 1, Recorded::Always, &["a"]);
        program.wait(400);
        define(&mut program, 2, 0, false);
        let listed = nodes.map(|node| (program.kernel(node), 1)).into();
        program.event(Event::GraphNodes { number: 2, nodes: listed });
        replay(&mut program, 2, Recorded::No, &[]);
        let op = program.op(Work::Graph, 0);
        program.undelivered.push(Op { timing: Timing::Event, end: Time(op.start.0 + whole), ..op });
        replay(&mut program, 2, Recorded::No, &[]);
        replay(&mut program, 2, Recorded::Always, &nodes);
        let times = program.finish().metrics.by("gpu.kernel.time", "gpu.kernel.name");
        let micros: Vec<_> = times.iter().map(|(name, seconds)| (&**name, (seconds * 1e6).round() as u32)).collect();
        assert_eq!(micros, expected);
    }
}

#[test]
fn a_listed_graphs_slow_first_launch_is_charged_once_and_its_waiting_nodes_never() {
    for (waiting_nodes, expected) in [(0, 2.009), (1, 0.0)] {
        let mut program = Program::auto();
        define(&mut program, 1, 0, false);
        let nodes = [(program.kernel("a"), 1), (Work::Graph, 1)][..=waiting_nodes].to_vec();
        program.event(Event::GraphNodes { number: 1, nodes });
        for millis in [2000, 1, 1, 1, 1, 1, 1, 1, 1, 1] {
            replay(&mut program, 1, Recorded::No, &[]);
            let op = program.op(Work::Graph, 0);
            program.undelivered.push(Op { timing: Timing::Event, end: Time(op.start.0 + millis * 1_000_000), ..op });
            program.wait(millis as u64);
        }
        assert_eq!(program.finish().metrics.total("gpu.kernel.time"), expected);
    }
}

#[test]
fn a_window_late_in_a_group_still_gets_its_spans() {
    let mut program = Program::auto();
    (program.parent, program.recorded) = (Some(span(1)), Recorded::No);
    for _ in 0..3000 {
        program.push("layer");
        program.launch_held("unmeasured");
        program.pop();
    }
    program.recorded = Recorded::InWindow { one_in: 9 };
    program.launch("measured", 300);
    assert_eq!(program.finish().spans.of("kernel").len(), 300);
}

#[test]
fn a_step_that_was_not_measured_still_gives_its_requests_their_shares() {
    let mut program = Program::auto();
    program.launch("add", 1);
    let (step, members) = (StepId(1), [1, 2].map(|number| Member { request: Some(span(number)), weight: 1.0 }).into());
    let start = StepStart {
        time: program.now,
        thread: program.thread,
        step,
        name: "decode".into(),
        parent: None,
        members,
        ..StepStart::default()
    };
    program.event(Event::StepStart(Box::new(start)));
    (program.step, program.recorded) = (step, Recorded::No);
    (0..4).for_each(|_| _ = program.launch_held("add"));
    program.event(Event::StepEnd { time: program.now, step });
    let spans = program.finish().spans;
    assert_eq!(spans.only("decode").number("gpu.work.kernels"), 4.0);
    let request = spans.of("request")[0];
    assert_eq!(
        (request.number("gpu.request.busy"), request.attribute("gpu.work.basis").unwrap()),
        (20e-6, "estimated".into())
    );
}

#[test]
fn a_kernel_first_launched_under_another_profiler_gets_its_time_from_a_later_launch_of_any_size() {
    for (recorded, blocks) in [(Recorded::OnDemand, 1), (Recorded::Always, 1), (Recorded::OnDemand, 4096)] {
        let mut program = Program::auto();
        let name = program.name("rare");
        let launch = |program: &mut Program, recorded, blocks| {
            let call = program.call("cudaLaunchKernel", CallKind::Kernel);
            program.event(Event::Call(Call { launched: Launched::Kernel { name, blocks }, recorded, ..call }));
        };
        program.set_state(SourceState::OtherTool);
        (0..4).for_each(|_| launch(&mut program, Recorded::No, 1));
        program.wait(2000);
        program.set_state(SourceState::Tracing);
        launch(&mut program, recorded, blocks);
        program.run_for(Work::Kernel { name, shape: Shape::default() }, 100);
        let metrics = program.finish().metrics;
        assert_eq!([metrics.total("gpu.kernel.launches"), metrics.total("gpu.kernel.time")], [5.0, 500e-6]);
    }
}

#[test]
fn every_copy_of_a_batch_is_counted_whether_it_was_merged_or_not_recorded() {
    let mut program = Program::auto();
    let direction = Direction::DeviceToDevice;
    for (recorded, count) in [(Recorded::Always, 5), (Recorded::No, 7)] {
        program.recorded = recorded;
        let call = program.call("cudaMemcpyBatchAsync", CallKind::Memcpy);
        program.event(Event::Call(Call { launched: Launched::Copies { count }, bytes: 100, direction, ..call }));
        program.run_for(Work::Memcpy { bytes: 100, direction, pageable: false, peers: None, copies: count }, 10);
    }
    let collected = program.finish();
    let total = &collected.summary.devices[0].copies[0];
    assert_eq!((total.count, total.bytes), (12, 200));
    assert_eq!(collected.spans.only("gpu work").number("gpu.work.copies"), 12.0);
    assert_eq!(collected.spans.of("memcpy")[0].number("gpu.memcpy.count"), 5.0);
}
