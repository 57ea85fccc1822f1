//! One short wait is no problem, and a thousand are. This module sums occurrences by kind and place, and raises those
//! that cost enough to be worth a person's time.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hasher};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::phases::{Phases, is_warm_up};
use super::shares::{Share, Shares};
use super::sums::Sum;
use super::training::{interrupted_step, is_part_of_saving};
use super::whereabouts::{Whereabouts, is_divided};
use crate::model::event::{Call, DeviceId, Direction, Launched, NameId, SourceLine, ThreadId, Time};
use crate::model::summary::findings::{Finding, Instance, Kind, RANGE_SEPARATOR};
use crate::pipeline::directory::{Directory, ShortId};
use crate::pipeline::item::{Launch, Role, Scope, enclosing};
use crate::pipeline::lines::spell_out;
use crate::semconv;
use crate::settings::Thresholds;

/// Small costs are added up for this long.
const WINDOW: Duration = Duration::from_secs(1);
/// Later findings are summed by kind alone. As many again may be waiting to be raised.
const MAX_FINDINGS: usize = 1024;
/// A place names at most this many ranges, the innermost.
const MAX_RANGES: usize = 8;
/// What comes back after this many requests or steps without it is unusual, so at most 1% of them are.
const RARE_AFTER_REQUESTS: u64 = 100;
/// A long kernel, gap or load that costs this many times the worst before it is unusual.
const UNUSUAL_COST: u64 = 2;
/// Libraries that `library` does not know have small grids in short kernels too. So a kernel that costs less than
/// this needs `SHORT_KERNEL_SHARES` times the usual share of the time.
const SHORT_KERNEL_NANOS: u64 = 1_000_000;
const SHORT_KERNEL_SHARES: f64 = 5.0;

/// A place says where the host was.
#[derive(Clone, Default)]
pub struct Place {
    pub scope: Scope,
    pub thread: Option<ThreadId>,
    /// If the host was in a call, this has its end and what it launched.
    pub call: Option<(Time, Launched)>,
}

impl Place {
    pub fn of(call: &Call, scope: &Scope) -> Self {
        Self { scope: scope.clone(), thread: Some(call.thread), call: Some((call.end, call.launched)) }
    }

    pub fn of_launch(launch: &Launch) -> Self {
        launch.call.as_ref().map(|call| Self::of(call, &launch.scope)).unwrap_or_default()
    }

    /// Gives the names of the ranges and the step, innermost first.
    fn names(&self) -> impl Iterator<Item = &str> {
        // Only some steps have layers, and a problem must have the same place in all of them.
        let ranges = enclosing(self.scope.range.as_ref()).filter(|range| !matches!(range.role, Role::Layer(_)));
        let ranges = ranges.take(MAX_RANGES).map(|range| &*range.name);
        ranges.chain(self.scope.step.iter().map(|step| &*step.name))
    }

    fn path(&self) -> String {
        let mut names: Vec<&str> = self.names().collect();
        names.reverse();
        names.join(RANGE_SEPARATOR)
    }

    /// Hashes the path without its digits, and the digits apart, so that `step 1` and `step 2` are one place.
    fn hashes(&self) -> (u64, u64) {
        let (mut words, mut digits) = (FixedState::default().build_hasher(), 0_u64);
        for name in self.names() {
            for word in name.as_bytes().split(u8::is_ascii_digit).filter(|word| !word.is_empty()) {
                words.write(word);
            }
            words.write_u8(0);
            digits = name
                .bytes()
                .filter(u8::is_ascii_digit)
                .fold(digits, |sum, digit| sum.wrapping_mul(31) ^ u64::from(digit));
        }
        (words.finish(), digits)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    None,
    Kernel(ShortId),
    Layer(ShortId),
    Function(NameId),
    Copy(Direction),

    /// This stands for all the subjects that found no room.
    Others,
}

#[derive(Clone, Copy)]
pub struct Occurrence {
    pub kind: Kind,
    pub subject: Subject,
    pub count: u32,
    /// The occurrence stands for this many, when only some launches are timed.
    pub weight: u16,
    pub instance: Instance,
}

impl Occurrence {
    pub fn new(kind: Kind, subject: Subject, device: DeviceId, (start, end): (Time, Time)) -> Self {
        let instance = Instance { start, end, nanos: end.nanos_since(start), device, ..Instance::default() };
        Self { kind, subject, count: 1, weight: 1, instance }
    }

    pub fn costing(self, nanos: u64) -> Self {
        Self { instance: Instance { nanos, ..self.instance }, ..self }
    }

    pub fn near(self, kernel: NameId) -> Self {
        Self { instance: Instance { kernel, ..self.instance }, ..self }
    }

    pub fn sized(self, size: u64) -> Self {
        Self { instance: Instance { size, ..self.instance }, ..self }
    }

    pub fn weighted(self, launch: &Launch) -> Self {
        Self { weight: launch.call.as_ref().map_or(1, |call| call.recorded.stands_for()), ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    kind: Kind,
    subject: Subject,
    place: u64,
}

/// A finding is one line's share of a tally.
#[derive(Clone, Copy, PartialEq)]
pub struct FindingId {
    key: Key,
    share: usize,
}

/// A launch raised these occurrences of one finding.
pub struct Fresh {
    pub id: FindingId,
    pub sum: Sum,
    /// The other requests did not do this, or did far less of it.
    pub is_unusual: bool,
}

#[derive(Default)]
struct Tally {
    path: String,
    /// This hashes the path's digits, until a second path with other digits comes.
    digits: Option<u64>,
    is_warm_up: bool,
    is_raised: bool,
    shares: Shares,
    /// For a kind that is not divided: the line is an occurrence's own, and no mere lead.
    has_own_line: bool,
    /// This is the number of the latest request or step with an occurrence, raised or not.
    latest_request: u64,
    /// Many requests before that one had no occurrence, and nothing has been raised in it yet.
    is_rare: bool,
    worst_nanos: u64,
    window: Window,
}

#[derive(Default)]
struct Window {
    start: Time,
    /// A window ends with the start-up, whose costs must not raise what follows.
    start_ups: u64,
    is_raised: bool,
    pending: Sum,
    weighted_nanos: f64,
}

pub struct Tallies {
    thresholds: Thresholds,
    all: HashMap<Key, Tally>,
    findings: usize,
    pub phases: Phases,
    pub whereabouts: Whereabouts,
    /// The latest launch raised these, and its trace takes them.
    pub latest: Vec<Fresh>,
}

impl Tallies {
    pub fn new(thresholds: &Thresholds, start: Time) -> Self {
        Self {
            thresholds: *thresholds,
            all: HashMap::default(),
            findings: 0,
            phases: Phases::new(thresholds.warm_up, start),
            whereabouts: Whereabouts::default(),
            latest: Vec::new(),
        }
    }

    pub fn add(&mut self, occurrence: Occurrence, place: &Place) {
        self.add_at(occurrence, place, self.whereabouts.line_of(occurrence.kind, &occurrence.instance, place));
    }

    pub fn add_at(&mut self, occurrence: Occurrence, place: &Place, line: Option<SourceLine>) {
        if !self.thresholds.enabled || is_part_of_saving(occurrence.kind, &place.scope) {
            return;
        }
        let Occurrence { kind, subject, count, weight, instance } = occurrence;
        let (words, digits) = place.hashes();
        let key = self.admit(Key { kind, subject, place: words }, place, digits);
        let Some(tally) = self.all.get_mut(&key).filter(|tally| !tally.is_warm_up) else { return };
        if tally.digits.take_if(|first| *first != digits).is_some() {
            tally.path = without_digits(&tally.path);
        }
        let window = &mut tally.window;
        let (start_ups, request) = (self.phases.now.start_ups, self.phases.requests());
        if window.start_ups != start_ups || !(window.start - WINDOW..window.start + WINDOW).contains(&instance.start) {
            tally.shares.start_window(window.start_ups != start_ups);
            *window = Window { start: instance.start, start_ups, ..Window::default() };
        }
        if request != tally.latest_request {
            tally.is_rare = request - tally.latest_request >= RARE_AFTER_REQUESTS;
            tally.latest_request = request;
        }
        let worst = Instance { thread: place.thread, span: place.scope.parent, ..instance };
        let sum = Sum { count: count.into(), nanos: instance.nanos, worst };
        window.pending.add(&sum);
        window.weighted_nanos += instance.nanos as f64 * f64::from(weight.max(1));
        window.is_raised = window.is_raised || is_worth_raising(kind, window, instance.end, &self.thresholds);
        let share = tally.shares.index_of(line.filter(|_| is_divided(kind)));
        tally.shares.add(share, &sum, if is_wait(kind) { interrupted_step(&occurrence, &place.scope) } else { None });
        if !is_divided(kind) {
            tally.has_own_line |= line.is_some();
            let needs_lead = window.is_raised && !tally.has_own_line;
            if let Some(line) = if needs_lead { self.whereabouts.request(&instance, place) } else { line } {
                tally.shares.set_first_line(line);
            }
        }
        tally.shares.settle(window.is_raised, repeats(kind, &self.thresholds), &self.phases, |share, sum| {
            self.findings += usize::from(!tally.is_raised);
            tally.is_raised = true;
            let is_far_worse = is_raised_singly(kind) && instance.nanos / UNUSUAL_COST > tally.worst_nanos;
            tally.worst_nanos = tally.worst_nanos.max(instance.nanos);
            let is_unusual = std::mem::take(&mut tally.is_rare) || is_far_worse;
            self.latest.push(Fresh { id: FindingId { key, share }, sum, is_unusual });
        });
    }

    /// Brings every finding's sums up to date. What is certain must be so in them before a load can cast doubt on it.
    pub fn update(&mut self) {
        for tally in self.all.values_mut() {
            tally.shares.update(&self.phases);
        }
    }

    /// Sets aside as start-up all that is not yet certain.
    pub fn end_start_up(&mut self) {
        self.phases.now.start_ups += 1;
        self.latest.clear();
        for tally in self.all.values_mut() {
            tally.shares.update(&self.phases);
            tally.worst_nanos = 0;
        }
    }

    fn share(&self, id: &FindingId) -> Option<&Share> {
        self.all.get(&id.key)?.shares.get(id.share)
    }

    pub fn is_said(&self, id: &FindingId) -> bool {
        self.share(id).is_some_and(|share| share.is_said.get())
    }

    /// Notes that a span carries the finding.
    pub fn say(&self, id: &FindingId) {
        if let Some(share) = self.share(id) {
            share.is_said.set(true);
        }
    }

    /// Makes sure that there is a tally for the key or for its overflow, and returns that tally's key.
    fn admit(&mut self, key: Key, place: &Place, digits: u64) -> Key {
        if self.all.contains_key(&key) {
            return key;
        }
        if self.findings >= MAX_FINDINGS {
            let key = Key { subject: Subject::Others, place: 0, ..key };
            self.all.entry(key).or_default();
            return key;
        }
        if self.all.len() >= 2 * MAX_FINDINGS {
            self.all.retain(|_, tally| tally.is_raised);
        }
        let is_warm_up = enclosing(place.scope.range.as_ref()).any(|range| is_warm_up(range));
        self.all.insert(key, Tally { path: place.path(), digits: Some(digits), is_warm_up, ..Tally::default() });
        key
    }

    pub fn counts(&self) -> impl Iterator<Item = (Kind, u64)> {
        let kinds = if self.thresholds.enabled { Kind::ALL.len() } else { 0 };
        let mut counts = [0; Kind::ALL.len()];
        for (key, tally) in &self.all {
            counts[key.kind as usize] += tally.shares.certain_count(&self.phases);
        }
        Kind::ALL.into_iter().zip(counts).take(kinds)
    }

    pub fn list(&self, most: usize, directory: &Directory) -> Vec<Finding> {
        let mut raised = Vec::new();
        for (&key, tally) in &self.all {
            // Each line that waits is a thing to mend, however little it costs.
            let totals = tally.shares.totals(!is_wait(key.kind), &self.phases);
            raised.extend(totals.into_iter().map(|(share, sum)| (FindingId { key, share }, sum)));
        }
        raised.sort_by_key(|(id, sum)| (Reverse(sum.nanos), id.key.kind, sum.worst.start, id.key.place, id.share));
        raised.into_iter().take(most).map(|(id, sum)| self.finding(&id, &sum, directory)).collect()
    }

    pub fn finding(&self, id: &FindingId, sum: &Sum, directory: &Directory) -> Finding {
        let key = &id.key;
        let subject = match key.subject {
            Subject::None => None,
            Subject::Kernel(name) | Subject::Layer(name) => Some(directory.short(name).to_owned()),
            Subject::Function(name) => Some(directory.text(name).to_owned()),
            Subject::Copy(direction) => Some(semconv::direction(direction).replace('_', " ")),

            Subject::Others => Some(semconv::OTHER_KERNELS.to_owned()),
        };
        Finding {
            kind: key.kind,
            subject,
            range: self.all.get(key).map(|tally| tally.path.clone()).filter(|path| !path.is_empty()),
            count: sum.count,
            nanos: sum.nanos,
            worst: sum.worst,
            stack: Vec::new(),
            code: spell_out(self.share(id).and_then(|share| share.line), directory),
            kept_by: None,
            thread_name: sum.worst.thread.and_then(|thread| directory.thread_name(thread)).map(str::to_owned),
        }
    }
}

/// Whether one occurrence of this kind is a finding by itself.
fn is_raised_singly(kind: Kind) -> bool {
    matches!(kind, Kind::LongKernel | Kind::IdleGap | Kind::LateLoad)
}

fn is_wait(kind: Kind) -> bool {
    matches!(kind, Kind::SyncInLoop | Kind::ReadbackInLoop)
}

/// Says how many occurrences of this kind it takes to make a finding.
fn repeats(kind: Kind, thresholds: &Thresholds) -> u64 {
    if is_wait(kind) || kind == Kind::AllocationChurn { thresholds.loop_repeats.into() } else { 1 }
}

fn is_worth_raising(kind: Kind, window: &Window, now: Time, thresholds: &Thresholds) -> bool {
    if is_raised_singly(kind) {
        return true;
    }
    let is_short_kernel = kind == Kind::SmallGrid && window.pending.worst.nanos < SHORT_KERNEL_NANOS;
    let share = thresholds.least_share * if is_short_kernel { SHORT_KERNEL_SHARES } else { 1.0 };
    window.pending.count >= repeats(kind, thresholds)
        && u128::from(window.pending.nanos) >= thresholds.least_cost.as_nanos()
        && window.weighted_nanos >= now.nanos_since(window.start) as f64 * share
}

fn without_digits(path: &str) -> String {
    let mut characters: Vec<char> = path.chars().map(|it| if it.is_ascii_digit() { '#' } else { it }).collect();
    characters.dedup_by(|next, kept| *next == '#' && *kept == '#');
    characters.into_iter().collect()
}
