//! Collectives of made-up ranks: their waits, what hides them, which are linked, and who is blamed.

use std::time::Duration;

use cupti_otel::internal::model::channel::Channel;
use cupti_otel::internal::model::event::*;
use cupti_otel::internal::model::summary::Summary;
use cupti_otel::internal::model::summary::outliers::Cause;
use cupti_otel::internal::report::collectives::{Comparison, merge};
use cupti_otel::internal::report::ranks::straggler;
use cupti_otel::internal::settings::{Mode, Settings};

use super::program::{Program, span};
use crate::support::collected::{Collected, in_mode};
use crate::support::collectives::{counterpart, follow};
use crate::support::telemetry::{SpanExt, Spans};

const KERNEL: &str = "ncclDevKernel_AllReduce_Sum_f32_RING_LL";
const COMMUNICATOR: u64 = 0xabc;
const MIB: u64 = 1 << 20;

struct Rank {
    program: Program,
    /// The next call is like this one.
    call: Collective,
    channel: Channel,
    calls: u64,
}

impl Rank {
    fn new(rank: u32, ranks: u32, settings: &Settings) -> Self {
        let program = Program::of(Process { seed: rank.into(), ..Process::default() }, settings);
        let (operation, communicator) = (Operation::AllReduce, Some(COMMUNICATOR));
        let call =
            Collective { operation, communicator, rank: Some(rank), ranks: Some(ranks), ..Collective::default() };
        Self { program, call, channel: Channel::new(COMMUNICATOR), calls: 0 }
    }

    fn auto(rank: u32, ranks: u32) -> Self {
        Self::new(rank, ranks, &in_mode(Mode::Auto))
    }

    fn enter(&mut self, bytes: u64) {
        let Program { now: time, thread, .. } = self.program;
        self.calls += 1;
        let (sequence, draw) = self.channel.next(time, self.calls);
        let call = Collective { time, thread, bytes, sequence: Some(sequence), draw, ..self.call };
        self.program.event(Event::Collective(CollectiveEvent::Called(call)));
    }

    fn leave(&mut self) {
        let Program { now: time, thread, parent, step, .. } = self.program;
        self.program.event(Event::Collective(CollectiveEvent::Returned { time, thread, parent, step }));
    }

    /// Runs a kernel from now on, whatever else runs.
    fn launch(&mut self, kernel: &str, micros: u64) {
        let (op, start) = (self.program.launch_held(kernel), self.program.now);
        let end = start + Duration::from_micros(micros);
        self.program.device_free = self.program.device_free.max(end);
        if self.program.recorded.is_whole() {
            self.program.undelivered.push(Op { start, end, ..op });
        }
    }

    fn start_all_reduce(&mut self, bytes: u64, micros: u64) {
        self.enter(bytes);
        self.launch(KERNEL, micros);
        self.leave();
    }

    fn all_reduce(&mut self, bytes: u64, micros: u64) {
        self.start_all_reduce(bytes, micros);
        self.synchronize();
    }

    fn synchronize(&mut self) {
        let call = self.program.call("cudaDeviceSynchronize", CallKind::Synchronize);
        self.program.now = self.program.now.max(self.program.device_free);
        self.program.event(Event::Call(Call { end: self.program.now, stream: Stream::All, ..call }));
    }

    fn step(&mut self, work: impl FnOnce(&mut Self)) {
        self.program.push("step");
        work(self);
        self.program.pop();
        self.program.wait(1);
    }

    fn finish(self) -> Collected {
        self.program.finish()
    }
}

fn micros(collected: &Collected, key: &str) -> Vec<Option<u64>> {
    let of = |span: &&_| SpanExt::attribute(*span, key).map(|it| (it.parse::<f64>().unwrap() * 1e6).round() as u64);
    collected.spans.of("collective").iter().map(of).collect()
}

fn together(ranks: &[Collected]) -> Spans {
    Spans::new(ranks.iter().flat_map(|rank| rank.spans.all.clone()).collect())
}

#[test]
fn the_wait_is_the_time_beyond_what_the_fastest_transfers_allow() {
    let mut rank = Rank::auto(0, 2);
    // The third is a new size, and the fourth shows that small messages are quicker than was known.
    for (bytes, micros) in [(4 * MIB, 400), (4 * MIB, 5400), (8 * MIB, 3800), (8, 20), (8, 120), (MIB, 500)] {
        rank.all_reduce(bytes, micros);
    }
    let collected = rank.finish();
    assert_eq!(micros(&collected, "gpu.collective.wait"), [0, 5000, 3000, 0, 100, 100].map(Some));
    let totals = ["gpu.collective.time", "gpu.collective.wait.time"].map(|name| collected.metrics.total(name));
    assert_eq!(totals, [0.01024, 0.0082]);
}

#[test]
fn a_collective_is_exposed_only_while_no_other_kernel_runs() {
    let mut rank = Rank::auto(0, 2);
    rank.all_reduce(MIB, 1000);
    rank.start_all_reduce(MIB, 1000);
    rank.launch("gemm", 600);
    rank.synchronize();
    rank.launch("gemm", 2000);
    rank.all_reduce(MIB, 1000);
    rank.start_all_reduce(MIB, 1000);
    rank.program.recorded = Recorded::No;
    rank.launch("gemm", 600);
    let collected = rank.finish();
    assert_eq!(micros(&collected, "gpu.collective.exposed"), [Some(1000), Some(400), Some(0), None]);
    assert_eq!(collected.summary.collectives[0].exposed_nanos, Some(4_000_000 * 1400 / 3000));
}

#[test]
fn every_collective_of_a_training_run_is_linked_though_its_detail_is_cut() {
    let ranks = [0, 1].map(|number| {
        let mut rank = Rank::auto(number, 2);
        for _ in 0..30 {
            rank.step(|rank| {
                rank.program.launch("gemm", 1200);
                rank.all_reduce(MIB, 10_000);
            });
        }
        rank.finish()
    });
    let both = together(&ranks);
    assert!(both.of("kernel").len() < 5000 && both.largest_trace() <= 2000);
    assert_eq!(ranks[0].spans.paths("collective"), [("step > gpu work > all_reduce".to_owned(), 30)].into());
    for collective in both.of("collective") {
        assert_eq!(counterpart(counterpart(collective, &both), &both), collective);
    }
    assert_eq!(both.named("all_reduce on rank 1").len(), 30);
    assert!(both.of("collective_rank").iter().all(|span| span.trace_id == both.of("collective_rank")[0].trace_id));
}

#[test]
fn ranks_of_a_server_link_the_same_few_of_many_collectives_and_count_them_all() {
    const COLLECTIVES: u64 = 40_000;
    let ranks = [0, 1].map(|number| {
        let mut rank = Rank::auto(number, 2);
        for step in 0..COLLECTIVES / 100 {
            // The ranks record different steps, and one of them is now and then a little behind.
            let is_window = step % 20 == u64::from(number);
            rank.program.recorded = if is_window { Recorded::InWindow { one_in: 20 } } else { Recorded::No };
            rank.step(|rank| (0..100).for_each(|_| rank.all_reduce(8192, 100)));
            rank.program.wait(if step % 2 == u64::from(number) { 2 } else { 0 });
        }
        rank.finish()
    });
    let both = together(&ranks);
    for rank in &ranks {
        assert_eq!(rank.metrics.total("gpu.collective.io"), (COLLECTIVES * 8192) as f64);
        assert!((rank.metrics.total("gpu.collective.time") / 4.0 - 1.0).abs() < 0.02);
        let rank_spans = rank.spans.of("collective_rank").len();
        assert!((1000..2500).contains(&rank_spans), "{rank_spans} in five seconds");
        assert!(rank.spans.all.len() < 2000 * 7);
        let linked = rank.spans.of("collective").into_iter().flat_map(|collective| follow(collective, &both));
        assert!(linked.filter(|other| !rank.spans.all.iter().any(|own| own.span_id == other.span_id)).count() > 700);
    }
}

#[test]
fn a_full_trace_goes_on_in_another_and_loses_no_collective() {
    let mut settings = in_mode(Mode::Full);
    settings.pipeline.max_spans_per_trace = 40;
    let mut rank = Rank::new(0, 1, &settings);
    rank.step(|rank| (0..100).for_each(|_| rank.all_reduce(8, 10)));
    let spans = rank.finish().spans;
    assert_eq!((spans.of("collective").len(), spans.of("kernel").len(), spans.largest_trace()), (100, 100, 40));
    assert!(spans.of("collective_rank").is_empty(), "one rank has nobody to link to");
}

#[test]
fn an_unsampled_request_gets_no_span_and_is_still_counted() {
    let mut rank = Rank::auto(0, 2);
    rank.program.parent = Some(Parent { flags: 0, ..span(1) });
    rank.all_reduce(MIB, 100);
    let collected = rank.finish();
    assert_eq!((collected.spans.all.len(), collected.metrics.total("gpu.collective.io")), (0, MIB as f64));
}

#[test]
fn a_communicator_that_does_not_block_gets_the_kernel_of_its_own_thread() {
    let mut rank = Rank::auto(0, 2);
    rank.step(|rank| {
        rank.enter(MIB);
        rank.leave();
        rank.program.thread = ThreadId(2);
        rank.launch(KERNEL, 700);
        rank.program.thread = ThreadId(1);
    });
    let Collected { spans, summary, .. } = rank.finish();
    let collective = spans.only("all_reduce");
    assert_eq!((spans.path(collective), collective.nanos()), ("step > gpu work > all_reduce".into(), 700_000));
    assert_eq!(summary.collectives.iter().map(|row| row.count).sum::<u64>(), 1);
}

/// Captures two all-reduces, and launches a graph of this many ten times. The first has records, or else the driver
/// lists the nodes.
fn graph_of(nodes: usize, is_listed: bool) -> Summary {
    let mut rank = Rank::auto(0, 2);
    let (name, work) = (rank.program.name(KERNEL), rank.program.kernel(KERNEL));
    for bytes in [100, 200] {
        rank.enter(bytes);
        let call = rank.program.call("cuLaunchKernelEx", CallKind::Kernel);
        rank.program.event(Event::Call(Call {
            launched: Launched::Kernel { name, blocks: 1 },
            captured: true,
            ..call
        }));
        rank.leave();
    }
    let mut program = rank.program;
    program.event(Event::Collective(CollectiveEvent::GraphInstantiated { executable: 9 }));
    program.event(Event::Graph(Graph { number: 1, nodes: nodes as u32, ..Graph::default() }));
    program.event(Event::Collective(CollectiveEvent::GraphNumbered { executable: 9, number: 1 }));
    if is_listed {
        program.event(Event::GraphNodes { number: 1, nodes: vec![(work, nodes as u32)] });
    }
    for launch in 0..10 {
        program.recorded = if launch == 0 && !is_listed { Recorded::Always } else { Recorded::No };
        let call = program.call("cudaGraphLaunch", CallKind::Graph);
        program.event(Event::Call(Call { launched: Launched::Graph { number: 1 }, ..call }));
        for _ in 0..if program.recorded.is_whole() { nodes } else { 0 } {
            let op = program.op(work, 2);
            program.undelivered.push(op);
        }
    }
    program.finish().summary
}

#[test]
fn launches_of_a_graph_count_its_captured_collectives_unless_its_kernels_disagree() {
    let totals = |nodes, is_listed| {
        graph_of(nodes, is_listed).collectives.iter().map(|it| (it.count, it.bytes, it.nanos)).collect::<Vec<_>>()
    };
    assert_eq!([totals(2, false), totals(3, false)], [[(20, 3000, 200_000)], [(30, 0, 300_000)]]);
    assert_eq!([totals(2, true), totals(3, true)], [[(20, 3000, 0)], [(30, 0, 0)]]);
}

/// Runs three ranks, which arrive at each all-reduce this many milliseconds into its step.
fn job(arrivals: impl Fn(u32) -> [u64; 3], after: impl Fn(&mut Rank)) -> [Collected; 3] {
    [0, 1, 2].map(|number| {
        let mut rank = Rank::auto(number, 3);
        for step in 0..40 {
            let (own, last) = (arrivals(step)[number as usize], arrivals(step).into_iter().max().unwrap());
            rank.step(|rank| {
                rank.launch("gemm", 100);
                rank.program.now = rank.program.now + Duration::from_millis(own);
                rank.all_reduce(MIB, 1000 + (last - own) * 1000);
            });
        }
        after(&mut rank);
        rank.finish()
    })
}

#[test]
fn the_straggler_arrives_last_whoever_spends_least_time_in_nccl() {
    // The late rank also waits long for a message, and the others never see a collective with no wait.
    let receive = |rank: &mut Rank| {
        if rank.call.rank == Some(1) {
            rank.call = Collective { operation: Operation::Receive, peer: Some(0), ..rank.call };
            rank.all_reduce(8, 500_000);
        }
    };
    let summaries = job(|_| [5, 15, 6], receive).map(|rank| rank.summary);
    let message = straggler(&summaries).unwrap().message;
    assert!(message.starts_with("Rank 1 is the straggler: it arrived last at 40 of 40 collectives"), "{message}");
    let merged = merge(&summaries, &Comparison::of(&summaries));
    assert_eq!((merged[0].count, merged[0].wait_nanos), (120, 40 * 19_000_000));
}

#[test]
fn one_delay_makes_a_slow_step_on_the_other_ranks_and_no_straggler() {
    let ranks = job(|step| if step == 30 { [500, 5, 5] } else { [5; 3] }, |_| ());
    let causes =
        ranks.each_ref().map(|rank| rank.summary.outliers.slowest.iter().map(|it| it.cause).collect::<Vec<_>>());
    assert_eq!(causes, [[Cause::Host], [Cause::Collective], [Cause::Collective]]);
    let evidence = &ranks[1].summary.outliers.slowest[0].evidence;
    assert!(evidence.ends_with("The longest wait was 495 ms, in all_reduce number 31."), "{evidence}");
    assert!(straggler(&ranks.map(|rank| rank.summary)).is_none());
}
