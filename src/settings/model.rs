//! The resolved settings, as the rest of the crate reads them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, Uri};

use super::{Proxies, TlsFiles};
use crate::host::log;
use crate::model::kernel_name::class::Rule;
use crate::semconv;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub enabled: bool,
    pub log_level: log::Level,
    pub source: SourceSettings,
    pub pipeline: PipelineSettings,
    pub export: ExportSettings,
    pub service_name: Option<String>,
    pub resource_attributes: Vec<(String, String)>,
    pub record: Option<PathBuf>,
    pub profile_listen: Option<SocketAddr>,
    /// Whether we may patch Python's modules, so that GPU work finds the application's spans by itself.
    pub python_patches: bool,
    pub disabled_integrations: Vec<&'static str>,
}

impl Settings {
    /// Whether the user chose `service.name`. Only then does it win over a name that the application sets in code.
    pub fn names_the_service(&self) -> bool {
        self.service_name.is_some() || self.resource_attributes.iter().any(|(key, _)| key == semconv::SERVICE_NAME)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceSettings {
    pub api_calls: ApiCalls,
    pub cupti_path: Option<PathBuf>,
    pub start: Start,
    /// The share of the program's time that tracing may cost. It is `None` under `full`, which has no budget.
    pub overhead_budget: Option<f64>,
    pub pc_sampling: PcSampling,
    pub detach: Detach,
    /// Whether events may hold the names of source files, and line numbers.
    pub source_lines: bool,
}

/// When the driver's hooks count in CUPTI's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detach {
    Off,
    /// CUPTI goes when it costs more than the budget, and comes back in bursts.
    Auto,
    /// CUPTI is never attached, since a process that has had it cannot be checkpointed.
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PcSampling {
    Off,
    On,
    /// Sampling runs only while a client asks for a profile.
    Armed,
}

/// When collection starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Now,
    /// Collection starts this long after CUDA does.
    Delay(Duration),
    /// Collection starts once this many NVTX ranges of this name have ended.
    Ranges {
        name: String,
        count: u32,
    },
    /// Collection runs from each `cudaProfilerStart` until `cudaProfilerStop`.
    Profiler,
    /// Collection starts when the program calls `resume`.
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiCalls {
    /// Calls that launch, copy, wait, allocate or load.
    Work,
    /// Those, and also getters, setters and queries.
    All,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PipelineSettings {
    pub mode: Mode,
    /// How many spans `auto` may make in a second.
    pub span_budget: u32,
    pub max_spans_per_trace: u32,
    /// Kernel names with metric series of their own, on each device.
    pub max_kernel_series: u32,
    pub kernel_classes: Vec<Rule>,
    pub metric_interval: Option<Duration>,
    pub temporality: Temporality,
    pub sampler: Sampler,
    /// Work that is unfinished this long after its launch is reported.
    pub stall_after: Duration,
    pub findings: Thresholds,
    pub limits: SpanLimits,
    pub exemplar_filter: ExemplarFilter,
}

/// The most that one span may carry. What goes beyond a count is left out, and counted in the span's `dropped_*_count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanLimits {
    pub attributes: usize,
    /// The characters in a text attribute of a span, an event or a link. `None` is no limit.
    pub value_length: Option<usize>,
    pub events: usize,
    pub links: usize,
    pub event_attributes: usize,
    pub link_attributes: usize,
}

/// Which measurements may become exemplars.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExemplarFilter {
    AlwaysOn,
    AlwaysOff,
    /// Only a measurement that belongs to a sampled span may.
    TraceBased,
}

/// What makes a finding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    pub enabled: bool,
    pub long_kernel: Duration,
    pub long_gap: Duration,
    pub small_copy: usize,
    pub small_grid: f64,
    pub loop_repeats: u32,
    pub least_cost: Duration,
    pub least_share: f64,
    pub warm_up: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    /// Whether a sampled parent is enough.
    pub follows_parent: bool,
    /// The share of the other traces that get spans.
    pub ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Auto,
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temporality {
    Cumulative,
    Delta,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExportSettings {
    /// Each of these three is `None` when its signal is switched off.
    pub traces: Option<Destination>,
    pub metrics: Option<Destination>,
    pub profiles: Option<Destination>,
    pub queue_bytes: usize,
    /// The longest that the program's exit waits for us.
    pub shutdown_timeout: Duration,
}

/// Where and how one signal is sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// An `http` or `https` URL: with the signal's path for OTLP/HTTP, with no path for gRPC.
    pub url: Uri,
    /// The Unix socket to connect to, in place of the URL's host.
    pub socket: Option<PathBuf>,
    /// Nobody set an endpoint, so it is no error if nothing listens.
    pub is_default: bool,
    pub protocol: Protocol,
    pub compression: Compression,
    /// Values are marked sensitive, so that `Debug` hides them.
    pub headers: HeaderMap,
    /// How long to wait for a connection, and then for a reply.
    pub timeout: Duration,
    pub tls: TlsFiles,
    pub proxies: Proxies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    HttpProtobuf,
    HttpJson,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}
