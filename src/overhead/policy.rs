//! Says which launches to record. It runs on the program's threads, so it only adds and compares.
//!
//! Launches are cut into units of about equal cost, which end where a step does. Of each run of `one_in` units, one is
//! drawn at random to be a window, and stands for them all. That is regular enough to give detail every second, and
//! cannot fall into step with a periodic program. Sampled requests, and work that has never been seen, are extras:
//! they are recorded whichever unit they are in, and stand only for themselves.

use crate::model::event::Recorded;

/// A unit that meets no end of a step ends at a graph launch after this many times its cost, and anywhere after twice that.
const PATIENCE: u64 = 2;
const MAX_PATIENCE: u64 = 2 * PATIENCE;
const REQUESTS_REMEMBERED: usize = 1024;
/// Recording suspects has a credit of its own, since the repeat of a slow request may be many requests away. It holds
/// this many of the largest requests, and refills this many times more slowly than that of the other extras.
const SUSPECTS_FACTOR: u64 = 4;
/// A step with layers is recorded up to this many times the largest request. One that costs more may never end.
const LAYERS_FACTOR: u64 = 8;

/// This is what a pair of CUDA events costs a program that the GPU is waiting for.
const EVENTS_COST: u64 = 6000;

/// Costs are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// One unit in this many is a window, so 1 records everything.
    pub one_in: u32,
    pub unit_cost: u64,
    pub launch_cost: u64,
    pub node_cost: u64,
    /// The cost of switching the records off and on again.
    pub switch_cost: u64,
    /// Past this a request is left to the windows. It may be a span that lasts all day.
    pub largest_request: u64,
    /// All that has been granted for extras so far.
    pub extras_allowed: u64,
    /// Of the graph launches that are not recorded, one in this many is timed with CUDA events.
    pub time_one_graph_in: u32,
}

impl Plan {
    pub const EVERYTHING: Self = Self {
        one_in: 1,
        unit_cost: 0,
        launch_cost: 0,
        node_cost: 0,
        switch_cost: 0,
        largest_request: 0,
        extras_allowed: 0,
        time_one_graph_in: 1,
    };

    /// This plan switches at every few launches, whatever that costs.
    pub const RESTLESS: Self = Self { one_in: 2, unit_cost: 1, launch_cost: 1, node_cost: 1, ..Self::EVERYTHING };
}

/// A launch that is about to be made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    /// This is set for a graph launch.
    pub nodes: Option<u32>,
    /// This number tells sampled traces apart. It is `None` with no parent, or an unsampled one.
    pub request: Option<u64>,
    /// The program has waited for the GPU since its last launch, or is in another step or span.
    pub starts_step: bool,
    pub need: Need,
}

/// How much the estimates need a record of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Need {
    #[default]
    None,
    /// A graph whose last launch was chosen. An unrecorded one would overwrite that one's times.
    ToProtect,
    /// A kernel that has never been timed, or a graph that was changed.
    IfAffordable,
    /// A kernel or graph that may have made a recent request slow.
    Suspect,
    /// Any launch of a training step that is recorded with its layers.
    ForLayers,
    /// A graph whose nodes are unknown, and could not be counted.
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// Record the launch, which then stands for this many.
    Record(Recorded),
    /// Record the launch, though its own times may be lost.
    Protect,
    /// The launch is not wanted, but is not worth a switch yet.
    Either,
    Skip,
}

impl Choice {
    /// What the launch stands for, if it does get its records.
    #[inline]
    pub fn recorded(self) -> Recorded {
        if let Self::Record(recorded) = self { recorded } else { Recorded::OnDemand }
    }
}

#[derive(Clone, Copy, Default)]
struct Request {
    trace: u64,
    /// What more the request may cost.
    allowed: u64,
}

pub struct SamplingPolicy {
    plan: Plan,
    random: fastrand::Rng,
    /// The length of the present run of units, this unit's place in it, and the window's.
    run: u32,
    unit: u32,
    window: u32,
    unit_cost: u64,
    extras_credit: i64,
    suspects_credit: u64,
    /// What has been spent on records for the latest step with layers.
    layers_cost: u64,
    /// How much more to record before switching off, in case the extra goes on.
    lingering: u64,
    requests: Box<[Request]>,
}

impl SamplingPolicy {
    pub fn new(seed: u64) -> Self {
        Self {
            plan: Plan::EVERYTHING,
            random: fastrand::Rng::with_seed(seed),
            run: 1,
            unit: 0,
            window: 0,
            unit_cost: 0,
            extras_credit: i64::MAX,
            suspects_credit: u64::MAX,
            layers_cost: 0,
            lingering: 0,
            requests: vec![Request::default(); REQUESTS_REMEMBERED].into(),
        }
    }

    pub fn adopt(&mut self, plan: Plan) {
        let granted = plan.extras_allowed.saturating_sub(self.plan.extras_allowed);
        if plan.largest_request > 0 {
            self.extras_credit = self.extras_credit.saturating_add_unsigned(granted).min(plan.largest_request as i64);
            let credit = self.suspects_credit.saturating_add(granted / SUSPECTS_FACTOR);
            self.suspects_credit = credit.min(plan.largest_request * SUSPECTS_FACTOR);
        }
        self.plan = plan;
        // A run is not seen out when the workload has changed. That does not depend on where its window is.
        if plan.one_in / 2 >= self.run || self.run / 2 >= plan.one_in {
            self.start_run();
        }
    }

    #[inline(always)]
    pub fn choose(&mut self, offer: Offer) -> Choice {
        if self.run == 1 {
            return Choice::Record(Recorded::Always);
        }
        let cost = offer.nodes.map_or(self.plan.launch_cost, |nodes| self.plan.node_cost * u64::from(nodes.max(1)));
        self.enter_unit(offer, cost);
        let is_needed = offer.need == Need::Always || (offer.need == Need::IfAffordable && self.extras_credit > 0);
        let is_window = self.unit == self.window;
        let switch = if self.lingering == 0 && !is_window { self.plan.switch_cost } else { 0 };
        if offer.need == Need::Suspect && self.can_afford_suspects() {
            self.suspects_credit = self.suspects_credit.saturating_sub(cost + switch);
            self.lingering = self.plan.switch_cost.max(1);
            Choice::Record(Recorded::OnDemand)
        } else if offer.request.is_some_and(|trace| self.follows_request(trace, cost)) || is_needed {
            self.extras_credit = self.extras_credit.saturating_sub_unsigned(cost + switch);
            self.lingering = self.plan.switch_cost.max(1);
            Choice::Record(Recorded::OnDemand)
        } else if is_window {
            Choice::Record(Recorded::InWindow { one_in: self.run.try_into().unwrap_or(u16::MAX) })
        } else if offer.need == Need::ForLayers && self.layers_cost < self.plan.largest_request * LAYERS_FACTOR {
            self.layers_cost += cost + switch;
            self.lingering = self.plan.switch_cost.max(1);
            Choice::Record(Recorded::OnDemand)
        } else if offer.need == Need::ToProtect {
            self.lingering = self.plan.switch_cost;
            Choice::Protect
        } else if self.lingering > cost {
            self.lingering -= cost;
            self.extras_credit = self.extras_credit.saturating_sub_unsigned(cost);
            Choice::Either
        } else {
            self.lingering = 0;
            Choice::Skip
        }
    }

    /// Whether a launch with this need is to be timed by CUDA events in place of a record. If so, they are paid for.
    pub fn pays_for_events(&mut self, need: Need) -> bool {
        match need {
            Need::Suspect if self.can_afford_suspects() => {
                self.suspects_credit = self.suspects_credit.saturating_sub(EVENTS_COST);
            }
            Need::IfAffordable if self.extras_credit > 0 => self.extras_credit -= EVENTS_COST as i64,
            _ => return false,
        }
        true
    }

    /// Whether over half of the credit for extras is left.
    pub fn has_ample_credit(&self) -> bool {
        self.extras_credit > (self.plan.largest_request / 2) as i64
    }

    pub fn take_layers_cost(&mut self) -> u64 {
        std::mem::take(&mut self.layers_cost)
    }

    pub fn can_afford_suspects(&self) -> bool {
        self.suspects_credit > self.plan.switch_cost
    }

    /// Says, after a `Skip`, how many more launches would be skipped, if they started no step and nothing needed them.
    pub fn skips_ahead(&self) -> u64 {
        let room = self.plan.unit_cost.saturating_mul(MAX_PATIENCE).saturating_sub(self.unit_cost);
        room.div_ceil(self.plan.launch_cost.max(1))
    }

    /// Does the same as offering that many of those launches. It must come before the next offer or plan.
    pub fn skipped(&mut self, launches: u64) {
        self.unit_cost += launches * self.plan.launch_cost;
    }

    /// Whether to time a graph launch that is not recorded.
    pub fn times_graph_launch(&mut self) -> bool {
        self.random.u32(..self.plan.time_one_graph_in.max(1)) == 0
    }

    #[inline(always)]
    fn enter_unit(&mut self, offer: Offer, cost: u64) {
        let patience = match offer {
            Offer { starts_step: true, .. } => 1,
            Offer { nodes: Some(_), .. } => PATIENCE,
            _ => MAX_PATIENCE,
        };
        if self.unit_cost >= self.plan.unit_cost.saturating_mul(patience) {
            (self.unit, self.unit_cost) = (self.unit + 1, 0);
            if self.unit == self.run {
                self.start_run();
            }
        }
        self.unit_cost += cost;
    }

    #[cold]
    fn start_run(&mut self) {
        (self.run, self.unit, self.unit_cost) = (self.plan.one_in.max(1), 0, 0);
        self.window = self.random.u32(..self.run);
    }

    /// A request is taken or left at its first launch.
    #[inline]
    fn follows_request(&mut self, trace: u64, cost: u64) -> bool {
        let place = (trace % REQUESTS_REMEMBERED as u64) as usize;
        if self.requests[place].trace != trace {
            self.requests[place] = self.admit(trace);
        }
        let request = &mut self.requests[place];
        request.allowed = request.allowed.saturating_sub(cost);
        request.allowed > 0
    }

    #[cold]
    fn admit(&mut self, trace: u64) -> Request {
        // The bar is random, or every other request of an alternating load could be the one that is taken.
        let is_taken = self.extras_credit > self.random.u64(..=self.plan.largest_request / 16) as i64;
        Request { trace, allowed: if is_taken { self.plan.largest_request } else { 0 } }
    }
}
