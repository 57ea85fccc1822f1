//! Follows one device through its launches. It splits the device's time, gives each idle gap a cause, and shows each
//! kernel and copy to the detectors that look at one operation.

use std::rc::Rc;
use std::time::Duration;

use super::Shared;
use super::elapsed::Elapsed;
use super::library::is_librarys;
use super::phases::Phases;
use super::request::{Pauses, Requests, is_waiting};
use super::stretch::Stretch;
use super::tallies::{Occurrence, Place, Subject};
use super::training::{interrupted_step, is_waiting_for_data};
use crate::model::event::{Call, CallKind, DeviceId, Direction, NameId, Op, Shape, Time, Timing, Work};
use crate::model::summary::findings::{DeviceTime, Kind, OffDuty, is_communication};
use crate::pipeline::breakdown::Breakdown;
use crate::pipeline::directory::Directory;
use crate::pipeline::hidden::{self, HiddenTime, HiddenWork, Interval};
use crate::pipeline::item::{Launch, Scope, enclosing, extent, widened};
use crate::pipeline::timeline::Timeline;

/// The cost of a shorter kernel is its launch, whatever its grid.
const MIN_SMALL_GRID_NANOS: u64 = 100_000;
/// A library chooses its own grids, and its user cannot change them. But a kernel that runs this long in one block shows
/// an input of an unlucky shape, which the user can.
const MIN_ONE_BLOCK_NANOS: u64 = 1_000_000;
/// Work that was not timed is taken to run on for this long, on a stream where nothing timed has followed it.
const UNTIMED_WORK: Duration = Duration::from_secs(1);
/// A wait returns within this time of the end of what it waits for, or at once if that is over.
const PROMPT_RETURN: Duration = Duration::from_micros(30);

/// This is the latest thing that was launched, and so what a wait would be for.
#[derive(Clone, Copy, Default)]
enum Latest {
    #[default]
    Waited,
    Readback(u64),
    LargeCopy,
    Work,
}

/// The host has waited for the device, and has launched nothing since.
struct Wait {
    occurrence: Occurrence,
    place: Place,
    /// Whether the call alone shows that the device had nothing left to do.
    drained: bool,
}

/// The idle time before a launch.
#[derive(Clone, Copy)]
struct Gap {
    nanos: u64,
    /// Hidden work can break the idle time up. This is its longest part.
    longest: Interval,
}

#[derive(Default)]
pub struct DeviceWatch {
    pub id: DeviceId,
    busy: Timeline,
    breakdown: Breakdown,
    /// This runs from the device's first work to its last, timed or not.
    active: Option<(Time, Time)>,
    /// This is the end of the timed work so far, or the start of untimed work that came first.
    frontier: Time,
    /// This much passed around work that was not timed, or while records were lost.
    unobserved: u64,
    pub hidden_work: HiddenWork,
    hidden_time: HiddenTime,
    /// A late record can show that hidden time was busy, but a counter must not go down.
    most_hidden: u64,
    /// Untimed work was launched after the last timed work.
    is_blind: bool,
    /// Until then, untimed work may be running on another stream.
    doubtful_until: Time,
    stream: Option<u32>,
    has_many_streams: bool,
    longest_kernel: u64,
    longest_gap: u64,
    /// Loads and churn account for this much of the time since the frontier.
    explained: u64,
    /// The warm-up has loaded code since the last launch.
    pub is_starting: bool,
    pub requests: Requests,
    pauses: Pauses,
    /// This much of the idle time was spent waiting for requests.
    waiting: u64,
    after_start_up: Elapsed,
    before_teardown: Elapsed,
    latest: Latest,
    latest_kernel: NameId,
    wait: Option<Wait>,
    stretch: Stretch,
}

impl DeviceWatch {
    pub fn new(id: DeviceId) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn explain(&mut self, start: Time, end: Time) {
        self.explained = self.explained.saturating_add(end.nanos_since(start.max(self.frontier)));
        self.stretch.interrupt();
    }

    pub fn idle_during(&self, call: &Call) -> Option<u64> {
        (!self.is_blind).then(|| call.end.nanos_since(call.start.max(self.frontier)))
    }

    pub fn synchronize(&mut self, call: &Call, scope: &Scope, shared: &mut Shared, directory: &Directory) {
        let function = directory.text(call.function);
        let is_for_all = matches!(function, "cudaDeviceSynchronize" | "cuCtxSynchronize");
        let is_for_stream = matches!(function, "cudaStreamSynchronize" | "cuStreamSynchronize");
        if is_for_all {
            self.doubtful_until = self.doubtful_until.min(call.end);
        }
        let drained = is_for_all || (is_for_stream && !self.has_many_streams);
        shared.revealed.extend(self.hidden_work.wait(call, drained, self.frontier));
        self.start_wait(call, scope, drained);
        // A program that runs a step ahead waits for an event of the step before, which empties no queue.
        let is_harmless = call.end <= call.start + PROMPT_RETURN || call.end + PROMPT_RETURN <= self.frontier;
        if is_harmless && function.ends_with("EventSynchronize") {
            self.wait = None;
        }
    }

    fn start_wait(&mut self, call: &Call, scope: &Scope, drained: bool) {
        self.stretch.interrupt();
        let (kind, subject, size) = match std::mem::take(&mut self.latest) {
            Latest::Waited | Latest::LargeCopy => return,
            Latest::Readback(bytes) => (Kind::ReadbackInLoop, Subject::None, bytes),
            Latest::Work => (Kind::SyncInLoop, Subject::Function(call.function), 0),
        };
        let occurrence =
            Occurrence::new(kind, subject, self.id, (call.start, call.end)).sized(size).near(self.latest_kernel);
        // A training step computes on the stream that it waits for. Other streams only copy and communicate.
        let drained = drained || interrupted_step(&occurrence, scope).is_some();
        self.wait = Some(Wait { occurrence, place: Place::of(call, scope), drained });
    }

    /// Takes a launch that ran work, before its operations.
    #[inline]
    pub fn launch(&mut self, launch: &Launch, shared: &mut Shared, directory: &Directory) {
        let (call, scope) = (launch.call.as_ref(), &launch.scope);
        let times = extent(&launch.ops, None);
        let mut gap = None;
        if let Some((start, _)) = times {
            if let Some(hidden) = self.hidden_work.launch(launch, start, self.frontier, directory) {
                shared.revealed.push(hidden);
            }
            if self.active.is_some() {
                gap = self.gap_before(start, launch, shared);
            }
            self.hidden_work.clear();
            self.frontier = self.frontier.max(start);
        }
        if let Some(call) = call
            && (times.is_none() || !launch.ops.iter().all(Op::is_timed))
        {
            self.go_blind(call.start, call.end);
        }
        if let Some(call) = call.filter(|call| call.kind == CallKind::Kernel) {
            self.latest_kernel = call.launched.kernel();
        }
        let is_between = self.requests.is_between(launch);
        let waited = self.wait.is_some();
        if waited {
            self.end_wait(gap.map(|gap| gap.nanos), is_between, launch, shared);
        }
        match (gap, times, call) {
            (Some(gap), ..) if gap.nanos >= shared.limits.long_gap => self.long_gap(gap, is_between, launch, shared),
            (Some(gap), ..) if is_between => self.wait_for_requests(gap),
            (Some(gap), Some(times), Some(call)) if !waited && call.kind != CallKind::Graph => {
                self.stretch.extend(gap.nanos, times, call, scope, &mut shared.tallies);
            }
            _ => self.stretch.interrupt(),
        }
        self.explained = 0;
        self.is_starting = false;
        self.latest = Latest::Work;
        self.requests.follow(launch);
        if let Some(call) = call.filter(|call| call.kind == CallKind::Memcpy) {
            self.follow_copy(call, launch, shared.limits.small_copy, directory);
        }
    }

    /// Says how long the device was idle before work that started at `start`, if that is known.
    #[inline]
    fn gap_before(&mut self, start: Time, launch: &Launch, shared: &Shared) -> Option<Gap> {
        let was_blind = std::mem::take(&mut self.is_blind);
        let is_blacked_out = shared.coverage.has_blackout(self.frontier, start);
        if is_blacked_out {
            self.doubtful_until = start + UNTIMED_WORK;
        }
        if was_blind || is_blacked_out || (self.has_many_streams && self.frontier < self.doubtful_until) {
            self.unobserved = self.unobserved.saturating_add(start.nanos_since(self.frontier));
            return None;
        }
        let mut gap = self.without_hidden_work(start);
        // From the launch on, a later launch on another stream may yet turn out to have run.
        let launched = match &launch.call {
            Some(call) if self.has_many_streams => call.end,
            _ => start,
        };
        if !shared.coverage.is_in_order() {
            return None;
        }
        gap.nanos = gap.nanos.min(launched.nanos_since(self.frontier));
        self.longest_gap = self.longest_gap.max(gap.nanos);
        Some(gap)
    }

    /// Counts the hidden work between the frontier and `start`, and gives the rest of that time.
    #[inline]
    fn without_hidden_work(&mut self, start: Time) -> Gap {
        let mut gap = Gap { nanos: 0, longest: (self.frontier, self.frontier) };
        let mut idle_since = self.frontier;
        for &(from, to) in self.hidden_work.intervals() {
            let hidden = (from.max(idle_since).min(start), to.min(start));
            gap.add((idle_since, hidden.0));
            self.hidden_time.add(hidden, &self.busy);
            idle_since = idle_since.max(hidden.1);
        }
        gap.add((idle_since, start));
        gap
    }

    #[inline]
    fn go_blind(&mut self, start: Time, end: Time) {
        if self.active.is_none() {
            self.frontier = start;
        }
        self.cover(start, end);
        self.is_blind = true;
        self.doubtful_until = end + UNTIMED_WORK;
    }

    #[inline]
    fn cover(&mut self, start: Time, end: Time) {
        self.active = Some(widened(self.active, start, end));
    }

    /// A wait costs the idle time after it, since the host has nothing queued.
    fn end_wait(&mut self, gap: Option<u64>, is_between: bool, launch: &Launch, shared: &mut Shared) {
        let (Some(Wait { occurrence, place, drained }), Some(call)) = (self.wait.take(), &launch.call) else { return };
        let returned = occurrence.instance.end;
        let launched = if call.kind == CallKind::Memcpy { call.start } else { call.end };
        let by_calls =
            || (drained && !shared.coverage.has_blackout(returned, launched)).then(|| launched.nanos_since(returned));
        let idle = gap.or_else(by_calls).unwrap_or(0).saturating_sub(self.explained);
        if (1..shared.limits.long_gap).contains(&idle) && !is_between {
            shared.tallies.add(occurrence.costing(idle), &place);
        }
    }

    fn wait_for_requests(&mut self, gap: Gap) {
        self.stretch.interrupt();
        self.waiting = self.waiting.saturating_add(gap.nanos.saturating_sub(self.explained));
    }

    /// Whether a gap that nothing else explains looks like a wait for requests, in a program that does not mark them.
    fn is_pause(&mut self, nanos: u64, scope: &Scope) -> bool {
        let has_results = matches!(self.latest, Latest::Waited);
        let is_training = scope.training_step().is_some();
        has_results
            && !is_training
            && self.requests.number(scope).is_none()
            && self.pauses.is_wait(nanos, self.busy.busy_nanos())
    }

    #[cold]
    fn long_gap(&mut self, gap: Gap, is_between: bool, launch: &Launch, shared: &mut Shared) {
        self.stretch.interrupt();
        let unexplained =
            gap.nanos.saturating_sub(self.explained).saturating_sub(shared.host.own_delay_in(gap.longest));
        if unexplained < shared.limits.long_gap {
            if is_between {
                self.wait_for_requests(gap);
            }
            return;
        }
        let (subject, place) = shared.host.blame(gap.longest.0, gap.longest.1, Place::of_launch(launch));
        if is_waiting_for_data(&place.scope) {
            return;
        }
        let is_unnamed = subject == Subject::None && place.scope.range.is_none();
        if enclosing(place.scope.range.as_ref()).any(|range| is_waiting(range))
            || (is_unnamed && (is_between || (!self.is_starting && self.is_pause(unexplained, &launch.scope))))
        {
            return self.wait_for_requests(gap);
        }
        // Starting up is no problem, but other work that the program has named may be one.
        let is_around_launch = |range| enclosing(launch.scope.range.as_ref()).any(|it| Rc::ptr_eq(it, range));
        if self.is_starting && (subject != Subject::None || place.scope.range.as_ref().is_none_or(is_around_launch)) {
            return;
        }
        // Where nothing is known of the gap itself, the launch that ended it is a lead.
        let next = match &launch.call {
            Some(call) if is_unnamed => call.launched.kernel(),
            _ => NameId::UNKNOWN,
        };
        let occurrence = Occurrence::new(Kind::IdleGap, subject, self.id, gap.longest);
        shared.tallies.add(occurrence.costing(unexplained).near(next), &place);
    }

    fn follow_copy(&mut self, call: &Call, launch: &Launch, small_copy: u64, directory: &Directory) {
        let (bytes, direction, pageable) = match launch.ops.first().map(|op| op.work) {
            Some(Work::Memcpy { bytes, direction, pageable, .. }) => (bytes, direction, pageable),
            _ => (call.bytes, call.direction, false),
        };
        match direction {
            Direction::HostToDevice | Direction::DeviceToHost if bytes > small_copy => self.latest = Latest::LargeCopy,
            Direction::DeviceToHost => {
                self.latest = Latest::Readback(bytes);
                if pageable || !directory.text(call.function).ends_with("Async") {
                    self.start_wait(call, &launch.scope, !self.has_many_streams);
                }
            }
            _ => {}
        }
    }

    /// Takes a timed operation.
    #[inline]
    pub fn run(&mut self, op: &Op, launch: &Launch, shared: &mut Shared, directory: &mut Directory) {
        match op.work {
            Work::Kernel { name, shape } => {
                self.longest_kernel = self.longest_kernel.max(op.nanos());
                if op.nanos() >= MIN_SMALL_GRID_NANOS.min(shared.limits.long_kernel) {
                    self.look_at_kernel(op, (name, shape), launch, shared, directory);
                }
            }
            Work::Memcpy { bytes, direction, pageable: true, .. } if bytes > shared.limits.small_copy => {
                let occurrence =
                    Occurrence::new(Kind::PageableCopy, Subject::Copy(direction), self.id, (op.start, op.end));
                shared.tallies.add(occurrence.sized(bytes).weighted(launch), &Place::of_launch(launch));
            }
            _ => {}
        }
        if op.timing == Timing::Cupti {
            self.has_many_streams |= *self.stream.get_or_insert(op.site.stream) != op.site.stream;
        }
        // A graph's nodes are all queued at once, so a long gap between two of them is hidden work too.
        if launch.ops.len() > 1
            && self.active.is_some()
            && let Some(hidden) = hidden::delay(launch, op.start, self.frontier, directory)
        {
            self.hidden_time.add(hidden, &self.busy);
            shared.revealed.push(hidden);
        }
        self.hidden_time.add_busy(op.start, op.end);
        self.breakdown.add(op, &self.busy, directory);
        self.busy.add(op.start, op.end);
        self.cover(op.start, op.end);
        self.frontier = self.frontier.max(op.end);
    }

    fn look_at_kernel(
        &self,
        op: &Op,
        (kernel, shape): (NameId, Shape),
        launch: &Launch,
        shared: &mut Shared,
        directory: &mut Directory,
    ) {
        let name = directory.kernel(kernel);
        let occurrence = |kind| Occurrence::new(kind, Subject::Kernel(name), self.id, (op.start, op.end)).near(kernel);
        if op.nanos() >= shared.limits.long_kernel {
            shared.tallies.add(occurrence(Kind::LongKernel), &Place::of_launch(launch));
        }
        let blocks = shape.grid.iter().fold(1_u64, |blocks, &side| blocks.saturating_mul(side.into()));
        let multiprocessors = directory.device(self.id).map_or(0, |device| device.multiprocessors);
        let filled = blocks as f64 / f64::from(multiprocessors);
        // While earlier work still runs, that fills the rest. Collectives keep their grids small on purpose.
        let alone = op.end.nanos_since(op.start.max(self.frontier));
        if blocks > 0
            && filled < shared.limits.small_grid
            && alone >= MIN_SMALL_GRID_NANOS
            && !is_communication(directory.short(name))
            && ((blocks == 1 && alone >= MIN_ONE_BLOCK_NANOS) || !is_librarys(directory.text(kernel)))
        {
            let mut occurrence = occurrence(Kind::SmallGrid).costing((alone as f64 * (1.0 - filled)) as u64);
            occurrence.instance.multiprocessors = multiprocessors;
            shared.tallies.add(occurrence.sized(blocks).weighted(launch), &Place::of_launch(launch));
        }
    }

    pub fn end_start_up(&mut self) {
        self.after_start_up = self.elapsed();
    }

    pub fn begin_teardown(&mut self) {
        self.before_teardown = self.elapsed();
    }

    fn elapsed(&mut self) -> Elapsed {
        let Some((first, last)) = self.active else { return Elapsed::default() };
        // Between a launch and its operations, the frontier is the start of those.
        let last = last.max(self.frontier);
        let busy = self.busy.busy_nanos();
        let rest = last.nanos_since(first).saturating_sub(busy);
        let untimed = self.unobserved.saturating_add(last.nanos_since(self.frontier));
        let unobserved = untimed.saturating_add(self.hidden_time.nanos(busy)).min(rest);
        // Hidden work can outlast all the work that was seen, as the children of the last kernel do.
        let after_last = self.hidden_work.intervals().iter().map(|&(start, end)| end.nanos_since(start.max(last)));
        Elapsed {
            busy,
            idle: rest - unobserved,
            unobserved: after_last.fold(unobserved, u64::saturating_add),
            waiting: self.waiting,
        }
    }

    pub fn hidden_nanos(&mut self) -> Option<u64> {
        self.active?;
        let mut nanos = self.hidden_time.nanos(self.busy.busy_nanos());
        // A wait since the last launch counts already, unless it may have been for work that was not timed.
        if !(self.is_blind || (self.has_many_streams && self.frontier < self.doubtful_until)) {
            let waits = self.hidden_work.intervals().iter();
            nanos =
                waits.map(|&(start, end)| end.nanos_since(start.max(self.frontier))).fold(nanos, u64::saturating_add);
        }
        self.most_hidden = self.most_hidden.max(nanos);
        Some(self.most_hidden)
    }

    pub fn time(&mut self, phases: &Phases) -> Option<DeviceTime> {
        self.active?;
        let all = self.elapsed();
        let off_duty = if phases.has_settled() {
            all.off_duty(self.after_start_up, if phases.is_trailing { self.before_teardown } else { all })
        } else {
            OffDuty { is_all_start_up: phases.is_all_start_up(), ..all.off_duty(Elapsed::default(), all) }
        };
        let [compute, communication, copies] = self.breakdown.split(all.busy);
        let Self { id, longest_kernel, longest_gap, .. } = *self;
        let Elapsed { idle, unobserved, .. } = all;
        Some(DeviceTime { id, compute, communication, copies, idle, unobserved, longest_kernel, longest_gap, off_duty })
    }
}

impl Gap {
    #[inline]
    fn add(&mut self, (start, end): Interval) {
        self.nanos = self.nanos.saturating_add(end.nanos_since(start));
        if end.nanos_since(start) > self.longest.1.nanos_since(self.longest.0) {
            self.longest = (start, end);
        }
    }
}
