# Every setting of cupti-otel, with its default. A key with no value is unset.
#
#     cupti-otel run --config example.yaml -- python train.py
#
# Flags and variables override this file. Each key's variable is CUPTI_OTEL_ and the key in upper case.
# Relative paths are relative to this file. `headers`, `resource_attributes` and `kernel_classes` take a mapping:
#
#     headers:
#       api-key: abc123

# Whether to trace at all.
enabled: true

# `auto` stays inside its budgets; `full` makes a span of every record.
mode: auto

# The collector's URL. Unset, it is `http://localhost:4318`, or port 4317 for gRPC.
endpoint:

# `grpc`, `http/protobuf` or `http/json`. Unset, `grpc://` or port 4317 in the endpoint means `grpc`.
# protocol: http/protobuf

# `none`, `gzip` or `zstd`.
compression: none

# Sent with each request, such as an API key.
headers:

# The longest wait for a connection, and then for a reply.
timeout: 10s

# A PEM file of the authorities that vouch for the collector.
certificate:

# A PEM file of the certificate to show the collector, for mutual TLS.
client_certificate:

# A PEM file of that certificate's private key.
client_key:

# Whether to export spans.
traces: true

# Whether to export metrics.
metrics: true

# The service's name. Unset, it is the program's, or the Python script's or module's.
service_name:

# Added to the resource, over what was detected.
resource_attributes:

# The time between exports of metrics. Unset, it is 1s while there is new work and 10s otherwise.
metric_interval:

# `cumulative` or `delta` metrics.
temporality: cumulative

# How much `auto` may slow the program, above the price of being attached.
overhead_budget: 2%

# Spans a second under `auto`. Metrics count every record regardless.
span_budget: 2000

# The most GPU spans in one trace; at least 16.
max_spans_per_trace: 2000

# Which traces get spans, by OpenTelemetry's names. An unsampled parent never does.
sampler: parentbased_always_on

# The share of traces that `traceidratio` keeps, from 0 to 1.
sampler_arg: 1

# When to start collecting: `now`, a delay such as `30s`, `range:NAME:COUNT`, `profiler` or `resume`.
start: now

# GPU work that is unfinished this long after its launch is reported.
stall_after: 1m

# Whether to look for findings.
findings: true

# A kernel that runs this long is a finding.
long_kernel: 100ms

# A GPU that is idle this long is a finding.
long_gap: 10ms

# A copy of at most this size is small: a finding if awaited in a loop, but not for being pageable.
small_copy: 65536

# A grid with blocks for less than this share of the multiprocessors is small.
small_grid: 0.25

# Waits or reallocations at one place within a second that make a loop.
loop_repeats: 10

# What small costs at one place must add up to within a second to be a finding.
finding_cost: 2ms

# The share of the time since the first of them that they must also reach.
finding_share: 0.02

# Loading code is a finding once the program has launched for this long without.
warm_up: 1s

# Kernel names with metric series of their own, on each GPU.
max_kernel_series: 200

# Words in kernels' names and their classes, such as `my_attn=attention`, which come before the built-in ones.
kernel_classes:

# Memory for what the collector has not taken yet; at least 4MiB.
queue_size: 64MiB

# The longest that the program's exit waits for the last export.
shutdown_timeout: 2s

# `work` traces calls that launch, copy, wait, allocate or load; `all` adds getters and queries.
api_calls: work

# `auto` attaches CUPTI only in bursts where it costs more than the budget; `off` keeps it attached; `always` never attaches it, so that the process can be checkpointed.
detach: auto

# Whether source files' names and line numbers may leave the process, in findings, outliers and profiles.
source_lines: true

# Whether to patch Python's modules, to find the application's spans and to watch the garbage collector.
python_patches: true

# Python integrations to turn off, such as `vllm,sglang`. `doctor` lists them all.
disabled_integrations:

# `on` samples what each kernel waits for; `armed` only makes ready for `cupti-otel profile`.
pc_sampling: off

# An address such as `127.0.0.1:8886` where anyone who can connect may ask for a profile.
profile_listen:

# Whether to export PC samples as OTLP profiles, a signal that is still alpha.
profiles: false

# The libcupti to load. Unset, it is searched for.
cupti_path:

# Where to write a recording for `cupti-otel replay`.
record:

# `off`, `warn` or `debug` messages on stderr.
log_level: warn
