//! Follows each thread through its training loop, and makes ranges of its phases and layers.
//!
//! The program's own ranges need not nest with those. One may open in a phase and outlast it, and one around an epoch
//! lasts for many steps, each of which is a trace. So wherever a range would cross the end of the one around it, or of a
//! step, it is *reopened*: it goes on as a new range in the right place, which is its next part.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;

use super::Scopes;
use crate::model::event::{LayerDefinition, LayerId, Phase, ThreadId, Time, Training, TrainingChange};
use crate::pipeline::directory::Directory;
use crate::pipeline::item::{Item, Range, RangeProgress, Role, Scope, enclosing, mark_used};
use crate::pipeline::training::{Habits, Label, Layer, Layers, MAX_STEP_NAMES, Milestone, Position, TrainingStep};

/// A loop that counts its steps has no end that a hook could see. Its last step is over after this long with no phase.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
const PHASE_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_THREADS: usize = 256;

#[derive(Default)]
pub struct Loops {
    threads: HashMap<ThreadId, Loop>,
    layers: Layers,
    steps: u64,
    /// This has the number of the latest step of each name.
    numbers: HashMap<Rc<str>, u64>,
}

/// This is one thread's state.
#[derive(Default)]
struct Loop {
    /// There is none while the thread is in no step, phase or layer.
    position: Option<Rc<Position>>,
    /// The open phase started then, in this scope.
    phase_start: (Time, Scope),
    changed: Time,
    /// The thread runs layers for that one's phase, as autograd's threads do.
    works_for: Option<ThreadId>,
    habits: Habits,
}

impl Loops {
    #[inline]
    pub fn position(&self, thread: ThreadId) -> Option<Rc<Position>> {
        if self.threads.is_empty() { None } else { self.threads.get(&thread)?.position.clone() }
    }

    fn copy_position(&self, thread: ThreadId) -> Position {
        self.position(thread).as_deref().cloned().unwrap_or_default()
    }

    fn set_position(&mut self, thread: ThreadId, position: Position) {
        let is_somewhere = position.step.is_some() || position.phase.is_some() || position.layer.is_some();
        self.threads.entry(thread).or_default().position = is_somewhere.then(|| Rc::new(position));
    }

    /// Gives the threads whose state meets the condition, in a fixed order.
    fn threads_where(&self, condition: impl Fn(&Loop) -> bool) -> Vec<ThreadId> {
        let mut threads: Vec<_> = self.threads.iter().filter(|(_, it)| condition(it)).map(|(id, _)| *id).collect();
        threads.sort_by_key(|thread| thread.0);
        threads
    }
}

/// Says what becomes of an open range when its thread moves on.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Stays,
    Ends,
    Reopens,
}

impl Scopes {
    pub fn define_layer(&mut self, definition: LayerDefinition) {
        self.loops.layers.define(definition);
    }

    /// Gives the thread's open training step.
    pub fn training_step(&self, thread: ThreadId) -> Option<Rc<TrainingStep>> {
        self.loops.position(thread)?.step.clone()
    }

    pub fn follow_training(&mut self, event: Training, directory: &Directory, items: &mut Vec<Item>) {
        let Training { time, thread, .. } = event;
        if self.loops.threads.len() >= MAX_THREADS && !self.loops.threads.contains_key(&thread) {
            self.end_loops(time, items);
        }
        self.loops.threads.entry(thread).or_default().changed = time;
        match &event.change {
            TrainingChange::StepStart => {
                self.end_training_step(thread, (time, time), items);
                self.start_training_step(&event, items);
            }
            TrainingChange::StepNamed { name, number } => self.name_training_step(thread, name, *number),
            TrainingChange::StepEnd => self.end_training_step(thread, (time, time), items),
            TrainingChange::Phase(phase) => {
                self.end_phase(thread, time, items);
                if let Some(phase) = *phase {
                    self.start_phase(phase, &event, directory);
                }
            }
            TrainingChange::Layer(layer) => self.set_layer(*layer, &event, directory, items),
        }
    }

    fn start_training_step(&mut self, event: &Training, items: &mut Vec<Item>) {
        let Training { time, thread, parent, step, .. } = *event;
        let outer = self.resolve(thread, parent, step, time);
        self.loops.steps += 1;
        let habits = &self.loops.threads.entry(thread).or_default().habits;
        let step = Rc::new(TrainingStep::new(self.loops.steps, (thread, time), &outer, habits));
        self.loops.set_position(thread, Position { step: Some(Rc::clone(&step)), ..Position::default() });
        let fate = |range: &Range| if step.owns(range.outer.parent) { Fate::Reopens } else { Fate::Stays };
        self.rearrange(thread, time, items, fate);
        items.push(Item::Training(Milestone::StepStart(step)));
    }

    fn name_training_step(&mut self, thread: ThreadId, name: &str, number: Option<u64>) {
        if let Some(step) = self.training_step(thread) {
            let next = || self.loops.numbers.get(name).map_or(1, |latest| latest.saturating_add(1));
            step.label.replace(Some(Label { name: name.into(), number: number.unwrap_or_else(next) }));
        }
    }

    /// Ends the thread's step at `end`. Its ranges are open until `now`, which is later if the step was left unclosed.
    fn end_training_step(&mut self, thread: ThreadId, (end, now): (Time, Time), items: &mut Vec<Item>) {
        self.end_phase(thread, end, items);
        let Some(step) = self.training_step(thread) else { return };
        self.loops.set_position(thread, Position::default());
        self.rearrange(thread, now, items, |range| if range.outer.is_steps_own { Fate::Reopens } else { Fate::Stays });
        self.loops.threads.entry(thread).or_default().habits.learn_from(&step);
        if let Some(Label { name, number }) = step.label.borrow().clone() {
            if self.loops.numbers.len() >= MAX_STEP_NAMES && !self.loops.numbers.contains_key(&name) {
                self.loops.numbers.clear();
            }
            self.loops.numbers.insert(name, number);
        }
        items.push(Item::Training(Milestone::StepEnd { step, time: end }));
    }

    fn start_phase(&mut self, phase: Phase, event: &Training, directory: &Directory) {
        let Training { time, thread, parent, step, .. } = *event;
        let position = Position { step: self.training_step(thread), phase: Some(phase), layer: None };
        self.loops.set_position(thread, position);
        let outer = self.of(thread, parent, step, time, directory);
        if let Some(step) = outer.training_step().filter(|_| phase.computes()) {
            step.start_computing(outer.parent, time);
        }
        let range = self.open_our_range(Role::Phase(phase), phase.name(), (thread, time), outer.clone());
        self.loops.threads.entry(thread).or_default().phase_start = (time, Scope { range: Some(range), ..outer });
    }

    /// Ends the thread's phase and its layers, with those of the threads that work for it.
    fn end_phase(&mut self, thread: ThreadId, time: Time, items: &mut Vec<Item>) {
        for helper in self.loops.threads_where(|state| state.works_for == Some(thread)) {
            self.end_phase(helper, time, items);
            self.loops.threads.remove(&helper);
        }
        let Position { step, phase, .. } = self.loops.copy_position(thread);
        let state = self.loops.threads.entry(thread).or_default();
        let (start, scope) = std::mem::take(&mut state.phase_start);
        let is_own = state.works_for.take().is_none();
        self.loops.set_position(thread, Position { step: step.filter(|_| is_own), ..Position::default() });
        if let Some(phase) = phase.filter(|_| is_own) {
            items.push(Item::Training(Milestone::PhaseEnd { phase, times: (start, time), scope, thread }));
        }
        self.rearrange(thread, time, items, |range| if range.role.is_ours() { Fate::Ends } else { Fate::Stays });
    }

    fn set_layer(&mut self, id: LayerId, event: &Training, directory: &Directory, items: &mut Vec<Item>) {
        let Training { time, thread, parent, step, .. } = *event;
        let mut before = self.loops.copy_position(thread);
        if before.step.is_none()
            && before.phase.is_none()
            && let Some(owner) = self.only_thread_in_a_pass(directory.is_autograd(thread))
        {
            self.loops.threads.entry(thread).or_default().works_for = Some(owner);
            before = Position { layer: before.layer, ..self.loops.copy_position(owner) };
        }
        let layer = self.loops.layers.get(id).cloned();
        if let Some(step) = before.step.as_ref().filter(|_| layer.is_some()) {
            step.has_layers.set(true);
        }
        let shown = layer.as_ref().map(Layer::folded).cloned();
        let was_shown = before.layer.as_ref().map(|layer| layer.folded().id);
        self.loops.set_position(thread, Position { layer, ..before });
        if was_shown == shown.as_ref().map(|layer| layer.id) {
            return;
        }
        let mut missing: Vec<&Rc<Layer>> = shown.iter().flat_map(Layer::lineage).collect();
        let is_left = |layer: &Rc<Layer>| missing.iter().all(|wanted| wanted.id != layer.id);
        self.rearrange(thread, time, items, |range| match &range.role {
            Role::Layer(layer) if is_left(layer) => Fate::Ends,
            _ => Fate::Stays,
        });
        for range in self.ranges.get(&thread).into_iter().flatten() {
            missing.retain(|wanted| !matches!(&range.role, Role::Layer(open) if open.id == wanted.id));
        }
        for layer in missing.into_iter().rev() {
            let outer = self.of(thread, parent, step, time, directory);
            self.open_our_range(Role::Layer(Rc::clone(layer)), &layer.name, (thread, time), outer);
        }
    }

    /// Finds the thread that another's layers are for. With several in a forward or a backward pass, it could be any.
    fn only_thread_in_a_pass(&self, is_backward: bool) -> Option<ThreadId> {
        let is_in_a_pass = |position: &Rc<Position>| match position.phase {
            Some(Phase::Forward) => !is_backward,
            phase => phase == Some(Phase::Backward),
        };
        match self.loops.threads_where(|it| it.works_for.is_none() && it.position.as_ref().is_some_and(is_in_a_pass))[..]
        {
            [only] => Some(only),
            _ => None,
        }
    }

    fn open_our_range(
        &mut self,
        role: Role,
        name: &str,
        (thread, time): (ThreadId, Time),
        mut outer: Scope,
    ) -> Rc<Range> {
        mark_used(outer.range.as_ref());
        let (depth, root) = self.nest(&role, &mut outer);
        let range = Rc::new(Range { depth, root, ..Range::ours(role, name, (thread, time), outer) });
        self.ranges.entry(thread).or_default().push(Rc::clone(&range));
        self.open_ranges += 1;
        range
    }

    /// Reopens the phases and layers that were inside a range which the program has just ended.
    pub(super) fn follow_range_end(&mut self, thread: ThreadId, time: Time, items: &mut Vec<Item>) {
        if self.loops.position(thread).is_some() {
            self.rearrange(thread, time, items, |_| Fate::Stays);
        }
    }

    /// Gives each of the thread's open ranges its fate. One that stays is reopened too if the one around it has gone.
    fn rearrange(&mut self, thread: ThreadId, time: Time, items: &mut Vec<Item>, fate: impl Fn(&Range) -> Fate) {
        let Some(before) = self.ranges.remove(&thread) else { return };
        let first_item = items.len();
        // Each range that goes on is listed with what it goes on as.
        let mut after: Vec<(&Rc<Range>, Rc<Range>)> = Vec::with_capacity(before.len());
        for range in &before {
            let goes_on_as = |outer: &Rc<Range>| match outer.thread == thread {
                true => after.iter().rev().find(|(old, _)| Rc::ptr_eq(old, outer)).map(|(_, new)| Rc::clone(new)),
                false => Some(Rc::clone(outer)),
            };
            let outer = enclosing(range.outer.range.as_ref()).find_map(goes_on_as);
            let has_moved = outer.as_ref().map(Rc::as_ptr) != range.outer.range.as_ref().map(Rc::as_ptr);
            match fate(range) {
                Fate::Stays if !has_moved => after.push((range, Rc::clone(range))),
                Fate::Ends => {
                    self.open_ranges -= 1;
                    items.push(Item::RangeEnd { range: Rc::clone(range), time, unclosed: false });
                }
                _ => after.push((range, self.reopen(range, outer, time, items))),
            }
        }
        // A range's end comes after the ends of those inside it.
        items[first_item..].reverse();
        if !after.is_empty() {
            self.ranges.insert(thread, after.into_iter().map(|(_, range)| range).collect());
        }
    }

    /// Gives the range that `range` goes on as. If nothing has happened in it yet, it moves whole.
    fn reopen(&mut self, range: &Rc<Range>, outer: Option<Rc<Range>>, time: Time, items: &mut Vec<Item>) -> Rc<Range> {
        let mut progress = range.progress.get();
        let mut start = range.start;
        if progress.is_used || (range.role.is_ours() && !progress.is_part) {
            range.progress.set(RangeProgress { is_part: true, ..progress });
            items.push(Item::RangeEnd { range: Rc::clone(range), time, unclosed: false });
            progress = RangeProgress { is_part: true, parts: progress.parts.saturating_add(1), ..Default::default() };
            start = time;
        }
        let mut outer = Scope { range: outer, training: self.loops.position(range.thread), ..range.outer.clone() };
        outer.is_steps_own = outer.training_step().is_some_and(|step| step.owns(outer.parent));
        let (depth, root) = self.nest(&range.role, &mut outer);
        Rc::new(Range { start, outer, depth, root, progress: progress.into(), ..Range::clone(range) })
    }

    /// Ends the steps that nothing has happened in for long.
    pub fn end_idle_loops(&mut self, now: Time, items: &mut Vec<Item>) {
        let is_idle = |state: &Loop| {
            let is_in_phase = state.position.as_ref().is_some_and(|position| position.phase.is_some());
            state.changed + if is_in_phase { PHASE_TIMEOUT } else { STEP_TIMEOUT } <= now
        };
        self.end_loops_where(is_idle, now, items);
    }

    pub(super) fn end_loops(&mut self, now: Time, items: &mut Vec<Item>) {
        self.end_loops_where(|_| true, now, items);
    }

    fn end_loops_where(&mut self, condition: impl Fn(&Loop) -> bool, now: Time, items: &mut Vec<Item>) {
        for thread in self.loops.threads_where(condition) {
            let Some(state) = self.loops.threads.get(&thread) else { continue };
            let Position { step, phase, .. } = self.loops.copy_position(thread);
            let now = now.max(state.changed);
            let end = if phase.is_some() { now } else { state.changed };
            if let Some(step) = step.filter(|_| state.works_for.is_none()) {
                step.is_unclosed.set(true);
            }
            self.end_training_step(thread, (end, now), items);
            self.loops.threads.remove(&thread);
        }
    }
}
