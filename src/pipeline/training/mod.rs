//! People who train ask which phase or layer takes the time, and whether the loader keeps up. This module adds that up
//! for each step, and for the metrics, the findings and the summary.
//!
//! `scopes::training` gives every call its `Position` in the loop. Each step is an episode of `outliers`, and
//! `traces::training` makes it a trace. The sums here count all launches, whichever of them get spans.

mod busy;
mod layer_times;
mod layers;
mod step;
mod totals;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use self::busy::Backlog;
pub use self::busy::BusyTime;
use self::layer_times::ByLayer;
pub use self::layers::{Layer, Layers};
pub use self::step::{Habits, Label, Milestone, Position, Stage, TrainingStep};
use self::totals::Totals;
use super::directory::Directory;
use super::estimates::{Estimate, What};
use super::findings::Findings;
use super::item::{Launch, Scope};
use crate::model::event::{DeviceId, Phase, ThreadId, Time, Work};
use crate::model::summary::findings::is_communication;
use crate::model::summary::training::{ByPhase, FinishedStep, LayerTotal, StepTimes, TrainingSummary};
use crate::semconv;

/// Steps with further names are summed as one.
pub const MAX_STEP_NAMES: usize = 32;
const MAX_LATEST_STEPS: usize = 2000;

/// This is what an open step has spent so far.
#[derive(Default)]
pub struct Spent {
    pub host: ByPhase<u64>,
    /// The GPU had finished the work of the step's phases by this time.
    pub phases_done: Time,
    gpu: ByPhase<BusyTime>,
    busy: BusyTime,
    starved: u64,
    /// This sums the durations of the work that is divided among the layers, with that of the work between them.
    model_nanos: u64,
    layers: ByLayer,
}

#[derive(Default)]
pub struct TrainingTimes {
    /// These are the running totals for the metrics. They include phases that were in no step.
    pub all: StepTimes,
    by_name: BTreeMap<Rc<str>, Totals>,
    layers: ByLayer,
    latest: VecDeque<FinishedStep>,
    backlog: Backlog,
    /// The latest launch of a training loop was on this device.
    device: Option<DeviceId>,
}

impl TrainingTimes {
    #[inline]
    pub fn add_launch(&mut self, launch: &Launch, estimate: &Estimate, directory: &mut Directory) {
        if let Some(position) = &launch.scope.training {
            self.add_to_position(position, launch, estimate, directory);
        } else if self.device.is_some() {
            self.backlog.add(launch, estimate);
        }
    }

    fn add_to_position(
        &mut self,
        position: &Position,
        launch: &Launch,
        estimate: &Estimate,
        directory: &mut Directory,
    ) {
        self.backlog.add(launch, estimate);
        let Some(call) = launch.call.as_ref().filter(|call| call.ran_work()) else { return };
        self.device = Some(call.device);
        let Some(step) = position.step.as_ref().filter(|step| step.is_counting()) else {
            if let Some(phase) = position.phase {
                let mut busy = BusyTime::default();
                busy.add(launch, estimate);
                self.all.gpu[phase] = self.all.gpu[phase].saturating_add(busy.nanos());
            }
            return;
        };
        let spent = &mut *step.spent.borrow_mut();
        spent.busy.add(launch, estimate);
        if let Some(phase) = position.phase {
            spent.gpu[phase].add(launch, estimate);
            spent.phases_done = self.backlog.end();
        }
        if position.phase.is_none_or(Phase::computes) {
            let nanos = nanos_without_collectives(launch, estimate, directory);
            spent.model_nanos = spent.model_nanos.saturating_add(nanos);
            match (&position.layer, position.phase) {
                (Some(layer), Some(Phase::Backward)) => spent.layers.add(layer, 0.0, nanos as f64),
                (Some(layer), _) => spent.layers.add(layer, nanos as f64, 0.0),
                (None, _) => {}
            }
        }
    }

    /// Replaces the estimate for a run of launches with what its stream showed. `scope` is that of the first launch.
    pub fn correct(&mut self, scope: &Scope, likely: u64, nanos: u64) {
        let Some(Position { step: Some(step), phase, .. }) = scope.training.as_deref() else { return };
        let spent = &mut *step.spent.borrow_mut();
        spent.busy.correct(likely, nanos);
        if let Some(phase) = *phase {
            spent.gpu[phase].correct(likely, nanos);
        }
    }

    pub fn end_phase(&mut self, phase: Phase, times: (Time, Time), place: (&Scope, ThreadId), findings: &mut Findings) {
        let (start, end) = times;
        let step = place.0.training_step().filter(|step| step.is_counting());
        let Some(mut spent) = step.map(|step| step.spent.borrow_mut()) else {
            self.all.host[phase] = self.all.host[phase].saturating_add(end.nanos_since(start));
            return;
        };
        spent.host[phase] = spent.host[phase].saturating_add(end.nanos_since(start));
        // Before the loop's first launch, the GPU is not waiting for anything.
        if let (Phase::Data, Some(device)) = (phase, self.device) {
            let idle_since = start.max(self.backlog.end());
            if idle_since < end {
                spent.starved = spent.starved.saturating_add(end.nanos_since(idle_since));
                findings.add_starvation(device, (idle_since, end), place);
            }
        }
    }

    /// Takes a training step that has been judged, and lasted from `start` to `end`.
    pub fn close_step(
        &mut self,
        step: &Rc<TrainingStep>,
        (start, end): (Time, Time),
        findings: &mut Findings,
        directory: &mut Directory,
    ) {
        let mut spent = step.spent.take();
        let times = StepTimes {
            whole: end.nanos_since(start),
            busy: spent.busy.nanos(),
            starved: spent.starved,
            host: spent.host,
            gpu: ByPhase(spent.gpu.0.each_mut().map(BusyTime::nanos)),
        };
        self.all = self.all.plus(times);
        let Some(Label { name, number }) = step.label.borrow().clone() else { return };
        if self.latest.len() == MAX_LATEST_STEPS {
            self.latest.pop_front();
        }
        self.latest.push_back(FinishedStep { name: name.to_string(), number, start: step.start, end, times });
        let totals = totals_of(&mut self.by_name, &name);
        totals.add(times, step.is_unclosed.get());
        if step.has_layers.get() {
            totals.layers.add_layered_step(&spent.layers, spent.model_nanos, &mut self.layers);
        } else {
            totals.layers.add_plain_step(spent.model_nanos);
        }
        for slow in totals.layers.slow.iter().filter(|slow| slow.is_confirmed) {
            let excess = (slow.excess_share * spent.model_nanos as f64) as u64;
            let device = self.device.unwrap_or_default();
            findings.add_slow_layer((&slow.layer.name, slow.ratio), excess, device, (step, end), directory);
        }
    }

    /// Takes a step that the program marked itself, which has no phases.
    pub fn count_other_step(&mut self, name: &str, whole: u64, busy: u64) {
        let times = StepTimes { whole, busy, ..StepTimes::default() };
        totals_of(&mut self.by_name, name).add(times, false);
    }

    /// Gives the layers that have metric series: those that have spans.
    pub fn folded_layers(&mut self) -> Vec<LayerTotal> {
        self.layer_totals(|layer| Rc::ptr_eq(layer.folded(), layer))
    }

    /// Gives the wanted layers, the costliest first.
    fn layer_totals(&mut self, is_wanted: impl Fn(&Rc<Layer>) -> bool) -> Vec<LayerTotal> {
        for totals in self.by_name.values_mut() {
            totals.layers.scale_up(&mut self.layers);
        }
        let mut layers = self.layers.totals(is_wanted);
        layers.sort_by_key(|layer| Reverse(layer.nanos()));
        layers
    }

    /// Gives a summary with at most this many layers, and as many single steps.
    pub fn summary(&mut self, most: usize) -> TrainingSummary {
        TrainingSummary {
            layers: self.layer_totals(|_| true).into_iter().take(most).collect(),
            steps: self.by_name.iter().map(|(name, totals)| totals.summary(name)).collect(),
            latest: self.latest.iter().skip(self.latest.len().saturating_sub(most)).cloned().collect(),
        }
    }
}

impl TrainingStep {
    /// Whether the step's sums are still to be closed.
    pub fn is_counting(&self) -> bool {
        matches!(self.stage.get(), Stage::Open | Stage::Ended(_))
    }
}

fn totals_of<'a>(by_name: &'a mut BTreeMap<Rc<str>, Totals>, name: &str) -> &'a mut Totals {
    let has_room = by_name.len() < MAX_STEP_NAMES || by_name.contains_key(name);
    by_name.entry(if has_room { name } else { semconv::OTHER_KERNELS }.into()).or_default()
}

/// A collective is launched by whichever layer fills a bucket of gradients, and lasts until the slowest rank comes. Neither
/// says anything of that layer.
fn nanos_without_collectives(launch: &Launch, estimate: &Estimate, directory: &mut Directory) -> u64 {
    let mut nanos = 0_u64;
    for op in launch.ops.iter().filter(|op| op.is_timed() && op.work != Work::Graph) {
        if !matches!(op.work, Work::Kernel { name, .. } if is_communication(directory.kernel_name(name))) {
            nanos = nanos.saturating_add(op.nanos());
        }
    }
    for part in estimate.unseen() {
        if !matches!(part.what, What::Kernel(name) if is_communication(directory.short(name))) {
            nanos = nanos.saturating_add(part.likely_nanos);
        }
    }
    nanos
}
