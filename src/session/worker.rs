//! The thread that feeds the source's events to the recording and the pipeline.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Plan, Session};
use crate::cupti_source::Source;
use crate::guest::log;
use crate::pipeline::Pipeline;
use crate::recording::{Recorder, RecordingError};
use crate::summary::Summary;

/// How stale the summary of a killed process can be.
const SUMMARY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Worker<'a> {
    plan: Plan,
    session: &'a Session,
    pipeline: Pipeline,
    recorder: Option<Recorder>,
}

impl<'a> Worker<'a> {
    pub fn new(plan: Plan, session: &'a Session) -> Self {
        let pipeline = Pipeline::new(
            &plan.process,
            &plan.settings,
            Arc::clone(&plan.ledger),
            Rc::new(Arc::clone(&session.exporter)),
        );
        let recorder = plan.settings.record.as_ref().map(|path| Recorder::append(path, &plan.process));
        Self { recorder: recorder.and_then(|opened| opened.map_err(recording_failed).ok()), plan, session, pipeline }
    }

    pub fn run(mut self, mut source: Source) -> Summary {
        let (mut saved, mut flushed) = (Instant::now(), 0);
        self.save_summary(false);
        loop {
            // If the last flush is stuck inside CUPTI, what we already have must still go out.
            let stopping_since = self.session.lock().stopping_since;
            let must_end = stopping_since.is_some_and(|since| self.session.deadline(since, 0.5) < Instant::now());
            let progress = source.poll(must_end, |event| {
                if let Some(Err(error)) = self.recorder.as_mut().map(|recorder| recorder.record(&event)) {
                    recording_failed(error);
                    self.recorder = None;
                }
                self.pipeline.process(event);
            });
            if progress.ended {
                return self.finish();
            }
            if std::mem::replace(&mut flushed, progress.flush) != progress.flush {
                self.session.update(|state| state.flushed = flushed);
            }
            if self.plan.summary_folder.is_some() && saved.elapsed() >= SUMMARY_INTERVAL {
                self.save_summary(false);
                saved = Instant::now();
            }
        }
    }

    /// The last metrics go after the last spans, so that they say how every record ended.
    fn finish(mut self) -> Summary {
        let (session, since) = (self.session, self.session.lock().stopping_since.unwrap_or_else(Instant::now));
        self.pipeline.finish_spans();
        session.exporter.close_spans(session.deadline(since, 0.75));
        self.pipeline.collect_metrics();
        session.exporter.shutdown(session.deadline(since, 0.92));
        self.save_summary(true)
    }

    fn save_summary(&mut self, ended: bool) -> Summary {
        let summary = Summary { export: self.session.exporter.status(), ended, ..self.pipeline.summary() };
        if let Some(Err(error)) =
            self.plan.summary_folder.as_ref().map(|folder| summary.save(folder, self.plan.process.seed))
        {
            // Most likely `run` has ended and this process has outlived it.
            log::debug(format_args!("the summary cannot be saved: {error}"));
            self.plan.summary_folder = None;
        }
        summary
    }
}

fn recording_failed(error: RecordingError) {
    log::warn(format_args!("recording has stopped, and tracing goes on: {error}"));
}
