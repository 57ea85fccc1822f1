//! In a server that batches requests, a request is slow when the time between two of its tokens is. This module makes
//! steps stand for that time, and finds the prefills that held up the requests that were decoding.
//!
//! A step's *turn* runs from the end of the step before it to its own end. So it leaves out the time in which the step
//! only waited for its predecessor, and takes in a pause of the scheduler while requests were decoding. All of this
//! applies only to steps that say how many tokens they run.

use std::time::Duration;

use foldhash::HashMap;

use super::baselines::{Class, Comparison, Sample, Usual};
use super::cause::{Case, Explanation};
use crate::model::event::{DeviceId, StepDetails, Time};
use crate::model::summary::outliers::Cause;
use crate::model::units::{count, counted, duration};
use crate::pipeline::directory::Directory;
use crate::pipeline::item::Step;

/// A long prefill takes at least this many times a step that only decodes, and this much longer.
const OVER_DECODING: f64 = 4.0;
const MIN_EXCESS_NANOS: u64 = 10_000_000;
/// A long prompt is run in chunks. Up to this many of them in a row count as one in what is usual.
const MAX_CHUNKS: u32 = 16;
/// A server that has nothing to wait for starts its next step within this time.
const SCHEDULING_TIME: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Serving {
    devices: HashMap<DeviceId, Latest>,
    /// These are the recent steps that only decoded, and those that had a prefill, of whatever size.
    decodes: Class,
    prefills: Class,
    long_prefills_in_a_row: u32,
}

/// The latest step on one device.
#[derive(Clone, Copy)]
struct Latest {
    end: Time,
    /// Some requests were decoding in it, or were waiting to go on after it.
    has_decoders: bool,
}

impl Serving {
    /// Gives the start of the turn of a step whose work ended at `end`.
    pub fn turn_start(&self, step: &Step, device: DeviceId, end: Time) -> Time {
        match self.devices.get(&device) {
            Some(latest) if latest.end <= end && (step.start < latest.end || step.details.decode_tokens > 0) => {
                latest.end
            }
            _ => step.start,
        }
    }

    /// Some servers run a prefill in a step of its own, while the other requests wait.
    fn has_decoders(&self, step: &Step, device: DeviceId) -> bool {
        let follows_at_once = |latest: &Latest| latest.has_decoders && step.start <= latest.end + SCHEDULING_TIME;
        step.details.decode_tokens > 0 || self.devices.get(&device).is_some_and(follows_at_once)
    }

    /// If the step's prefill held up decoding requests for unusually long, gives what their steps usually take.
    pub fn long_prefill(&self, step: &Step, device: DeviceId, sample: &Sample) -> Option<Usual> {
        let is_long = step.details.prefill_tokens > 0
            && self.has_decoders(step, device)
            && self.decodes.is_over_median(sample, OVER_DECODING, MIN_EXCESS_NANOS)
            && !matches!(self.prefills.compare(sample), Comparison::Usual);
        if is_long { self.decodes.usual() } else { None }
    }

    /// Must be called for each step, compared or not, or the next one's turn would take this one's in.
    pub fn end_turn(&mut self, step: &Step, device: DeviceId, end: Time) {
        self.devices.insert(device, Latest { end, has_decoders: self.has_decoders(step, device) });
    }

    pub fn learn(&mut self, step: &Step, sample: &Sample, is_long_prefill: bool) {
        self.long_prefills_in_a_row = if is_long_prefill { self.long_prefills_in_a_row.saturating_add(1) } else { 0 };
        if step.details.prefill_tokens == 0 {
            self.decodes.learn(sample);
        } else if !(2..=MAX_CHUNKS).contains(&self.long_prefills_in_a_row) {
            self.prefills.learn(sample);
        }
    }

    /// The steps on either side of a pause are not neighbours.
    pub fn interrupt(&mut self) {
        self.devices.clear();
    }
}

/// Explains a long prefill, which the case compares with the steps that only decode.
pub fn explain_prefill(details: &StepDetails, case: &Case, directory: &Directory) -> Explanation {
    let Case { sample, usual: decoding, .. } = *case;
    let prompts = details.tokens.iter().filter(|tokens| tokens.is_prefill).count();
    let evidence = format!(
        "The step ran a prefill of {} tokens for {} and took {}, of which the GPU was busy for {}. A step that only \
         decodes takes {}.",
        count(details.prefill_tokens),
        counted(prompts as u64, "request", "requests"),
        duration(sample.nanos),
        duration(sample.parts.gpu),
        duration(decoding.nanos)
    );
    // A short prompt is slow because it has no graph of its own, or because its size is new and loads code.
    let host = case.on_the_host(directory);
    if case.is_most(sample.parts.gpu.saturating_sub(decoding.parts.gpu)) || host.cause == Cause::Unknown {
        Explanation { cause: Cause::GpuWork, evidence, suspects: None }
    } else {
        Explanation { evidence: format!("{evidence} {}", host.evidence), ..host }
    }
}
