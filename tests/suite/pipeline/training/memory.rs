//! PyTorch's memory in a training loop, and the waits in its steps.

use std::time::Duration;

use cupti_otel::internal::model::event::*;
use cupti_otel::internal::model::summary::findings::Kind;
use cupti_otel::internal::report::summary::render;

use super::trainer::Trainer;
use super::{auto, full};
use crate::report::assert_shows;
use crate::support::collected::Collected;
use crate::support::telemetry::{SpanExt, labels};

const MIB: u64 = 1 << 20;
const OUT_OF_MEMORY: CudaError = CudaError::Runtime(2);

fn report(trainer: &mut Trainer, news: AllocatorNews) {
    let (time, thread) = (trainer.now, trainer.thread);
    trainer.event(Event::Allocator(AllocatorReport { time, thread, news }));
}

fn usage(allocated: u64) -> AllocatorUsage {
    AllocatorUsage { device: DeviceId(0), allocated, reserved: 9000 * MIB, peak: allocated + 50 * MIB }
}

fn line(trainer: &mut Trainer, number: u32) -> SourceLine {
    SourceLine { file: trainer.name("train.py"), number }
}

fn steps_holding(trainer: &mut Trainer, mebibytes: impl Iterator<Item = u64>) {
    for held in mebibytes {
        trainer.steps(1);
        report(trainer, AllocatorNews::StepEnd { usage: usage(held * MIB) });
    }
}

fn kinds(collected: &Collected) -> Vec<Kind> {
    collected.summary.findings.iter().map(|finding| finding.kind).collect()
}

#[test]
fn each_step_has_its_memory_and_growth_leads_the_findings_with_both_of_its_lines() {
    let mut trainer = auto();
    trainer.data_micros = 20_000;
    steps_holding(&mut trainer, (1..=20).map(|step| step * 96));
    let (allocates, keeps) = (Some(line(&mut trainer, 30)), Some(line(&mut trainer, 41)));
    report(&mut trainer, AllocatorNews::Found { allocates, keeps });
    steps_holding(&mut trainer, (21..=60).map(|step| step * 96));
    let collected = trainer.finish();
    assert_eq!(kinds(&collected), [Kind::MemoryGrowth, Kind::DataLoader]);
    assert_shows(
        &render(std::slice::from_ref(&collected.summary)),
        &["96.0 MiB more after each step", "train.py:41 keeps them", "at train.py:30", "at most 5.67 GiB"],
    );
    let steps = collected.spans.of("step");
    let tenth = steps.iter().find(|span| span.attribute("gpu.step.number").as_deref() == Some("10")).unwrap();
    let figures = ["allocated", "reserved", "peak"].map(|it| tenth.attribute(&format!("gpu.step.memory.{it}")));
    assert_eq!(figures, [960, 9000, 1010].map(|size| Some((size * MIB).to_string())));
    let events = collected.spans.all.iter().flat_map(|span| &span.events).map(|event| labels(&event.attributes));
    let lines = events.filter(|it| it["gpu.finding.kind"] == "memory_growth").map(|it| it["code.line.number"].clone());
    assert_eq!(lines.collect::<Vec<_>>(), ["30"]);
    assert_eq!(collected.metrics.by("gpu.findings", "gpu.finding.kind")["memory_growth"], 1.0);
    assert_eq!(collected.metrics.total("gpu.allocator.allocated"), (60 * 96 * MIB) as f64);
}

#[test]
fn a_cache_that_fills_is_no_finding_in_the_end() {
    let mut trainer = auto();
    steps_holding(&mut trainer, (1..=60).map(|step| step.min(20) * 96));
    let collected = trainer.finish();
    assert_eq!(kinds(&collected), []);
    assert_eq!(collected.metrics.by("gpu.findings", "gpu.finding.kind")["memory_growth"], 0.0);
}

#[test]
fn the_time_that_our_own_search_takes_is_no_finding_and_no_outlier() {
    let after_delay = |is_ours: bool| {
        let mut trainer = full();
        trainer.steps(200);
        trainer.pass(300_000);
        if is_ours {
            report(&mut trainer, AllocatorNews::Searching { nanos: Duration::from_millis(300).as_nanos() as u64 });
        }
        trainer.steps(20);
        let collected = trainer.finish();
        (kinds(&collected), collected.summary.outliers.slowest.len())
    };
    assert_eq!([after_delay(true), after_delay(false)], [(vec![], 0), (vec![Kind::IdleGap], 1)]);
}

#[test]
fn a_cheap_wait_is_a_finding_for_each_line_if_it_is_in_every_forward_pass() {
    let waiting_lines = |every: usize| {
        let mut trainer = full();
        for step in 0..200 {
            trainer.fetch();
            trainer.forward();
            for number in [27, 44].into_iter().filter(|_| step % every == 0) {
                let call = trainer.call("cudaStreamSynchronize", CallKind::Synchronize);
                trainer.now = trainer.now.max(trainer.device_free);
                let (end, line) = (trainer.now, line(&mut trainer, number));
                trainer.event(Event::Sighting(Sighting {
                    start: call.start,
                    end,
                    thread: call.thread,
                    line,
                    is_call: true,
                }));
                trainer.event(Event::Call(Call { end, ..call }));
                trainer.run("loss", 100);
            }
            trainer.backward();
            trainer.optimize();
            trainer.synchronize();
            trainer.tick();
        }
        let findings = trainer.finish().summary.findings;
        let mut lines: Vec<_> = findings.into_iter().map(|it| (it.kind, it.code.unwrap().line)).collect();
        lines.sort();
        lines
    };
    assert_eq!(waiting_lines(1), [(Kind::SyncInLoop, 27), (Kind::SyncInLoop, 44)]);
    assert_eq!(waiting_lines(5), []);
}

#[test]
fn so_it_is_anywhere_before_the_update_but_for_the_end_of_the_batchs_copy() {
    let waiting_at = |place: usize, direction| {
        let mut trainer = full();
        for _ in 0..200 {
            for (index, part) in
                [Trainer::fetch, Trainer::forward, Trainer::backward, Trainer::optimize].iter().enumerate()
            {
                part(&mut trainer);
                if index == place {
                    trainer.copy(direction, 4, true, 2);
                    trainer.sync();
                    trainer.run("clip", 100);
                }
            }
            trainer.tick();
        }
        kinds(&trainer.finish())
    };
    let [fetched, uploaded] = [Direction::DeviceToHost, Direction::HostToDevice]
        .map(|direction| [0, 1, 2, 3].map(|place| waiting_at(place, direction)));
    assert_eq!(fetched, [&[Kind::ReadbackInLoop][..], &[Kind::ReadbackInLoop], &[Kind::ReadbackInLoop], &[]]);
    assert_eq!(uploaded, [&[][..], &[Kind::SyncInLoop], &[Kind::SyncInLoop], &[]]);
}

#[test]
fn the_copies_by_which_a_checkpoint_is_saved_are_no_findings() {
    let copying_in = |phase: Option<Phase>| {
        let mut trainer = full();
        trainer.steps(200);
        trainer.phase(phase);
        for _ in 0..100 {
            trainer.copy(Direction::DeviceToHost, 9 * MIB, true, 500);
            trainer.sync();
        }
        trainer.phase(None);
        trainer.steps(20);
        kinds(&trainer.finish())
    };
    assert_eq!([copying_in(Some(Phase::Checkpoint)), copying_in(None)], [vec![], vec![Kind::PageableCopy]]);
}

#[test]
fn an_allocation_that_succeeds_once_the_cache_is_emptied_is_no_running_out() {
    let failure = |second_error: Option<CudaError>| {
        let mut trainer = full();
        trainer.steps(1);
        for error in [Some(OUT_OF_MEMORY), second_error] {
            let call = trainer.call("cudaMalloc", CallKind::Allocate);
            trainer.event(Event::Call(Call { bytes: 64 * MIB, error, ..call }));
        }
        trainer.finish().summary.memory.failure.map(|failure| failure.asked)
    };
    assert_eq!([failure(None), failure(Some(OUT_OF_MEMORY))], [None, Some(64 * MIB)]);
}
