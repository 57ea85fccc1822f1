//! Finds what costs the program time, from its launches in the order in which it made them. `docs/findings.md` has the
//! rules as users read them.
//!
//! A new finding takes a `Kind`, with its words, in `model::summary::findings`, and a detector in this folder that
//! `Findings::observe` or `DeviceWatch` shows each launch. The detector gives each `Occurrence` to `Tallies::add`, which
//! takes it to the trace, the counter and the summary. `phases` keeps start-up and teardown out of all three, and
//! `request` the waits for requests. `whereabouts` finds each occurrence's line of Python, and `shares` divides a tally
//! among its lines.
//!
//! By default a new kind counts as idle time, gives one finding for each line of Python, and is raised once its
//! occurrences add up. To change that, see `Kind::is_idle_time`, `whereabouts::is_divided`, and
//! `is_raised_singly` and `repeats` in `tallies`.

mod allocations;
mod coverage;
mod device;
mod elapsed;
mod events;
mod growth;
mod host;
mod library;
mod loads;
mod phases;
mod request;
mod shares;
mod stacks;
mod stretch;
mod sums;
mod tallies;
mod training;
mod trend;
mod whereabouts;

use std::rc::Rc;

use self::allocations::Allocations;
use self::coverage::Coverage;
use self::device::DeviceWatch;
pub use self::events::Raised;
use self::growth::Growth;
use self::host::Host;
use self::loads::Loads;
use self::phases::Turn;
use self::tallies::Tallies;
use self::whereabouts::Grid;
use super::directory::Directory;
use super::hidden::{Interval, queues_hidden_work};
use super::item::{Launch, Range};
use super::lines::Lines;
use super::profiles::Profiles;
use crate::model::event::{Call, CallKind, DeviceId, NameId, SamplerState, Sampling, Sighting, SourceState, Time};
use crate::model::summary::findings::{DeviceTime, Finding, Kind};
use crate::settings::Thresholds;

pub struct Findings {
    /// The devices are indexed by ordinal.
    devices: Vec<DeviceWatch>,
    allocations: Allocations,
    loads: Loads,
    /// There is none if findings are off.
    growth: Option<Growth>,
    shared: Shared,
}

/// The findings ask the source for these, to learn lines that they lack.
pub struct Wishes {
    /// The next launches of these should have their stacks read.
    pub launches: Vec<Grid>,
    /// The framework should search for the line that makes memory grow.
    pub growth_search: bool,
}

/// Every detector uses these.
struct Shared {
    limits: Limits,
    coverage: Coverage,
    host: Host,
    tallies: Tallies,
    /// The latest launch showed that the device was doing hidden work in these intervals.
    revealed: Vec<Interval>,
}

/// These are the settings' thresholds, with times in nanoseconds.
#[derive(Clone, Copy)]
struct Limits {
    long_kernel: u64,
    long_gap: u64,
    small_copy: u64,
    small_grid: f64,
}

impl Findings {
    pub fn new(thresholds: &Thresholds, start: Time) -> Self {
        let limits = Limits {
            long_kernel: thresholds.long_kernel.as_nanos() as u64,
            long_gap: thresholds.long_gap.as_nanos() as u64,
            small_copy: thresholds.small_copy as u64,
            small_grid: thresholds.small_grid,
        };
        let shared = Shared {
            limits,
            coverage: Coverage::new(start),
            host: Host::new(limits.long_gap),
            tallies: Tallies::new(thresholds, start),
            revealed: Vec::new(),
        };
        let growth = thresholds.enabled.then(Growth::default);
        Self { devices: Vec::new(), allocations: Allocations::default(), loads: Loads::default(), growth, shared }
    }

    /// Takes each call as it enters the correlator.
    #[inline]
    pub fn expect(&mut self, call: &Call) {
        self.shared.coverage.expect(call);
        self.shared.tallies.whereabouts.expect(call);
    }

    pub fn add_sighting(&mut self, sighting: Sighting) {
        self.shared.tallies.whereabouts.lines.add(sighting);
    }

    pub fn lines(&self) -> &Lines {
        &self.shared.tallies.whereabouts.lines
    }

    pub fn take_wishes(&mut self) -> Wishes {
        Wishes {
            launches: std::mem::take(&mut self.shared.tallies.whereabouts.requests),
            growth_search: self.growth.as_mut().is_some_and(|growth| std::mem::take(&mut growth.wants_search)),
        }
    }

    /// Takes a time for which we ourselves held the program up, which is no finding.
    pub fn add_own_delay(&mut self, times: Interval) {
        self.shared.host.add_own_delay(times);
    }

    /// Takes each launch as it leaves the correlator.
    #[inline]
    pub fn observe(&mut self, launch: &Launch, directory: &mut Directory) {
        let Self { devices, allocations, loads, shared, .. } = self;
        shared.tallies.latest.clear();
        shared.revealed.clear();
        shared.tallies.phases.is_at_work = false;
        let id = launch.ops.first().map(|op| op.site.device).or(launch.call.as_ref().map(|call| call.device));
        let id = id.unwrap_or_default();
        let device = watch(devices, id);
        if let Some(call) = &launch.call {
            shared.coverage.arrive(call);
            loads.observe(call, launch, device, shared);
            match call.kind {
                _ if call.error.is_some() || call.captured => {}
                CallKind::Synchronize => device.synchronize(call, &launch.scope, shared, directory),
                _ if queues_hidden_work(call) => device.hidden_work.queue(call),
                CallKind::Allocate | CallKind::Free if allocations::is_pooled(call, directory) => {}
                CallKind::Allocate => allocations.allocate(call, device, shared),
                CallKind::Free => allocations.free(call, &launch.scope, device),
                _ => {}
            }
            shared.host.add_call(call, &launch.scope);
        }
        if !launch.ops.is_empty() || launch.unrecorded().is_some() {
            self.launch(id, launch, directory);
        }
        // A graph can span devices.
        for op in launch.ops.iter().filter(|op| op.is_timed()) {
            watch(&mut self.devices, op.site.device).run(op, launch, &mut self.shared, directory);
        }
    }

    /// Takes a launch that ran work, before its operations.
    #[inline]
    fn launch(&mut self, id: DeviceId, launch: &Launch, directory: &Directory) {
        let Self { devices, shared, .. } = self;
        shared.tallies.whereabouts.follow(launch, directory);
        let request = watch(devices, id).requests.number(&launch.scope);
        let turn = shared.tallies.phases.follow(launch, request);
        if turn == Turn::MayBeginTeardown {
            devices.iter_mut().for_each(DeviceWatch::begin_teardown);
        }
        watch(devices, id).launch(launch, shared, directory);
        if turn == Turn::EndsStartUp {
            self.end_start_up();
        }
    }

    #[cold]
    fn end_start_up(&mut self) {
        self.devices.iter_mut().for_each(DeviceWatch::end_start_up);
        self.shared.tallies.end_start_up();
    }

    /// Takes the end of the program, after its last launch. What was held back as possible start-up is now decided.
    pub fn finish(&mut self) {
        self.shared.tallies.phases.has_ended = true;
    }

    /// Gives the intervals of hidden work that the latest launch revealed.
    #[inline]
    pub fn revealed(&self) -> &[Interval] {
        &self.shared.revealed
    }

    /// Takes each range's start as it happens, which is before the launches of that time leave the correlator.
    pub fn start_range(&mut self, name: &str, time: Time) {
        self.shared.tallies.phases.start_range(name, time);
    }

    /// Whether a launch at this time is in the range that the program has named its warm-up, under whatever span.
    #[inline]
    pub fn is_in_warm_up(&self, time: Time) -> bool {
        self.shared.tallies.phases.is_marked(time)
    }

    /// Takes each range's end as it enters the correlator.
    pub fn expect_range(&mut self, range: &Rc<Range>, time: Time) {
        self.shared.host.add_range(range, time);
    }

    pub fn end_range(&mut self, range: &Range, time: Time) {
        self.shared.host.accounted_until = self.shared.host.accounted_until.max(time);
        if phases::is_warm_up(range) && self.shared.tallies.phases.was_cold_at(range.start) {
            self.shared.tallies.update();
            self.end_start_up();
            self.shared.tallies.phases.end_warm_up(time);
        }
    }

    pub fn set_state(&mut self, state: SourceState, time: Time) {
        if self.shared.coverage.set_state(state, time) {
            self.shared.tallies.phases.end_warm_up(time);
        }
    }

    /// We held the program's calls between these times, so whatever the GPU did then is not the program's doing.
    pub fn add_stall(&mut self, start: Time, end: Time) {
        self.shared.coverage.add_stall(start, end);
    }

    pub fn follow_sampling(&mut self, event: &Sampling, now: Time) {
        if matches!(event, Sampling::State(SamplerState::Sampling | SamplerState::Armed)) {
            self.loads.follow_sampling(now);
        }
    }

    /// Calls or records were dropped about now.
    pub fn add_loss(&mut self, now: Time) {
        self.shared.coverage.add_loss(now);
    }

    pub fn set_holes(&mut self, holes: impl Iterator<Item = (Time, Time)>) {
        self.shared.coverage.set_holes(holes);
    }

    /// Counts the occurrences that are certain so far, of every kind. It gives nothing if findings are off.
    pub fn counts(&self) -> impl Iterator<Item = (Kind, u64)> {
        let growth = self.growth.as_ref().map_or(0, |growth| growth.count(self.shared.tallies.phases.has_ended));
        self.shared
            .tallies
            .counts()
            .map(move |(kind, count)| (kind, if kind == Kind::MemoryGrowth { growth } else { count }))
    }

    /// Lists the findings, the costliest first.
    pub fn list(&self, most: usize, profiles: &Profiles, directory: &Directory) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.growth.as_ref().and_then(|growth| growth.finding(directory)));
        findings.extend(self.shared.tallies.list(most, directory));
        for Finding { worst, stack, .. } in findings.iter_mut().filter(|it| it.worst.kernel != NameId::UNKNOWN) {
            *stack = stacks::shared_frames(profiles.callers_of(worst.kernel), worst.thread, directory);
        }
        findings
    }

    /// Whether there are findings that no group has taken yet.
    #[inline]
    pub fn has_raised(&self) -> bool {
        !self.shared.tallies.latest.is_empty()
    }

    /// Gives each device's running total of the time in which work ran that CUPTI cannot record. It never goes down.
    pub fn hidden_nanos(&mut self) -> Vec<(DeviceId, u64)> {
        self.devices.iter_mut().filter_map(|device| Some((device.id, device.hidden_nanos()?))).collect()
    }

    pub fn time(&mut self) -> Vec<DeviceTime> {
        let phases = &self.shared.tallies.phases;
        self.devices.iter_mut().filter_map(|device| device.time(phases)).collect()
    }
}

#[inline]
fn watch(devices: &mut Vec<DeviceWatch>, id: DeviceId) -> &mut DeviceWatch {
    while devices.len() <= usize::from(id.0) {
        devices.push(DeviceWatch::new(DeviceId(devices.len() as u8)));
    }
    &mut devices[usize::from(id.0)]
}
