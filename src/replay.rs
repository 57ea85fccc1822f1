//! Sends a recording through the pipeline, one process after another.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::event::{Event, Process, Time};
use crate::exporter::{ExportError, Exporter, SpanBatch};
use crate::ledger::Ledger;
use crate::pipeline::{Pipeline, Sink};
use crate::recording::{RecordedProcess, Recording, RecordingError};
use crate::settings::Settings;
use crate::summary::Summary;
use crate::{resource, semconv};

/// A collector that has taken nothing for this long is given up on.
const PATIENCE: Duration = Duration::from_secs(30);
/// Few enough that progress is the collector's, and the wait at the end is short.
const MOST_QUEUED_BYTES: usize = 3 << 20;
/// The metric queue makes room by dropping its oldest, and a replay fills it far faster than a live run.
const METRIC_BYTES_BETWEEN_WAITS: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error(transparent)]
    Recording(#[from] RecordingError),
    #[error(transparent)]
    Export(#[from] ExportError),
}

/// Nanoseconds by which to move the recording so that it ends now.
pub fn shift_to_present(recording: &Recording) -> i64 {
    let end = recording.processes.iter().map(|process| process.end).max().unwrap_or_default();
    Time::now().0.saturating_sub(end.0)
}

/// One recorded process on its way through a pipeline.
pub struct Playback {
    pub pipeline: Pipeline,
    pub ended: bool,
}

impl Playback {
    /// Feeds all of the process's events to a new pipeline, and leaves the last metrics to the caller.
    ///
    /// With a `shift`, the process also gets new ids, or a second replay would pile onto the first one's traces.
    pub fn run(
        (recording, recorded): (&mut Recording, &RecordedProcess),
        shift: i64,
        start: impl Fn(&Process) -> Pipeline,
        progress: impl FnMut(usize),
    ) -> Result<Self, RecordingError> {
        let (mut pipeline, mut ended) = (None, false);
        // For a process whose first frame is lost.
        let unknown = || Process {
            start: Time(recorded.end.0.saturating_add(shift)),
            seed: shift as u64,
            resource: Vec::new(),
            parent: None,
        };
        let moved = |time: Time| Time(time.0.saturating_add(shift));
        let start = |process: &Process| {
            start(process).with_holes(recorded.holes.iter().map(|&(from, to)| (moved(from), moved(to))))
        };
        let take = |mut event: Event| {
            event.shift(shift);
            match &mut event {
                Event::Process(process) if shift != 0 => rename(process, shift as u64),
                Event::End { .. } => ended = true,
                _ => {}
            }
            let begin = || if let Event::Process(process) = &event { start(process) } else { start(&unknown()) };
            pipeline.get_or_insert_with(begin).process(event);
        };
        recording.events(recorded, take, progress)?;
        let mut pipeline = pipeline.unwrap_or_else(|| start(&unknown()));
        pipeline.finish_spans();
        Ok(Self { pipeline, ended })
    }
}

fn rename(process: &mut Process, salt: u64) {
    process.seed ^= salt;
    for (_, value) in process.resource.iter_mut().filter(|(key, _)| key == semconv::SERVICE_INSTANCE_ID) {
        *value = resource::Value::Text(resource::random_uuid());
    }
}

/// Exports every process, waiting for the collector where a live run would drop.
pub fn export(
    recording: &mut Recording,
    settings: &Settings,
    shift: i64,
    mut progress: impl FnMut(usize),
) -> Result<Vec<Summary>, ReplayError> {
    let processes = recording.processes.clone();
    let export_one = |recorded: RecordedProcess| {
        let ledger = Arc::<Ledger>::default();
        let sink = Rc::new(PatientSink::new(Exporter::start(&settings.export, Arc::clone(&ledger))?));
        let start = |process: &Process| Pipeline::new(process, settings, Arc::clone(&ledger), sink.clone());
        let Playback { mut pipeline, ended } = Playback::run((recording, &recorded), shift, start, &mut progress)?;
        sink.wait(|| sink.exporter.queued_span_bytes() == 0);
        sink.exporter.close_spans(sink.deadline());
        pipeline.collect_metrics();
        sink.exporter.shutdown(sink.deadline());
        Ok(Summary { export: sink.exporter.status(), ended, ..pipeline.summary() })
    };
    processes.into_iter().map(export_one).collect()
}

struct PatientSink {
    exporter: Exporter,
    metric_bytes: Cell<usize>,
    gave_up: Cell<bool>,
}

impl PatientSink {
    fn new(exporter: Exporter) -> Self {
        Self { exporter, metric_bytes: 0.into(), gave_up: false.into() }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + if self.gave_up.get() { Duration::ZERO } else { PATIENCE }
    }

    fn wait(&self, is_done: impl Fn() -> bool) {
        while !is_done() && !self.gave_up.get() {
            let queued = self.exporter.queued_span_bytes();
            let emptied = self.exporter.flush(self.deadline());
            self.gave_up.set(!emptied && self.exporter.queued_span_bytes() >= queued);
        }
    }
}

impl Sink for PatientSink {
    fn send_spans(&self, batch: SpanBatch) {
        self.wait(|| self.exporter.queued_span_bytes() < MOST_QUEUED_BYTES);
        self.exporter.send_spans(batch);
    }

    fn send_metrics(&self, request: Vec<u8>) {
        self.metric_bytes.update(|bytes| bytes + request.len());
        self.exporter.send_metrics(request);
        if self.metric_bytes.get() >= METRIC_BYTES_BETWEEN_WAITS {
            self.metric_bytes.set(0);
            self.gave_up.set(!self.exporter.flush(self.deadline()));
        }
    }

    fn send_profiles(&self, request: Vec<u8>) {
        self.exporter.send_profiles(request);
        self.gave_up.set(!self.exporter.flush(self.deadline()));
    }

    fn free_span_bytes(&self) -> usize {
        usize::MAX
    }
}
