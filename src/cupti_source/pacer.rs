//! Puts the governor's choices into effect at the entry of each launch, under `auto`.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use super::callbacks::Hooks;
use super::switch::{self, State};
use crate::event::{Call, NameId, Parent, StepId};
use crate::governor::{Choice, Chooser, Governor, Need, Offer, Plan};
use crate::guest::{Environment, os};
use crate::name_set::NameSet;

/// For tests of switching, which need more switches than any budget would allow.
const RESTLESS_VARIABLE: &str = "CUPTI_OTEL_INTERNAL_RESTLESS";

/// What is about to be launched.
pub enum Launching {
    Kernel(NameId),
    Replay { nodes: u32, need: Need },
    Transfer,
}

#[derive(Clone, Copy)]
pub struct Decision {
    /// Holds only if the records stay on for the whole call.
    pub weight: f32,
    pub is_chosen: bool,
    pub is_timed_whole: bool,
    /// `switch::unpin` is owed.
    pub is_pinned: bool,
}

impl Decision {
    pub const AS_IT_COMES: Self = Self { weight: 1.0, is_chosen: false, is_timed_whole: false, is_pinned: false };
}

struct Choosing {
    chooser: Chooser,
    /// The span and step of the latest launch.
    scope: ([u8; 8], StepId),
    /// The kernels that have been recorded.
    known: NameSet,
}

pub struct Pacer {
    choosing: Mutex<Choosing>,
    has_waited: AtomicBool,
    charged: AtomicU64,
    credit: AtomicI64,
    is_restless: bool,
}

impl Pacer {
    pub fn new(environment: &Environment) -> Self {
        let (known, chooser) = (NameSet::default(), Chooser::new(os::random()));
        let choosing = Mutex::new(Choosing { chooser, scope: Default::default(), known });
        let (has_waited, charged, credit) = Default::default();
        Self { choosing, has_waited, charged, credit, is_restless: environment.get(RESTLESS_VARIABLE).is_some() }
    }

    /// For the worker: tells the governor what only we know, and takes its plan.
    pub fn consult(&self, governor: &mut Governor) {
        let (switches, nanos) = switch::take_costs();
        governor.observe_switches(switches, nanos);
        governor.charge(self.charged.swap(0, Relaxed));
        let plan = Some(governor.plan()).filter(|_| !self.is_restless).unwrap_or(Plan::RESTLESS);
        self.credit.store(governor.credit(), Relaxed);
        // If we waited for it, a launching thread would have to wake us. The next plan comes soon enough.
        if let Some(mut choosing) = (0..100).find_map(|_| self.choosing.try_lock().ok()) {
            choosing.chooser.adopt(plan);
        }
    }

    /// Counts a cost that is not the records' against the budget. Fewer launches are recorded to make up for it.
    pub fn charge(&self, cost: Duration) {
        self.charged.fetch_add(cost.as_nanos() as u64, Relaxed);
    }

    /// Whether earlier costs have been made up for.
    pub fn is_within_budget(&self) -> bool {
        self.credit.load(Relaxed) > self.charged.load(Relaxed) as i64
    }

    /// The program has waited for the GPU, so its next launch probably starts a step.
    #[inline]
    pub fn note_wait(&self) {
        self.has_waited.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn decide(&self, hooks: &Hooks, launching: Launching, parent: Option<Parent>, step: StepId) -> Decision {
        let is_pinned = matches!(launching, Launching::Replay { need: Need::Always, .. });
        if is_pinned {
            switch::pin(hooks);
        }
        // While another thread chooses, this launch takes the records as they are.
        let Ok(mut choosing) = self.choosing.try_lock() else {
            let is_timed_whole = matches!(launching, Launching::Replay { .. });
            return Decision { weight: Call::SINGLED_OUT, is_chosen: false, is_timed_whole, is_pinned };
        };
        let scope = (parent.map_or([0; 8], |parent| parent.span_id), step);
        let has_waited = self.has_waited.load(Relaxed) && self.has_waited.swap(false, Relaxed);
        let starts_step = std::mem::replace(&mut choosing.scope, scope) != scope || has_waited;
        let request = parent.filter(Parent::is_sampled).map(|parent| {
            let id = u128::from_be_bytes(parent.trace_id);
            (id >> 64) as u64 ^ id as u64
        });
        let (nodes, need) = match launching {
            Launching::Kernel(name) if !choosing.known.contains(name) => (None, Need::IfAffordable),
            Launching::Kernel(_) | Launching::Transfer => (None, Need::None),
            Launching::Replay { nodes, need } => (Some(nodes), need),
        };
        let choice = choosing.chooser.choose(Offer { nodes, request, starts_step, need });
        if let (Launching::Kernel(name), Need::IfAffordable, Choice::Record(_)) = (launching, need, choice) {
            choosing.known.insert(name);
        }
        let is_timed_whole = nodes.is_some() && choosing.chooser.times_replay();
        drop(choosing);
        match choice {
            Choice::Record(_) | Choice::Protect if !State::now().is_on() => switch::steer(hooks, true),
            Choice::Skip if !State::now().is_off() => switch::steer(hooks, false),
            _ => {}
        }
        Decision { weight: choice.weight(), is_chosen: matches!(choice, Choice::Record(_)), is_timed_whole, is_pinned }
    }
}
