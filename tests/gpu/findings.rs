//! The slow example's planted problems reach the trace and the counter, and its twin has none.

use std::collections::BTreeSet;

use crate::harness::{GPU, Traced};
use crate::support::planted::PLANTED;
use crate::support::telemetry::labels;

fn findings_of(example: &str) -> BTreeSet<(String, String)> {
    let _alone = GPU.write();
    let traced = Traced::run(&[("CUPTI_OTEL_START", "range:warm-up:1")], &["python", example]);
    let events: Vec<_> =
        traced.spans.all.iter().flat_map(|span| &span.events).map(|it| labels(&it.attributes)).collect();
    let counted: f64 = events.iter().map(|event| event["gpu.finding.count"].parse::<f64>().unwrap()).sum();
    assert_eq!(traced.metrics.total("gpu.findings"), counted);
    events.iter().map(|event| (event["gpu.finding.kind"].clone(), event["gpu.finding.range"].clone())).collect()
}

#[test]
fn the_slow_example_has_its_planted_findings() {
    assert_eq!(findings_of("examples/slow.py"), PLANTED.map(|(kind, range)| (kind.into(), range.into())).into());
}

#[test]
fn the_mended_example_has_no_findings() {
    assert_eq!(findings_of("examples/mended.py"), BTreeSet::new());
}
