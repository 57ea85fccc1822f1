//! Under `auto`, most launches have no activity records, and the totals must still count them. This module fills that
//! work in: what it was, from its call or its graph, and how long it probably took.

mod graphs;
mod tally;

use foldhash::HashMap;

pub use self::graphs::Graphs;
use self::graphs::{NodeTimes, Template};
use self::tally::Tally;
pub use self::tally::is_long_run;
use super::directory::{Directory, ShortId};
use super::item::{Folded, Launch, Pairing};
use crate::model::event::{Call, CallKind, Direction, Launched, Op, Recorded, Timing, Work};
use crate::settings::Mode;

/// Past this many classes, a kernel's launches share one mean whatever their size.
const MAX_CLASSES: usize = 1 << 14;

/// The basis says how we know of some work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// The work is known from its records.
    #[default]
    Measured,
    /// Counts and bytes are exact, and times are estimates.
    Counted,
    /// Counts are estimates too.
    Estimated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum What {
    Kernel(ShortId),
    Copy(Direction),
    Set,
}

impl What {
    /// Gives what the work is, and its bytes.
    #[inline]
    fn of(work: Work, directory: &mut Directory) -> Option<(Self, u64)> {
        match work {
            Work::Kernel { name, .. } => Some((Self::Kernel(directory.kernel(name)), 0)),
            Work::Memcpy { bytes, direction, .. } => Some((Self::Copy(direction), bytes)),
            Work::Memset { bytes } => Some((Self::Set, bytes)),
            Work::Graph => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Part {
    pub what: What,
    pub count: u64,
    pub bytes: u64,
    /// This is the time for running totals. It includes corrections of earlier estimates.
    pub nanos: u64,
    /// This is the best guess for this launch by itself.
    pub likely_nanos: u64,
}

impl Part {
    /// Gives the work that a call asked for, with no time.
    #[inline]
    fn of_call(call: &Call, directory: &mut Directory) -> Self {
        let what = match call.kind {
            CallKind::Kernel => What::Kernel(directory.kernel(call.launched.kernel())),
            CallKind::Memcpy => What::Copy(call.direction),
            _ => What::Set,
        };
        let count = if let Launched::Copies { count } = call.launched { count.into() } else { 1 };
        Self { what, count, bytes: call.bytes, nanos: 0, likely_nanos: 0 }
    }

    fn add_to(self, parts: &mut Vec<Self>) {
        if self.count > 0 || self.bytes > 0 || self.nanos > 0 {
            parts.push(self);
        }
    }
}

/// An estimate is what must be added to one launch's records.
#[derive(Default)]
pub struct Estimate {
    pub basis: Basis,
    /// Running totals add all of these parts.
    pub parts: Vec<Part>,
    /// The parts are this launch's own work. Otherwise they make up for earlier launches'.
    is_unseen: bool,
    pub guesses: Vec<Guess>,
    /// Long runs of this work are so common that its mean allows for them.
    pub is_erratic: bool,
}

/// Some launches were charged a guess, since no launch of their class had been recorded.
#[derive(Clone, Copy)]
pub struct Guess {
    tally: usize,
    launches: u64,
}

impl Estimate {
    #[inline]
    fn add_unseen(&mut self, part: Part) {
        self.parts.push(part);
        self.basis = Basis::Counted;
        self.is_unseen = true;
    }

    /// Gives the launch's own work, if it has no records.
    #[inline]
    pub fn unseen(&self) -> &[Part] {
        if self.is_unseen { &self.parts } else { &[] }
    }

    /// Says how long that work kept the device busy, which is no longer than a graph launch that was timed whole.
    #[inline]
    pub fn unseen_busy(&self, launch: &Launch) -> u64 {
        let sum = self.unseen().iter().fold(0, |sum: u64, part| sum.saturating_add(part.likely_nanos));
        launch.timed_whole().map_or(sum, |whole| sum.min(whole.nanos()))
    }
}

/// A class holds launches that are expected to take about as long as each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class(u64);

#[derive(Clone, Copy)]
enum Size {
    /// The class has the launches of all sizes. Its mean is the first guess for each new size.
    Any,
    /// The sizes, in blocks or bytes, are sorted into two steps for each doubling.
    Step(u8),
}

impl Size {
    const STEPS: u8 = 2 * u64::BITS as u8;
}

pub struct Estimator {
    mode: Mode,
    places: HashMap<Class, usize>,
    tallies: Vec<Tally>,
    pub graphs: Graphs,
}

impl Estimator {
    pub fn new(mode: Mode) -> Self {
        Self { mode, places: HashMap::default(), tallies: Vec::new(), graphs: Graphs::default() }
    }

    /// Fills in `estimate` for the launch. Returns how many records it took out of the launch.
    #[inline]
    pub fn assess(&mut self, launch: &mut Launch, directory: &mut Directory, estimate: &mut Estimate) -> usize {
        estimate.parts.clear();
        estimate.basis = Basis::Measured;
        estimate.is_unseen = false;
        estimate.guesses.clear();
        estimate.is_erratic = false;
        // Under `full` only a pause overwrites a graph launch. Every record must become a span, if one with no length.
        if self.mode == Mode::Full && std::mem::take(&mut launch.is_overwritten) {
            untime(&mut launch.ops);
        }
        match &launch.call {
            Some(call) if launch.pairing != Pairing::Whole => {
                self.assess_early_call(call, launch.pairing, directory, estimate);
            }
            Some(call) if call.ran_work() && call.kind == CallKind::Graph => {
                let is_unseen = launch.unrecorded().is_some();
                estimate.basis = if is_unseen { Basis::Estimated } else { Basis::Measured };
                let number = call.launched.graph().unwrap_or(0);
                let assess =
                    |template: &mut _, times: &mut _| assess_graph_launch(template, times, launch, directory, estimate);
                return self.graphs.with_template(number, assess).unwrap_or(0);
            }
            Some(call) if launch.unrecorded().is_some() => self.assess_unmeasured(call, 1, directory, estimate),
            Some(call) if call.ran_work() => self.learn(call, &launch.ops, directory, estimate),
            _ => {}
        }
        if let (Some(last), Some(folded)) = (&launch.call, &launch.folded) {
            self.assess_folded(last, folded, directory, estimate);
        }
        0
    }

    /// The time of these launches has been measured, so a later record of their like must not correct it again.
    pub fn settle(&mut self, guesses: &[Guess]) {
        for guess in guesses {
            self.tallies[guess.tally].settle(guess.launches);
        }
    }

    #[inline(never)]
    fn assess_folded(&mut self, last: &Call, folded: &Folded, directory: &mut Directory, estimate: &mut Estimate) {
        let mut launches = folded.launches.clone();
        launches.sort_unstable_by_key(|&(kernel, blocks)| u64::from(kernel.0) << 32 | u64::from(blocks));
        for alike in launches.chunk_by(PartialEq::eq) {
            let (name, blocks) = alike[0];
            self.assess_unmeasured(
                &Call { launched: Launched::Kernel { name, blocks }, ..*last },
                alike.len() as u64,
                directory,
                estimate,
            );
        }
    }

    /// The call's records are still to come, so it is charged no time.
    #[cold]
    fn assess_early_call(&mut self, call: &Call, pairing: Pairing, directory: &mut Directory, estimate: &mut Estimate) {
        if pairing == Pairing::CallOnly {
            estimate.basis = Basis::Estimated;
            if let Some(number) = call.launched.graph() {
                self.graphs.with_template(number, |template, _| template.was_recorded = true);
            }
            return;
        }
        let likely_nanos = self.tally(call, call.direction).mean().unwrap_or(0.0) as u64;
        estimate.add_unseen(Part { likely_nanos, ..Part::of_call(call, directory) });
    }

    /// Charges `calls` calls that are all like this one.
    #[inline]
    fn assess_unmeasured(&mut self, call: &Call, calls: u64, directory: &mut Directory, estimate: &mut Estimate) {
        let one = Part::of_call(call, directory);
        let place = self.place_of(call, call.direction);
        let tally = &mut self.tallies[place];
        estimate.is_erratic |= tally.is_erratic();
        if tally.is_guess() {
            estimate.guesses.push(Guess { tally: place, launches: calls });
        }
        let nanos = (0..calls).map(|_| tally.unmeasured()).fold(0, u64::saturating_add);
        let likely_nanos = (tally.mean().unwrap_or(0.0) as u64).saturating_mul(calls);
        estimate.add_unseen(Part { count: one.count * calls, nanos, likely_nanos, ..one });
    }

    #[inline]
    fn learn(&mut self, call: &Call, ops: &[Op], directory: &mut Directory, estimate: &mut Estimate) {
        let Some(first) = ops.first() else { return };
        if !ops.iter().all(Op::is_timed) {
            return;
        }
        let measured = ops.iter().map(Op::nanos).fold(0, u64::saturating_add);
        // The source does not look up the direction of a copy that is recorded, as it does for a copy that is not.
        let recorded_direction = match (call.direction, first.work, ops.len()) {
            (Direction::Unknown, Work::Memcpy { direction, .. }, 1) if direction != Direction::Unknown => {
                Some(direction)
            }
            _ => None,
        };
        for direction in std::iter::once(call.direction).chain(recorded_direction) {
            let nanos = self.add_sample(call, direction, measured);
            if nanos > 0 {
                let what = match call.kind {
                    CallKind::Memcpy => Some(What::Copy(direction)),
                    _ => What::of(first.work, directory).map(|(what, _)| what),
                };
                estimate.parts.extend(what.map(|what| Part { what, count: 0, bytes: 0, nanos, likely_nanos: 0 }));
            }
        }
    }

    /// Returns the correction of earlier estimates.
    #[inline]
    fn add_sample(&mut self, call: &Call, direction: Direction, measured: u64) -> u64 {
        let tally = self.tally(call, direction);
        let is_new = tally.mean().is_none();
        let nanos = tally.measured_time(measured, call.recorded);
        if is_new { nanos.saturating_add(self.guess_other_sizes(call, direction, measured)) } else { nanos }
    }

    /// A kernel's first measurement is the best guess for its sizes that have none, such as those that were launched
    /// while another profiler had the records. Returns what to charge for their launches so far.
    #[cold]
    fn guess_other_sizes(&mut self, call: &Call, direction: Direction, measured: u64) -> u64 {
        self.place(Class::of(call, direction, Size::Any), Some(measured as f64));
        let mut owed: u64 = 0;
        for step in 0..Size::STEPS {
            if let Some(&place) = self.places.get(&Class::of(call, direction, Size::Step(step)))
                && self.tallies[place].mean().is_none()
            {
                owed = owed.saturating_add(self.tallies[place].assume(measured as f64));
            }
        }
        owed
    }

    #[inline]
    fn tally(&mut self, call: &Call, direction: Direction) -> &mut Tally {
        let place = self.place_of(call, direction);
        &mut self.tallies[place]
    }

    #[inline]
    fn place_of(&mut self, call: &Call, direction: Direction) -> usize {
        let size = if call.kind == CallKind::Kernel { call.launched.blocks().into() } else { call.bytes };
        let size = Size::Step(u128::from(size).pow(2).checked_ilog2().unwrap_or(0) as u8);
        let class = Class::of(call, direction, size);
        self.places.get(&class).copied().unwrap_or_else(|| {
            let has_room = self.tallies.len() < MAX_CLASSES;
            let any = Class::of(call, direction, Size::Any);
            // Records may never show this direction, as of a copy between two GPUs by way of the host.
            let like = [any, Class::of(call, Direction::Unknown, size), Class::of(call, Direction::Unknown, Size::Any)];
            let guess = like.iter().find_map(|class| self.tallies[*self.places.get(class)?].mean());
            self.place(if has_room { class } else { any }, guess)
        })
    }

    #[cold]
    fn place(&mut self, class: Class, guess: Option<f64>) -> usize {
        *self.places.entry(class).or_insert_with(|| {
            self.tallies.push(Tally::guessing(guess));
            self.tallies.len() - 1
        })
    }
}

fn untime(ops: &mut [Op]) {
    for op in ops {
        op.timing = Timing::None;
    }
}

/// Returns how many records it took out of the launch.
fn assess_graph_launch(
    template: &mut Template,
    node_times: &mut NodeTimes,
    launch: &mut Launch,
    directory: &mut Directory,
    estimate: &mut Estimate,
) -> usize {
    let Some(call) = &mut launch.call else { return 0 };
    let ops = &mut launch.ops;
    template.was_recorded |= call.recorded.is_whole();
    if call.recorded.is_whole() && !ops.is_empty() {
        if !launch.is_overwritten {
            template.measured(ops, call.recorded, node_times, directory, &mut estimate.parts);
            // Before 13.5, CUPTI gives no records of what a conditional node runs.
            estimate.basis = if template.is_dynamic() { Basis::Estimated } else { Basis::Measured };
            return 0;
        }
        call.recorded = Recorded::No;
        if !template.is_current() {
            // The launch's times are lost, but it still tells what the nodes are.
            untime(ops);
            template.measured(ops, Recorded::Always, node_times, directory, &mut estimate.parts);
        }
    }
    // A graph launch that overlapped a switch may have records of only some nodes.
    let before = ops.len();
    ops.retain(|op| op.work == Work::Graph);
    for whole in ops.iter_mut() {
        whole.site.graph = template.id;
    }
    template.unmeasured(ops.first().map(Op::nanos), directory, &mut estimate.parts);
    estimate.is_unseen = true;
    estimate.is_erratic = template.is_erratic();
    estimate.basis = if template.is_exact() { Basis::Counted } else { Basis::Estimated };
    before - ops.len()
}

impl Class {
    #[inline]
    fn of(call: &Call, direction: Direction, size: Size) -> Self {
        let name = if call.kind == CallKind::Kernel { call.launched.kernel() } else { call.function };
        // The parts are packed into one word, which is quicker to hash.
        let size = match size {
            Size::Any => 1 << 8,
            Size::Step(step) => u64::from(step),
        };
        Self(u64::from(name.0) << 32 | (direction as u64) << 16 | size)
    }
}
