//! What must be exported for `tests/gpu/programs/tour.cu`, whether it runs live or is replayed.

use super::telemetry::{Metrics, SpanExt, Spans};

const MIB: f64 = (1 << 20) as f64;

pub fn check(spans: &Spans, metrics: &Metrics) {
    check_tree(spans);
    check_attributes(spans);
    check_metrics(spans, metrics);
}

fn check_tree(spans: &Spans) {
    let paths = ["kernel", "memcpy", "memset"].into_iter().flat_map(|operation| spans.paths(operation));
    assert_eq!(
        paths.map(|(path, count)| format!("{count} {path}")).collect::<Vec<_>>(),
        [
            "3 gpu work > cuLaunchKernel > spin",
            "20 gpu work > cudaGraphLaunch > graph > add<float, 2>",
            "100 gpu work > cudaLaunchKernel > add<float, 1>",
            "1 gpu work > cudaLaunchKernel > reverse_blocks",
            "40 gpu work > cudaLaunchKernel > spin",
            "5 gpu work > cudaGraphLaunch > graph > memcpy device_to_host",
            "1 gpu work > cudaMemcpy > memcpy host_to_device",
            "1 gpu work > cudaMemcpy2DAsync > memcpy device_to_host",
            "1 gpu work > cudaMemcpyAsync > memcpy device_to_device",
            "1 gpu work > cudaMemcpyPeerAsync > memcpy device_to_device",
            "5 gpu work > cudaGraphLaunch > graph > memset",
            "1 gpu work > cudaMemsetAsync > memset",
        ]
    );
    let calls = spans.of("api");
    assert_eq!(calls.iter().filter(|call| call.attribute("gpu.graph.captured").is_some()).count(), 6);
    assert!(calls.iter().all(|call| !call.name.contains("Get")), "getters are left out");
    assert_eq!(spans.named("cudaStreamSynchronize").len(), 5);
    assert!(spans.of("graph").iter().all(|graph| graph.number("gpu.graph.nodes") == 6.0));
}

fn check_attributes(spans: &Spans) {
    let reverse = spans.only("reverse_blocks");
    let shape =
        ["name", "grid", "block", "shared_memory"].map(|key| reverse.attribute(&format!("gpu.kernel.{key}")).unwrap());
    assert_eq!(shape, ["reverse_blocks(float*)", "8192x1x1", "128x1x1", "512"]);
    assert!(reverse.number("gpu.kernel.registers") > 0.0 && reverse.number("gpu.stream.id") > 0.0);
    let launched = spans.parent(reverse).unwrap().start_time_unix_nano;
    assert_eq!(reverse.number("gpu.queue.delay"), (reverse.start_time_unix_nano - launched) as f64 / 1e9);
    assert!(spans.named("spin").iter().any(|spin| spin.attribute("gpu.kernel.grid").unwrap() == "2x3x4"));

    for (call, bytes, direction) in [
        ("cudaMemcpy", 4.0 * MIB, "host_to_device"),
        ("cudaMemcpy2DAsync", 16384.0, "device_to_host"),
        ("cudaMemcpyPeerAsync", 4096.0, "device_to_device"),
    ] {
        let call = spans.only(call);
        assert_eq!(
            (call.number("gpu.memcpy.size"), call.attribute("gpu.memcpy.direction").unwrap().as_str()),
            (bytes, direction)
        );
    }
    assert_eq!(spans.only("memcpy host_to_device").attribute("gpu.memcpy.pageable").unwrap(), "true");
    assert_eq!(spans.only("cudaMallocAsync").number("gpu.allocation.size"), 8.0 * MIB);
    assert!(spans.all.iter().any(|span| span.number("gpu.module.size") > 0.0), "the first launch loads the module");

    let failed = spans.all.iter().filter(|span| span.status.as_ref().is_some_and(|status| status.code == 2));
    let mut failed: Vec<_> =
        failed.map(|span| format!("{} {}", span.name, span.attribute("error.type").unwrap())).collect();
    failed.sort();
    assert_eq!(
        failed,
        [
            "cudaLaunchKernel cudaErrorInvalidValue",
            "cudaMalloc cudaErrorMemoryAllocation",
            "gpu work cudaErrorMemoryAllocation"
        ]
    );
}

fn check_metrics(spans: &Spans, metrics: &Metrics) {
    let launches: Vec<_> = metrics
        .by("gpu.kernel.launches", "gpu.kernel.name")
        .into_iter()
        .map(|(name, n)| format!("{n} {name}"))
        .collect();
    assert_eq!(launches, ["100 add<float, 1>", "20 add<float, 2>", "1 reverse_blocks", "43 spin"]);
    assert_eq!(metrics.total("gpu.kernel.duration"), 164.0);
    let copied: Vec<f64> = metrics.by("gpu.memcpy.io", "gpu.memcpy.direction").into_values().collect();
    assert_eq!(copied, [4.0 * MIB + 4096.0, 20.0 * MIB + 16384.0, 4.0 * MIB]);
    assert_eq!(metrics.total("gpu.memory.allocated"), 4.0 * MIB);

    let seconds = |operation| spans.of(operation).iter().map(|span| span.nanos()).sum::<u64>() as f64 / 1e9;
    assert!((metrics.total("gpu.kernel.time") - seconds("kernel")).abs() < 1e-9);
    // Four threads' kernels overlap, so the union is well below the sum.
    let (busy, sum) = (metrics.total("gpu.busy.time"), seconds("kernel") + seconds("memcpy") + seconds("memset"));
    assert!(sum / 5.0 < busy && busy < sum * 0.9, "busy {busy} of {sum}");
    assert_eq!(metrics.by("gpu.busy.time", "hw.id").into_keys().next(), spans.of("kernel")[0].attribute("hw.id"));
}
