//! The program's own spans and ranges stay above a step, though they do not begin or end where it does.

use cupti_otel::internal::model::event::*;

use super::trainer::Trainer;
use super::{auto, full, paths, phases_under};
use crate::pipeline::program::{id, span};
use crate::support::collected::Collected;
use crate::support::telemetry::{SpanExt, hex, tally};

fn traces(collected: &Collected) -> usize {
    tally(collected.spans.all.iter().map(|span| &span.trace_id)).len()
}

/// Gives the ids of the spans that `gpu work` spans hang from.
fn parents(collected: &Collected) -> Vec<String> {
    collected.spans.of("work").iter().map(|work| hex(&work.parent_span_id)).collect()
}

/// Runs three steps with something around the loop's body, which may have the loader in it.
fn with_body(mut trainer: Trainer, has_loader: bool, open: fn(&mut Trainer, u8), close: fn(&mut Trainer)) -> Collected {
    for number in 1..=3 {
        if has_loader {
            open(&mut trainer, number);
            trainer.fetch();
        } else {
            trainer.fetch();
            open(&mut trainer, number);
        }
        trainer.run("to_device", 10);
        trainer.compute();
        close(&mut trainer);
        trainer.synchronize();
    }
    trainer.finish()
}

#[test]
fn a_range_around_the_body_is_the_root_with_the_loader_in_it_or_not() {
    for (trainer, has_loader) in [(full(), false), (full(), true), (auto(), false), (auto(), true)] {
        let collected = with_body(trainer, has_loader, |it, _| it.push("iteration"), |it| it.pop());
        assert_eq!(paths(&collected, "phase"), phases_under(3, "iteration > gpu work > train step"));
        assert_eq!((paths(&collected, "range"), traces(&collected)), (vec!["3 iteration".to_owned()], 3));
        assert!(collected.spans.of("range").iter().all(|range| range.attribute("gpu.range.part").is_none()));
    }
}

#[test]
fn a_span_around_the_body_is_the_parent_with_the_loader_in_it_or_not() {
    for (trainer, has_loader) in [(full(), false), (full(), true), (auto(), false), (auto(), true)] {
        let collected =
            with_body(trainer, has_loader, |it, number| it.parent = Some(span(number)), |it| it.parent = None);
        assert_eq!(paths(&collected, "phase"), phases_under(3, "gpu work > train step"));
        assert_eq!(parents(&collected), [1, 2, 3].map(|number| id(span(number))));
    }
}

#[test]
fn a_span_around_the_body_wins_over_one_around_the_job() {
    let mut trainer = full();
    trainer.parent = Some(span(9));
    let collected =
        with_body(trainer, false, |it, number| it.parent = Some(span(number)), |it| it.parent = Some(span(9)));
    assert_eq!(parents(&collected), [1, 2, 3].map(|number| id(span(number))));
}

#[test]
fn a_step_under_a_span_that_is_not_sampled_has_no_spans() {
    let open = |it: &mut Trainer, number| it.parent = Some(Parent { flags: u8::from(number == 2), ..span(number) });
    let collected = with_body(auto(), false, open, |it| it.parent = None);
    assert_eq!((parents(&collected), collected.spans.of("step").len()), (vec![id(span(2))], 1));
    assert_eq!(collected.summary.training.steps[0].count, 3);
}

#[test]
fn a_step_that_the_program_marks_itself_stays_above_ours() {
    let open = |it: &mut Trainer, number: u8| {
        it.step = StepId(number.into());
        let start =
            StepStart { time: it.now, thread: it.thread, step: it.step, name: "mine".into(), ..Default::default() };
        it.event(Event::StepStart(Box::new(start)));
    };
    let close = |it: &mut Trainer| {
        let end = Event::StepEnd { time: it.now, step: std::mem::take(&mut it.step) };
        it.event(end);
    };
    let collected = with_body(auto(), false, open, close);
    assert_eq!(paths(&collected, "phase"), phases_under(3, "mine > gpu work > train step"));
}

#[test]
fn a_range_around_an_epoch_has_a_part_above_each_step() {
    let mut trainer = auto();
    for _ in 0..2 {
        trainer.push("epoch");
        trainer.steps(3);
        trainer.fetch();
        trainer.change(TrainingChange::StepEnd);
        trainer.pop();
    }
    let collected = trainer.finish();
    assert_eq!(paths(&collected, "phase"), phases_under(6, "epoch > gpu work > train step"));
    let parts: Vec<_> = collected.spans.named("epoch").iter().map(|part| part.number("gpu.range.part")).collect();
    assert_eq!((parts, traces(&collected)), (vec![1.0, 2.0, 3.0, 1.0, 2.0, 3.0], 6));
    assert_eq!(collected.metrics.by("gpu.step.duration", "gpu.step.name"), [("train step".to_owned(), 6.0)].into());
}

#[test]
fn a_span_around_a_job_holds_its_steps_until_its_trace_is_full_and_is_then_linked() {
    let mut trainer = auto();
    trainer.parent = Some(span(9));
    trainer.steps(400);
    let collected = trainer.finish();
    let spans = &collected.spans;
    let (inside, outside): (Vec<_>, Vec<_>) =
        spans.of("work").into_iter().partition(|it| it.trace_id == span(9).trace_id);
    assert!(inside.len() > 200 && spans.largest_trace() <= 2000, "{}", inside.len());
    assert!(inside.iter().all(|work| work.parent_span_id == span(9).span_id));
    assert!(outside.iter().all(|work| work.links[0].span_id == span(9).span_id));
    let under_job = phases_under(inside.len(), "gpu work > train step");
    assert_eq!(
        paths(&collected, "phase"),
        [under_job, phases_under(400 - inside.len(), "train step > gpu work")].concat()
    );
}

#[test]
fn ranges_around_single_phases_are_above_those_and_below_the_step() {
    let mut trainer = full();
    let runs = [Trainer::fetch, Trainer::forward, Trainer::backward, Trainer::optimize];
    for _ in 0..2 {
        trainer.push("iteration");
        for (name, run) in ["load", "fwd", "bwd", "opt"].into_iter().zip(runs) {
            trainer.push(name);
            run(&mut trainer);
            trainer.pop();
        }
        trainer.pop();
    }
    let collected = trainer.finish();
    let expected = ["bwd > backward", "fwd > forward", "load > data", "opt > optimizer"];
    assert_eq!(paths(&collected, "phase"), expected.map(|it| format!("2 iteration > gpu work > train step > {it}")));
    assert_eq!((collected.spans.of("range").len(), traces(&collected)), (10, 2));
}

#[test]
fn a_range_around_each_micro_batch_is_below_the_step_and_one_in_a_layer_below_that() {
    let mut trainer = full();
    trainer.has_layers = true;
    trainer.fetch();
    for _ in 0..2 {
        trainer.push("micro-batch");
        trainer.forward();
        trainer.layer(20);
        trainer.push("softmax");
        trainer.run("inner", 10);
        trainer.pop();
        trainer.backward();
        trainer.pop();
    }
    trainer.optimize();
    let expected = "2 train step > gpu work > micro-batch > forward > head > softmax > cudaLaunchKernel > inner_10";
    assert!(paths(&trainer.finish(), "kernel").contains(&expected.to_owned()));
}

#[test]
fn spans_around_single_phases_keep_their_own_work() {
    let mut trainer = full();
    let (body, forward, backward) =
        (span(1), Parent { span_id: [2; 8], ..span(1) }, Parent { span_id: [3; 8], ..span(1) });
    for _ in 0..3 {
        trainer.parent = Some(body);
        trainer.fetch();
        trainer.parent = Some(forward);
        trainer.forward();
        trainer.parent = Some(backward);
        trainer.backward();
        trainer.parent = Some(body);
        trainer.optimize();
    }
    let collected = trainer.finish();
    let by_owner = collected.spans.kernels_by_owner();
    // The first step cannot know yet that the span around its forward pass is not around all of it.
    assert!(by_owner[&id(forward)] >= 2 * 9 && by_owner[&id(backward)] == 3 * 9, "{by_owner:?}");
    assert!(collected.spans.of("step").iter().all(|step| collected.spans.owner(step) == id(body)));
    assert_eq!(collected.summary.training.steps[0].mean.gpu[Phase::Backward], 8_500_000);
}

#[test]
fn layers_with_no_step_are_outermost_inside_a_library_range() {
    for mut trainer in [full(), auto()] {
        trainer.has_layers = true;
        trainer.push("aten::checkpoint, op_id = 1");
        for block in 1..=2 {
            trainer.layer(block);
            trainer.run("attention", 400);
        }
        trainer.layer(0);
        trainer.pop();
        let expected = [0, 1].map(|block| format!("1 blocks.{block} > gpu work > cudaLaunchKernel > attention_400"));
        assert_eq!(paths(&trainer.finish(), "kernel"), expected);
    }
}
