//! Lets many launching threads share one [`SamplingPolicy`], with no thread ever waiting for another.
//!
//! The policy is behind a lock that is only tried. After a launch that it skips, it also says how many more it would skip,
//! and those take one atomic subtraction each.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use super::layers::{LayerSchedule, MIN_EARLY_STEPS};
use super::{Choice, Need, Offer, OverheadController, Phase, Plan, SamplingPolicy};
use crate::host::sync::lock;
use crate::host::{Environment, os};
use crate::model::event::{NameId, Parent, Recorded, StepId, Time};
use crate::model::name_set::NameSet;
use crate::model::summary::outliers::Suspects;

/// Tests of switching set this variable, since they need more switches than any budget would allow. With the value
/// `bursts`, it is CUPTI itself that comes and goes all the time.
const RESTLESS_VARIABLE: &str = "CUPTI_OTEL_INTERNAL_RESTLESS";
/// The program says what its hooks cost, and a wrong figure must not overflow the budget's sums.
const MAX_HOOK_COST: Duration = Duration::from_secs(1);
/// A burst that is for a training step's layers waits this long for the step.
const LAYERS_TIMEOUT: Duration = Duration::from_secs(1);

/// What is about to be launched.
#[derive(Clone, Copy)]
pub enum Launching {
    Kernel(NameId),
    Graph { nodes: u32, need: Need },
    Transfer,
}

#[derive(Clone, Copy)]
pub struct Decision {
    pub choice: Choice,
    /// If the launch is not recorded, it is to be timed with a pair of CUDA events.
    pub is_timed_whole: bool,
    /// The latest launch on any thread was in another span or step.
    pub changes_scope: bool,
}

impl Decision {
    pub const RECORD_ALL: Self = Self { choice: Choice::Record(Recorded::Always), ..Self::SKIP };
    pub const SKIP: Self = Self { choice: Choice::Skip, is_timed_whole: false, changes_scope: false };
}

/// The switches of activity records that launching threads have made, and the time that those took.
#[derive(Clone, Copy, Default)]
pub struct SwitchCosts {
    pub switches: u64,
    pub nanos: u64,
}

struct Choosing {
    policy: SamplingPolicy,
    layers: LayerSchedule,
    /// What `skips_left` began at.
    skips_granted: i64,
    is_detached: bool,
    /// This many training steps were to have layers while CUPTI was detached, so the first in the next burst get them.
    put_off_layers: u64,
}

/// The fields are in this order so that those which a skipped launch reads lie together.
#[repr(C, align(64))]
pub struct LaunchSampler {
    /// The policy has said that it would skip this many launches, so it need not be asked. The count can go below 0.
    skips_left: AtomicI64,
    /// The [`Scope`] of the latest launch on any thread. Only the holder of `choosing` writes it.
    scope: AtomicU64,
    has_waited: AtomicBool,
    /// The kernels of which a launch has been recorded.
    recorded_kernels: NameSet,
    /// One of these kernels, or a graph, made a request slow while it had no records.
    suspects: NameSet,
    suspects_graphs: AtomicBool,
    has_suspects: AtomicBool,
    /// A training step is being recorded with its layers.
    has_layers: AtomicBool,
    choosing: Mutex<Choosing>,
    /// The nanoseconds of costs that the controller has not been told yet.
    charged: AtomicU64,
    /// A launch has wanted activity records while CUPTI was detached.
    wants_burst: AtomicBool,
    /// A burst waits until this time for a training step to start.
    layers_awaited_until: AtomicI64,
    /// CUPTI will never be attached, so CUDA events are the only source of kernel times.
    has_only_events: AtomicBool,
    /// Those events have timed a kernel, which is now left alone until `time_kernels_again`.
    has_resting_kernels: AtomicBool,
    is_restless: bool,
    has_restless_bursts: bool,
}

impl LaunchSampler {
    pub fn new(budget: f64, environment: &Environment) -> Self {
        let (policy, layers) = (SamplingPolicy::new(os::random()), LayerSchedule::new(budget, os::random()));
        Self {
            skips_left: AtomicI64::new(0),
            scope: AtomicU64::new(0),
            has_waited: AtomicBool::new(false),
            recorded_kernels: NameSet::default(),
            suspects: NameSet::default(),
            suspects_graphs: AtomicBool::new(false),
            has_suspects: AtomicBool::new(false),
            has_layers: AtomicBool::new(false),
            choosing: Mutex::new(Choosing { policy, layers, skips_granted: 0, is_detached: false, put_off_layers: 0 }),
            charged: AtomicU64::new(0),
            wants_burst: AtomicBool::new(false),
            layers_awaited_until: AtomicI64::new(0),
            has_only_events: AtomicBool::new(false),
            has_resting_kernels: AtomicBool::new(false),
            is_restless: environment.get(RESTLESS_VARIABLE).is_some_and(|value| value != "bursts"),
            has_restless_bursts: environment.get(RESTLESS_VARIABLE) == Some("bursts"),
        }
    }

    pub fn new_controller(&self, budget: f64, has_python: bool) -> OverheadController {
        OverheadController {
            has_restless_bursts: self.has_restless_bursts,
            has_python,
            ..OverheadController::new(budget)
        }
    }

    /// Follows a change in CUPTI's attachment at once, without waiting for the controller to hear of it.
    pub fn begin_phase(&self, phase: Phase, now: Time) {
        let mut choosing = lock(&self.choosing);
        choosing.is_detached = phase == Phase::Detached;
        // The skips that are left were granted under another plan.
        choosing.skips_granted = 0;
        self.skips_left.store(0, Relaxed);
        if phase == Phase::Burst && choosing.put_off_layers > 0 {
            self.layers_awaited_until.store((now + LAYERS_TIMEOUT).0, Relaxed);
        }
    }

    /// Tells the sampler that CUPTI will never be attached, as in a process that is to be checkpointed.
    pub fn do_without_records(&self) {
        self.has_only_events.store(true, Relaxed);
    }

    /// With no records, has each kernel timed once more whenever the credit has refilled. Returns true if it did that.
    pub fn time_kernels_again(&self) -> bool {
        let is_due = self.has_resting_kernels.load(Relaxed)
            && self.try_choosing().is_some_and(|it| it.policy.has_ample_credit());
        if is_due {
            self.has_resting_kernels.store(false, Relaxed);
            self.recorded_kernels.clear();
        }
        is_due
    }

    /// Tells the controller the costs that events do not show, and takes its new plan. The worker calls this.
    pub fn consult(&self, controller: &mut OverheadController, costs: SwitchCosts) {
        controller.observe_switches(costs.switches, costs.nanos);
        controller.charge(self.charged.swap(0, Relaxed));
        if self.wants_burst.swap(false, Relaxed)
            && let Some(bursts) = &mut controller.bursts
        {
            bursts.demand();
        }
        let plan = controller.plan();
        // If we waited for the lock, a launching thread would have to wake us. The next plan comes soon enough.
        if let Some(mut choosing) = (0..100).find_map(|_| self.try_choosing()) {
            choosing.policy.adopt(if self.is_restless { Plan::RESTLESS } else { plan });
            if !choosing.policy.can_afford_suspects() {
                self.forget_suspects();
            }
        }
    }

    /// Has these launches recorded in place of the earlier suspects, for as long as that can be afforded.
    pub fn set_suspects(&self, suspects: &Suspects) {
        self.forget_suspects();
        for &kernel in &suspects.kernels {
            self.suspects.insert(kernel);
        }
        self.suspects_graphs.store(suspects.has_graph, Relaxed);
        self.has_suspects.store(true, Relaxed);
        self.wants_burst.store(true, Relaxed);
    }

    pub fn forget_suspects(&self) {
        if self.has_suspects.swap(false, Relaxed) {
            self.suspects.clear();
            self.suspects_graphs.store(false, Relaxed);
        }
    }

    /// Whether the training step that starts now is to have layers. All its launches are then recorded until `end_layers`.
    pub fn start_layers(&self, now: Time, hook_cost: Duration) -> bool {
        let Some(mut choosing) = (0..100).find_map(|_| self.try_choosing()) else { return false };
        let for_records = choosing.policy.take_layers_cost();
        choosing.layers.charge(for_records);
        let is_awaited = now.0 < self.layers_awaited_until.swap(0, Relaxed) && !choosing.is_detached;
        let is_taken = is_awaited || choosing.layers.take(now, hook_cost.as_nanos() as u64);
        if is_taken && choosing.is_detached {
            choosing.put_off_layers = MIN_EARLY_STEPS.min(choosing.put_off_layers + 1);
            self.wants_burst.store(true, Relaxed);
            return false;
        }
        if is_awaited {
            choosing.put_off_layers = choosing.put_off_layers.saturating_sub(1);
            if choosing.put_off_layers > 0 {
                self.layers_awaited_until.store((now + LAYERS_TIMEOUT).0, Relaxed);
            }
        }
        if is_taken {
            self.has_layers.store(true, Relaxed);
            self.charge(hook_cost.min(MAX_HOOK_COST));
        }
        is_taken
    }

    /// Whether CUPTI must stay for a training step with layers, which is under way or about to start.
    pub fn needs_cupti_for_layers(&self, now: Time) -> bool {
        self.has_layers.load(Relaxed) || now.0 < self.layers_awaited_until.load(Relaxed)
    }

    pub fn end_layers(&self) {
        self.has_layers.store(false, Relaxed);
    }

    /// Whether a launch of this kernel needs no record for a reason of its own.
    pub fn may_skip(&self, kernel: NameId) -> bool {
        self.has_recorded(kernel) && !self.suspects.contains(kernel)
    }

    /// Counts a cost that is not the records' against the budget. Fewer launches are recorded to make up for it.
    pub fn charge(&self, cost: Duration) {
        self.charged.fetch_add(cost.as_nanos() as u64, Relaxed);
    }

    /// The program has waited for the GPU, so its next launch probably starts a step.
    #[inline]
    pub fn note_wait(&self) {
        self.has_waited.store(true, Relaxed);
    }

    pub fn has_recorded(&self, kernel: NameId) -> bool {
        self.recorded_kernels.contains(kernel)
    }

    /// A launch of this kernel got its activity records. Being chosen is not enough, since a profiler may have them.
    #[inline]
    pub fn note_recorded(&self, kernel: NameId) {
        self.recorded_kernels.insert(kernel);
    }

    /// The kernel's records have all come with no times, so it is to be recorded again.
    pub fn note_untimed(&self, kernel: NameId) {
        self.recorded_kernels.remove(kernel);
    }

    /// Whether a launch of a kernel that has been recorded may be skipped with no call of `decide`.
    #[inline(always)]
    pub fn skips(&self, scope: Scope) -> bool {
        let starts_step = self.scope.load(Relaxed) != scope.0 || self.has_waited.load(Relaxed);
        !starts_step && self.skips_left.fetch_sub(1, Relaxed) > 0
    }

    #[inline(always)]
    pub fn decide(&self, launching: Launching, parent: Option<Parent>, step: StepId) -> Decision {
        let Some(mut choosing) = self.try_choosing() else {
            // While another thread chooses, this launch takes the records as they are.
            let is_timed_whole = matches!(launching, Launching::Graph { .. });
            return Decision { choice: Choice::Either, is_timed_whole, changes_scope: true };
        };
        let has_waited = self.has_waited.load(Relaxed) && self.has_waited.swap(false, Relaxed);
        let Scope(scope) = Scope::of(parent, step);
        let changes_scope = self.scope.load(Relaxed) != scope;
        let starts_step = changes_scope || has_waited;
        self.scope.store(scope, Relaxed);
        let request = parent.filter(Parent::is_sampled).map(trace_of);
        let (nodes, need) = match launching {
            Launching::Kernel(name) if self.suspects.contains(name) => (None, Need::Suspect),
            Launching::Graph { nodes, need } if need != Need::Always && self.suspects_graphs.load(Relaxed) => {
                (Some(nodes), Need::Suspect)
            }
            Launching::Kernel(name) if !self.has_recorded(name) => (None, Need::IfAffordable),
            Launching::Kernel(_) | Launching::Transfer => (None, Need::None),
            Launching::Graph { nodes, need } => (Some(nodes), need),
        };
        let need = if need != Need::Always && self.has_layers.load(Relaxed) { Need::ForLayers } else { need };
        let offer = Offer { nodes, request, starts_step, need };
        if choosing.is_detached {
            return Decision { changes_scope, ..self.decide_while_detached(&mut choosing, launching, offer) };
        }
        let choice = choosing.policy.choose(offer);
        if choice == Choice::Skip {
            choosing.skips_granted = choosing.policy.skips_ahead().try_into().unwrap_or(i64::MAX);
            self.skips_left.store(choosing.skips_granted, Relaxed);
        }
        Decision { choice, is_timed_whole: nodes.is_some() && choosing.policy.times_graph_launch(), changes_scope }
    }

    /// There are no records to be had. A launch that needs one is timed by CUDA events, if that can be afforded.
    #[inline(never)]
    fn decide_while_detached(&self, choosing: &mut Choosing, launching: Launching, offer: Offer) -> Decision {
        if offer.need == Need::IfAffordable {
            self.wants_burst.store(true, Relaxed);
        }
        self.skips_left.store(i64::MAX, Relaxed);
        let is_timed_whole = choosing.policy.pays_for_events(offer.need)
            || (offer.nodes.is_some() && choosing.policy.times_graph_launch());
        // The rest of the credit is kept for kernels that have not had their turn.
        if let Launching::Kernel(name) = launching
            && is_timed_whole
            && self.has_only_events.load(Relaxed)
            && !choosing.policy.has_ample_credit()
        {
            self.note_recorded(name);
            self.has_resting_kernels.store(true, Relaxed);
        }
        Decision { is_timed_whole, ..Decision::SKIP }
    }

    /// Takes the lock if it is free. This also takes back the skips that are left, and tells the policy of those that were used.
    #[inline(always)]
    fn try_choosing(&self) -> Option<MutexGuard<'_, Choosing>> {
        let mut choosing = self.choosing.try_lock().ok()?;
        if choosing.skips_granted > 0 {
            let used = std::mem::take(&mut choosing.skips_granted) - self.skips_left.swap(0, Relaxed).max(0);
            choosing.policy.skipped(used as u64);
        }
        Some(choosing)
    }
}

/// Tells spans and steps apart, also those of a program that uses a span id again, or decides late to sample.
#[derive(Clone, Copy)]
pub struct Scope(u64);

impl Scope {
    #[inline(always)]
    pub fn of(parent: Option<Parent>, step: StepId) -> Self {
        let span = |parent: Parent| u64::from_ne_bytes(parent.span_id) ^ trace_of(parent) ^ u64::from(parent.flags);
        Self(parent.map_or(0, span) ^ u64::from(step.0) << 8)
    }
}

#[inline(always)]
fn trace_of(parent: Parent) -> u64 {
    let id = u128::from_be_bytes(parent.trace_id);
    (id >> 64) as u64 ^ id as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: NameId = NameId(70);
    const NO_SCOPE: Scope = Scope(0);

    /// One in a hundred units of 20 launches is a window, and the latest launch was in none.
    fn skipping() -> LaunchSampler {
        let sampler = LaunchSampler::new(0.02, &Environment::default());
        let (largest_request, extras_allowed) = (1000, 1000);
        let plan = Plan { one_in: 100, unit_cost: 5, largest_request, extras_allowed, ..Plan::RESTLESS };
        sampler.try_choosing().unwrap().policy.adopt(plan);
        sampler.note_recorded(KERNEL);
        while choose(&sampler) != Choice::Skip {}
        sampler
    }

    fn choose(sampler: &LaunchSampler) -> Choice {
        sampler.decide(Launching::Kernel(KERNEL), None, StepId::NONE).choice
    }

    #[test]
    fn a_launch_goes_unasked_only_if_it_is_like_the_last() {
        let (sampler, parent) = (skipping(), Parent { trace_id: [1; 16], span_id: [1; 8], flags: 1 });
        assert!(sampler.has_recorded(KERNEL) && !sampler.has_recorded(NameId(71)));
        assert!(!sampler.skips(Scope::of(Some(parent), StepId::NONE)));
        assert!(!sampler.skips(Scope::of(None, StepId(1))));
        assert!(sampler.skips(NO_SCOPE));
        sampler.note_wait();
        assert!(!sampler.skips(NO_SCOPE));
    }

    #[test]
    fn the_same_span_id_in_another_trace_or_sampled_late_is_asked_about() {
        let (sampler, parent) = (skipping(), Parent { trace_id: 1_u128.to_be_bytes(), span_id: [1; 8], flags: 0 });
        while sampler.decide(Launching::Kernel(KERNEL), Some(parent), StepId::NONE).choice != Choice::Skip {}
        let skips = |parent| sampler.skips(Scope::of(Some(parent), StepId::NONE));
        assert!(!skips(Parent { flags: 1, ..parent }));
        assert!(!skips(Parent { trace_id: 2_u128.to_be_bytes(), ..parent }));
        assert!(skips(parent));
    }

    #[test]
    fn a_suspect_is_recorded_until_its_credit_is_spent() {
        let sampler = skipping();
        sampler.set_suspects(&Suspects { kernels: vec![KERNEL], has_graph: false });
        assert!(!sampler.may_skip(KERNEL));
        let recorded = (0..10_000).take_while(|_| choose(&sampler) == Choice::Record(Recorded::OnDemand)).count();
        assert_eq!(recorded, 4000);
        sampler.forget_suspects();
        assert!(sampler.may_skip(KERNEL));
    }

    #[test]
    fn a_step_with_layers_is_recorded_until_it_ends_or_costs_too_much() {
        for (launches, is_whole) in [(500, true), (20_000, false)] {
            let sampler = skipping();
            assert_eq!((0..9).position(|_| sampler.start_layers(Time(0), Duration::ZERO)), Some(2));
            let is_recorded = |_| !sampler.skips(NO_SCOPE) && matches!(choose(&sampler), Choice::Record(_));
            assert_eq!((0..launches).all(is_recorded), is_whole);
            sampler.end_layers();
            assert!((0..100).any(|_| choose(&sampler) == Choice::Skip));
        }
    }

    #[test]
    fn with_no_records_a_common_kernel_leaves_credit_for_a_rare_one_and_has_its_turn_again() {
        let sampler = LaunchSampler::new(0.02, &Environment::default());
        let grant = |extras_allowed| {
            let plan = Plan { largest_request: 600_000, extras_allowed, ..Plan::EVERYTHING };
            sampler.try_choosing().unwrap().policy.adopt(plan);
            sampler.time_kernels_again()
        };
        let is_timed = |kernel| sampler.decide(Launching::Kernel(kernel), None, StepId::NONE).is_timed_whole;
        sampler.do_without_records();
        sampler.begin_phase(Phase::Detached, Time(0));
        grant(0);
        assert_eq!((0..1000).filter(|_| is_timed(KERNEL)).count(), 50);
        assert!(sampler.may_skip(KERNEL) && is_timed(NameId(71)) && !grant(0));
        assert!(grant(60_000) && is_timed(KERNEL));
    }

    #[test]
    fn a_step_from_python_is_a_part_of_the_stated_cost() {
        let cost = |has_python| {
            let mut controller = skipping().new_controller(0.02, has_python);
            controller.observe(&crate::model::event::Event::StepStart(Box::default()));
            controller.plan();
            controller.report().tracing
        };
        assert_eq!([cost(false), cost(true)], [0, 32_000]);
    }

    #[test]
    fn a_new_plan_takes_the_skips_back() {
        let sampler = skipping();
        sampler.consult(&mut OverheadController::new(0.02), SwitchCosts::default());
        assert!(!sampler.skips(NO_SCOPE));
        assert_eq!(choose(&sampler), Choice::Record(Recorded::Always));
    }

    #[test]
    fn launches_that_go_unasked_still_bring_the_next_window_nearer() {
        let (sampler, mut asked, mut recorded) = (skipping(), 0, 0);
        for _ in (0..200_000).filter(|_| !sampler.skips(NO_SCOPE)) {
            asked += 1;
            recorded += usize::from(choose(&sampler) != Choice::Skip);
        }
        assert!((1960..=2040).contains(&recorded) && asked < 12_000, "{recorded} of {asked}");
    }
}
