//! The page and Perfetto both draw a timeline. This lays a recording's ranges, calls and device work out as slices on tracks.

mod room;
mod untimed;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::HashMap;
use serde::Serialize;

use self::room::{Admission, Room};
use self::untimed::Untimed;
use super::{outliers, verdict};
use crate::model::event::{Call, CallKind, DeviceId, NameId, ThreadId, Time, Work};
use crate::model::summary::Summary;
use crate::model::summary::findings::is_communication;
use crate::model::units::{bytes, count};
use crate::pipeline::{Directory, Launch, Observer, Range, Role};
use crate::semconv;

/// This many slices take about 100 MiB, and make a page that a browser still opens.
const MAX_SLICES: u64 = 4_000_000;
const MAX_TRACKS: usize = 4096;
const MAX_LANES: usize = 64;
const MAX_LABELS: usize = 1 << 17;
/// This many of the worst outliers are sure to be in the timeline, with their twins.
pub const MAX_OUTLIERS: usize = 50;
/// A copy call that takes this long has blocked the host.
const MIN_BLOCKING_NANOS: u64 = 1_000_000;

type Interval = (Time, Time);

#[derive(Clone, Copy)]
pub struct Slice {
    pub start: Time,
    pub end: Time,
    pub label: u32,
    /// This is the same for a call and the work that it launched, and zero for all else.
    pub launch: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    Finding,
    Range,
    Call,
    Wait,
    Compute,
    Communication,
    Copy,
    /// Work that has no times may have run.
    Untimed,
    /// The timeline had no room for some slices.
    Omitted,
}

pub struct Label {
    pub category: Category,
    pub name: String,
    pub detail: String,
}

/// An owner is what a track stands for. Tracks are shown in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    Omitted,
    Findings,
    Thread(u32, Part),
    Stream(DeviceId, u32),
    Untimed(DeviceId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    Ranges,
    Calls,
}

#[derive(PartialEq, Eq, Hash)]
enum LabelKey {
    Range(Box<str>),
    Call(CallFacts),
    Work(Work),
    Untimed,
}

/// This is all that a call's label says.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CallFacts {
    function: NameId,
    has_failed: bool,
    is_wait: bool,
    /// If the call's work was not timed, this is its kernel, or `NameId::UNKNOWN` for other work.
    untimed: Option<NameId>,
}

/// A capture takes one process after another.
pub struct Capture {
    process: usize,
    tracks: HashMap<(usize, Owner), (String, Vec<Slice>)>,
    label_ids: HashMap<LabelKey, u32>,
    labels: Vec<Label>,
    launches: u32,
    room: Room,
    untimed: Untimed,
}

pub struct Track {
    /// This is a place in the report's summaries.
    pub process: usize,
    pub owner: Owner,
    pub name: String,
    /// In each lane, the slices are in order and apart.
    pub lanes: Vec<Vec<Slice>>,
}

#[derive(Default)]
pub struct Timeline {
    pub tracks: Vec<Track>,
    /// The findings' labels come last, in the findings' order.
    pub labels: Vec<Label>,
    pub left_out: u64,
}

impl Default for Capture {
    fn default() -> Self {
        Self::with_room(MAX_SLICES)
    }
}

impl Admission {
    /// Outliers must not lose their threads or names to the rest of the run, so their limits are higher.
    fn raise(self, limit: usize) -> usize {
        if self == Self::Reserved { 2 * limit } else { limit }
    }
}

impl Capture {
    pub fn with_room(slices: u64) -> Self {
        let (process, tracks, label_ids, labels, launches, untimed) = Default::default();
        Self { process, tracks, label_ids, labels, launches, room: Room::new(slices, Vec::new()), untimed }
    }

    pub fn start_process(&mut self, process: usize) {
        self.end_process();
        self.process = process;
        self.label_ids.clear();
    }

    fn end_process(&mut self) {
        let stretches = std::mem::take(&mut self.untimed).finish();
        self.add_untimed(stretches);
    }

    /// Outliers are known only afterwards. If slices were left out, this starts again with room reserved for the outliers
    /// and their twins, and has `replay` show each process to the new observer.
    pub fn with_outliers<Error>(
        self,
        summaries: &[Summary],
        mut replay: impl FnMut(usize, Rc<RefCell<dyn Observer>>) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let slowest = outliers::merge(summaries).into_iter().take(MAX_OUTLIERS);
        let reserved: Vec<_> = slowest
            .flat_map(|slow| [(slow.outlier.start, slow.outlier.end), slow.outlier.twin].map(|it| (slow.process, it)))
            .collect();
        if self.room.left_out == 0 || reserved.is_empty() {
            return Ok(self);
        }
        let room = Room::new(self.room.size, reserved);
        drop(self);
        let capture = Rc::new(RefCell::new(Self { room, ..Self::default() }));
        for process in 0..summaries.len() {
            capture.borrow_mut().start_process(process);
            replay(process, Rc::clone(&capture) as _)?;
        }
        Ok(capture.take())
    }

    fn label(&mut self, key: LabelKey, admission: Admission, make: impl FnOnce() -> Label) -> Option<u32> {
        if self.labels.len() >= admission.raise(MAX_LABELS) {
            return self.label_ids.get(&key).copied();
        }
        Some(*self.label_ids.entry(key).or_insert_with(|| {
            self.labels.push(make());
            self.labels.len() as u32 - 1
        }))
    }

    fn add(
        &mut self,
        (owner, admission): (Owner, Admission),
        (start, end): Interval,
        label: Option<u32>,
        launch: u32,
        directory: &Directory,
    ) {
        let key = (self.process, owner);
        let has_room = self.tracks.len() < admission.raise(MAX_TRACKS) || self.tracks.contains_key(&key);
        match label {
            Some(label) if has_room => self.push(owner, Slice { start, end: end.max(start), label, launch }, directory),
            _ => self.room.leave_out(self.process, (start, end.max(start)), 1),
        }
    }

    fn push(&mut self, owner: Owner, slice: Slice, directory: &Directory) {
        let track = self.tracks.entry((self.process, owner));
        track.or_insert_with(|| (track_name(owner, directory), Vec::new())).1.push(slice);
    }

    fn add_untimed(&mut self, stretches: Vec<(DeviceId, Interval)>) {
        for (device, (start, end)) in stretches {
            let Some(admission) = self.room.admit(self.process, (start, end), 1, end.nanos_since(start)) else {
                continue;
            };
            let detail = "Work was launched and not timed, so the GPU may have been busy for any part of this.";
            let make =
                || Label { category: Category::Untimed, name: "not timed".to_owned(), detail: detail.to_owned() };
            let label = self.label(LabelKey::Untimed, admission, make);
            self.add((Owner::Untimed(device), admission), (start, end), label, 0, &Directory::default());
        }
    }

    /// Adds a slice that is about the timeline's other slices, and so needs no room.
    fn annotate(&mut self, process: usize, owner: Owner, (start, end): Interval, label: Label) {
        self.process = process;
        let slice = Slice { start, end: end.max(start), label: self.labels.len() as u32, launch: 0 };
        self.labels.push(label);
        self.push(owner, slice, &Directory::default());
    }

    /// Marks the times that lack slices, and adds the worst occurrence of each finding.
    pub fn finish(mut self, summaries: &[Summary]) -> Timeline {
        self.end_process();
        for (process, times) in self.room.holes() {
            let detail = "The timeline is full, and lacks slices of this time.".to_owned();
            let label = Label { category: Category::Omitted, name: "left out".to_owned(), detail };
            self.annotate(process, Owner::Omitted, times, label);
        }
        for merged in verdict::merge(summaries) {
            let finding = &merged.finding;
            let detail =
                format!("{}, at {}. {}", finding.message(), verdict::site(&merged, summaries), finding.advice());
            let label = Label { category: Category::Finding, name: finding.kind.name().to_owned(), detail };
            self.annotate(merged.processes[0], Owner::Findings, (finding.worst.start, finding.worst.end), label);
        }
        let mut tracks: Vec<_> = self.tracks.into_iter().collect();
        tracks.sort_by_key(|&((process, owner), _)| (summaries.get(process).map(|it| &it.identity), process, owner));
        let mut left_out = self.room.left_out;
        let track =
            |((process, owner), (name, slices))| Track { process, owner, name, lanes: lanes(slices, &mut left_out) };
        Timeline { tracks: tracks.into_iter().map(track).collect(), labels: self.labels, left_out }
    }
}

impl Observer for Capture {
    fn launch(&mut self, launch: &Launch, directory: &mut Directory) {
        let ended = self.untimed.follow(launch, directory);
        self.add_untimed(ended);
        let timed = || launch.ops.iter().filter(|op| op.is_timed());
        let all = || launch.call.iter().map(|call| (call.start, call.end)).chain(timed().map(|op| (op.start, op.end)));
        let Some(times) = all().reduce(|one, other| (one.0.min(other.0), one.1.max(other.1))) else { return };
        let longest = all().map(|(start, end)| end.nanos_since(start)).max().unwrap_or_default();
        let Some(admission) = self.room.admit(self.process, times, all().count() as u64, longest) else { return };
        let is_tied = launch.call.is_some() && timed().next().is_some();
        self.launches += u32::from(is_tied);
        let tie = if is_tied { self.launches } else { 0 };
        if let Some(call) = &launch.call {
            let facts = CallFacts::of(call, !is_tied && untimed::is_untimed(launch));
            let label = self.label(LabelKey::Call(facts), admission, || facts.label(directory));
            let owner = Owner::Thread(call.thread.0, Part::Calls);
            self.add((owner, admission), (call.start, call.end), label, tie, directory);
        }
        for op in timed() {
            let label = self.label(LabelKey::Work(op.work), admission, || work_label(op.work, directory));
            let owner = Owner::Stream(op.site.device, op.site.stream);
            self.add((owner, admission), (op.start, op.end), label, tie, directory);
        }
    }

    fn range(&mut self, range: &Range, end: Time, directory: &Directory) {
        let times = (range.start, end);
        let Some(admission) = self.room.admit(self.process, times, 1, end.nanos_since(range.start)) else { return };
        // Numbered ranges must not use up the labels that kernels need.
        let name =
            if self.labels.len() < admission.raise(MAX_LABELS / 2) { &range.name } else { semconv::OTHER_KERNELS };
        let known = self.label_ids.get(&LabelKey::Range(range.name.clone())).copied();
        let detail = match range.role {
            Role::Program | Role::Library => "NVTX range",
            Role::Step(_) => "training step",
            Role::Phase(_) => "phase",
            Role::Layer(_) => "layer",
        };
        let make = || Label { category: Category::Range, name: name.to_owned(), detail: detail.to_owned() };
        let label = known.or_else(|| self.label(LabelKey::Range(name.into()), admission, make));
        self.add((Owner::Thread(range.thread.0, Part::Ranges), admission), times, label, 0, directory);
    }
}

fn track_name(owner: Owner, directory: &Directory) -> String {
    match owner {
        Owner::Omitted => "left out".to_owned(),
        Owner::Findings => "findings".to_owned(),
        Owner::Thread(id, part) => {
            let part = if part == Part::Ranges { "ranges" } else { "calls" };
            format!("{} {id} {part}", directory.thread_name(ThreadId(id)).unwrap_or("thread"))
        }
        Owner::Stream(device, stream) => format!("GPU {} stream {stream}", device.0),
        Owner::Untimed(device) => format!("GPU {} not timed", device.0),
    }
}

impl CallFacts {
    fn of(call: &Call, is_untimed: bool) -> Self {
        let has_blocked = call.kind == CallKind::Memcpy && call.end.nanos_since(call.start) >= MIN_BLOCKING_NANOS;
        Self {
            function: call.function,
            has_failed: call.error.is_some(),
            is_wait: call.kind == CallKind::Synchronize || has_blocked,
            untimed: is_untimed.then(|| call.launched.kernel()),
        }
    }

    fn label(self, directory: &mut Directory) -> Label {
        let detail = match self.untimed {
            _ if self.has_failed => "API call that failed".to_owned(),
            Some(NameId::UNKNOWN) => "API call whose work was not timed".to_owned(),
            Some(kernel) => {
                format!("API call that launched {}, which was not timed", directory.kernel_name(kernel))
            }
            None => "API call".to_owned(),
        };
        let category = if self.is_wait { Category::Wait } else { Category::Call };
        Label { category, name: directory.text(self.function).to_owned(), detail }
    }
}

fn work_label(work: Work, directory: &mut Directory) -> Label {
    let (category, name, detail) = match work {
        Work::Kernel { name, shape } => {
            let (name, [x, y, z]) = (directory.kernel_name(name), shape.grid);
            let threads = count(shape.block.iter().map(|&side| u64::from(side)).product());
            let registers = shape.registers;
            let shared = bytes(shape.shared_bytes.into());
            let detail = match x {
                0 => "timed by CUDA events".to_owned(),
                _ => format!("{x}×{y}×{z} blocks of {threads} threads, {registers} registers, {shared} shared"),
            };
            (if is_communication(name) { Category::Communication } else { Category::Compute }, name.to_owned(), detail)
        }
        Work::Memcpy { bytes: size, direction, pageable, .. } => {
            let detail = bytes(size) + if pageable { ", pageable" } else { "" };
            (Category::Copy, format!("memcpy {}", semconv::direction(direction)), detail)
        }
        Work::Memset { bytes: size } => (Category::Copy, semconv::MEMSET_SPAN.to_owned(), bytes(size)),
        Work::Graph => {
            (Category::Compute, semconv::GRAPH_SPAN.to_owned(), "A graph launch, timed as a whole".to_owned())
        }
    };
    Label { category, name, detail }
}

/// Puts each slice in the first lane that is free, which puts an inner range below the one around it.
fn lanes(mut slices: Vec<Slice>, left_out: &mut u64) -> Vec<Vec<Slice>> {
    slices.sort_unstable_by_key(|slice| (slice.start, Reverse(slice.end), slice.label));
    let mut lower = Vec::<Vec<Slice>>::new();
    let mut first_end = Time(i64::MIN);
    slices.retain(|slice| {
        if first_end <= slice.start {
            first_end = slice.end;
            return true;
        }
        match lower.iter().position(|lane| lane.last().is_some_and(|last| last.end <= slice.start)) {
            Some(free) => lower[free].push(*slice),
            None if lower.len() + 1 < MAX_LANES => lower.push(vec![*slice]),
            None => *left_out += 1,
        }
        false
    });
    std::iter::once(slices).chain(lower).collect()
}
