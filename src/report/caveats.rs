//! Says what a summary lacks and where its records went. Each line states only what a process reported.

use std::io;

use super::summary::{total, totals};
use crate::model::counts::{DropReason, RecordCounts};
use crate::model::event::{AttachmentState, SourceState};
use crate::model::export::ExportStatus;
use crate::model::summary::{Anomaly, Summary};
use crate::model::units::{self, count, counted};

const MAX_LINES: usize = 8;
const ADD_ENDPOINT: &str = "To send traces and metrics, add --endpoint URL.";

fn processes(number: u64) -> String {
    counted(number, "process", "processes")
}

/// Each error is that of a process which could not save its latest summary.
pub fn unsaved(errors: &[io::Error]) -> Vec<String> {
    let line = |(error, [number]): (String, [u64; 1])| {
        format!(
            "  The summary of {} is missing or out of date, since it could not be saved: {error}.",
            processes(number)
        )
    };
    totals(errors.iter().map(|error| (error.to_string(), [1]))).into_iter().map(line).collect()
}

pub fn problems(summaries: &[Summary]) -> Vec<String> {
    let untraced = summaries.iter().filter_map(|summary| {
        let cause = match summary.state {
            SourceState::Tracing | SourceState::Paused => return None,
            SourceState::NoDriver => "no usable NVIDIA driver",
            SourceState::NoCupti => "no usable libcupti",
            SourceState::OtherTool => "another tool was using CUPTI",
            SourceState::Failed => "it failed",
        };
        Some((cause, [1]))
    });
    let mut lines: Vec<String> = Vec::new();
    lines.extend(
        totals(untraced)
            .iter()
            .map(|(cause, [number])| format!("  Tracing was off in {}: {cause}.", processes(*number))),
    );
    if summaries.iter().all(|summary| summary.state == SourceState::Paused && summary.records.seen == 0) {
        lines.push("  Collection never started: see the `start` setting.".to_owned());
    }
    // Users know what they have asked for, and a program that was measured whole has paid little for CUPTI.
    let attached = summaries
        .iter()
        .map(|summary| summary.coverage)
        .filter(|coverage| {
            coverage.attachment != Some(AttachmentState::Settings) && coverage.measured < coverage.launches()
        })
        .filter_map(|coverage| Some((coverage.attachment?.obstacle()?, [1])));
    lines.extend(
        totals(attached)
            .iter()
            .map(|(cause, [number])| format!("  CUPTI stayed attached in {}: {cause}.", processes(*number))),
    );
    let failed =
        totals(summaries.iter().flat_map(|summary| &summary.failed_calls).map(|(call, times)| (call, [*times])));
    lines.extend(
        failed.iter().take(MAX_LINES).map(|(call, [number])| format!("  Failed {}: {call}", units::times(*number))),
    );
    let anomalies =
        totals(summaries.iter().flat_map(|summary| &summary.anomalies).map(|(anomaly, number)| (*anomaly, [*number])));
    lines.extend(anomalies.into_iter().filter(|(_, [number])| *number > 0).map(|(anomaly, [number])| {
        let what = match anomaly {
            Anomaly::Untimed => "Operations with no times (still running at exit, at a fault, or for too long)",
            Anomaly::MissingRecord => "Launches with no record (lost, cut off, or taken by another profiler)",
            Anomaly::MissingCall => "Operations whose call was not seen",
            Anomaly::Stall => "Times that GPU work was found unfinished long after its launch",
            Anomaly::UnclosedRange => "NVTX ranges that were never closed",
            Anomaly::ExtraPop => "NVTX pops or ends with no open range",
            Anomaly::UncountedReplay => "Launches of graphs that were never recorded, whose work is in no total",
        };
        format!("  {what}: {}", count(number))
    }));
    match summaries.iter().filter(|summary| !summary.ended).count() {
        0 => {}
        number => lines.push(format!(
            "  No final report came from {}, so the last second or two may be missing.",
            processes(number as u64)
        )),
    }
    lines
}

/// Says how the records ended. Those that a process had not accounted for in its last report may or may not have arrived.
fn fates(summaries: &[Summary]) -> String {
    let sum = |amount: fn(&RecordCounts) -> u64| total(summaries.iter().map(|summary| amount(&summary.records)));
    let start = format!(
        "  Of {}, {} have spans, {} are in totals only",
        counted(sum(|records| records.seen), "record", "records"),
        count(sum(|records| records.exported)),
        count(sum(|records| records.aggregated)),
    );
    match (sum(RecordCounts::dropped_total), sum(RecordCounts::unsettled)) {
        (dropped, 0) if summaries.iter().all(|summary| summary.ended) => {
            format!("{start} and {} were dropped.", count(dropped))
        }
        (0, 0) => format!("{start}, and any later ones may be lost."),
        (0, unsettled) => format!("{start} and {} are not known to have arrived.", count(unsettled)),
        (dropped, unsettled) => {
            format!("{start}, {} were dropped and {} are not known to have arrived.", count(dropped), count(unsettled))
        }
    }
}

pub fn export(summaries: &[Summary]) -> Vec<String> {
    let mut dropped = totals(
        summaries.iter().flat_map(|summary| &summary.records.dropped).map(|(reason, records)| (*reason, [*records])),
    );
    let exports = || summaries.iter().map(|summary| &summary.export);
    let sum = |amount: fn(&ExportStatus) -> u64| total(exports().map(amount));
    let spans = sum(|export| export.spans_accepted);
    let metric_requests = sum(|export| export.metric_requests_accepted);
    let mut lines = Vec::new();
    let found_nobody = exports().any(|export| export.is_default) && spans == 0 && metric_requests == 0;
    if found_nobody && dropped.remove(&DropReason::NoCollector).is_some() {
        lines.push(format!("  Nothing was exported: no collector is listening. {ADD_ENDPOINT}"));
    } else {
        if found_nobody {
            lines.push(format!("  Nothing was exported to the default endpoint. {ADD_ENDPOINT}"));
        } else if let Some(endpoint) = exports().find_map(|export| export.traces_endpoint.as_ref()) {
            lines.push(format!("  Sent {} to {endpoint}.", counted(spans, "span", "spans")));
            lines.push(fates(summaries));
        } else if let Some(endpoint) = exports().find_map(|export| export.metrics_endpoint.as_ref()) {
            let outcome = if metric_requests > 0 { "Sent metrics" } else { "No metrics are known to have got" };
            lines.push(format!("  {outcome} to {endpoint}."));
        }
        if let Some(error) = exports().find_map(|export| export.last_error.as_ref()) {
            lines.push(format!("  Last export error: {error}"));
        }
    }
    lines.extend(
        dropped.iter().map(|(reason, [records])| format!("  Dropped {}: {}.", count(*records), reason.explanation())),
    );
    for (number, one, many) in [
        (sum(|export| export.metric_requests_dropped), "request of metrics", "requests of metrics"),
        (sum(|export| export.metric_points_rejected), "metric point", "metric points"),
        (sum(|export| export.profiles_dropped), "profile", "profiles"),
    ] {
        if number > 0 {
            lines.push(format!("  The collector did not take {}.", counted(number, one, many)));
        }
    }
    lines
}
