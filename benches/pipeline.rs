//! The worker's speed on one core, on the demo's recording of GPT-2 and on raw CUPTI buffers from the same program.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../tests/suite/support/buffers.rs"]
mod buffers;

use std::cell::Cell;
use std::collections::HashSet;
use std::hint::black_box;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use cupti_otel::internal::cupti_source::names::Names;
use cupti_otel::internal::event::{Call, Event, Op, Time, Watermark};
use cupti_otel::internal::exporter::SpanBatch;
use cupti_otel::internal::pipeline::{Pipeline, Sink};
use cupti_otel::internal::recording::Recording;
use cupti_otel::internal::settings::{Mode, Settings};

use self::buffers::Capture;

#[derive(Default)]
struct SpanCounter(Cell<u64>);

impl Sink for SpanCounter {
    fn send_spans(&self, batch: SpanBatch) {
        self.0.update(|spans| spans + u64::from(black_box(batch).spans));
    }

    fn send_metrics(&self, request: Vec<u8>) {
        black_box(request);
    }

    fn free_span_bytes(&self) -> usize {
        usize::MAX
    }
}

/// One long run: the recording over and over, each lap later than the last.
struct Laps {
    events: Vec<Event>,
    lap_nanos: i64,
    shift: i64,
    pipeline: Pipeline,
    sink: Rc<SpanCounter>,
}

impl Laps {
    fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let mut recording = Recording::open(Path::new("src/cli/demo/gpt2.rec")).unwrap();
        let (recorded, mut events) = (recording.processes[0].clone(), Vec::new());
        recording.events(&recorded, |event| events.push(event), |_| ()).unwrap();
        let Event::Process(process) = events.remove(0) else { unreachable!("a recording starts with its process") };
        // The warm-up was not collected, and would only refill the span budget.
        let first_call =
            events.iter().find_map(|event| if let Event::Call(call) = event { Some(call.start) } else { None });
        let start: Time = first_call.unwrap();
        let is_needed = |event: &Event| match event {
            Event::Watermark(mark) => mark.now > start,
            Event::State { .. } | Event::End { .. } => false,
            _ => true,
        };
        events.retain(is_needed);
        let (mut settings, sink) = (Settings::default(), Rc::<SpanCounter>::default());
        change(&mut settings);
        let pipeline = Pipeline::new(&process, &settings, Default::default(), sink.clone());
        let mut laps = Self { events, lap_nanos: recorded.end.0 - start.0, shift: 0, pipeline, sink };
        laps.run();
        laps.events.retain(|event| !matches!(event, Event::Name { .. } | Event::Device(_)));
        laps
    }

    fn records(&self) -> u64 {
        self.events
            .iter()
            .filter(|event| matches!(event, Event::Call(_) | Event::Op(_) | Event::RangeEnd { .. }))
            .count() as u64
    }

    /// Returns the spans that it made.
    fn run(&mut self) -> u64 {
        for event in &self.events {
            let mut event = event.clone();
            event.shift(self.shift);
            self.pipeline.process(event);
        }
        self.shift += self.lap_nanos;
        self.sink.0.take()
    }
}

/// Times the encoding alone: each lap is correlated and grouped first, and its groups are then closed at once.
fn encode(laps: &mut Laps, times: u64) -> Duration {
    let lap = |_| {
        laps.run();
        let now = Time(0);
        laps.pipeline.process(Event::Watermark(Watermark { now, settled: Time::MAX }));
        assert_eq!(laps.sink.0.get(), 0, "no group closes before the clock starts");
        let began = Instant::now();
        laps.pipeline.finish_spans();
        let took = began.elapsed();
        assert_eq!(laps.sink.0.take(), laps.records() + 1);
        took
    };
    (0..times).map(lap).sum()
}

fn worker(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("worker");
    let (capture, names, mut decoder, mut decoded) =
        (Capture::open("gpt2.buffers"), Names::default(), Capture::decoder(), Vec::new());
    // As many raw records as the recording has device operations.
    let mut auto = Laps::new(|_| ());
    let ops = auto.events.iter().filter(|event| matches!(event, Event::Op(_))).count();
    let mut decode = || {
        let (mut buffers, mut records) = (capture.buffers.iter().rev().cycle(), 0);
        while let Some(buffer) = buffers.next().filter(|_| records < ops) {
            capture.decode(buffer, &mut decoder, &names, &mut decoded);
            records += black_box(&mut decoded).drain(..).count();
        }
    };
    group.throughput(Throughput::Elements(auto.records()));
    group.bench_function("records: decode, correlate and aggregate, with auto's spans", |bencher| {
        bencher.iter(|| (decode(), auto.run()))
    });

    let mut full = Laps::new(|settings| settings.pipeline.mode = Mode::Full);
    group.throughput(Throughput::Elements(full.run()));
    group.bench_function("spans: decode, correlate, aggregate and encode all", |bencher| {
        bencher.iter(|| (decode(), full.run()))
    });

    // One trace's worth of training, from the middle, with no range or watermark to close its group.
    let mut one_trace = Laps::new(|settings| settings.pipeline.mode = Mode::Full);
    one_trace.pipeline.finish_spans();
    one_trace.sink.0.take();
    let calls = one_trace.events.iter().filter_map(|event| if let Event::Call(call) = event { Some(call.correlation) } else { None });
    let chosen: HashSet<_> = calls.skip(1000).take(950).collect();
    one_trace.events.retain(|event| matches!(event, Event::Call(Call { correlation, .. }) | Event::Op(Op { correlation, .. }) if chosen.contains(correlation)));
    group.throughput(Throughput::Elements(one_trace.records() + 1));
    group.bench_function("spans: encode", |bencher| bencher.iter_custom(|times| encode(&mut one_trace, times)));
}

criterion_group!(benches, worker);
criterion_main!(benches);
