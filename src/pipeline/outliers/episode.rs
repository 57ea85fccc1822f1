//! An episode is one request, step or outermost range. This module adds up where its time went, in a fixed size.

use std::rc::Rc;
use std::time::Duration;

use super::collectives::CollectiveWaits;
use super::loads::Loads;
use crate::model::event::{Call, CallKind, DeviceId, Launched, NameId, Parent, ThreadId, Time, Work};
use crate::model::summary::outliers::{Parts, Suspects};
use crate::pipeline::directory::Directory;
use crate::pipeline::estimates::Estimate;
use crate::pipeline::item::{Key, Launch, Step};
use crate::pipeline::streams::Run;
use crate::pipeline::training::TrainingStep;

/// A call that takes longer than this was held up by something.
const SLOW_CALL: Duration = Duration::from_micros(200);

pub enum Kind {
    /// We never see the application's span end, so a request is over when it has been quiet for a while.
    Request,
    Step(Rc<Step>),
    Training(Rc<TrainingStep>),
    /// This is the key of the range's `gpu work` group.
    Range(Key),
}

/// What an episode launched. Those that launched about the same are expected to take about as long.
#[derive(Clone, Copy, Default)]
pub struct Workload {
    pub launches: u64,
    /// This counts thread blocks, and each 4 KiB that was copied or set as one.
    pub blocks: u64,
    /// Each kernel and graph sets one of these bits.
    pub kernels: u64,
    /// This is zero unless the episode is a step of a server that counts its tokens.
    pub tokens: u64,
}

/// A run of launches with no records that took longer than their means.
pub struct UntimedExcess {
    pub nanos: u64,
    pub suspects: Suspects,
}

/// Time between calls in which the host may have waited for a host function, behind launches that were not timed.
#[derive(Default)]
pub struct UnseenWait {
    pub nanos: u64,
    longest: u64,
    /// These are the launches before the longest such time. They are filled in when their run ends.
    pub suspects: Option<Suspects>,
}

pub struct Episode {
    pub number: u64,
    pub kind: Kind,
    /// A request has the name of its first outermost range, or none.
    pub name: Box<str>,
    pub start: Time,
    pub end: Time,
    /// The step or range has ended.
    pub has_ended: bool,
    /// It is a training step whose start has been moved to the end of the one before it.
    pub has_settled_times: bool,
    /// Some of its launches have no records, and their stream has not been seen since.
    pub awaits_measurement: bool,
    /// It has had its verdict as an outlier, or a pause has cut into it, so it is not compared again.
    pub is_exempt: bool,
    /// Collection was paused since its latest call.
    pub was_interrupted: bool,
    pub device: DeviceId,
    pub workload: Workload,
    /// This has the latest outermost range's number, and how many there have been.
    pub ranges: (u64, u32),
    last_call_end: Time,
    /// This is the longest time from the end of one call to the end of the next, with that call's thread.
    pub longest_silence: Option<(u64, ThreadId)>,
    waiting: u64,
    /// The latest call queued a host function. JAX waits for one of those, and makes no call that waits.
    may_await_host_function: bool,
    /// All of its work that has been timed was done by then.
    timed_work_end: Time,
    pub unseen_wait: UnseenWait,
    /// This is the part of `waiting` that went to calls which launch nothing and wait for nothing, such as allocations.
    pub in_other_calls: u64,
    pub slowest_other_call: (u64, NameId),
    pub loads: Loads,
    gpu: u64,
    /// This part of `gpu` was timed one operation at a time.
    pub timed: u64,
    /// Launches with no activity records ran this much longer than their kernels' mean times. It is a part of `gpu`.
    pub over_means: u64,
    /// This part of `gpu` was measured together with others' work, and could be theirs.
    pub doubtful: u64,
    queued: u64,
    /// This is the longest time behind one owner, with that owner's span.
    pub behind: (u64, Option<Parent>),
    /// The GPU did not start its work for this long, though no work of this process was in the way.
    pub delayed: u64,
    pub collective_waits: CollectiveWaits,
    pub longest_operation: Option<(u64, Work)>,
    /// This has the most blocks in one launch, and that launch's kernel.
    pub largest_launch: (u32, NameId),
    pub untimed_excess: Option<UntimedExcess>,
}

impl Episode {
    pub fn new(number: u64, kind: Kind, name: &str, start: Time) -> Self {
        Self {
            number,
            kind,
            name: name.into(),
            start,
            end: start,
            has_ended: false,
            has_settled_times: false,
            awaits_measurement: false,
            is_exempt: false,
            was_interrupted: false,
            device: DeviceId::default(),
            workload: Workload::default(),
            ranges: (0, 0),
            last_call_end: start,
            longest_silence: None,
            waiting: 0,
            may_await_host_function: false,
            timed_work_end: start,
            unseen_wait: UnseenWait::default(),
            in_other_calls: 0,
            slowest_other_call: (0, NameId::UNKNOWN),
            loads: Loads::default(),
            gpu: 0,
            timed: 0,
            over_means: 0,
            doubtful: 0,
            queued: 0,
            behind: (0, None),
            delayed: 0,
            collective_waits: CollectiveWaits::default(),
            longest_operation: None,
            largest_launch: (0, NameId::UNKNOWN),
            untimed_excess: None,
        }
    }

    pub fn step_with_tokens(&self) -> Option<&Rc<Step>> {
        if let Kind::Step(step) = &self.kind { Some(step).filter(|_| self.workload.tokens > 0) } else { None }
    }

    pub fn nanos(&self) -> u64 {
        self.end.nanos_since(self.start)
    }

    #[inline]
    pub fn add(&mut self, launch: &Launch, call: &Call, estimate: &Estimate, directory: &Directory) {
        self.is_exempt |= self.was_interrupted;
        self.start = self.start.min(call.start);
        self.end = self.end.max(call.end);
        let silence = call.end.nanos_since(self.last_call_end);
        // An autograd thread runs none of the user's lines.
        if self.longest_silence.is_none_or(|(longest, _)| longest < silence) && !directory.is_autograd(call.thread) {
            self.longest_silence = Some((silence, call.thread));
        }
        self.add_wait_for_host_function(call.start);
        self.may_await_host_function = call.kind == CallKind::HostFunction && !call.captured && call.error.is_none();
        self.last_call_end = self.last_call_end.max(call.end);
        if call.waits()
            || call.module_bytes > 0
            || call.kind == CallKind::LoadModule
            || call.start + SLOW_CALL <= call.end
        {
            self.add_slow_call(call, directory);
        }
        if call.kind.launches_work() {
            self.loads.add_launch(call, self.host_nanos_until(call.end), directory);
        }
        if !call.ran_work() {
            return;
        }
        self.device = call.device;
        match call.launched {
            Launched::Kernel { name, blocks } => self.add_kernel(name, blocks),
            Launched::Graph { number } => self.workload.add(!number, 1),
            Launched::Unspecified | Launched::Copies { .. } | Launched::CompiledCode => {
                self.workload.add(0, call.bytes >> 12)
            }
        }
        for &(name, blocks) in launch.folded_launches() {
            self.add_kernel(name, blocks);
        }
        self.gpu = self.gpu.saturating_add(estimate.unseen_busy(launch));
        self.awaits_measurement |= launch.unrecorded().is_some();
        for op in launch.ops.iter().filter(|op| op.is_timed()) {
            self.end = self.end.max(op.end);
            self.timed_work_end = self.timed_work_end.max(op.end);
            if op.work != Work::Graph {
                self.gpu = self.gpu.saturating_add(op.nanos());
                self.timed = self.timed.saturating_add(op.nanos());
                if self.longest_operation.is_none_or(|(longest, _)| longest < op.nanos()) {
                    self.longest_operation = Some((op.nanos(), op.work));
                }
            }
        }
    }

    #[inline]
    fn add_kernel(&mut self, name: NameId, blocks: u32) {
        self.workload.add(name.0, blocks.into());
        if self.largest_launch.0 < blocks {
            self.largest_launch = (blocks, name);
        }
    }

    /// Takes the time from the latest call until `next`. After a host function, it is a wait for as long as the GPU was at work.
    #[inline]
    fn add_wait_for_host_function(&mut self, next: Time) {
        if !self.may_await_host_function || next < self.last_call_end + SLOW_CALL {
            return;
        }
        let busy_until = self.timed_work_end.clamp(self.last_call_end, next);
        self.waiting = self.waiting.saturating_add(busy_until.nanos_since(self.last_call_end));
        let (unseen, wait) =
            (if self.awaits_measurement { next.nanos_since(busy_until) } else { 0 }, &mut self.unseen_wait);
        wait.nanos = wait.nanos.saturating_add(unseen);
        if unseen > wait.longest {
            (wait.longest, wait.suspects) = (unseen, None);
        }
    }

    #[inline]
    fn host_nanos_until(&self, time: Time) -> u64 {
        time.nanos_since(self.start).saturating_sub(self.waiting.saturating_add(self.loads.nanos))
    }

    fn add_slow_call(&mut self, call: &Call, directory: &Directory) {
        if call.kind == CallKind::LoadModule || call.module_bytes > 0 {
            return self.loads.add(call, self.host_nanos_until(call.start), directory);
        }
        let nanos = call.end.nanos_since(call.start);
        self.waiting = self.waiting.saturating_add(nanos);
        // A launch is slow when the stream's queue is full, which is a wait for the GPU as well.
        if !call.waits() && !call.kind.launches_work() {
            self.in_other_calls = self.in_other_calls.saturating_add(nanos);
            if self.slowest_other_call.0 < nanos {
                self.slowest_other_call = (nanos, call.function);
            }
        }
    }

    /// Replaces a run's means with its measured time.
    pub fn finish_run(&mut self, run: &Run, nanos: u64, end: Option<Time>, is_shared: bool) {
        self.awaits_measurement = false;
        self.end = self.end.max(end.unwrap_or(self.end));
        self.gpu = self.gpu.saturating_add(nanos).saturating_sub(run.likely_nanos);
        let excess = nanos.saturating_sub(run.likely_nanos);
        self.over_means = self.over_means.saturating_add(excess);
        if is_shared {
            self.doubtful = self.doubtful.saturating_add(excess);
        } else if excess > self.untimed_excess.as_ref().map_or(SLOW_CALL.as_nanos() as u64, |known| known.nanos) {
            self.untimed_excess = Some(UntimedExcess { nanos: excess, suspects: suspects_in(run) });
        }
        if self.unseen_wait.longest > 0 {
            self.unseen_wait.suspects.get_or_insert_with(|| suspects_in(run));
        }
    }

    pub fn add_queueing(&mut self, nanos: u64, behind: Option<Parent>) {
        self.queued = self.queued.saturating_add(nanos);
        if self.behind.0 < nanos {
            self.behind = (nanos, behind);
        }
    }

    /// `collecting` is how long the garbage collector ran during the episode. It counts only as far as the host was
    /// not waiting for the GPU anyway. `stalled` is how long we held the program's calls, which is in none of the parts.
    pub fn parts(&self, collecting: u64, stalled: u64) -> Parts {
        let nanos = self.nanos().saturating_sub(stalled);
        let loading_code = self.loads.nanos.min(nanos);
        let after_calls = self.end.nanos_since(self.last_call_end);
        let waiting = self.waiting.saturating_add(after_calls).min(nanos - loading_code);
        let host = nanos - loading_code - waiting;
        let collecting_garbage = collecting.min(host);
        Parts {
            waiting,
            loading_code,
            collecting_garbage,
            host: host - collecting_garbage,
            gpu: self.gpu,
            queued: self.queued,
        }
    }

    /// Moves the start to the end of the step before this one. Waiting for that step is then no part of this one.
    pub fn start_at(&mut self, start: Time) {
        self.queued = self.queued.saturating_sub(start.nanos_since(self.start));
        self.start = start;
    }

    /// The step or range has ended on the host. Any time after that is the GPU's.
    pub fn end_on_host(&mut self, time: Time) {
        self.add_wait_for_host_function(time);
        self.may_await_host_function = false;
        self.end = self.end.max(time);
        self.last_call_end = self.last_call_end.max(time);
        self.is_exempt |= self.was_interrupted;
        self.has_ended = true;
    }
}

/// The latest launches come first, since the wait that showed the excess came soonest after them.
fn suspects_in(run: &Run) -> Suspects {
    let mut kernels = Vec::new();
    for &kernel in run.kernels.iter().rev() {
        if !kernels.contains(&kernel) {
            kernels.push(kernel);
        }
    }
    Suspects { kernels, has_graph: run.has_graph }
}

impl Workload {
    #[inline]
    fn add(&mut self, kernel: u32, blocks: u64) {
        self.launches += 1;
        self.blocks = self.blocks.saturating_add(blocks);
        self.kernels |= 1 << (kernel % u64::BITS);
    }
}
