//! Some findings need to know a training loop's steps, phases and layers: a loader that starves the GPU, a layer that costs
//! far more than its siblings, and memory that grows. The pipeline measures those, and this module makes findings of them.

use std::rc::Rc;

use super::Findings;
use super::tallies::{Occurrence, Place, Subject};
use crate::model::event::{AllocatorUsage, DeviceId, Phase, SourceLine, ThreadId, Time};
use crate::model::summary::findings::Kind;
use crate::pipeline::directory::Directory;
use crate::pipeline::item::{Range, Role, Scope, enclosing};
use crate::pipeline::training::TrainingStep;

impl Findings {
    /// Takes a time in which the device had nothing to do while a thread waited for its next batch.
    pub fn add_starvation(&mut self, device: DeviceId, times: (Time, Time), (scope, thread): (&Scope, ThreadId)) {
        let place = Place { scope: scope.clone(), thread: Some(thread), call: None };
        self.shared.tallies.add(Occurrence::new(Kind::DataLoader, Subject::None, device, times), &place);
    }

    /// Takes what a layer cost beyond the usual in one step. `ratio` is how many times the usual it takes.
    pub fn add_slow_layer(
        &mut self,
        (name, ratio): (&str, f64),
        excess_nanos: u64,
        device: DeviceId,
        (step, end): (&Rc<TrainingStep>, Time),
        directory: &mut Directory,
    ) {
        let role = Role::Step(Rc::clone(step));
        let range = Range::ours(role, &step.name().unwrap_or_default(), (step.thread, step.start), Scope::default());
        let scope = Scope { range: Some(Rc::new(range)), ..Scope::of_training_step(step) };
        let occurrence =
            Occurrence::new(Kind::SlowLayer, Subject::Layer(directory.short_id(name)), device, (step.start, end));
        let occurrence = occurrence.costing(excess_nanos).sized((ratio * 100.0) as u64);
        let tallies = &mut self.shared.tallies;
        let line = tallies.whereabouts.line_of_layer(name);
        if line.is_none() {
            tallies.whereabouts.request_layer(name);
        }
        // A step is judged some time later, when the latest call may be one that a teardown could make.
        tallies.phases.is_at_work = true;
        // It has no thread, since its forward and backward passes run on different ones.
        tallies.add_at(occurrence, &Place { scope, ..Place::default() }, line);
    }

    /// Takes PyTorch's figures at the end of a step.
    pub fn add_memory(&mut self, step: &TrainingStep, end: Time, usage: AllocatorUsage) {
        if let (Some(growth), Some(label)) = (&mut self.growth, &*step.label.borrow()) {
            growth.add(label, (step.thread, step.start, end), usage);
        }
    }

    pub fn set_growth_lines(&mut self, allocates: Option<SourceLine>, keeps: Option<SourceLine>) {
        if let Some(growth) = &mut self.growth {
            growth.set_lines(allocates, keeps);
        }
    }
}

/// Gives the number of the training step that this wait interrupts, which is one that has more to compute. Such a wait
/// keeps the host from running ahead, so one in every step is a finding, however little the GPU is seen to idle.
pub fn interrupted_step(wait: &Occurrence, scope: &Scope) -> Option<u64> {
    let position = scope.training.as_ref()?;
    let (step, time) = (position.step.as_ref()?, wait.instance.start);
    let (first, last) = step.computing_times()?;
    // Before the forward pass, a wait that reads nothing back is taken to be the end of the batch's copy to the GPU.
    let is_between_phases = time < last && (first <= time || wait.kind == Kind::ReadbackInLoop);
    let interrupts = is_between_phases || position.phase == Some(Phase::Forward);
    step.label.borrow().as_ref().filter(|_| interrupts).map(|label| label.number)
}

/// Whether the occurrence is just how a checkpoint is saved: by copying each tensor to the host and waiting for it. The
/// user cannot change that, and the checkpoint's own time is reported.
pub fn is_part_of_saving(kind: Kind, scope: &Scope) -> bool {
    matches!(kind, Kind::SyncInLoop | Kind::ReadbackInLoop | Kind::PageableCopy)
        && scope.training.as_ref().is_some_and(|position| position.phase == Some(Phase::Checkpoint))
}

/// Whether idle time in this scope is the loader's finding, and so no `idle_gap`.
pub fn is_waiting_for_data(scope: &Scope) -> bool {
    scope.training_step().is_some()
        && enclosing(scope.range.as_ref()).any(|range| matches!(range.role, Role::Phase(Phase::Data)))
}
