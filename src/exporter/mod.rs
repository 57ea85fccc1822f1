//! Sends encoded OTLP requests from a private runtime.
//!
//! Each signal has a `Queue` that callers fill without waiting, and a `Pump` that empties it into a `Sink`: our own
//! OTLP sender, or an exporter that a Rust program handed us. A request stays in its queue until its fate is known,
//! so the queue alone does the counting, once for each.

mod backoff;
mod health;
mod losses;
mod memory;
mod otlp;
mod presence;
mod probe;
mod pump;
mod queue;
mod relay;
mod runtime;
mod sdk;
mod sink;
mod tls;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use opentelemetry_sdk::trace::SpanExporter;

use self::health::Health;
use self::otlp::OtlpSink;
use self::presence::Presence;
pub use self::probe::{Probed, probe};
use self::pump::Pump;
use self::queue::{Phase, Queue, Totals};
pub use self::relay::Relay;
use self::runtime::{RuntimeThread, Task};
use self::sdk::SdkSink;
use self::sink::Sink;
pub use self::sink::{Failure, FailureKind, Signal};
use self::tls::TlsCache;
use crate::host::log;
use crate::model::counts::RecordCounter;
use crate::model::export::{ExportStatus, SpanBatch};
use crate::settings::{Destination, ExportSettings, TlsError};

/// This is small because a cumulative request makes the older ones redundant.
const METRIC_QUEUE_BYTES: usize = 8 << 20;
const PROFILE_QUEUE_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot send to {endpoint}: {cause}")]
    Endpoint { endpoint: String, cause: http::Error },
    #[error("cannot start the export thread: {0}")]
    Thread(#[from] io::Error),
}

/// Finds what [`Exporter::start`] would find wrong with the settings, and starts nothing.
pub fn check(settings: &ExportSettings) -> Result<(), ExportError> {
    Sinks::new(settings).map(drop)
}

/// Each is `None` if its signal is switched off.
struct Sinks<Spans> {
    spans: Option<Spans>,
    metrics: Option<OtlpSink>,
    profiles: Option<OtlpSink>,
}

impl Sinks<OtlpSink> {
    fn new(settings: &ExportSettings) -> Result<Self, ExportError> {
        let mut tls = TlsCache::default();
        Ok(Self {
            spans: OtlpSink::new(Signal::Traces, settings.traces.as_ref(), &mut tls)?,
            metrics: OtlpSink::new(Signal::Metrics, settings.metrics.as_ref(), &mut tls)?,
            profiles: OtlpSink::new(Signal::Profiles, settings.profiles.as_ref(), &mut tls)?,
        })
    }
}

pub struct Exporter {
    spans: Option<Arc<Queue>>,
    metrics: Option<Arc<Queue>>,
    profiles: Option<Arc<Queue>>,
    span_bound: usize,
    counter: Arc<RecordCounter>,
    health: Arc<Health>,
    thread: RuntimeThread,
    /// The part of the status that never changes.
    endpoints: ExportStatus,
}

impl Exporter {
    /// Reads TLS files and starts one thread. The first request makes the first connection.
    pub fn start(settings: &ExportSettings, counter: Arc<RecordCounter>) -> Result<Self, ExportError> {
        Self::assemble(settings, counter, Sinks::new(settings)?)
    }

    /// Gives spans to `spans`, whatever `settings.traces` says, and never twice.
    pub fn with_span_exporter(
        settings: &ExportSettings,
        counter: Arc<RecordCounter>,
        spans: impl SpanExporter + 'static,
    ) -> Result<Self, ExportError> {
        let settings = ExportSettings { traces: None, ..settings.clone() };
        let Sinks { metrics, profiles, .. } = Sinks::new(&settings)?;
        Self::assemble(&settings, counter, Sinks { spans: Some(SdkSink::new(spans)), metrics, profiles })
    }

    fn assemble(
        settings: &ExportSettings,
        counter: Arc<RecordCounter>,
        sinks: Sinks<impl Sink>,
    ) -> Result<Self, ExportError> {
        let health = Arc::new(Health::new(settings.traces.is_some()));
        let at_default = Arc::new(Presence::at_default());
        let queue = |signal, destination: &Option<Destination>, bound| {
            let presence = match destination {
                Some(Destination { is_default: true, .. }) => at_default.clone(),
                _ => Arc::new(Presence::chosen()),
            };
            Arc::new(Queue::new(signal, bound, presence, counter.clone()))
        };
        let mut pumps = Pumps { health: health.clone(), tasks: Vec::new() };
        let spans = pumps.add(sinks.spans, queue(Signal::Traces, &settings.traces, settings.queue_bytes));
        let metrics = pumps.add(sinks.metrics, queue(Signal::Metrics, &settings.metrics, METRIC_QUEUE_BYTES));
        let profiles = pumps.add(sinks.profiles, queue(Signal::Profiles, &settings.profiles, PROFILE_QUEUE_BYTES));
        let first = settings.traces.as_ref().or(settings.metrics.as_ref());
        let endpoints = ExportStatus {
            traces_endpoint: settings.traces.as_ref().map(otlp::public_name),
            metrics_endpoint: settings.metrics.as_ref().map(otlp::public_name),
            is_default: first.is_some_and(|destination| destination.is_default),
            ..ExportStatus::default()
        };
        let thread = RuntimeThread::start(pumps.tasks)?;
        Ok(Self { spans, metrics, profiles, span_bound: settings.queue_bytes, counter, health, thread, endpoints })
    }

    /// Never waits. A batch that does not fit in the queue is dropped and counted.
    pub fn send_spans(&self, batch: SpanBatch) {
        match &self.spans {
            Some(queue) => queue.push(batch.request, batch.spans, batch.records),
            None => self.counter.aggregated(batch.records.into()),
        }
    }

    /// Takes an encoded `ExportMetricsServiceRequest`. Never waits: the oldest requests make room.
    pub fn send_metrics(&self, request: Vec<u8>) {
        if let Some(queue) = &self.metrics {
            queue.push(request, 1, 0);
        }
    }

    /// How many more bytes of metrics the queue will take before it drops its oldest request.
    pub fn free_metric_bytes(&self) -> usize {
        METRIC_QUEUE_BYTES.saturating_sub(self.metrics.as_ref().map_or(0, |queue| queue.bytes()))
    }

    /// How many more bytes of spans the queue will take.
    pub fn free_span_bytes(&self) -> usize {
        self.span_bound.saturating_sub(self.queued_span_bytes())
    }

    /// Takes an encoded `ExportProfilesServiceRequest`, as [`Self::send_metrics`] does.
    pub fn send_profiles(&self, request: Vec<u8>) {
        if let Some(queue) = &self.profiles {
            queue.push(request, 1, 0);
        }
    }

    /// The bytes of spans that are waiting or in flight.
    pub fn queued_span_bytes(&self) -> usize {
        self.spans.as_ref().map_or(0, |queue| queue.bytes())
    }

    /// Retries at once, and says whether all queues emptied. It returns before the deadline if waiting cannot help:
    /// the destination cannot be reached, or has asked for a pause that ends later.
    pub fn flush(&self, deadline: Instant) -> bool {
        self.drain(Phase::Running, deadline)
    }

    /// Delivers spans until the deadline and counts the rest as dropped, after which the counts of records are final.
    ///
    /// Unlike a flush, it keeps trying an endpoint that the user set and that refuses connections.
    pub fn close_spans(&self, deadline: Instant) {
        self.queues().for_each(|queue| queue.hurry(Phase::Closing));
        if let Some(queue) = &self.spans {
            queue.wait_until_empty(deadline);
            self.health.abandoned(queue.close());
        }
    }

    /// Delivers what is left, says what was lost, and stops the thread or leaves it behind at the deadline.
    pub fn shutdown(&self, deadline: Instant) {
        self.close_spans(deadline);
        self.drain(Phase::Closing, deadline);
        self.close_queues();
        if let Some(line) = losses::last_line(&self.status(), &self.counter.counts()) {
            log::warn(line);
        }
        self.thread.wait_until_ended(deadline);
    }

    pub fn status(&self) -> ExportStatus {
        let [spans, metrics, profiles] = [&self.spans, &self.metrics, &self.profiles]
            .map(|queue| queue.as_ref().map_or_else(Totals::default, |queue| queue.totals()));
        ExportStatus {
            spans_accepted: spans.accepted,
            metric_requests_accepted: metrics.accepted,
            spans_dropped: spans.dropped,
            metric_requests_dropped: metrics.dropped,
            metric_points_rejected: metrics.rejected_points,
            profiles_dropped: profiles.dropped,
            last_error: self.health.last_error(),
            ..self.endpoints.clone()
        }
    }

    /// Says what has been given up or is still waiting, such as "12 spans, 1 metric request", if anything is.
    pub fn undelivered(&self) -> Option<String> {
        let waiting = |queue: &Option<Arc<Queue>>| queue.as_ref().map_or(0, |queue| queue.items());
        let mut status = self.status();
        status.spans_dropped += waiting(&self.spans);
        status.metric_requests_dropped += waiting(&self.metrics);
        status.profiles_dropped += waiting(&self.profiles);
        losses::amounts(&status)
    }

    fn drain(&self, phase: Phase, deadline: Instant) -> bool {
        self.queues().for_each(|queue| queue.hurry(phase));
        self.queues().filter(|queue| !queue.wait_until_empty(deadline)).count() == 0
    }

    /// The pumps end when their queues close, and the thread ends with them.
    fn close_queues(&self) {
        for queue in self.queues() {
            queue.close();
        }
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.spans.iter().chain(&self.metrics).chain(&self.profiles)
    }
}

/// A start that fails, or finds no driver, must leave no thread in the program.
impl Drop for Exporter {
    fn drop(&mut self) {
        self.close_queues();
    }
}

struct Pumps {
    health: Arc<Health>,
    tasks: Vec<Task>,
}

impl Pumps {
    /// Gives the queue back, unless its signal has no sink.
    fn add(&mut self, sink: Option<impl Sink>, queue: Arc<Queue>) -> Option<Arc<Queue>> {
        let sink = sink?;
        self.tasks.push(Box::pin(Pump::new(queue.clone(), self.health.clone()).run(sink)));
        Some(queue)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
