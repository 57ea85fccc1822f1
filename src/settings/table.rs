//! The one table of settings. An entry's comment is its meaning in the manual and in the example file.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::endpoint::{Endpoint, Url};
use super::integrations::IntegrationNames;
use super::kinds::{Address, Choice, Count, FilePath, Size, Switch, Text, Time, Timeout};
use super::pairs::{Attribute, Attributes, ClassRules, Header, Headers};
use super::sampling::{Percentage, Ratio, SAMPLERS, SamplerName, StartCondition};
use super::setting::{AnySetting, Setting, Standard};
use super::{ApiCalls, Compression, Detach, Mode, PcSampling, Protocol, Start, Temporality};
use crate::host::log::Level;
use crate::model::kernel_name::class::Rule;

macro_rules! settings {
    ($(#[doc = $meaning:literal] $name:ident: $type:ty = { $($field:ident: $value:expr),* $(,)? })*) => {
        $(#[doc = $meaning] pub static $name: Setting<$type> =
            Setting { $($field: $value,)* #[cfg(test)] meaning: $meaning };)*
        pub static ALL: &[&dyn AnySetting] = &[$(&$name),*];
    };
}

settings! {
    /// Whether to trace at all.
    ENABLED: bool = {
        key: "enabled", kind: &Switch, default: true,
        standard: Standard::OffWhen("OTEL_SDK_DISABLED", "true"),
    }
    /// `auto` stays inside its budgets; `full` makes a span of every record.
    MODE: Mode = {
        key: "mode", kind: &Choice(&[("auto", Mode::Auto), ("full", Mode::Full)]), default: Mode::Auto,
        standard: Standard::None,
    }
    /// The collector's URL. Unset, it is `http://localhost:4318`, or port 4317 for gRPC.
    ENDPOINT: Option<Endpoint> = {
        key: "endpoint", kind: &Url, default: None,
        standard: Standard::Otlp("ENDPOINT"),
    }
    /// `grpc`, `http/protobuf` or `http/json`. Unset, `grpc://` or port 4317 in the endpoint means `grpc`.
    PROTOCOL: Protocol = {
        key: "protocol",
        kind: &Choice(&[
            ("grpc", Protocol::Grpc),
            ("http/protobuf", Protocol::HttpProtobuf),
            ("http/json", Protocol::HttpJson),
            ("http", Protocol::HttpProtobuf),
        ]),
        default: Protocol::HttpProtobuf,
        standard: Standard::Otlp("PROTOCOL"),
    }
    /// `none`, `gzip` or `zstd`.
    COMPRESSION: Compression = {
        key: "compression",
        kind: &Choice(&[("none", Compression::None), ("gzip", Compression::Gzip), ("zstd", Compression::Zstd)]),
        default: Compression::None,
        standard: Standard::Otlp("COMPRESSION"),
    }
    /// Sent with each request, such as an API key.
    HEADERS: Vec<Header> = {
        key: "headers", kind: &Headers, default: Vec::new(),
        standard: Standard::Otlp("HEADERS"),
    }
    /// The longest wait for a connection, and then for a reply.
    TIMEOUT: Duration = {
        key: "timeout", kind: &Timeout, default: Duration::from_secs(10),
        standard: Standard::Otlp("TIMEOUT"),
    }
    /// A PEM file of the authorities that vouch for the collector.
    CERTIFICATE: Option<PathBuf> = {
        key: "certificate", kind: &FilePath, default: None,
        standard: Standard::Otlp("CERTIFICATE"),
    }
    /// A PEM file of the certificate to show the collector, for mutual TLS.
    CLIENT_CERTIFICATE: Option<PathBuf> = {
        key: "client_certificate", kind: &FilePath, default: None,
        standard: Standard::Otlp("CLIENT_CERTIFICATE"),
    }
    /// A PEM file of that certificate's private key.
    CLIENT_KEY: Option<PathBuf> = {
        key: "client_key", kind: &FilePath, default: None,
        standard: Standard::Otlp("CLIENT_KEY"),
    }
    /// Whether to export spans.
    TRACES: bool = {
        key: "traces", kind: &Switch, default: true,
        standard: Standard::OffWhen("OTEL_TRACES_EXPORTER", "none"),
    }
    /// Whether to export metrics.
    METRICS: bool = {
        key: "metrics", kind: &Switch, default: true,
        standard: Standard::OffWhen("OTEL_METRICS_EXPORTER", "none"),
    }
    /// The service's name. Unset, it is the program's, or the Python script's or module's.
    SERVICE_NAME: Option<String> = {
        key: "service_name", kind: &Text, default: None,
        standard: Standard::Variable("OTEL_SERVICE_NAME"),
    }
    /// Added to the resource, over what was detected.
    RESOURCE_ATTRIBUTES: Vec<Attribute> = {
        key: "resource_attributes", kind: &Attributes, default: Vec::new(),
        standard: Standard::Variable("OTEL_RESOURCE_ATTRIBUTES"),
    }
    /// The time between exports of metrics. Unset, it is 1s while there is new work and 10s otherwise.
    METRIC_INTERVAL: Option<Duration> = {
        key: "metric_interval", kind: &Time { least: Duration::from_millis(10) }, default: None,
        standard: Standard::Variable("OTEL_METRIC_EXPORT_INTERVAL"),
    }
    /// `cumulative` or `delta` metrics.
    TEMPORALITY: Temporality = {
        key: "temporality",
        kind: &Choice(&[
            ("cumulative", Temporality::Cumulative),
            ("delta", Temporality::Delta),
            ("lowmemory", Temporality::Delta),
        ]),
        default: Temporality::Cumulative,
        standard: Standard::Variable("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"),
    }
    /// How much `auto` may slow the program, above the price of being attached.
    OVERHEAD_BUDGET: f64 = {
        key: "overhead_budget", kind: &Percentage, default: 0.02,
        standard: Standard::None,
    }
    /// Spans a second under `auto`. Metrics count every record regardless.
    SPAN_BUDGET: u32 = {
        key: "span_budget", kind: &Count { least: 1 }, default: 2000,
        standard: Standard::None,
    }
    /// The most GPU spans in one trace; at least 16.
    MAX_SPANS_PER_TRACE: u32 = {
        key: "max_spans_per_trace", kind: &Count { least: 16 }, default: 2000,
        standard: Standard::None,
    }
    /// Which traces get spans, by OpenTelemetry's names. An unsampled parent never does.
    SAMPLER: SamplerName = {
        key: "sampler", kind: &SAMPLERS, default: SamplerName::DEFAULT,
        standard: Standard::Variable("OTEL_TRACES_SAMPLER"),
    }
    /// The share of traces that `traceidratio` keeps, from 0 to 1.
    SAMPLER_ARG: f64 = {
        key: "sampler_arg", kind: &Ratio, default: 1.0,
        standard: Standard::Variable("OTEL_TRACES_SAMPLER_ARG"),
    }
    /// When to start collecting: `now`, a delay such as `30s`, `range:NAME:COUNT`, `profiler` or `resume`.
    START: Start = {
        key: "start", kind: &StartCondition, default: Start::Now,
        standard: Standard::None,
    }
    /// GPU work that is unfinished this long after its launch is reported.
    STALL_AFTER: Duration = {
        key: "stall_after", kind: &Time { least: Duration::from_secs(1) }, default: Duration::from_secs(60),
        standard: Standard::None,
    }
    /// Whether to look for findings.
    FINDINGS: bool = {
        key: "findings", kind: &Switch, default: true,
        standard: Standard::None,
    }
    /// A kernel that runs this long is a finding.
    LONG_KERNEL: Duration = {
        key: "long_kernel", kind: &Time { least: Duration::from_micros(1) }, default: Duration::from_millis(100),
        standard: Standard::None,
    }
    /// A GPU that is idle this long is a finding.
    LONG_GAP: Duration = {
        key: "long_gap", kind: &Time { least: Duration::from_micros(1) }, default: Duration::from_millis(10),
        standard: Standard::None,
    }
    /// A copy of at most this size is small: a finding if awaited in a loop, but not for being pageable.
    SMALL_COPY: usize = {
        key: "small_copy", kind: &Size { least: 1 }, default: 65536,
        standard: Standard::None,
    }
    /// A grid with blocks for less than this share of the multiprocessors is small.
    SMALL_GRID: f64 = {
        key: "small_grid", kind: &Ratio, default: 0.25,
        standard: Standard::None,
    }
    /// Waits or reallocations at one place within a second that make a loop.
    LOOP_REPEATS: u32 = {
        key: "loop_repeats", kind: &Count { least: 1 }, default: 10,
        standard: Standard::None,
    }
    /// What small costs at one place must add up to within a second to be a finding.
    FINDING_COST: Duration = {
        key: "finding_cost", kind: &Time { least: Duration::ZERO }, default: Duration::from_millis(2),
        standard: Standard::None,
    }
    /// The share of the time since the first of them that they must also reach.
    FINDING_SHARE: f64 = {
        key: "finding_share", kind: &Ratio, default: 0.02,
        standard: Standard::None,
    }
    /// Loading code is a finding once the program has launched for this long without.
    WARM_UP: Duration = {
        key: "warm_up", kind: &Time { least: Duration::ZERO }, default: Duration::from_secs(1),
        standard: Standard::None,
    }
    /// Kernel names with metric series of their own, on each GPU.
    MAX_KERNEL_SERIES: u32 = {
        key: "max_kernel_series", kind: &Count { least: 1 }, default: 200,
        standard: Standard::None,
    }
    /// Words in kernels' names and their classes, such as `my_attn=attention`, which come before the built-in ones.
    KERNEL_CLASSES: Vec<Rule> = {
        key: "kernel_classes", kind: &ClassRules, default: Vec::new(),
        standard: Standard::None,
    }
    /// Memory for what the collector has not taken yet; at least 4MiB.
    QUEUE_SIZE: usize = {
        key: "queue_size", kind: &Size { least: 4 << 20 }, default: 64 << 20,
        standard: Standard::None,
    }
    /// The longest that the program's exit waits for the last export.
    SHUTDOWN_TIMEOUT: Duration = {
        key: "shutdown_timeout", kind: &Time { least: Duration::ZERO }, default: Duration::from_secs(2),
        standard: Standard::None,
    }
    /// `work` traces calls that launch, copy, wait, allocate or load; `all` adds getters and queries.
    API_CALLS: ApiCalls = {
        key: "api_calls", kind: &Choice(&[("work", ApiCalls::Work), ("all", ApiCalls::All)]), default: ApiCalls::Work,
        standard: Standard::None,
    }
    /// `auto` attaches CUPTI only in bursts where it costs more than the budget; `off` keeps it attached; `always` never attaches it, so that the process can be checkpointed.
    DETACH: Detach = {
        key: "detach",
        kind: &Choice(&[
            ("auto", Detach::Auto), ("off", Detach::Off), ("always", Detach::Always),
            ("on", Detach::Auto), ("true", Detach::Auto), ("yes", Detach::Auto), ("1", Detach::Auto),
            ("false", Detach::Off), ("no", Detach::Off), ("0", Detach::Off),
        ]),
        default: Detach::Auto,
        standard: Standard::None,
    }
    /// Whether source files' names and line numbers may leave the process, in findings, outliers and profiles.
    SOURCE_LINES: bool = {
        key: "source_lines", kind: &Switch, default: true,
        standard: Standard::None,
    }
    /// Whether to patch Python's modules, to find the application's spans and to watch the garbage collector.
    PYTHON_PATCHES: bool = {
        key: "python_patches", kind: &Switch, default: true,
        standard: Standard::None,
    }
    /// Python integrations to turn off, such as `vllm,sglang`. `doctor` lists them all.
    DISABLED_INTEGRATIONS: Vec<&'static str> = {
        key: "disabled_integrations", kind: &IntegrationNames, default: Vec::new(),
        standard: Standard::None,
    }
    /// `on` samples what each kernel waits for; `armed` only makes ready for `cupti-otel profile`.
    PC_SAMPLING: PcSampling = {
        key: "pc_sampling",
        kind: &Choice(&[
            ("off", PcSampling::Off), ("on", PcSampling::On), ("armed", PcSampling::Armed),
            ("false", PcSampling::Off), ("no", PcSampling::Off), ("0", PcSampling::Off),
            ("true", PcSampling::On), ("yes", PcSampling::On), ("1", PcSampling::On),
        ]),
        default: PcSampling::Off,
        standard: Standard::None,
    }
    /// An address such as `127.0.0.1:8886` where anyone who can connect may ask for a profile.
    PROFILE_LISTEN: Option<SocketAddr> = {
        key: "profile_listen", kind: &Address, default: None,
        standard: Standard::None,
    }
    /// Whether to export PC samples as OTLP profiles, a signal that is still alpha.
    PROFILES: bool = {
        key: "profiles", kind: &Switch, default: false,
        standard: Standard::None,
    }
    /// The libcupti to load. Unset, it is searched for.
    CUPTI_PATH: Option<PathBuf> = {
        key: "cupti_path", kind: &FilePath, default: None,
        standard: Standard::None,
    }
    /// Where to write a recording for `cupti-otel replay`.
    RECORD: Option<PathBuf> = {
        key: "record", kind: &FilePath, default: None,
        standard: Standard::None,
    }
    /// `off`, `warn` or `debug` messages on stderr.
    LOG_LEVEL: Level = {
        key: "log_level",
        kind: &Choice(&[("off", Level::Off), ("warn", Level::Warn), ("debug", Level::Debug), ("warning", Level::Warn)]),
        default: Level::Warn,
        standard: Standard::None,
    }
}

pub fn find(key: &str) -> Option<&'static dyn AnySetting> {
    ALL.iter().copied().find(|setting| setting.key() == key)
}

pub fn keys() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|setting| setting.key())
}
