//! Folding launches that come too fast to get spans changes no total.

use std::collections::BTreeMap;

use cupti_otel::internal::model::event::*;
use cupti_otel::internal::settings::Mode;

use super::program::{Program, span};
use crate::support::collected::{Collected, in_mode};
use crate::support::telemetry::{SpanExt, hex};

const KERNELS: [&str; 5] = ["add", "multiply", "reduce", "scan", "sort"];

/// Three threads launch for three requests, in and out of windows and ranges, until a kernel faults.
fn run(seed: u64, span_budget: u32) -> Collected {
    let (mut settings, mut random) = (in_mode(Mode::Auto), fastrand::Rng::with_seed(seed));
    settings.pipeline.span_budget = span_budget;
    let mut program = Program::new(&settings);
    for stretch in 0..60 {
        program.recorded = if stretch % 10 == 0 { Recorded::InWindow { one_in: 10 } } else { Recorded::No };
        program.parent = Some(span(random.u8(1..4)));
        let (has_range, threads) = (random.bool(), if stretch == 59 { 1 } else { random.u32(1..4) });
        program.thread = ThreadId(1);
        if has_range {
            program.push("layer");
        }
        for _ in 0..if program.recorded.is_whole() { 20 } else { random.u32(1000..3000) } {
            program.thread = ThreadId(random.u32(1..=threads));
            let name = KERNELS[random.usize(..KERNELS.len())];
            let (call, work) = (program.call("cudaLaunchKernel", CallKind::Kernel), program.kernel(name));
            let kernel = program.name(name);
            program.event(Event::Call(Call {
                launched: Launched::Kernel { name: kernel, blocks: 1 << random.u32(..3) },
                ..call
            }));
            if program.recorded.is_whole() {
                let op = program.op(work, 0);
                program.undelivered.push(Op { end: Time(op.end.0 - random.i64(0..9000)), ..op });
            }
        }
        program.thread = ThreadId(1);
        if has_range {
            program.pop();
        }
        if stretch % 20 == 9 {
            program.wait(1);
        }
    }
    let call = program.call("cudaDeviceSynchronize", CallKind::Synchronize);
    program.event(Event::Call(Call { error: Some(CudaError::Runtime(700)), ..call }));
    program.finish()
}

fn totals_by_request(collected: &Collected) -> BTreeMap<(String, &str), u64> {
    let mut totals = BTreeMap::new();
    for work in collected.spans.of("work") {
        for (key, scale) in [("gpu.work.calls", 1.0), ("gpu.work.kernels", 1.0), ("gpu.work.kernel_time", 1e9)] {
            *totals.entry((hex(&work.parent_span_id), key)).or_default() += (work.number(key) * scale).round() as u64;
        }
    }
    totals
}

#[test]
fn every_total_is_the_same_as_if_each_launch_had_gone_singly() {
    for seed in 0..4 {
        let [mut folded, mut single] = [2000, u32::MAX].map(|span_budget| run(seed, span_budget));
        assert_eq!(folded.metrics.total("cupti_otel.records"), single.metrics.total("cupti_otel.records"));
        for collected in [&mut folded, &mut single] {
            collected.metrics.series.retain(|(name, ..), _| name != "cupti_otel.records");
        }
        assert_eq!(folded.metrics.series, single.metrics.series);
        assert!(folded.metrics.total("gpu.kernel.launches") > 50_000.0);
        assert_eq!(totals_by_request(&folded), totals_by_request(&single));
        let omitted = folded.spans.of("work").into_iter().filter_map(|work| work.attribute("gpu.work.omitted"));
        let omitted: f64 = omitted.map(|count| count.parse::<f64>().unwrap()).sum();
        assert_eq!(omitted + folded.spans.records() as f64, folded.summary.records.seen as f64);
        assert_eq!(folded.summary.findings, single.summary.findings);
        let last = |it: &Collected| it.spans.all.iter().find_map(|span| span.attribute("gpu.work.last_kernels"));
        assert_eq!(last(&folded).unwrap(), last(&single).unwrap());
    }
}
