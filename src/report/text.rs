//! The report for a terminal.

use super::Report;
use super::baseline::{Change, Comparison, Verdict, mean_nanos};
use super::guards::Outcome;
use crate::summary::KernelTotal;
use crate::summary::render::{paragraphs, problems, sections, short_name, table};
use crate::summary::units::duration;

const MOST_FINDINGS: usize = 30;
const MOST_KERNELS: usize = 15;

pub fn render(report: &Report, comparison: Option<&Comparison>, outcomes: &[Outcome]) -> String {
    let mut sections = sections("cupti-otel report", &report.summaries, MOST_FINDINGS, MOST_KERNELS);
    if report.summaries.iter().all(|summary| summary.findings.is_empty()) {
        sections[0].push("  No findings.".to_owned());
    }
    sections.extend(comparison.map(changes));
    sections.push(warnings(report).iter().map(|warning| format!("  {warning}")).collect());
    let outcome =
        |it: &Outcome| format!("  {:<6}  --{}: {}", if it.passed { "passed" } else { "FAILED" }, it.guard, it.message);
    sections.push(outcomes.iter().map(outcome).collect());
    paragraphs(&sections)
}

/// Why the report may not be the whole story.
pub fn warnings(report: &Report) -> Vec<String> {
    let problems = problems(&report.summaries).into_iter().map(|line| line.trim_start().to_owned());
    let lost: u64 = report.summaries.iter().map(|summary| summary.records.dropped_total()).fold(0, u64::saturating_add);
    let lost = (lost > 0).then(|| format!("Records that were lost before they were recorded: {lost}"));
    problems.chain(lost).chain(report.flaws.iter().cloned()).collect()
}

fn changes(comparison: &Comparison) -> Vec<String> {
    let [before, after] = comparison.kernel_nanos.map(duration);
    let mean =
        |kernel: &Option<KernelTotal>| kernel.as_ref().map_or("-".to_owned(), |it| duration(mean_nanos(it) as u64));
    let row = |change: &Change| {
        let sign = if change.nanos() < 0.0 { '-' } else { '+' };
        let in_all = format!("{sign}{}", duration(change.nanos().abs() as u64));
        let by = change.slowdown().map(|slowdown| format!("{:+.0}% ", slowdown * 100.0)).unwrap_or_default();
        let (before, after, verdict) = (mean(&change.before), mean(&change.after), by + change.verdict().name());
        format!("  {in_all:>9}  {before:>9}  {after:>9}  {verdict:>13}  {}", short_name(&change.name))
    };
    let changed = || comparison.kernels.iter().filter(|change| change.verdict() != Verdict::Same);
    let rows = table(
        format!("  {:>9}  {:>9}  {:>9}  {:>13}  kernel", "in all", "mean was", "mean is", "change"),
        changed().take(MOST_KERNELS).map(row),
    );
    let same = comparison.kernels.len() - changed().count();
    let heading = format!(
        "  Kernels took {after}, and {before} in the baseline. {same} of {} are unchanged.",
        comparison.kernels.len()
    );
    [vec![heading], rows].concat()
}
