//! Hooks on a model's layers cost the host milliseconds in each step. This module says which training steps get them.
//!
//! A few early steps do, so that a short run has layers too. After that they get a fixed share of the budget.

use std::time::Duration;

use crate::model::event::Time;

/// These steps get layers before any budget is earned. The first two steps are left alone, since they load and compile.
const EARLY_STEPS: [u64; 4] = [3, 6, 12, 24];
/// It takes two steps to tell a slow layer from a slow moment, so this many get layers whatever that costs.
pub const MIN_EARLY_STEPS: u64 = 2;
/// Further early steps get them only if all together cost no more than this.
const MAX_EARLY_NANOS: u64 = 50_000_000;
const SHARE_OF_BUDGET: f64 = 0.05;
/// Layers take many spans, and their times change slowly.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

pub struct LayerSchedule {
    /// The layers may take this share of the program's time.
    share: f64,
    random: fastrand::Rng,
    steps: u64,
    layered_steps: u64,
    latest_step: Option<Time>,
    latest_step_nanos: u64,
    /// This is the time since the latest step with layers, and that step's cost in records.
    waited_nanos: u64,
    owed_nanos: u64,
    /// The next wait is this many times the shortest. It is random, so that it cannot fall into step with the program.
    stretch: f64,
}

impl LayerSchedule {
    pub fn new(budget: f64, seed: u64) -> Self {
        Self {
            share: budget * SHARE_OF_BUDGET,
            random: fastrand::Rng::with_seed(seed),
            steps: 0,
            layered_steps: 0,
            latest_step: None,
            latest_step_nanos: 0,
            waited_nanos: 0,
            owed_nanos: 0,
            stretch: 1.0,
        }
    }

    /// Takes the cost of activity records that were made only for the layers' sake.
    pub fn charge(&mut self, nanos: u64) {
        self.owed_nanos = self.owed_nanos.saturating_add(nanos);
    }

    /// Whether the step that starts now gets layers, whose hooks would cost this much.
    pub fn take(&mut self, now: Time, hook_nanos: u64) -> bool {
        let since_latest = self.latest_step.replace(now).map_or(0, |latest| now.nanos_since(latest));
        // A step earns no more than the one before it, so that a pause in training does not pay for layers.
        let earned = since_latest.min(std::mem::replace(&mut self.latest_step_nanos, since_latest));
        self.waited_nanos = self.waited_nanos.saturating_add(earned);
        self.steps += 1;
        let is_early = EARLY_STEPS.contains(&self.steps)
            && (self.layered_steps < MIN_EARLY_STEPS
                || hook_nanos.saturating_mul(self.layered_steps + 1) <= MAX_EARLY_NANOS);
        let to_earn_it = hook_nanos.saturating_add(self.owed_nanos) as f64 / self.share;
        let wait = to_earn_it.max(MIN_INTERVAL.as_nanos() as f64) * self.stretch;
        let is_due = self.layered_steps > 0 && self.waited_nanos as f64 >= wait;
        if is_early || is_due {
            self.layered_steps += 1;
            self.waited_nanos = 0;
            self.owed_nanos = 0;
            self.stretch = 1.0 + self.random.f64() / 2.0;
        }
        is_early || is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    /// Gives the numbers of the steps that get layers, of `count` that take 30 ms each under a budget of 2%.
    fn layered(count: i64, hook_nanos: u64, record_nanos: u64) -> Vec<i64> {
        let mut schedule = LayerSchedule::new(0.02, 7);
        let is_layered = |step: &i64| {
            let is_layered = schedule.take(Time(step * 30 * MILLISECOND as i64), hook_nanos);
            schedule.charge(if is_layered { record_nanos } else { 0 });
            is_layered
        };
        (1..=count).filter(is_layered).collect()
    }

    #[test]
    fn a_short_run_has_layers_even_if_they_cost_much() {
        assert_eq!(layered(70, 5 * MILLISECOND, 0), [3, 6, 12, 24]);
        assert_eq!(layered(70, 200 * MILLISECOND, 0), [3, 6]);
    }

    #[test]
    fn hooks_and_records_take_a_twentieth_of_the_budget_at_most() {
        let steps = layered(100_000, 4 * MILLISECOND, 2 * MILLISECOND);
        let share = steps.len() as f64 * 6.0 / (100_000.0 * 30.0);
        assert!((0.0005..=0.001).contains(&share), "{share}");
        assert!(steps.iter().any(|step| step % 2 == 1) && steps[4..].iter().any(|step| step % 2 == 0));
    }

    #[test]
    fn pauses_between_steps_earn_nothing() {
        let mut schedule = LayerSchedule::new(0.02, 7);
        let start = |step: i64| Time((step * 30 + step / 3 * 5000) * MILLISECOND as i64);
        let with_pauses = (1..=10_000).filter(|&step| schedule.take(start(step), 4 * MILLISECOND));
        assert_eq!(with_pauses.collect::<Vec<_>>(), layered(10_000, 4 * MILLISECOND, 0));
    }

    #[test]
    fn hooks_that_cost_nothing_still_come_only_once_a_second() {
        assert!((200..=304).contains(&layered(10_000, 0, 0).len()));
    }
}
