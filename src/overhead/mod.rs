//! Holds the cost of `auto` under the overhead budget, by recording only some launches. It has no clock, thread or I/O.
//!
//! The [`OverheadController`] reads the events on the worker, estimates from the `cost_model` what they cost, and makes a
//! [`Plan`]. The [`SamplingPolicy`] follows that plan and says which launches to record. The program's threads reach it
//! through the [`LaunchSampler`]. Where CUPTI may be detached, `bursts` says when, and the budget is the whole cost.

mod activity;
mod bursts;
mod cost_model;
mod launch_sampler;
mod layers;
mod policy;

use foldhash::HashMap;

use self::activity::Activity;
use self::bursts::BurstSchedule;
pub use self::bursts::Phase;
use self::cost_model::CostModel;
pub use self::launch_sampler::{Decision, LaunchSampler, Launching, Scope, SwitchCosts};
pub use self::policy::{Choice, Need, Offer, Plan, SamplingPolicy};
use crate::model::event::{AttachmentChange, Call, CallKind, Event, Overhead, Recorded, Training, TrainingChange};

/// What a program may cost before the budget applies, so that a short one is measured whole.
const STARTING_CREDIT: f64 = 50e6;
/// Unspent budget is kept for this much active time, and overspending is made up for over as long.
const CREDIT_NANOS: f64 = 1e9;
/// Rates are averaged over this much active time.
const MEMORY_NANOS: f64 = 0.3e9;
/// A window comes about this often.
const WINDOW_INTERVAL_NANOS: f64 = 0.25e9;
/// These five are shares of the budget. Costs are estimates, so sampling aims below it.
const AIM: f64 = 0.7;
const MIN_FOR_RECORDS: f64 = 0.2;
const MIN_FOR_WINDOWS: f64 = 0.1;
const MAX_FOR_EVENTS: f64 = 0.45;
const FULL_TRACING_RESUMES: f64 = 0.9;
/// While CUPTI is detached, CUDA events around graph launches may take this share.
const FOR_EVENTS_WHILE_DETACHED: f64 = 0.25;
/// The share of what there is for records that sampled requests may take from the windows.
const FOR_REQUESTS: f64 = 0.75;
/// Once counting alone is over the budget, windows are cut back to this many whole steps. They fall at random, so with
/// fewer than two some seconds would have none.
const STEPS_A_SECOND: f64 = 2.5;
/// A probe is one `cuEventRecord`, with our callbacks around it.
const PROBE_NANOS: f64 = 3000.0;
const MAX_GRAPHS: usize = 1 << 16;

/// Time and costs, all in nanoseconds.
#[derive(Clone, Copy, Default)]
struct Costs {
    active: f64,
    attachment: f64,
    /// The cost of our callbacks, which no choice can spare.
    callbacks: f64,
    /// What the two above would be with CUPTI attached.
    if_attached: f64,
    /// What it would cost to record everything, and to put CUDA events around every graph launch.
    all_records: f64,
    all_events: f64,
    /// The sum of the squares of each step's `all_records`.
    squared_steps: f64,
    /// What was in fact spent on records, switches and events.
    spent: f64,
    /// The part of `spent` that fell outside windows.
    extras: f64,
}

pub struct OverheadController {
    budget: f64,
    cost_model: CostModel,
    activity: Activity,
    /// The count of nodes of each graph, by its number.
    nodes: HashMap<u32, u32>,
    /// The costs since the last plan.
    fresh: Costs,
    /// The costs of the recent past, in which older ones fade.
    recent: Costs,
    /// What it would have cost to record everything since the program last waited for the GPU.
    this_step: f64,
    unreported: Overhead,
    /// The nanoseconds of the budget that are unspent. Below zero it is overspent.
    credit: f64,
    plan: Plan,
    /// This is `None` unless the source has said whether CUPTI is attached.
    bursts: Option<BurstSchedule>,
    changes_heard: u64,
    has_restless_bursts: bool,
    /// The program's steps are started from Python, which costs far more than from native code.
    has_python: bool,
}

impl OverheadController {
    pub fn new(budget: f64) -> Self {
        Self {
            budget,
            cost_model: CostModel::default(),
            activity: Activity::default(),
            nodes: HashMap::default(),
            fresh: Costs::default(),
            recent: Costs::default(),
            this_step: 0.0,
            unreported: Overhead::default(),
            credit: STARTING_CREDIT,
            plan: Plan::EVERYTHING,
            bursts: None,
            changes_heard: 0,
            has_restless_bursts: false,
            has_python: false,
        }
    }

    #[inline]
    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Call(call) => self.observe_call(call),
            Event::Op(op) => self.fresh.spent += self.cost_model.learn_from_op(op),
            Event::Graph(graph) => {
                if self.nodes.len() >= MAX_GRAPHS {
                    self.nodes.clear();
                }
                self.nodes.remove(&graph.replaces);
                self.nodes.insert(graph.number, graph.nodes);
            }
            Event::GraphDestroyed { number } => _ = self.nodes.remove(number),
            Event::Attachment(change) => self.observe_attachment(change),
            Event::StepStart(_) if self.has_python => self.observe_python_step(false),
            Event::Training(Training { change: TrainingChange::StepEnd, .. }) if self.has_python => {
                self.observe_python_step(true)
            }
            _ => {}
        }
    }

    fn observe_python_step(&mut self, is_training: bool) {
        let price = self.cost_model.python_step(is_training);
        self.fresh.callbacks += price;
        self.fresh.if_attached += price;
    }

    #[cold]
    fn observe_attachment(&mut self, change: &AttachmentChange) {
        // What has been spent so far belongs to the phase that ends here.
        let fresh = std::mem::take(&mut self.fresh);
        self.account(fresh);
        self.bursts.get_or_insert_with(|| BurstSchedule::new(self.budget, self.has_restless_bursts)).follow(change);
        self.cost_model.is_detached = self.phase() == Phase::Detached;
        self.credit -= change.stall_nanos() as f64;
        self.unreported.tracing += change.stall_nanos();
        self.changes_heard += 1;
    }

    pub fn changes_heard(&self) -> u64 {
        self.changes_heard
    }

    pub fn wants_cupti(&self) -> bool {
        self.bursts.as_ref().is_none_or(|bursts| bursts.wants_cupti(self.plan.one_in > 1))
    }

    fn may_detach(&self) -> bool {
        self.bursts.as_ref().is_some_and(|bursts| bursts.may_detach)
    }

    #[inline]
    fn phase(&self) -> Phase {
        self.bursts.as_ref().map_or(Phase::Attached, |bursts| bursts.phase)
    }

    /// The cost that no choice of launches can spare. CUPTI's own counts only if it could be spared by detaching.
    fn unavoidable(&self, costs: &Costs) -> f64 {
        if self.may_detach() { costs.if_attached } else { costs.callbacks }
    }

    #[inline]
    fn observe_call(&mut self, call: &Call) {
        let nodes = call.launched.graph().map(|number| self.nodes.get(&number).map_or(1, |&it| it.max(1)));
        let price = self.cost_model.of(nodes);
        let device_nanos = if call.ran_work() { price.device_nanos } else { 0.0 };
        self.fresh.active += self.activity.add(call, device_nanos as u64) as f64;
        let (is_detached, probe) = (self.phase() == Phase::Detached, if call.is_probed { PROBE_NANOS } else { 0.0 });
        self.fresh.callbacks += probe + if is_detached { self.cost_model.hooks(call.kind) } else { price.callbacks };
        self.fresh.if_attached += probe + price.callbacks;
        if call.kind == CallKind::Synchronize {
            self.fresh.squared_steps += std::mem::take(&mut self.this_step).powi(2);
        }
        if !call.ran_work() {
            if let Some(bursts) = self.bursts.as_mut().filter(|_| call.captured) {
                bursts.note_capture();
            }
            return;
        }
        self.cost_model.learn_from_call(call, nodes);
        if !is_detached {
            self.fresh.attachment += price.attachment;
        }
        self.fresh.if_attached += price.attachment;
        self.fresh.all_records += price.records;
        self.this_step += price.records;
        self.fresh.all_events += price.events;
        if is_detached {
            return;
        }
        if call.recorded.is_whole() {
            self.fresh.spent += price.records;
        }
        if call.recorded == Recorded::OnDemand && self.plan.one_in > 1 {
            self.fresh.extras += price.records;
        }
    }

    /// Takes in switches of the records, and the time that the program's threads were held for them.
    pub fn observe_switches(&mut self, switches: u64, nanos: u64) {
        self.cost_model.learn_from_switches(switches, nanos);
        self.unreported.switches += switches;
        self.fresh.spent += nanos as f64;
    }

    /// Takes in a cost that is not the records', such as PC sampling's.
    pub fn charge(&mut self, nanos: u64) {
        self.fresh.spent += nanos as f64;
        self.fresh.extras += nanos as f64;
    }

    /// Takes the estimated costs since this was last asked.
    pub fn report(&mut self) -> Overhead {
        std::mem::take(&mut self.unreported)
    }

    pub fn plan(&mut self) -> Plan {
        let plan = self.plan_while_attached();
        let for_events = self.budget * FOR_EVENTS_WHILE_DETACHED * self.recent.active.max(1.0);
        // CUPTI cannot be detached once its records have been switched off, so it is all of them or none.
        match self.may_detach() {
            true => Plan { one_in: 1, time_one_graph_in: one_in(self.recent.all_events, for_events), ..plan },
            false => plan,
        }
    }

    fn plan_while_attached(&mut self) -> Plan {
        let fresh = std::mem::take(&mut self.fresh);
        self.account(fresh);
        self.cost_model.revise(self.plan.one_in > 1);
        let Costs { active, all_records, all_events, extras, .. } = self.recent;
        let callbacks = self.unavoidable(&self.recent);
        if active <= 0.0 {
            return self.plan;
        }
        let (budget, capacity) = (self.budget, self.budget * CREDIT_NANOS);
        let everything = (callbacks + all_records) / active;
        let fits = match self.plan.one_in {
            1 => everything <= budget || self.credit > 0.0,
            _ => everything <= budget * FULL_TRACING_RESUMES,
        };
        let time_one_graph_in = one_in(all_events / active, budget * MAX_FOR_EVENTS);
        let fixed = (callbacks + all_events / f64::from(time_one_graph_in)) / active;
        let thrift = (1.0 + self.credit / capacity).clamp(0.1, 1.0);
        let for_records = (budget * AIM - fixed).max(budget * MIN_FOR_RECORDS) * thrift;
        let mut for_windows = for_records - (extras / active).min(for_records * FOR_REQUESTS);
        let (switches, unit, step) = (self.cost_model.switches(), self.cost_model.of(None).records, self.usual_step());
        let for_steps = (STEPS_A_SECOND * (step + switches) / 1e9).max(budget * MIN_FOR_WINDOWS);
        let is_cut_back = fixed > budget && for_steps < for_windows;
        if is_cut_back {
            for_windows = for_steps;
        }
        let window = for_windows * WINDOW_INTERVAL_NANOS;
        // A window must be long enough to be worth its two switches.
        let unit_cost = (window - switches).max(switches).max(unit);
        let between_switches = if is_cut_back { unit_cost.max(step) } else { unit_cost };
        self.plan = Plan {
            one_in: match fits {
                true => 1,
                false => one_in(all_records / active * (1.0 + switches / between_switches), for_windows).max(2),
            },
            unit_cost: unit_cost as u64,
            launch_cost: unit as u64,
            node_cost: self.cost_model.of(Some(1)).records as u64,
            switch_cost: switches as u64,
            largest_request: (2.0 * capacity) as u64,
            extras_allowed: self.plan.extras_allowed + (for_records * FOR_REQUESTS * fresh.active) as u64,
            time_one_graph_in,
        };
        self.plan
    }

    /// What it costs to record a step. Each weighs by its size, or a few short ones would hide the long.
    fn usual_step(&self) -> f64 {
        (self.recent.squared_steps / self.recent.all_records.max(1.0)).max(self.this_step)
    }

    fn account(&mut self, fresh: Costs) {
        let kept = (-fresh.active / MEMORY_NANOS).exp();
        let fade = |old: f64, new: f64| old * kept + new;
        let old = self.recent;
        self.recent = Costs {
            active: fade(old.active, fresh.active),
            callbacks: fade(old.callbacks, fresh.callbacks),
            if_attached: fade(old.if_attached, fresh.if_attached),
            all_records: fade(old.all_records, fresh.all_records),
            all_events: fade(old.all_events, fresh.all_events),
            squared_steps: fade(old.squared_steps, fresh.squared_steps),
            extras: fade(old.extras, fresh.extras),
            ..fresh
        };
        let (earned, capacity) = (self.budget * fresh.active, self.budget * CREDIT_NANOS);
        // Callbacks that alone exceed the budget would otherwise leave nothing for records, for good.
        let most_for_callbacks = if self.plan.one_in > 1 { earned * (AIM - MIN_FOR_RECORDS) } else { f64::MAX };
        let balance = self.credit + earned - fresh.spent - self.unavoidable(&fresh).min(most_for_callbacks);
        self.credit = balance.clamp(-2.0 * capacity, self.credit.max(capacity));
        if let Some(bursts) = &mut self.bursts {
            bursts.advance(fresh.active, fresh.spent + fresh.if_attached, self.plan.one_in > 1);
        }
        self.unreported.active += fresh.active as u64;
        self.unreported.attachment += fresh.attachment as u64;
        self.unreported.tracing += (fresh.spent + fresh.callbacks) as u64;
    }
}

fn one_in(wanted: f64, allowed: f64) -> u32 {
    ((wanted / allowed).ceil() as u32).max(1)
}
