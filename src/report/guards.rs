//! A team's CI needs a yes or a no. This checks a report against the limits that they set.

use std::time::Duration;

use super::Report;
use super::baseline::{Change, Comparison};
use crate::model::summary::findings::Kind;
use crate::model::units::{counted, duration, percent};
use crate::report::verdict::{all_time, is_partly_unobserved, merge, most_idle_by_estimates};

/// A kernel with less of all kernels' time is too noisy to fail a build for.
const MIN_SHARE: f64 = 0.01;

#[derive(Default)]
pub struct Limits {
    pub kernel: Option<Duration>,
    pub gap: Option<Duration>,
    /// These two are shares, from 0 to 1.
    pub idle: Option<f64>,
    pub slowdown: Option<f64>,
    pub kinds: Vec<Kind>,
}

pub struct Outcome {
    /// This is the option, without its dashes.
    pub guard: &'static str,
    pub passed: bool,
    pub message: String,
}

impl Limits {
    pub fn check(&self, report: &Report, comparison: Option<&Comparison>) -> Vec<Outcome> {
        let time = all_time(&report.summaries);
        let longest = |what: &str, nanos: u64, limit: Duration| {
            let took = duration(nanos);
            let allowed = duration(limit.as_nanos().try_into().unwrap_or(u64::MAX));
            (
                u128::from(nanos) <= limit.as_nanos(),
                format!("the longest {what} took {took}, and the limit is {allowed}"),
            )
        };
        let idle = |limit: f64| {
            let of = if is_partly_unobserved(&time) { "the observed time" } else { "the time" };
            let ((idle, whole), of) = match most_idle_by_estimates(&report.summaries, &time) {
                Some(estimate) => (estimate, "the time, going by the estimated work"),
                None => ((time.idle, time.observed()), of),
            };
            let message = format!("idle {} of {of}, and the limit is {}", percent(idle, whole), share(limit));
            (idle as f64 <= limit * whole as f64, message)
        };
        let checks = [
            ("max-kernel", self.kernel.map(|limit| longest("kernel", time.longest_kernel, limit))),
            ("max-gap", self.gap.map(|limit| longest("gap", time.longest_gap, limit))),
            ("max-idle", self.idle.map(idle)),
            ("max-slowdown", self.slowdown.zip(comparison).map(|(limit, comparison)| slowdown(limit, comparison))),
            ("fail-on", (!self.kinds.is_empty()).then(|| findings(&self.kinds, report))),
        ];
        // Otherwise a build whose tracing broke would pass for ever.
        let unmeasured = (time.observed() == 0).then(|| (false, "no GPU work was timed".to_owned()));
        let outcome = |(guard, check): (_, Option<(bool, String)>)| {
            let (passed, message) = match check.map(|check| unmeasured.clone().unwrap_or(check))? {
                (true, _) if !report.flaws.is_empty() => (false, "part of the recording is missing".to_owned()),
                check => check,
            };
            Some(Outcome { guard, passed, message })
        };
        checks.into_iter().filter_map(outcome).collect()
    }
}

fn share(share: f64) -> String {
    format!("{}%", (share * 1e4).round() / 100.0)
}

fn slowdown(limit: f64, comparison: &Comparison) -> (bool, String) {
    if !comparison.flaws.is_empty() {
        return (false, "part of the baseline is missing".to_owned());
    }
    let least = comparison.kernel_nanos[1] as f64 * MIN_SHARE;
    let matters = |change: &&Change| change.after.as_ref().is_some_and(|after| after.nanos as f64 >= least);
    let compared = comparison.kernels.iter().filter(matters).filter_map(|it| Some((it.slowdown()?, it.name.as_str())));
    let compared = compared.chain(comparison.slowdown().map(|slowdown| (slowdown, "the sum of all kernels")));
    match compared.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((most, _)) if most <= 0.0 => (true, "nothing with 1% of the time or more is slower".to_owned()),
        Some((most, name)) => {
            (most <= limit, format!("{name} is {} slower, and the limit is {}", share(most), share(limit)))
        }
        None => (false, "the recordings have no timed kernel in common".to_owned()),
    }
}

fn findings(kinds: &[Kind], report: &Report) -> (bool, String) {
    let mut found: Vec<Kind> = merge(&report.summaries).iter().map(|merged| merged.finding.kind).collect();
    found.retain(|kind| kinds.contains(kind));
    let number = counted(found.len() as u64, "finding", "findings");
    found.sort_unstable();
    found.dedup();
    match found.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => (true, "no such finding".to_owned()),
        names => (false, format!("{number}: {names}")),
    }
}
