//! A training step is one trace, with the program's own spans and ranges above it. Which those are is known only when the
//! step is over. So its work is gathered in a group of its own, which gets its place and its step span as it closes.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::Traces;
use super::blocks::on_thread;
use super::budget::is_sampled;
use super::group::{Group, Piece};
use super::placement::{Placement, place};
use crate::model::event::{Parent, Time};
use crate::pipeline::Outputs;
use crate::pipeline::directory::Directory;
use crate::pipeline::ids::{Ids, with_sampled};
use crate::pipeline::item::{Key, Range, RangeProgress, Role, Scope};
use crate::pipeline::otlp::Attributes;
use crate::pipeline::training::{Stage, TrainingStep};
use crate::semconv;
use crate::settings::Mode;

/// A step that takes longer than this is sent in parts.
pub const STEP_GROUP_TIMEOUT: Duration = Duration::from_secs(120);
/// A step has at most this many spans of phases and layers beyond what its trace and the budget have room for.
pub const MAX_OUTLINE_SPANS: u32 = 512;

/// Places a step's group for as long as it is open. It counts as sampled, since its parent may turn out to be.
pub fn place_for_now(step: &TrainingStep, ids: &Ids) -> Placement {
    let span = ids.root_of(step.start, step.id ^ u64::from(step.parts.get()) << 40 ^ 1 << 62, true);
    Placement { span, parent: None, links: Vec::new(), usage: Rc::default() }
}

impl Traces {
    /// Makes sure that a step that has been judged has a group to close, unless it has been shown and was no outlier.
    pub(super) fn open_step_group(&mut self, step: &Rc<TrainingStep>, is_slow: bool, outputs: &mut Outputs) {
        let key = Key::TrainingStep(step.id);
        if !self.groups.contains_key(&key) && (step.parts.get() == 0 || is_slow) {
            self.group(key, &Scope::of_training_step(step), None, step.start, outputs);
        }
        if let Some(group) = self.groups.get_mut(&key) {
            group.findings.take_from(&mut outputs.findings);
        }
    }

    /// Gives a step's group the step's span and its place, and writes it.
    pub(super) fn close_step_group(
        &mut self,
        mut group: Group,
        step: &Rc<TrainingStep>,
        outputs: &mut Outputs,
    ) -> Option<Parent> {
        // The span that `Group::of_step` set aside is used now, or not at all.
        group.placement.usage.spans.update(|spans| spans.saturating_sub(1));
        let name = step.name().filter(|_| step.is_counting());
        if let Some(name) = &name {
            add_step_piece(&mut group, step, name, outputs);
        }
        step.parts.update(|parts| parts.saturating_add(1));
        // The wait for the batch that never comes, at the end of each epoch, is not worth a trace.
        let is_worth_a_span = |piece: &Piece| !piece.range.role.is_ours() && !piece.range.progress.get().is_part;
        let is_empty = name.is_none() && !group.has_calls() && !group.pieces.iter().any(is_worth_a_span);
        let own = group.placement.span;
        match step.parent().filter(|_| !is_empty) {
            Some(parent) => self.place_under(parent, &mut group, outputs),
            None => group.placement.span = with_sampled(own, !is_empty && is_sampled(self.sampler, own.trace_id, None)),
        }
        if group.placement.parent.is_none() {
            group.placement.links.extend(step.latest_part.get().map(|span| ("previous", span)));
        }
        step.latest_part.set(self.emitter.emit(group, outputs));
        step.latest_part.get()
    }

    /// A step that its parent's trace has no room for gets a trace of its own, with a link to that parent.
    fn place_under(&mut self, parent: Parent, group: &mut Group, outputs: &mut Outputs) {
        let outline = group.pieces.iter().filter(|piece| piece.is_outline).count() as u32;
        let spans = group.placement.usage.spans.get();
        let needed = if self.mode == Mode::Auto { spans.saturating_sub(group.detail_spans) + outline } else { spans };
        let cap = self.cap.saturating_sub(needed) + 1;
        let placement = place(Key::Parent(parent), cap, self.sampler, &mut self.usages, &mut outputs.ids);
        group.placement.links.extend(placement.links);
        if placement.parent.is_none() {
            group.placement.span = with_sampled(group.placement.span, placement.span.is_sampled());
            return;
        }
        // A span around a whole job keeps most of its trace for the outlines of later steps.
        group.is_outline_only = self.mode == Mode::Auto && placement.usage.spans.get() >= self.cap / 4;
        placement.usage.spans.update(|used| used + spans);
        group.placement = Placement { links: std::mem::take(&mut group.placement.links), ..placement };
    }
}

fn add_step_piece(group: &mut Group, step: &Rc<TrainingStep>, name: &str, outputs: &Outputs) {
    let parts = step.parts.get();
    let start = if parts == 0 { step.start } else { group.opened };
    let progress = Cell::new(RangeProgress { parts, ..RangeProgress::default() });
    let role = Role::Step(Rc::clone(step));
    let range = Rc::new(Range { progress, ..Range::ours(role, name, (step.thread, start), Scope::default()) });
    let Some(index) = group.make_pieces(Some(&range)) else { return };
    group.pieces[index].active = group.active;
    if let Stage::Ended(end) = step.stage.get() {
        group.pieces[index].end = Some((end, false));
        group.records += 1;
        outputs.record_counter.seen(1);
    }
}

/// Puts the step's piece, which is the last, above all but the program's ranges that are around the step. The outermost
/// piece then becomes the root, if the trace needs one. The pieces have been settled, so their sums stay as they are.
pub fn arrange_step(group: &mut Group) {
    let Some(step) = group.step.clone() else { return };
    let mut top = ranges_around(&step, &group.pieces);
    if let Some(piece) = group.pieces.last_mut().filter(|piece| matches!(piece.range.role, Role::Step(_))) {
        piece.kernels = group.totals.kernels();
        top.push(group.pieces.len() - 1);
    }
    let Some(innermost) = top.len().checked_sub(1) else { return };
    let order: Vec<usize> = top.iter().copied().chain((0..group.pieces.len()).filter(|it| !top.contains(it))).collect();
    let mut new_index = vec![None; order.len()];
    for (new, &old) in order.iter().enumerate() {
        new_index[old] = Some(new);
    }
    let moved = |piece: Option<usize>| piece.and_then(|old| new_index[old]).max(Some(innermost));
    let mut pieces: Vec<_> = std::mem::take(&mut group.pieces).into_iter().zip(&new_index).collect();
    pieces.sort_by_key(|(_, index)| **index);
    for (index, (mut piece, _)) in pieces.into_iter().enumerate() {
        piece.outer = if index <= innermost { index.checked_sub(1) } else { moved(piece.outer) };
        piece.is_outline |= index <= innermost;
        group.pieces.push(piece);
    }
    for inner in (0..group.pieces.len()).rev() {
        if let Piece { is_outline: true, outer: Some(outer), .. } = group.pieces[inner] {
            group.pieces[outer].is_outline = true;
        }
    }
    group.move_launches(moved);
    group.marks.move_pieces(&new_index);
    group.has_root_range = group.placement.parent.is_none();
}

/// Gives the pieces of the program's ranges that hold all of the step's computing, outermost first.
fn ranges_around(step: &TrainingStep, pieces: &[Piece]) -> Vec<usize> {
    let of_the_program =
        (0..pieces.len()).filter(|&it| !pieces[it].range.role.is_ours() && pieces[it].range.root != Range::NO_ROOT);
    let on_the_thread = of_the_program.filter(|&it| pieces[it].range.thread == step.thread);
    if let Some((first, last)) = step.computing_times() {
        // A range in one of the phases is not around them, though it may have started at the same moment.
        let holds = |piece: &Piece| piece.times.0 <= first && last <= piece.times.1 && !is_in_our_range(piece, pieces);
        let is_open = |piece: &Piece| piece.end.is_none() && piece.range.start <= first;
        return on_the_thread.filter(|&it| holds(&pieces[it]) || is_open(&pieces[it])).collect();
    }
    // With no phases to go by, a range is around the step if no work is outside it.
    let kernels: u64 = pieces.iter().filter(|piece| piece.outer.is_none()).map(|piece| piece.kernels.count).sum();
    on_the_thread.filter(|&it| pieces[it].outer.is_none() && pieces[it].kernels.count == kernels).take(1).collect()
}

fn is_in_our_range(piece: &Piece, pieces: &[Piece]) -> bool {
    std::iter::successors(piece.outer, |&outer| pieces[outer].outer).any(|outer| pieces[outer].range.role.is_ours())
}

/// Gives the first attributes of the span of a step, a phase or a layer, and `None` for an NVTX range.
pub fn describe_ours(piece: &mut Piece, directory: &Directory) -> Option<Attributes> {
    let Range { role, thread, outer, .. } = &*piece.range;
    let attributes = match role {
        Role::Program | Role::Library => return None,
        Role::Step(step) => return Some(describe_step(step, directory)),
        Role::Phase(phase) => on_thread("phase", *thread, directory)
            .text(semconv::PHASE_NAME, phase.name())
            .seconds(semconv::BUSY, piece.busy.as_mut().map(|busy| busy.nanos())),
        Role::Layer(layer) => on_thread("layer", *thread, directory)
            .text(semconv::LAYER_NAME, &*layer.name)
            .text(semconv::LAYER_CLASS, &*layer.class)
            .known(semconv::PHASE_NAME, outer.training.as_ref().and_then(|it| Some(it.phase?.name()))),
    };
    Some(attributes)
}

fn describe_step(step: &TrainingStep, directory: &Directory) -> Attributes {
    let number = step.label.borrow().as_ref().map_or(0, |label| label.number);
    let attributes = on_thread("step", step.thread, directory)
        .count(semconv::STEP_NUMBER, number)
        .flag(semconv::STEP_HAS_LAYERS, step.has_layers.get());
    let Some(memory) = step.memory.get() else { return attributes };
    attributes
        .count(semconv::STEP_MEMORY_ALLOCATED, memory.allocated)
        .count(semconv::STEP_MEMORY_RESERVED, memory.reserved)
        .count(semconv::STEP_MEMORY_PEAK, memory.peak)
}

/// Whether a step's group must stay open for the step's verdict.
pub fn awaits_verdict(group: &Group, time: Time) -> bool {
    group.step.as_ref().is_some_and(|step| step.is_counting()) && time < group.opened + STEP_GROUP_TIMEOUT
}
