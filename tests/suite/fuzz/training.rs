//! Ranges, spans, phases and layers may start and end in any order, on several threads.

use cupti_otel::internal::model::event::*;
use fastrand::Rng;

use super::for_each_seed;
use crate::pipeline::program::span;
use crate::pipeline::training::trainer::Trainer;
use crate::pipeline::training::{auto, full};

const THREADS: usize = 3;

fn act_at_random(trainer: &mut Trainer, rng: &mut Rng) {
    let phases = [None, Some(Phase::Forward), Some(Phase::Backward), Some(Phase::Optimizer)];
    let mut depths = [0; THREADS];
    // Each program does without a quarter of the actions, so that some have no step and some no span.
    let unused = rng.u32(..) & rng.u32(..);
    for _ in 0..rng.usize(5..300) {
        let depth = &mut depths[trainer.thread.0 as usize % THREADS];
        match rng.u32(..16) {
            action if unused >> action & 1 == 1 => {}
            action @ 0..2 => {
                trainer.push(["mine", "aten::mm, op_id = 1"][action as usize]);
                *depth += 1;
            }
            2..5 if *depth > 0 => {
                trainer.pop();
                *depth -= 1;
            }
            5..7 => trainer.run("add", rng.choice([5, 500, 200_000]).unwrap()),
            7 => trainer.layer(rng.choice([0, 1, 2, 11, 12]).unwrap()),
            8 => trainer.fetch(),
            9 => trainer.phase(rng.choice(phases).unwrap()),
            10 => trainer.name_step("train step"),
            11 => trainer.change(TrainingChange::StepEnd),
            12 => trainer.thread = ThreadId(rng.u32(1..=THREADS as u32)),
            13 => trainer.parent = rng.bool().then(|| span(rng.u8(1..4))),
            14 => trainer.synchronize(),
            15 => trainer.pass(rng.choice([1000, 300_000, 2_000_000]).unwrap()),
            _ => {}
        }
        trainer.tick();
    }
}

#[test]
fn no_span_id_comes_twice_and_no_library_range_is_a_root() {
    for_each_seed(200, |rng| {
        let mut trainer = if rng.bool() { full() } else { auto() };
        trainer.has_layers = true;
        act_at_random(&mut trainer, rng);
        // `finish` fails if a span id comes twice.
        let spans = trainer.finish().spans;
        assert!(spans.named("aten::mm").iter().all(|range| !range.parent_span_id.is_empty()));
    });
}
