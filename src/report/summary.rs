//! A command can have many processes, and a person wants one short answer. This merges their summaries into a few lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::{caveats, collectives, memory, outliers, ranks, serving, stalls, training, verdict};
use crate::host::log::printable;
use crate::model::event::{AttachmentState, Device};
use crate::model::profile::digest::Digest;
use crate::model::summary::{CoverageSummary, DeviceSummary, Summary};
use crate::model::text::cut;
use crate::model::units::{bytes, count, counted, duration, percent};
use crate::semconv;

const TITLE: &str = "cupti-otel summary";
const MAX_ROWS: MaxRows = MaxRows { outliers: 5, findings: 5, layers: 6, kernels: 8 };
const NAME_BYTES: usize = 72;

/// Says how many entries each list may have.
#[derive(Clone, Copy)]
pub struct MaxRows {
    pub outliers: usize,
    pub findings: usize,
    pub layers: usize,
    pub kernels: usize,
}

pub fn render(summaries: &[Summary]) -> String {
    render_with_unsaved(summaries, &[])
}

/// `unsaved` has the error of each process that could not save its latest summary.
pub fn render_with_unsaved(summaries: &[Summary], unsaved: &[io::Error]) -> String {
    if summaries.is_empty() && unsaved.is_empty() {
        return "cupti-otel: no process was seen to start CUDA, so there is nothing to show.\n".to_owned();
    } else if summaries.is_empty() {
        return paragraphs(&[[vec![TITLE.to_owned()], caveats::unsaved(unsaved)].concat()]);
    }
    let mut sections = sections(TITLE, summaries, MAX_ROWS);
    sections.push([caveats::unsaved(unsaved), caveats::problems(summaries), caveats::export(summaries)].concat());
    paragraphs(&sections)
}

/// Says whose work this is, such as "2 ranks". A launcher that started CUDA and gave the GPU no work is not counted.
fn subject(summaries: &[Summary]) -> Option<String> {
    let ranks: BTreeSet<i64> = summaries.iter().filter_map(|summary| summary.identity.rank).collect();
    if ranks.len() < 2 {
        return (summaries.len() > 1).then(|| format!("{} processes", summaries.len()));
    }
    let has_worked = |summary: &&Summary| summary.devices.iter().any(|it| it.launches > 0 || it.busy_nanos > 0);
    Some(match summaries.iter().filter(has_worked).filter(|summary| summary.identity.rank.is_none()).count() {
        0 => format!("{} ranks", ranks.len()),
        others => format!("{} ranks and {}", ranks.len(), counted(others as u64, "other process", "other processes")),
    })
}

/// Says what the program did, with its slowest requests first and its findings next.
pub fn sections(title: &str, summaries: &[Summary], max_rows: MaxRows) -> Vec<Vec<String>> {
    let devices: Vec<&DeviceSummary> = summaries.iter().flat_map(|summary| &summary.devices).collect();
    let title = match subject(summaries) {
        Some(subject) => format!("{title} of {subject}"),
        None => title.to_owned(),
    };
    let mut sentences: Vec<String> = verdict::headline(summaries).into_iter().collect();
    sentences.extend(ranks::straggler(summaries).map(|straggler| straggler.message));
    if let Some(sentence) = outliers::headline(summaries) {
        // That nothing was slow is the least of the news.
        let place = if outliers::slow_count(summaries) > 0 { 0 } else { sentences.len() };
        sentences.insert(place, sentence);
    }
    sentences.splice(..0, memory::headline(summaries));
    vec![
        std::iter::once(title).chain(sentences.iter().map(|sentence| format!("  {sentence}"))).collect(),
        outliers::slowest(summaries, max_rows.outliers),
        verdict::findings(summaries, max_rows.findings),
        training::phase_tables(summaries),
        training::layer_table(summaries, max_rows.layers),
        memory::usage(summaries).iter().map(|sentence| format!("  {sentence}")).collect(),
        [busy(summaries, &devices), coverage(summaries).into_iter().collect(), verdict::time(summaries)].concat(),
        serving::sentences(summaries).iter().map(|sentence| format!("  {sentence}")).collect(),
        kernels(&devices, max_rows.kernels),
        copies(&devices),
        collectives::lines(summaries),
        stalls::lines(&Digest::merge(summaries.iter().map(|summary| &summary.samples))),
    ]
}

pub fn paragraphs(sections: &[Vec<String>]) -> String {
    let text = |lines: &Vec<String>| lines.iter().map(|line| printable(line) + "\n").collect::<String>();
    sections.iter().filter(|lines| !lines.is_empty()).map(text).collect::<Vec<_>>().join("\n")
}

pub fn short_name(name: &str) -> String {
    if name.len() > NAME_BYTES { format!("{}…", cut(name, NAME_BYTES - 1)) } else { name.to_owned() }
}

/// Sums `N` amounts by key.
pub fn totals<Key: Ord, const N: usize>(parts: impl Iterator<Item = (Key, [u64; N])>) -> BTreeMap<Key, [u64; N]> {
    let mut totals = BTreeMap::new();
    for (key, amounts) in parts {
        let sums: &mut [u64; N] = totals.entry(key).or_insert([0; N]);
        sums.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum = sum.saturating_add(amount));
    }
    totals
}

pub fn total(amounts: impl Iterator<Item = u64>) -> u64 {
    amounts.fold(0, u64::saturating_add)
}

fn busy(summaries: &[Summary], devices: &[&DeviceSummary]) -> Vec<String> {
    // Launches that were only counted get estimates, and `coverage` says so. Other unobserved work is in no figure.
    let is_floor = verdict::is_partly_unobserved(&verdict::all_time(summaries)) && coverage(summaries).is_none();
    let at_least = if is_floor { "at least " } else { "" };
    let name = |summary: &DeviceSummary| match &summary.device {
        Some(Device { model, uuid, mig_uuid: Some(slice), .. }) => {
            format!("{model} ({}, {})", cut(uuid, 12), cut(slice, 12))
        }
        Some(Device { model, uuid, .. }) => format!("{model} ({})", cut(uuid, 12)),
        None => format!("GPU {}", summary.id.0),
    };
    let active = devices.iter().filter(|device| device.active_nanos > 0);
    let by_device = totals(active.map(|device| (name(device), [device.busy_nanos, device.active_nanos, 1])));
    let line = |(name, [busy, active, processes]): (String, [u64; 3])| {
        let shared = if processes > 1 { format!(", summed over {processes} processes") } else { String::new() };
        format!(
            "  {name} was busy {at_least}{} of the time: {} of {}{shared}",
            percent(busy, active),
            duration(busy),
            duration(active)
        )
    };
    if by_device.is_empty() {
        return vec!["  No work on a GPU was measured.".to_owned()];
    }
    by_device.into_iter().map(line).collect()
}

/// Says that times are estimates, unless every kernel was measured.
pub fn coverage(summaries: &[Summary]) -> Option<String> {
    let sum = |amount: fn(&CoverageSummary) -> u64| total(summaries.iter().map(|summary| amount(&summary.coverage)));
    let measured = sum(|it| it.measured);
    let all = sum(CoverageSummary::launches);
    let active = sum(|it| it.costs.active);
    // While CUPTI stays attached it slows the program in ways that cannot be measured from inside, by up to many times this.
    let stays_attached = |summary: &Summary| summary.coverage.attachment.is_none_or(AttachmentState::is_final);
    let about = if summaries.iter().any(stays_attached) { "at least" } else { "about" };
    let spent = sum(|it| it.costs.tracing.saturating_add(it.costs.attachment));
    let cost = if active == 0 { String::new() } else { format!(", at a cost of {about} {}", percent(spent, active)) };
    let what = if sum(|it| it.estimated) > 0 { "Times, and the counts of some graphs' kernels," } else { "Times" };
    (measured < all)
        .then(|| format!("  {what} are estimates: {} of kernels were measured{cost}.", percent(measured, all)))
}

fn kernels(devices: &[&DeviceSummary], most: usize) -> Vec<String> {
    let listed = devices.iter().flat_map(|device| &device.kernels).filter(|kernel| kernel.launches > 0);
    let mut hottest: Vec<_> =
        totals(listed.map(|kernel| (kernel.name.as_str(), [kernel.nanos, kernel.launches]))).into_iter().collect();
    hottest.sort_by_key(|(_, amounts)| Reverse(*amounts));
    hottest.truncate(most);
    let all_nanos = total(devices.iter().map(|device| device.kernel_nanos));
    let all_launches = total(devices.iter().map(|device| device.launches));
    let rest = |all: u64, index: usize| all.saturating_sub(total(hottest.iter().map(|(_, amounts)| amounts[index])));
    let others =
        Some(("all others", [rest(all_nanos, 0), rest(all_launches, 1)])).filter(|(_, [_, launches])| *launches > 0);
    let row = |(name, [nanos, launches]): (&str, [u64; 2])| {
        let shown = short_name(name);
        format!("  {:>9}  {:>5}  {:>10}  {shown}", duration(nanos), percent(nanos, all_nanos), count(launches))
    };
    table(
        format!("  {:>9}  {:>5}  {:>10}  kernel", "time", "share", "launches"),
        hottest.iter().copied().chain(others).map(row),
    )
}

fn copies(devices: &[&DeviceSummary]) -> Vec<String> {
    let all = devices.iter().flat_map(|device| &device.copies);
    let rows = totals(all.map(|copy| (copy.direction, [copy.nanos, copy.count, copy.bytes]))).into_iter();
    let row = |(direction, [nanos, copies, size]): (_, [u64; 3])| {
        let direction = semconv::direction(direction).replace('_', " ");
        format!("  {:>9}  {:>17}  {} {direction}", duration(nanos), count(copies), bytes(size))
    };
    table(format!("  {:>9}  {:>17}", "time", "copies"), rows.map(row))
}

pub fn table(heading: String, rows: impl Iterator<Item = String>) -> Vec<String> {
    let lines: Vec<String> = std::iter::once(heading).chain(rows).collect();
    if lines.len() > 1 { lines } else { Vec::new() }
}
