//! Says when CUPTI should be attached, in a program for which that alone costs more than the budget.
//!
//! Time here is the program's active time. Attaching and detaching stall the program and lose some memory, so bursts
//! are few: at growing intervals, and sooner when there is something new to time. All times are in nanoseconds.

use crate::model::event::{AttachmentChange, AttachmentState};

/// A burst records everything for this long.
const BURST: f64 = 40e6;
/// CUPTI stays for this long after a capture, since the graph's first launch usually follows.
const QUIET: f64 = 0.2e9;
/// Everything is recorded until CUPTI goes. If it has not gone after this long over the budget, sampling takes over for good.
const PATIENCE: f64 = 60e9;
/// Bursts may take this share of the budget.
const FOR_BURSTS: f64 = 0.25;

/// A time that doubles each time that it is used.
struct Backoff {
    nanos: f64,
}

impl Backoff {
    fn grow(&mut self) {
        self.nanos *= 2.0;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Attached,
    Burst,
    Detached,
}

pub struct BurstSchedule {
    budget: f64,
    pub phase: Phase,
    /// This is false once something keeps CUPTI attached for good.
    pub may_detach: bool,
    /// The active time since the last change.
    elapsed: f64,
    /// What CUPTI has cost since the latest burst began, with the stalls at both its ends.
    burst_cost: f64,
    /// CUPTI stays for at least this long after the last change.
    stay: f64,
    /// For how long CUPTI has been attached with no break, although recording everything does not fit the budget.
    over_budget: f64,
    regular: Backoff,
    on_demand: Backoff,
    /// This grows while CUPTI cannot go, or has to come back before its going has paid off.
    after_setback: Backoff,
    is_in_demand: bool,
    /// Tests of the cycle set this, since they need more bursts than any budget would allow.
    is_restless: bool,
}

impl BurstSchedule {
    const FIRST_SETBACK: f64 = 0.5e9;

    pub fn new(budget: f64, is_restless: bool) -> Self {
        Self {
            budget,
            phase: Phase::Attached,
            may_detach: true,
            elapsed: 0.0,
            burst_cost: 0.0,
            stay: 0.0,
            over_budget: 0.0,
            regular: Backoff { nanos: 10e9 },
            on_demand: Backoff { nanos: 1e9 },
            after_setback: Backoff { nanos: Self::FIRST_SETBACK },
            is_in_demand: false,
            is_restless,
        }
    }

    /// Takes in a stretch of active time, and what tracing cost in it.
    pub fn advance(&mut self, active: f64, cost: f64, is_too_dear: bool) {
        self.elapsed += active;
        self.over_budget = if is_too_dear && self.phase != Phase::Detached { self.over_budget + active } else { 0.0 };
        self.may_detach &= self.over_budget < PATIENCE;
        if self.phase == Phase::Burst {
            self.burst_cost += cost;
            if self.elapsed >= if self.is_restless { 1.0 } else { BURST } {
                self.phase = Phase::Attached;
            }
        }
    }

    pub fn note_capture(&mut self) {
        self.stay = self.stay.max(self.elapsed + QUIET);
    }

    /// Asks for a burst soon, for a kernel or graph that has not been timed, or after an outlier.
    pub fn demand(&mut self) {
        self.is_in_demand |= self.phase == Phase::Detached;
    }

    pub fn follow(&mut self, change: &AttachmentChange) {
        self.may_detach &= !change.state.is_final();
        match (self.phase, change.state) {
            (Phase::Detached, AttachmentState::Detached) => {}
            (_, AttachmentState::Detached) => (self.phase, self.elapsed) = (Phase::Detached, 0.0),
            (Phase::Detached, _) => self.begin_burst(),
            (_, AttachmentState::Busy) => self.set_back(),
            _ => {}
        }
        self.burst_cost += change.stall_nanos() as f64;
    }

    /// `is_too_dear` says that recording everything does not fit the budget.
    pub fn wants_cupti(&self, is_too_dear: bool) -> bool {
        match self.phase {
            _ if !self.may_detach => true,
            Phase::Burst => true,
            Phase::Attached if self.is_restless => self.elapsed == 0.0,
            Phase::Detached if self.is_restless => self.elapsed > 0.0,
            Phase::Attached => !is_too_dear || self.elapsed < self.stay,
            Phase::Detached => {
                let interval = if self.is_in_demand { self.on_demand.nanos } else { f64::MAX };
                self.is_paid_for() && self.elapsed >= interval.min(self.regular.nanos)
            }
        }
    }

    fn is_paid_for(&self) -> bool {
        self.elapsed * self.budget * FOR_BURSTS >= self.burst_cost
    }

    fn begin_burst(&mut self) {
        if self.elapsed >= self.regular.nanos {
            self.regular.grow();
        } else if self.wants_cupti(true) {
            self.on_demand.grow();
        }
        // The program has forced this burst, as by launching a graph with a conditional node. If it keeps doing so, staying is cheaper.
        if self.elapsed * self.budget < self.burst_cost {
            self.set_back();
        } else {
            (self.stay, self.after_setback.nanos) = (0.0, Self::FIRST_SETBACK);
        }
        (self.phase, self.elapsed, self.burst_cost, self.is_in_demand) = (Phase::Burst, 0.0, 0.0, false);
    }

    fn set_back(&mut self) {
        (self.stay, self.elapsed, self.burst_cost) = (self.after_setback.nanos, 0.0, 0.0);
        self.after_setback.grow();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::Time;

    const TICK: f64 = 10e6;

    /// Runs a program that is too dear to stay attached to, and gives its count of bursts and the share that they cost.
    fn run(seconds: u32, is_demanding: bool, forces_every: Option<u32>) -> (u32, f64) {
        let (mut schedule, mut bursts, mut cost) = (BurstSchedule::new(0.02, false), 0, 0.0);
        for tick in 0..seconds * 100 {
            let for_records = if schedule.phase == Phase::Burst { 0.3 * TICK } else { 0.0 };
            schedule.advance(TICK, for_records, true);
            cost += for_records;
            if is_demanding {
                schedule.demand();
            }
            let is_forced = forces_every.is_some_and(|ticks| tick % ticks == 0);
            let (state, stall) = match (schedule.phase == Phase::Detached, is_forced || schedule.wants_cupti(true)) {
                (true, true) => (AttachmentState::Attached, 10_000_000),
                (false, false) => (AttachmentState::Detached, 5_000_000),
                _ => continue,
            };
            bursts += u32::from(state == AttachmentState::Attached);
            cost += stall as f64;
            schedule.follow(&AttachmentChange { start: Time(0), end: Time(stall), state });
        }
        (bursts, cost / (f64::from(seconds) * 1e9))
    }

    #[test]
    fn a_steady_program_gets_ever_fewer_bursts() {
        assert_eq!([60, 86_400].map(|seconds| run(seconds, false, None).0), [2, 13]);
    }

    #[test]
    fn endless_demand_stays_within_the_bursts_share_of_the_budget() {
        let (bursts, cost) = run(120, true, None);
        assert!(bursts > run(120, false, None).0 && cost < 0.02 * FOR_BURSTS, "{bursts} bursts cost {cost}");
    }

    #[test]
    fn a_program_that_keeps_needing_cupti_soon_keeps_it() {
        assert_eq!(run(600, false, Some(20)).0, run(6000, false, Some(20)).0);
        assert!(run(600, false, Some(20)).0 <= 10);
    }
}
