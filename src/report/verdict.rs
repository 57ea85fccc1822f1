//! Each process has findings and a split of its GPU's time. This merges them, and words the headline and the two tables.

use std::collections::BTreeMap;

use super::summary::{short_name, table, total};
use crate::model::summary::Summary;
use crate::model::summary::findings::{DeviceTime, Finding, Kind, OffDuty};
use crate::model::summary::training::StepTotal;
use crate::model::units::{counted, duration, percent};

const MAX_PROCESSES_NAMED: usize = 4;
/// Past the findings that are shown in full, this many more get one row each, if they have a line of the user's.
const MAX_BRIEF_FINDINGS: usize = 7;
const MAX_ROWS: usize = 64;
/// The headline gives the estimated idle share in place of the observed one, if it is this much higher.
const NOTABLE_IDLE_SHARE: f64 = 0.1;

/// One finding, summed over the processes that have it.
pub struct Merged {
    pub finding: Finding,
    /// These are places in the list of summaries. The first has the worst occurrence.
    pub processes: Vec<usize>,
}

/// Puts the costliest first.
pub fn merge(summaries: &[Summary]) -> Vec<Merged> {
    let mut merged = BTreeMap::<_, Merged>::new();
    for (process, finding) in summaries.iter().enumerate().flat_map(|(at, it)| it.findings.iter().map(move |f| (at, f)))
    {
        let none = || Merged { finding: Finding { count: 0, nanos: 0, ..finding.clone() }, processes: Vec::new() };
        let sum = merged.entry((finding.kind, &finding.subject, &finding.range, &finding.code)).or_insert_with(none);
        let count = sum.finding.count + finding.count;
        let nanos = sum.finding.nanos.saturating_add(finding.nanos);
        let is_worst = finding.worst.nanos > sum.finding.worst.nanos;
        sum.finding = Finding { count, nanos, ..if is_worst { finding } else { &sum.finding }.clone() };
        sum.processes.retain(|&known| known != process);
        sum.processes.insert(if is_worst { 0 } else { sum.processes.len() }, process);
    }
    let mut merged: Vec<Merged> = merged.into_values().collect();
    merged.sort_by_key(|merged| merged.finding.urgency());
    merged
}

pub fn all_time(summaries: &[Summary]) -> DeviceTime {
    summaries.iter().flat_map(|summary| &summary.time).copied().fold(DeviceTime::default(), DeviceTime::plus)
}

/// Tells whether enough time went unobserved that a share of the rest must not pass for a share of the whole.
pub fn is_partly_unobserved(time: &DeviceTime) -> bool {
    time.unobserved > time.wall() / 100
}

/// Gives a sentence such as "The GPU was idle 61% of the time, mostly waiting for load_batch."
///
/// It is about the time in which the program had work to do. A second sentence says what that leaves out.
pub fn headline(summaries: &[Summary]) -> Option<String> {
    let whole = all_time(summaries);
    if whole.observed() == 0 {
        return None;
    }
    let (time, left_out) = (whole.at_work(), left_out(summaries, &whole));
    if time.observed == 0 {
        return Some(format!("None of the program's work on the GPU was timed.{left_out}"));
    }
    let wall = time.observed.saturating_add(time.unobserved);
    let of = if time.unobserved > wall / 100 {
        format!("the {} that was observed", duration(time.observed))
    } else {
        "the time".to_owned()
    };
    // Findings from calls alone also cost time that was not observed, so they are no share of what was.
    let is_share = |kind| time.unobserved < time.observed || matches!(kind, Kind::IdleGap | Kind::LaunchBound);
    let mut causes: Vec<Finding> = Vec::new();
    // One cause may be a finding at each of several lines.
    for Merged { finding, .. } in merge(summaries) {
        let is_alike =
            |it: &&mut Finding| (it.kind, &it.subject, &it.range) == (finding.kind, &finding.subject, &finding.range);
        match causes.iter_mut().find(is_alike) {
            Some(known) => known.nanos = known.nanos.saturating_add(finding.nanos),
            None => causes.push(finding),
        }
    }
    causes.sort_by_key(Finding::urgency);
    causes.retain(|it| it.kind.is_idle_time() && is_share(it.kind) && it.nanos >= time.idle / 10);
    let most_idle = most_idle_by_estimates(summaries, &whole);
    let why = match &causes[..] {
        [] => String::new(),
        [first, ..] if first.nanos >= most_idle.map_or(time.idle, |(most, _)| most) / 2 => {
            format!(", mostly {}", cause(first))
        }
        [only] => format!(", partly {}", cause(only)),
        [first, second, ..] => format!(", partly {} and partly {}", cause(first), cause(second)),
    };
    let idle = match most_idle {
        Some((most, wall)) => format!("up to {} of the time, going by the estimated work", percent(most, wall)),
        None => format!("{} of {of}", percent(time.idle, time.observed)),
    };
    Some(match summaries.iter().filter(|summary| !summary.time.is_empty()).count() {
        1 if summaries.iter().all(|it| it.time.len() <= 1) => format!("The GPU was idle {idle}{why}.{left_out}"),
        1 => format!("The GPUs were idle {idle}{why}.{left_out}"),
        _ => format!("A process left its GPU idle {idle} on average{why}.{left_out}"),
    })
}

/// What `auto` observes is no fair sample: it times launches of graphs whole, and few of the gaps around one. Where the
/// estimated busy time leaves room for much more idle time than that sample has, this gives that time, and the time
/// at work that it is a part of.
pub fn most_idle_by_estimates(summaries: &[Summary], whole: &DeviceTime) -> Option<(u64, u64)> {
    let time = whole.at_work();
    let wall = time.observed.saturating_add(time.unobserved);
    let busy = total(summaries.iter().flat_map(|summary| &summary.devices).map(|device| device.busy_nanos));
    let most_idle = wall.saturating_sub(busy.saturating_sub(whole.off_duty.busy));
    let share = |part: u64, of: u64| part as f64 / of as f64;
    let is_notable = share(most_idle, wall) > share(time.idle, time.observed) + NOTABLE_IDLE_SHARE;
    (is_notable && summaries.iter().any(|summary| summary.coverage.counted > 0)).then_some((most_idle, wall))
}

/// Gives the sentence that follows the headline, with a space before it, or nothing.
fn left_out(summaries: &[Summary], whole: &DeviceTime) -> String {
    let OffDuty { start_up, teardown, waiting, .. } = whole.off_duty;
    let trains = summaries.iter().flat_map(|summary| &summary.training.steps).any(StepTotal::has_phases);
    let pauses = if trains { "of pauses outside the training steps" } else { "of waiting for requests" };
    let parts = [(start_up, "of start-up"), (waiting, pauses), (teardown, "of teardown")];
    let devices = || summaries.iter().flat_map(|summary| &summary.time);
    let each = devices().count().max(1) as u64;
    let notable = parts.iter().filter(|(nanos, _)| *nanos > whole.wall() / 100);
    let parts: Vec<String> = notable.map(|(nanos, what)| format!("{} {what}", duration(nanos / each))).collect();
    let average = if each > 1 { ", on average" } else { "" };
    match &parts[..] {
        [] if devices().all(|time| time.off_duty.is_all_start_up) => {
            " The run was too short to leave its start-up out.".to_owned()
        }
        [] => String::new(),
        [only] => format!(" That leaves out {only}{average}."),
        [others @ .., last] => format!(" That leaves out {} and {last}{average}.", others.join(", ")),
    }
}

fn cause(finding: &Finding) -> String {
    let range = finding.innermost_range().map(short_name);
    let within = range.as_ref().map(|range| format!(" in {range}")).unwrap_or_default();
    match (finding.kind, finding.subject.as_deref()) {
        (Kind::IdleGap, Some(function)) => format!("waiting for {function}{within}"),
        (Kind::IdleGap, None) => format!("waiting for {}", range.as_deref().unwrap_or("the host's own code")),
        (Kind::DataLoader, _) => "waiting for the data loader".to_owned(),
        (Kind::LaunchBound, _) => format!("waiting for launches{within}"),
        (Kind::AllocationChurn, _) => format!("waiting for allocations{within}"),
        (Kind::LateLoad, _) => format!("waiting for code to load{within}"),
        (Kind::ReadbackInLoop, _) => format!("after small copies to the host{within}"),
        _ => format!("after synchronisations{within}"),
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Names the user's line, the ranges, and the span and thread of the worst occurrence.
pub fn site(Merged { finding, processes }: &Merged, summaries: &[Summary]) -> String {
    let span = finding.worst.span.map(|span| format!("span {} of trace {}", hex(&span.span_id), hex(&span.trace_id)));
    let thread = finding.worst.thread.map(|thread| match &finding.thread_name {
        Some(name) => format!("thread {} ({name})", thread.0),
        None => format!("thread {}", thread.0),
    });
    let named = processes.iter().take(MAX_PROCESSES_NAMED).map(|&process| summaries[process].identity.label());
    let more = processes.len().checked_sub(MAX_PROCESSES_NAMED + 1).map(|more| format!("{} more", more + 1));
    let processes = if summaries.len() > 1 { named.chain(more).collect() } else { Vec::new() };
    let code = finding.code.iter().map(ToString::to_string);
    let parts: Vec<String> = code.chain(finding.range.clone()).chain(span).chain(thread).chain(processes).collect();
    if parts.is_empty() { "an unknown place".to_owned() } else { parts.join(", ") }
}

pub fn findings(summaries: &[Summary], most: usize) -> Vec<String> {
    let merged = merge(summaries);
    let rows = merged.iter().take(most).flat_map(|merged| {
        let finding = &merged.finding;
        [
            format!("  {:>9}  {}: {}", cost(finding), finding.kind.name(), finding.message()),
            format!("  {:>9}  at {}", "", site(merged, summaries)),
        ]
        .into_iter()
        .chain((!finding.stack.is_empty()).then(|| format!("  {:>9}  near {}", "", finding.stack.join(" < "))))
        .chain([format!("  {:>9}  Try: {}", "", finding.advice())])
    });
    let in_brief = |Merged { finding, .. }: &Merged| {
        Some(format!("  {:>9}  {} at {}", cost(finding), finding.kind.name(), finding.code.as_ref()?))
    };
    let brief: Vec<String> = merged.iter().skip(most).filter_map(in_brief).take(MAX_BRIEF_FINDINGS).collect();
    let more = merged.len().checked_sub(most + brief.len()).filter(|&more| more > 0).map(|more| {
        format!(
            "  {:>9}  and {} in `cupti-otel report --json`",
            "",
            counted(more as u64, "more finding", "more findings")
        )
    });
    table(format!("  {:>9}  finding", "cost"), rows.chain(brief).chain(more))
}

fn cost(finding: &Finding) -> String {
    if finding.kind == Kind::MemoryGrowth { "memory".to_owned() } else { duration(finding.nanos) }
}

/// Gives a row for each device of each process.
pub fn time(summaries: &[Summary]) -> Vec<String> {
    let has_unobserved = all_time(summaries).unobserved > 0;
    let row = |wall: &str, parts: [&str; 5], whose: &str| {
        let [compute, communication, copies, idle, unobserved] = parts;
        let unobserved = if has_unobserved { format!("  {unobserved:>10}") } else { String::new() };
        format!("  {wall:>9}  {compute:>7}  {communication:>13}  {copies:>6}  {idle:>5}{unobserved}  {whose}")
            .trim_end()
            .to_owned()
    };
    let mut all: Vec<_> =
        summaries.iter().flat_map(|summary| summary.time.iter().map(move |time| (summary, time))).collect();
    all.sort_by_key(|(summary, time)| (&summary.identity, time.id));
    let rows = all.iter().take(MAX_ROWS).map(|(summary, time)| {
        let process = (summaries.len() > 1).then(|| summary.identity.label());
        let device = (summary.time.len() > 1).then(|| format!("GPU {}", time.id.0));
        let parts = [time.compute, time.communication, time.copies, time.idle, time.unobserved];
        let shares = parts.map(|part| percent(part, time.wall()));
        let whose = process.into_iter().chain(device).collect::<Vec<_>>().join(", ");
        row(&duration(time.wall()), shares.each_ref().map(String::as_str), &whose)
    });
    let more =
        (all.len() > MAX_ROWS).then(|| format!("  and {} more in `cupti-otel report --json`", all.len() - MAX_ROWS));
    table(row("wall", ["compute", "communication", "copies", "idle", "unobserved"], ""), rows.chain(more))
}
