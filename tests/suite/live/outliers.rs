//! Each cause of a slow request is found in a running process, and again from its recording.

use std::collections::BTreeMap;

use crate::support::stand_in::Cuda;
use crate::support::telemetry::{SpanExt, Spans};
use crate::support::traced::{Program, replay, span_id};

/// These are in the order of the requests in `outliers.c`, from span 2.
const CAUSES: [&str; 10] = [
    "gpu_work",
    "gpu_work",
    "gpu_work",
    "code_load",
    "queued",
    "other_process",
    "garbage_collection",
    "host",
    "code_load",
    "host",
];

fn attribute_by_request(spans: &Spans, key: &str) -> BTreeMap<String, String> {
    let slow = spans.of("work").into_iter().filter(|work| work.attribute("gpu.slow.cause").is_some());
    slow.map(|work| (spans.owner(work), work.attribute(key).unwrap())).collect()
}

#[test]
fn each_cause_is_found_with_few_records_or_with_all() {
    let folder = tempfile::tempdir().unwrap();
    let runs = [(Cuda::V13_0, "auto"), (Cuda::V12_8, "auto"), (Cuda::V13_5, "full")].map(|(cuda, mode)| {
        let recording = folder.path().join(format!("{cuda:?}.rec"));
        let program = Program::scenario("slow_requests").on(cuda).set("mode", mode).set("overhead_budget", "0.1%");
        (program.set("record", &recording).start(), recording)
    });
    let expected: BTreeMap<_, _> = (2..).map(span_id).zip(CAUSES.map(str::to_owned)).collect();
    for (running, recording) in runs {
        let spans = running.finish().silent().spans;
        let evidence = attribute_by_request(&spans, "gpu.slow.evidence");
        assert_eq!(attribute_by_request(&spans, "gpu.slow.cause"), expected, "{recording:?}: {evidence:#?}");
        assert_eq!(attribute_by_request(&replay(&recording).0, "gpu.slow.cause"), expected, "{recording:?}");
        // The first slow kernel made it a suspect, so its repeat was recorded.
        assert!(evidence[&span_id(3)].ends_with("is filter, at 600 ms."), "{evidence:#?}");
        let busy: f64 = attribute_by_request(&spans, "gpu.work.busy")[&span_id(2)].parse().unwrap();
        assert!(busy > 0.59, "{busy}");
    }
}
