//! Steps that count their tokens, as an inference server's do.

use std::time::Duration;

use cupti_otel::internal::model::event::*;
use opentelemetry_proto::tonic::trace::v1::Span;

use super::outliers::server::{Server, millis};
use super::program::{Program, span};
use crate::support::collected::Collected;
use crate::support::telemetry::SpanExt;

const DECODE: Tokens = Tokens { count: 1, is_prefill: false };

fn prefill(count: u32) -> Tokens {
    Tokens { count, is_prefill: true }
}

/// A made-up engine, whose steps take 2 ms and 10 µs for each token.
struct Engine {
    server: Server,
    steps: u32,
    /// A step ends with a wait for its work. Otherwise the host runs ahead of the GPU.
    waits: bool,
    has_spans: bool,
    /// The host spends this long in each step before it launches.
    preparation: Duration,
}

impl Engine {
    fn new(program: Program) -> Self {
        Self { server: Server::new(program), steps: 0, waits: true, has_spans: true, preparation: Duration::ZERO }
    }

    fn step(&mut self, members: &[(u8, Tokens)]) {
        self.slow_step(members, Duration::ZERO);
    }

    fn slow_step(&mut self, members: &[(u8, Tokens)], extra: Duration) {
        self.step_with(members, extra, |_| {});
    }

    /// `finally` runs in the step, after its model is launched.
    fn step_with(&mut self, members: &[(u8, Tokens)], extra: Duration, finally: impl FnOnce(&mut Server)) {
        self.steps += 1;
        let total = |is_prefill| {
            members.iter().filter(|(_, it)| it.is_prefill == is_prefill).map(|(_, it)| u64::from(it.count)).sum()
        };
        let details = StepDetails {
            number: Some(self.steps.into()),
            tokens: members.iter().map(|(_, tokens)| *tokens).collect(),
            prefill_tokens: total(true),
            decode_tokens: total(false),
            attributes: vec![
                ("model".into(), AttributeValue::Text("llama".into())),
                ("gpu.step.tokens".into(), AttributeValue::Int(-1)),
            ],
        };
        let time = millis(2) + Duration::from_micros(10 * details.total_tokens()) + extra;
        let member = |&(request, tokens): &(u8, Tokens)| Member {
            request: self.has_spans.then(|| span(request)),
            weight: tokens.count.into(),
        };
        let (program, step) = (&mut self.server.program, StepId(self.steps));
        program.event(Event::StepStart(Box::new(StepStart {
            time: program.now,
            step,
            name: if details.prefill_tokens > 0 { "prefill" } else { "decode" }.into(),
            members: members.iter().map(member).collect(),
            details,
            ..StepStart::default()
        })));
        program.step = step;
        program.now = program.now + self.preparation;
        self.server.launch("flash_fwd_kernel", time);
        finally(&mut self.server);
        if self.waits {
            self.server.wait();
        }
        let program = &mut self.server.program;
        program.step = StepId::NONE;
        program.event(Event::StepEnd { time: program.now, step });
    }

    fn decode(&mut self, requests: &[u8], steps: usize) {
        let members: Vec<_> = requests.iter().map(|&request| (request, DECODE)).collect();
        (0..steps).for_each(|_| self.step(&members));
    }
}

#[track_caller]
fn request(collected: &Collected, number: u8) -> &Span {
    let mut own = collected.spans.of("request").into_iter().filter(|it| it.parent_span_id == span(number).span_id);
    own.next().filter(|_| own.next().is_none()).expect("one `gpu steps` span")
}

fn micros(span: &Span, key: &str) -> f64 {
    (span.number(key) * 1e6).round()
}

fn link(span: &Span, kind: &str) -> Option<Vec<u8>> {
    let is_kind = |attributes| crate::support::telemetry::labels(attributes)["gpu.link.type"] == kind;
    span.links.iter().find(|link| is_kind(&link.attributes)).map(|link| link.span_id.clone())
}

fn causes(collected: &Collected) -> Vec<&str> {
    collected.summary.outliers.slowest.iter().map(|outlier| outlier.cause.name()).collect()
}

#[test]
fn a_step_says_what_it_did_and_its_requests_get_prefill_apart_from_decode() {
    let mut engine = Engine::new(Program::full());
    engine.step(&[(1, prefill(200))]);
    engine.step(&[(1, DECODE), (2, prefill(99))]);
    engine.step(&[(1, DECODE), (2, DECODE), (2, DECODE)]);
    let collected = engine.server.finish();
    let mixed = collected.spans.of("step")[1];
    let numbers =
        ["number", "requests", "tokens", "prefill_tokens"].map(|key| mixed.number(&format!("gpu.step.{key}")));
    assert_eq!((numbers, mixed.attribute("model").unwrap().as_str()), ([2.0, 2.0, 100.0, 99.0], "llama"));
    assert_eq!(mixed.attributes.iter().filter(|it| it.key == "gpu.step.tokens").count(), 1);
    assert_eq!(collected.spans.of("step")[2].links.len(), 2);
    let figures = |number| {
        let span = request(&collected, number);
        let counts = ["steps", "prefill_tokens", "decode_tokens"].map(|key| span.number(&format!("gpu.request.{key}")));
        (counts, ["prefill_busy", "decode_busy", "busy"].map(|key| micros(span, &format!("gpu.request.{key}"))))
    };
    assert_eq!(figures(1), ([3.0, 200.0, 2.0], [4000.0, 707.0, 4707.0]));
    assert_eq!(figures(2), ([2.0, 99.0, 2.0], [2970.0, 1353.0, 4323.0]));
    assert_eq!([1, 2].map(|it| micros(request(&collected, it), "gpu.request.others_prefill")), [3000.0, 0.0]);
    let by_type = |name| collected.metrics.by(name, "gpu.token.type").into_values().collect::<Vec<_>>();
    assert_eq!(by_type("gpu.tokens"), [4.0, 299.0]);
    assert_eq!(by_type("gpu.token.time"), [0.00206, 0.00697]);
    let sizes = collected.metrics.by("gpu.batch.duration", "gpu.batch.size");
    assert_eq!(sizes.into_keys().collect::<Vec<_>>(), ["1", "2", "4"]);
}

#[test]
fn a_long_prefill_is_named_as_the_reason_whether_it_shares_a_step_or_has_its_own() {
    for long_step in [&[(1, DECODE), (2, DECODE), (3, prefill(8000))][..], &[(3, prefill(8000))]] {
        for recorded in [Recorded::Always, Recorded::No] {
            let mut engine = Engine::new(Program::auto());
            engine.step(&[(1, prefill(20)), (2, prefill(20)), (4, prefill(20))]);
            engine.decode(&[1, 2, 4], 30);
            engine.server.program.recorded = recorded;
            engine.step(long_step);
            engine.decode(&[1, 2, 3], 30);
            let collected = engine.server.finish();
            assert_eq!(causes(&collected), ["gpu_work"]);
            let step = collected.spans.of("step").into_iter().find(|it| it.attribute("gpu.slow.cause").is_some());
            for held_up in [1, 2].map(|number| request(&collected, number)) {
                assert_eq!(held_up.attribute("gpu.slow.cause").unwrap(), "queued");
                assert!(held_up.attribute("gpu.slow.evidence").unwrap().contains("prefill of 8,000 tokens"));
                assert_eq!(link(held_up, "slow_step").unwrap(), step.unwrap().span_id);
                assert_eq!(link(held_up, "queued_behind").unwrap(), span(3).span_id);
                assert!((0.082..0.085).contains(&held_up.number("gpu.request.others_prefill")));
            }
            assert_eq!(request(&collected, 3).attribute("gpu.slow.cause").unwrap(), "gpu_work");
            assert_eq!(request(&collected, 4).attribute("gpu.slow.cause"), None, "it was over by then");
        }
    }
}

#[test]
fn prefills_that_are_always_long_become_usual_and_one_that_holds_nobody_up_is_no_outlier() {
    let mut engine = Engine::new(Program::full());
    engine.decode(&[1], 20);
    engine.server.rest(50);
    engine.step(&[(2, prefill(8000))]);
    for number in 10..60 {
        engine.decode(&[2], 5);
        engine.step(&[(2, DECODE), (number, prefill(8000))]);
    }
    assert_eq!(causes(&engine.server.finish()).len(), 11);
}

#[test]
fn a_step_is_compared_with_steps_of_like_size() {
    let mut engine = Engine::new(Program::full());
    engine.decode(&[1], 40);
    // This takes twice as long as the others, and is as fast as its size allows.
    engine.step(&[(1, Tokens { count: 250, ..DECODE })]);
    engine.slow_step(&[(1, DECODE)], millis(20));
    let collected = engine.server.finish();
    let [outlier] = &collected.summary.outliers.slowest[..] else { panic!("{:#?}", collected.summary.outliers) };
    assert_eq!((outlier.cause.name(), outlier.excess_nanos() / 1_000_000), ("gpu_work", 20));
}

#[test]
fn a_step_that_only_waited_for_a_slow_one_is_not_slow_itself() {
    let mut engine = Engine::new(Program::full());
    engine.waits = false;
    engine.decode(&[1], 40);
    engine.slow_step(&[(1, DECODE)], millis(200));
    engine.decode(&[1], 5);
    let collected = engine.server.finish();
    assert_eq!(causes(&collected), ["gpu_work"]);
    assert_eq!(collected.summary.outliers.slowest[0].usual_nanos, 2_010_000);
}

#[test]
fn a_pause_between_steps_counts_only_while_requests_are_decoding() {
    let mut engine = Engine::new(Program::full());
    engine.decode(&[1], 20);
    let start = engine.server.program.now;
    engine.server.rest(150);
    engine.server.program.event(Event::GarbageCollection { start, end: start + millis(150), generation: 2 });
    engine.decode(&[1], 5);
    for number in 2..20 {
        engine.server.rest(if number == 19 { 900 } else { 5 });
        engine.step(&[(number, prefill(20))]);
    }
    let collected = engine.server.finish();
    assert_eq!(causes(&collected), ["garbage_collection"]);
    assert_eq!(request(&collected, 1).attribute("gpu.slow.cause").unwrap(), "garbage_collection");
    assert_eq!(collected.metrics.total("gpu.step.gap"), 25.0);
}

#[test]
fn a_pause_in_decoding_is_a_finding_and_a_wait_for_requests_is_none_even_if_they_have_no_spans() {
    let mut engine = Engine::new(Program::full());
    engine.has_spans = false;
    engine.decode(&[1], 200);
    engine.server.rest(150);
    engine.decode(&[1], 5);
    engine.server.rest(900);
    engine.step(&[(2, prefill(20))]);
    let collected = engine.server.finish();
    let gaps = collected.summary.findings.iter().filter(|finding| finding.kind.name() == "idle_gap");
    assert_eq!(gaps.map(|gap| (gap.count, gap.nanos / 1_000_000)).collect::<Vec<_>>(), [(1, 150)]);
}

#[test]
fn a_prefill_that_is_long_on_the_host_is_not_called_gpu_work() {
    let mut engine = Engine::new(Program::full());
    engine.decode(&[1], 30);
    engine.preparation = millis(30);
    engine.step_with(&[(1, DECODE), (2, prefill(20))], Duration::ZERO, |server| server.launch("more", millis(1)));
    let collected = engine.server.finish();
    assert_eq!(causes(&collected), ["host"]);
}

/// vLLM copies each step's tokens in a second stream, which is seen only when a copy happens to be recorded or slow.
#[test]
fn a_stream_that_is_seldom_seen_does_not_stretch_the_steps_that_used_it() {
    let mut engine = Engine::new(Program::auto());
    engine.waits = false;
    for number in 0..200 {
        engine.server.program.recorded = if number % 50 == 0 { Recorded::Always } else { Recorded::No };
        engine.step_with(&[(1, DECODE)], Duration::ZERO, |server| {
            let call = Call { stream: Stream::One([9, 0]), ..server.call("cudaMemcpyAsync", CallKind::Memcpy) };
            let end = if number % 50 == 40 { call.start + Duration::from_micros(120) } else { call.end };
            server.program.event(Event::Call(Call { end, direction: Direction::DeviceToHost, bytes: 8, ..call }));
            if call.recorded.is_whole() {
                // The copy waits for the model.
                let (direction, start) = (Direction::DeviceToHost, call.start + Duration::from_micros(2020));
                let work = Work::Memcpy { bytes: 8, direction, pageable: false, peers: None, copies: 1 };
                let op = Op { start, end: start + Duration::from_micros(2), ..server.program.op(work, 0) };
                server.program.undelivered.push(op);
            }
        });
        engine.server.rest(3);
    }
    let collected = engine.server.finish();
    assert_eq!(causes(&collected), [""; 0]);
    assert!(request(&collected, 1).number("gpu.request.slowest_step") < 0.003);
}

#[test]
fn a_wait_for_the_step_before_empties_no_queue() {
    let waits_found = |function| {
        let mut engine = Engine::new(Program::full());
        engine.waits = false;
        for _ in 0..200 {
            engine.step(&[(1, DECODE)]);
            let call = engine.server.program.call(function, CallKind::Synchronize);
            engine.server.program.event(Event::Call(call));
            engine.server.rest(4);
        }
        engine.server.finish().summary.findings.iter().any(|finding| finding.kind.name() == "sync_in_loop")
    };
    assert_eq!(["cudaEventSynchronize", "cudaStreamSynchronize"].map(waits_found), [false, true]);
}

#[test]
fn what_is_slow_in_a_warm_up_range_is_no_outlier() {
    let slow_steps = |range| {
        let mut engine = Engine::new(Program::full());
        engine.server.program.push(range);
        engine.decode(&[1], 40);
        engine.slow_step(&[(1, DECODE)], millis(20));
        engine.server.program.pop();
        causes(&engine.server.finish()).len()
    };
    assert_eq!(["warm-up", "serving"].map(slow_steps), [0, 1]);
}

#[test]
fn our_own_stall_is_not_passed_on_to_the_turns_of_later_steps() {
    let mut engine = Engine::new(Program::auto());
    engine.decode(&[1, 2], 100);
    let program = &mut engine.server.program;
    let (start, end) = (program.now, program.now + millis(15));
    program.event(Event::Attachment(AttachmentChange { start, end, state: AttachmentState::Attached }));
    program.now = end;
    engine.decode(&[1, 2], 300);
    assert_eq!(causes(&engine.server.finish()), [""; 0]);
}
