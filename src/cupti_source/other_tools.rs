//! NVIDIA's own tools, under which we stand aside: they need CUPTI, or the hooks beneath it, to themselves.

use crate::guest::Environment;

/// Each tool, variables that it sets for its target, and parts of the paths that it injects.
const TOOLS: [(&str, &[&str], &[&str]); 3] = [
    ("Nsight Systems", &["NSYS_PROFILING_SESSION_ID", "QUADD_INJECTION_PROXY"], &["libToolsInjection"]),
    ("compute-sanitizer", &["NV_SANITIZER_INJECTION_PORT_BASE"], &["libsanitizer-collection"]),
    ("Nsight Compute", &["NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_PORT_BASE"], &["libcuda-injection"]),
];

/// The tool that this process runs under.
pub fn profiler_in(environment: &Environment) -> Option<&'static str> {
    let injected: Vec<&str> =
        ["CUDA_INJECTION64_PATH", "LD_PRELOAD"].iter().filter_map(|name| environment.get(name)).collect();
    let is_here = |(_, variables, libraries): &&(&str, &[&str], &[&str])| {
        variables.iter().any(|name| environment.get_os(name).is_some())
            || libraries.iter().any(|library| injected.iter().any(|paths| paths.contains(library)))
    };
    TOOLS.iter().find(is_here).map(|tool| tool.0)
}
