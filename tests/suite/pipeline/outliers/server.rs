//! A made-up server whose GPU has streams, and whose launches get probes instead of records, as most do under `auto`.

use std::collections::HashMap;
use std::time::Duration;

use cupti_otel::internal::model::event::*;
use opentelemetry_proto::tonic::trace::v1::Span;

use crate::pipeline::program::Program;
use crate::support::collected::Collected;
use crate::support::telemetry::SpanExt;

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const USUAL_KERNEL: Duration = Duration::from_micros(20);

pub struct Server {
    pub program: Program,
    pub stream: u8,
    pub blocks: u32,
    /// Another process has the GPU for this long whenever one of our streams has been idle.
    pub turn: Duration,
    free: HashMap<u8, Time>,
    probes: Vec<(CorrelationId, Time)>,
    last_probe: (Time, Option<Parent>, ThreadId),
    requests: u32,
}

impl Server {
    pub fn new(program: Program) -> Self {
        let (free, probes, last_probe) = Default::default();
        Self { program, stream: 1, blocks: 8, turn: Duration::ZERO, free, probes, last_probe, requests: 0 }
    }

    /// Starts with enough usual requests to know them. Only the first few are recorded.
    pub fn warm(program: Program) -> Self {
        let mut server = Self::new(program);
        for count in 0..20 {
            server.program.recorded = if count < 3 { Recorded::Always } else { Recorded::No };
            server.serve(|_| ());
        }
        server
    }

    /// Serves a request of about 3 ms, with `middle` between its two halves, and returns its span.
    pub fn serve(&mut self, middle: impl FnOnce(&mut Self)) -> Parent {
        self.serve_with_flags(1, middle)
    }

    pub fn serve_with_flags(&mut self, flags: u8, middle: impl FnOnce(&mut Self)) -> Parent {
        let request = self.next_request(flags);
        self.program.parent = Some(request);
        self.work(middle);
        self.program.parent = None;
        self.rest(5);
        request
    }

    pub fn next_request(&mut self, flags: u8) -> Parent {
        self.requests += 1;
        Parent {
            trace_id: u128::from(self.requests).to_be_bytes(),
            span_id: u64::from(self.requests).to_be_bytes(),
            flags,
        }
    }

    pub fn work(&mut self, middle: impl FnOnce(&mut Self)) {
        self.layers(25);
        self.launch("filter", USUAL_KERNEL);
        self.wait();
        middle(self);
        self.layers(25);
        self.wait();
    }

    pub fn layers(&mut self, count: usize) {
        for _ in 0..count {
            self.launch("gemm", USUAL_KERNEL);
            self.launch("norm", USUAL_KERNEL);
        }
    }

    pub fn launch(&mut self, kernel: &str, time: Duration) {
        self.program.now = self.program.now + Duration::from_micros(26);
        let call = self.call("cuLaunchKernel", CallKind::Kernel);
        let free = self.free.entry(self.stream).or_default();
        // As on a real GPU, a probe does not wait for another process's turn to end.
        let (reached, start) = if *free < call.end { (call.end, call.end + self.turn) } else { (*free, *free) };
        *free = start + time;
        let (at, parent, thread) = self.last_probe;
        let is_due = at + millis(2) <= call.start || (parent, thread) != (call.parent, call.thread);
        let is_probed = is_due && !call.recorded.is_whole();
        if is_probed {
            self.last_probe = (call.start, call.parent, call.thread);
            self.probes.push((call.correlation, reached));
        }
        let (name, work) = (self.program.name(kernel), self.program.kernel(kernel));
        self.program.event(Event::Call(Call {
            launched: Launched::Kernel { name, blocks: self.blocks },
            is_probed,
            ..call
        }));
        if call.recorded.is_whole() {
            let op = Op { start, end: start + time, ..self.program.op(work, 0) };
            self.program.undelivered.push(op);
        }
    }

    pub fn call(&mut self, function: &str, kind: CallKind) -> Call {
        Call { stream: Stream::One([self.stream, 0]), ..self.program.call(function, kind) }
    }

    /// Calls `cuLaunchHostFunc`. `shape` may change the call, as for `wait_in`.
    pub fn queue_host_function(&mut self, shape: impl FnOnce(Call) -> Call) {
        let call = Call { stream: Stream::Unknown, ..self.call("cuLaunchHostFunc", CallKind::HostFunction) };
        self.program.event(Event::Call(shape(call)));
    }

    pub fn wait(&mut self) {
        self.wait_in("cudaStreamSynchronize", |call| Call { kind: CallKind::Synchronize, ..call });
    }

    /// Makes a call that returns when the stream is done. `shape` says what kind of call it is.
    pub fn wait_in(&mut self, function: &str, shape: impl FnOnce(Call) -> Call) {
        let call = shape(self.call(function, CallKind::Other));
        let end = call.end.max(self.free[&self.stream]);
        while self.program.now + millis(200) < end {
            self.program.event(Event::Waiting { since: call.start });
            self.rest(200);
        }
        self.program.now = end;
        self.program.event(Event::Call(Call { end, ..call }));
    }

    /// Lets time pass, and delivers what the GPU has finished.
    pub fn rest(&mut self, milliseconds: u64) {
        let now = self.program.now;
        for (correlation, reached) in
            self.probes.extract_if(.., |(_, reached)| *reached <= now + millis(milliseconds.min(200)))
        {
            self.program.event(Event::Probe { correlation, reached });
        }
        self.program.wait(milliseconds);
    }

    pub fn finish(mut self) -> Collected {
        self.rest(3000);
        self.program.finish()
    }
}

/// Gives the span that carries this request's cause, and checks that no other request has one.
#[track_caller]
pub fn only_outlier(collected: &Collected, request: Parent) -> &Span {
    let slow: Vec<_> = collected.spans.all.iter().filter(|span| span.attribute("gpu.slow.cause").is_some()).collect();
    let [span] = slow[..] else { panic!("{:#?}", collected.summary.outliers) };
    assert_eq!(span.parent_span_id, request.span_id);
    span
}
