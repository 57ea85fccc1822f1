//! The name, unit and meaning of every span, attribute and metric that we emit.
//!
//! These names are a contract with users' queries and dashboards. A test holds `docs/telemetry.md` to these tables.

use crate::model::event::{AttachmentState, Direction, SamplerState, SourceState, Timing};

pub const SCOPE: &str = env!("CARGO_PKG_NAME");

pub const WORK_SPAN: &str = "gpu work";
pub const DETAIL_SPAN: &str = "gpu detail";
pub const GRAPH_SPAN: &str = "graph";
pub const STALL_SPAN: &str = "gpu stall";
pub const MEMSET_SPAN: &str = "memset";
pub const FINDING_EVENT: &str = "gpu.finding";
pub const REQUEST_SPAN: &str = "gpu steps";
/// This name stands for all the kernels that have no series of their own.
pub const OTHER_KERNELS: &str = "(other)";
/// This name has the time that was measured for several kernels together, beyond their means.
pub const UNTIMED_KERNELS: &str = "(not timed singly)";
pub const UNKNOWN_NAME: &str = "(unknown)";

/// Declares constants, and a table of them with their meanings.
macro_rules! attributes {
    ($table:ident: $($constant:ident = $name:literal, $meaning:literal;)*) => {
        $(#[doc = $meaning] pub const $constant: &str = $name;)*
        pub const $table: &[(&str, &str)] = &[$(($name, $meaning)),*];
    };
}

attributes! { SPAN_ATTRIBUTES:
    OPERATION_TYPE = "gpu.operation.type", "`work`, `detail`, `range`, `api`, `kernel`, `memcpy`, `memset`, `graph`, `collective`, `collective_rank`, `step`, `phase`, `layer`, `request` or `stall`";
    HW_ID = "hw.id", "`GPU-<uuid>`, as in dcgm-exporter's `UUID` label";
    MIG_ID = "gpu.mig.id", "`MIG-<uuid>`, if the device is a MIG slice. `hw.id` is then the whole GPU's";
    HW_MODEL = "hw.model", "The GPU's model, on `gpu work`";
    STREAM_ID = "gpu.stream.id", "CUPTI's id of the stream";
    TIMING_SOURCE = "gpu.timing.source", "`cupti`, `event` or `host`; `none` if the times are not known, and the span then has no length";
    QUEUE_DELAY = "gpu.queue.delay", "Seconds from the start of the call to the start on the device; on `gpu work`, the mean";
    KERNEL_NAME = "gpu.kernel.name", "The demangled name, cut at 2,000 bytes. Metrics use the short name, as span names do";
    KERNEL_CLASS = "gpu.kernel.class", "The kernel's [class](#kernel-classes), such as `attention` or `matmul`";
    KERNEL_GRID = "gpu.kernel.grid", "Blocks, as `XxYxZ`";
    KERNEL_BLOCK = "gpu.kernel.block", "Threads in a block, as `XxYxZ`";
    KERNEL_REGISTERS = "gpu.kernel.registers", "Registers for each thread";
    KERNEL_SHARED_MEMORY = "gpu.kernel.shared_memory", "Bytes for each block, static and dynamic";
    MEMCPY_SIZE = "gpu.memcpy.size", "Bytes copied";
    MEMCPY_COUNT = "gpu.memcpy.count", "The copies in a batch, if there are several";
    MEMCPY_DIRECTION = "gpu.memcpy.direction", "`host_to_device`, `device_to_host`, `device_to_device`, `host_to_host`, `peer_to_peer` or `unknown`";
    MEMCPY_PAGEABLE = "gpu.memcpy.pageable", "True if the host memory was not pinned";
    MEMCPY_SOURCE = "gpu.memcpy.source", "`hw.id` of the GPU that a peer-to-peer copy read";
    MEMCPY_DESTINATION = "gpu.memcpy.destination", "`hw.id` of the GPU that a peer-to-peer copy wrote";
    MEMSET_SIZE = "gpu.memset.size", "Bytes set";
    ALLOCATION_SIZE = "gpu.allocation.size", "Bytes asked for";
    MODULE_SIZE = "gpu.module.size", "Bytes of code loaded during the call, such as a kernel's first launch. Known for a process's first 12 MiB of code";
    GRAPH_ID = "gpu.graph.id", "CUPTI's id of the graph, on a graph launch and its nodes";
    GRAPH_NODES = "gpu.graph.nodes", "Kernels, copies and memsets that the graph launch ran";
    GRAPH_CAPTURED = "gpu.graph.captured", "True if the call added a node to a graph under capture, and ran nothing";
    WORK_BASIS = "gpu.work.basis", "`measured`, or `estimated` if any of its device times is an estimate";
    WORK_COVERAGE = "gpu.work.coverage", "If estimated: the share of its kernels that were measured";
    COUNTS_ESTIMATED = "gpu.work.counts_estimated", "True if its counts are estimates too, because of a graph whose work varies or is not known yet";
    BUSY = "gpu.work.busy", "Seconds in which any of this span's work ran on a device; also on phases and a server's steps";
    BUSY_COMPUTE = "gpu.work.busy_compute", "The busy seconds in which a kernel ran that is not NCCL's";
    BUSY_COMMUNICATION = "gpu.work.busy_communication", "Those in which NCCL's kernels ran, and no others";
    BUSY_COPIES = "gpu.work.busy_copies", "Those in which only copies or memsets ran";
    IDLE = "gpu.work.idle", "The span's seconds that are neither busy nor unobserved. Absent if any of its work was not measured";
    UNOBSERVED = "gpu.work.unobserved", "Seconds in which it waited for the GPU to do [something that has no record](findings.md#time-that-cannot-be-seen), if there were any";
    SYNC_WAIT = "gpu.work.sync_wait", "Seconds that threads spent in synchronising calls and in copies that blocked";
    CALLS = "gpu.work.calls", "API calls";
    FAILED_CALLS = "gpu.work.failed_calls", "API calls that returned an error";
    KERNELS = "gpu.work.kernels", "Kernels, with graph nodes; also on ranges, steps, phases and layers";
    KERNEL_TIME = "gpu.work.kernel_time", "The sum of the kernels' seconds; also on ranges, phases and layers";
    COPIES = "gpu.work.copies", "Copies";
    COPIED_BYTES = "gpu.work.copied_bytes", "Their bytes";
    MEMSETS = "gpu.work.memsets", "Memsets";
    GRAPHS = "gpu.work.graphs", "Graph launches";
    TOP_KERNELS = "gpu.work.top_kernels", "The five kernels that took longest, each with its time and count, worded for people and not for parsing";
    KERNEL_CLASSES = "gpu.work.kernel_classes", "The time of each class of kernel, longest first, worded in the same way";
    LAST_KERNELS = "gpu.work.last_kernels", "After a device fault or running out of memory: the process's last eight kernels, latest first";
    UNFINISHED_KERNELS = "gpu.work.unfinished_kernels", "On `gpu stall`: the kernels that may be the one still running, earliest first";
    OMITTED = "gpu.work.omitted", "Calls, ranges and device operations that are in these totals and have no span";
    INFERRED_CALLS = "gpu.work.inferred_calls", "Calls whose parent was inferred";
    PARENT_INFERRED = "gpu.parent.inferred", "True on a backward pass's work, which was given the span that called `backward()`";
    RANGE_DOMAIN = "gpu.range.domain", "The NVTX domain of a range or a mark, unless it is the default one";
    RANGE_PART = "gpu.range.part", "1, 2 and so on, when a range runs through several `gpu work` spans or training steps";
    RANGE_SEQUENCE = "gpu.range.sequence", "Under PyTorch's `emit_nvtx()`: the `seq` that an operator shares with its backward node";
    RANGE_OPERATOR_ID = "gpu.range.operator_id", "Its `op_id`";
    RANGE_SHAPES = "gpu.range.shapes", "Its `sizes`, with `record_shapes=True`";
    RANGE_INPUT_IDS = "gpu.range.input_ids", "Its `input_op_ids`, with the same";
    RANGE_UNCLOSED = "gpu.range.unclosed", "True if the program never ended the range";
    STEP_REQUESTS = "gpu.step.requests", "Requests in the step, sampled or not";
    STEP_NUMBER = "gpu.step.number", "The step's number, as its engine or training loop counts";
    STEP_TOKENS = "gpu.step.tokens", "Tokens that the step ran";
    STEP_PREFILL_TOKENS = "gpu.step.prefill_tokens", "Those of them that were prompts'";
    STEP_HAS_LAYERS = "gpu.step.has_layers", "True on a training step that was recorded with its layers";
    STEP_MEMORY_ALLOCATED = "gpu.step.memory.allocated", "Bytes in PyTorch's tensors after a training step's update, or at its end if it has none, over all its GPUs";
    STEP_MEMORY_RESERVED = "gpu.step.memory.reserved", "Bytes that its allocator then had from the driver";
    STEP_MEMORY_PEAK = "gpu.step.memory.peak", "The most bytes in tensors until then, since the program began or reset PyTorch's peak";
    PHASE_NAME = "gpu.phase.name", "On a phase and its layers: `data`, `forward`, `backward`, `optimizer` or `checkpoint`";
    LAYER_NAME = "gpu.layer.name", "The module's name, as `named_modules()` gives it";
    LAYER_CLASS = "gpu.layer.class", "The name of its class";
    REQUEST_STEPS = "gpu.request.steps", "Steps that the request was in";
    REQUEST_BUSY = "gpu.request.busy", "Its share of their busy seconds";
    REQUEST_PREFILL_TOKENS = "gpu.request.prefill_tokens", "Tokens of its prompt that those steps ran";
    REQUEST_PREFILL_BUSY = "gpu.request.prefill_busy", "The part of its share that went to those";
    REQUEST_DECODE_TOKENS = "gpu.request.decode_tokens", "Tokens that they decoded for it";
    REQUEST_DECODE_BUSY = "gpu.request.decode_busy", "The part of its share that went to those";
    REQUEST_OTHERS_PREFILL = "gpu.request.others_prefill", "Seconds, from its first step to its last, that went to other requests' prefills";
    REQUEST_SLOWEST_STEP = "gpu.request.slowest_step", "Seconds that the slowest of its steps took";
    COLLECTIVE_OPERATION = "gpu.collective.operation", "On a [collective](collectives.md): `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast`, `reduce`, `gather`, `scatter`, `send` or `receive`. Metrics also have `send_receive` and `unknown`";
    COLLECTIVE_SIZE = "gpu.collective.size", "Bytes in one rank's message";
    COLLECTIVE_SEQUENCE = "gpu.collective.sequence", "Its number on the communicator, from 1. Sends and receives are numbered for each peer";
    COLLECTIVE_WAIT = "gpu.collective.wait", "Seconds of it that were a wait for other ranks. Absent if it was not timed on the device";
    COLLECTIVE_EXPOSED = "gpu.collective.exposed", "Seconds of it in which no other kernel of the process ran. Absent unless those were all recorded";
    COLLECTIVE_COMMUNICATOR = "gpu.collective.communicator", "NCCL's id of the communicator, in hexadecimal";
    COLLECTIVE_RANK = "gpu.collective.rank", "The process's rank in that communicator, if NCCL told it";
    COLLECTIVE_RANKS = "gpu.collective.ranks", "How many ranks that has";
    COLLECTIVE_PEER = "gpu.collective.peer", "The other end of a send or receive, or the root of a broadcast, reduce, gather or scatter";
    COLLECTIVE_GROUP_SIZE = "gpu.collective.group_size", "The calls that NCCL launched together with it, itself included, if there were several";
    SLOW_CAUSE = "gpu.slow.cause", "On an [outlier](slow-requests.md): `gpu_work`, `code_load`, `queued`, `other_process`, `garbage_collection`, `data_loader`, `checkpoint`, `collective`, `host` or `unknown`";
    SLOW_USUAL = "gpu.slow.usual", "Seconds that its like usually take";
    SLOW_EXCESS = "gpu.slow.excess", "How many more this one took";
    SLOW_EVIDENCE = "gpu.slow.evidence", "What was seen, in a sentence or two";
    FINDING_KIND = "gpu.finding.kind", "On a `gpu.finding` event: its [kind](findings.md#kinds), such as `idle_gap`";
    FINDING_MESSAGE = "gpu.finding.message", "What happened, in a sentence";
    FINDING_ADVICE = "gpu.finding.advice", "What to try";
    FINDING_COST = "gpu.finding.cost", "The seconds that it cost in this span. A habit is an event only [on its first span](findings.md#findings-on-spans)";
    FINDING_COUNT = "gpu.finding.count", "How often it happened";
    FINDING_RANGE = "gpu.finding.range", "The step, NVTX ranges and phase that it happened in, outermost first";
    CODE_FILE = "code.file.path", "On a finding or an outlier: the file of [the user's line](findings.md#your-line). In PC sampling's metrics: the kernel's source file";
    CODE_LINE = "code.line.number", "The line in it";
    LINK_TYPE = "gpu.link.type", "On a link: `parent`, `previous`, `next`, `detail`, `collective`, `request`, `slowest_step`, `slow_step` or `queued_behind`";
    THREAD_ID = "thread.id", "The calling thread, by the kernel's id";
    THREAD_NAME = "thread.name", "The name that the program gave it, through NVTX or Python, or else the system's when it first called CUDA";
    ERROR_TYPE = "error.type", "The CUDA error's name. The span's status is then an error";
}

attributes! { METRIC_ATTRIBUTES:
    API_FUNCTION = "gpu.api.function", "The runtime or driver function";
    STEP_NAME = "gpu.step.name", "The name of a step or an outermost range, without a number at its end";
    TOKEN_TYPE = "gpu.token.type", "`prefill` or `decode`. A step with any prefill in it counts as a prefill";
    BATCH_SIZE = "gpu.batch.size", "The requests in a step, rounded up to a power of two";
    STALL_REASON = "gpu.stall.reason", "What the sampled warp was waiting for: see [PC sampling](pc-sampling.md#stall-reasons)";
    CODE_FUNCTION = "code.function.name", "The device function, for code with no line information";
    PC_OFFSET = "gpu.pc.offset", "Bytes from that function's start";
    PC_OUTCOME = "cupti_otel.pc.outcome", "`attributed`, `non_user` or `dropped`";
    PC_STATE = "cupti_otel.pc.state", "`sampling`, `waiting`, `armed`, `no_permission`, `counters_held`, `unsupported` or `failed`";
    OUTCOME = "cupti_otel.outcome", "`exported`, `aggregated` or `dropped`";
    DROP_REASON = "cupti_otel.reason", "Why records were dropped";
    ATTACHMENT_STATE = "cupti_otel.attachment.state", "`attached` or `detached`, or why CUPTI stays attached: `busy`, `settings`, `pc_sampling`, `no_hooks`, `unhooked_calls`, `profiler`, `several_contexts`, `memory_cap`, `unsupported` or `records_switched`";
    STATE = "cupti_otel.state", "`tracing`, `paused`, `no_driver`, `no_cupti`, `other_tool` or `failed`";
    BASIS = "cupti_otel.basis", "`measured`; `counted`, with an estimated time; or `estimated` in number too";
    COST = "cupti_otel.cost", "`attachment`, which any CUPTI tool pays, or `tracing`, which `overhead_budget` limits";
    ANOMALY = "cupti_otel.anomaly", "`untimed`, `missing_record`, `missing_call`, `stall`, `unclosed_range`, `extra_pop` or `uncounted_replay`";
}

attributes! { RESOURCE_ATTRIBUTES:
    SERVICE_NAME = "service.name", "The name that the application gave its own SDK, or else the program's, or the Python script's or module's";
    SERVICE_INSTANCE_ID = "service.instance.id", "A random UUID for each process. An id that the user sets gets a dot and eight digits of it appended";
    PROCESS_PID = "process.pid", "The process's id";
    PROCESS_PARENT_PID = "process.parent_pid", "Its parent's id";
    PROCESS_EXECUTABLE_NAME = "process.executable.name", "The executable's file name";
    HOST_NAME = "host.name", "The host's name, as the process sees it";
    HOST_ARCH = "host.arch", "The processor's architecture, such as `amd64` or `arm64`";
    OS_TYPE = "os.type", "Always `linux`";
    CONTAINER_ID = "container.id", "The container's id, from its runtime";
    K8S_POD_NAME = "k8s.pod.name", "The pod's name";
    K8S_POD_UID = "k8s.pod.uid", "The pod's UID";
    K8S_NAMESPACE_NAME = "k8s.namespace.name", "The pod's namespace";
    K8S_NODE_NAME = "k8s.node.name", "The node that the pod runs on";
    GPU_JOB_RANK = "gpu.job.rank", "The process's rank in a distributed job";
    GPU_JOB_LOCAL_RANK = "gpu.job.local_rank", "Its rank among the job's processes on this host";
    GPU_JOB_WORLD_SIZE = "gpu.job.world_size", "The number of processes in the job";
    TELEMETRY_SDK_NAME = "telemetry.sdk.name", "Always `cupti-otel`";
    TELEMETRY_SDK_LANGUAGE = "telemetry.sdk.language", "Always `rust`, whatever the program's language";
    TELEMETRY_SDK_VERSION = "telemetry.sdk.version", "The version of cupti-otel";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instrument {
    Counter,
    UpDownCounter,
    Histogram,
    Gauge,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Metric {
    pub name: &'static str,
    pub instrument: Instrument,
    pub unit: &'static str,
    pub by: &'static [&'static str],
    pub description: &'static str,
}

macro_rules! metrics {
    ($($constant:ident = $name:literal, $instrument:ident, $unit:literal, $by:expr, $description:literal;)*) => {
        $(#[doc = $description] pub const $constant: &Metric =
            &Metric { name: $name, instrument: Instrument::$instrument, unit: $unit, by: &$by, description: $description };)*
        pub const METRICS: &[&Metric] = &[$($constant),*];
    };
}

metrics! {
    KERNEL_LAUNCHES_METRIC = "gpu.kernel.launches", Counter, "{launch}", [HW_ID, MIG_ID, KERNEL_NAME], "Kernels run, with graph nodes";
    KERNEL_TIME_METRIC = "gpu.kernel.time", Counter, "s", [HW_ID, MIG_ID, KERNEL_NAME], "The sum of kernels' durations";
    KERNEL_CLASS_TIME_METRIC = "gpu.kernel.class.time", Counter, "s", [HW_ID, MIG_ID, KERNEL_CLASS], "The same by class";
    KERNEL_DURATION_METRIC = "gpu.kernel.duration", Histogram, "s", [HW_ID, MIG_ID, KERNEL_NAME], "Durations of measured kernels";
    BUSY_TIME_METRIC = "gpu.busy.time", Counter, "s", [HW_ID, MIG_ID], "Time in which any kernel, copy or memset ran";
    UNOBSERVED_TIME_METRIC = "gpu.unobserved.time", Counter, "s", [HW_ID, MIG_ID], "Time in which work may have run that CUPTI cannot record";
    MEMCPY_IO_METRIC = "gpu.memcpy.io", Counter, "By", [HW_ID, MIG_ID, MEMCPY_DIRECTION], "Bytes copied";
    MEMSET_IO_METRIC = "gpu.memset.io", Counter, "By", [HW_ID, MIG_ID], "Bytes set";
    MEMORY_ALLOCATED_METRIC = "gpu.memory.allocated", UpDownCounter, "By", [HW_ID, MIG_ID], "Device and managed memory that this process holds";
    ALLOCATOR_ALLOCATED_METRIC = "gpu.allocator.allocated", UpDownCounter, "By", [HW_ID, MIG_ID], "Memory in PyTorch's tensors in the latest training step, as on its span";
    ALLOCATOR_RESERVED_METRIC = "gpu.allocator.reserved", UpDownCounter, "By", [HW_ID, MIG_ID], "Memory that its allocator then had from the driver";
    ALLOCATOR_PEAK_METRIC = "gpu.allocator.peak", UpDownCounter, "By", [HW_ID, MIG_ID], "The most in tensors until then, since the program began or reset PyTorch's peak";
    COLLECTIVE_TIME_METRIC = "gpu.collective.time", Counter, "s", [COLLECTIVE_OPERATION], "Time that NCCL's kernels ran, waits included";
    COLLECTIVE_WAIT_METRIC = "gpu.collective.wait.time", Counter, "s", [COLLECTIVE_OPERATION], "The part of it that was a wait for other ranks";
    COLLECTIVE_IO_METRIC = "gpu.collective.io", Counter, "By", [COLLECTIVE_OPERATION], "Bytes in this rank's messages";
    FINDINGS_METRIC = "gpu.findings", Counter, "{occurrence}", [FINDING_KIND], "Occurrences of problems that were found";
    SLOW_METRIC = "gpu.slow", Counter, "{occurrence}", [SLOW_CAUSE], "Requests and steps that were outliers, sampled or not";
    STEP_DURATION_METRIC = "gpu.step.duration", Histogram, "s", [STEP_NAME], "Durations of steps and outermost ranges that ran GPU work, until that work ended";
    PHASE_TIME_METRIC = "gpu.phase.time", Counter, "s", [PHASE_NAME], "Time that a training loop's thread spent in each phase";
    PHASE_BUSY_TIME_METRIC = "gpu.phase.busy.time", Counter, "s", [PHASE_NAME], "Time in which the GPU ran the work that each phase launched";
    STARVED_TIME_METRIC = "gpu.starved.time", Counter, "s", [], "Time in which the GPU had no work while a training step waited for data";
    LAYER_TIME_METRIC = "gpu.layer.time", Counter, "s", [LAYER_NAME], "GPU time of each layer and those in it, forward and backward, scaled up from the steps that have layers";
    TOKENS_METRIC = "gpu.tokens", Counter, "{token}", [TOKEN_TYPE], "Tokens that a server's steps ran";
    TOKEN_TIME_METRIC = "gpu.token.time", Counter, "s", [TOKEN_TYPE], "Their share of those steps' busy time";
    BATCH_DURATION_METRIC = "gpu.batch.duration", Histogram, "s", [TOKEN_TYPE, BATCH_SIZE], "Durations of those steps, without the time in which the step before still ran";
    STEP_GAP_METRIC = "gpu.step.gap", Histogram, "s", [], "Times from the end of one step's work to the start of the next, while requests were decoding";
    API_CALLS_METRIC = "gpu.api.calls", Counter, "{call}", [API_FUNCTION, ERROR_TYPE], "Traced API calls";
    API_TIME_METRIC = "gpu.api.time", Counter, "s", [API_FUNCTION, ERROR_TYPE], "Time that threads spent in them";
    PC_SAMPLES_METRIC = "gpu.pc.samples", Counter, "{sample}", [HW_ID, MIG_ID, KERNEL_NAME, STALL_REASON], "Warps seen by PC sampling";
    PC_LINE_SAMPLES_METRIC = "gpu.pc.line.samples", Counter, "{sample}", [HW_ID, MIG_ID, KERNEL_NAME, STALL_REASON, CODE_FILE, CODE_LINE, CODE_FUNCTION, PC_OFFSET], "The same for the hottest lines, with the rest as `(other)`";
    PC_OUTCOMES_METRIC = "cupti_otel.pc.samples", Counter, "{sample}", [HW_ID, MIG_ID, PC_OUTCOME], "How each PC sample ended";
    PC_STATUS_METRIC = "cupti_otel.pc.status", UpDownCounter, "{process}", [PC_STATE], "1 for the present state of PC sampling, and 0 for the others";
    RECORDS_METRIC = "cupti_otel.records", Counter, "{record}", [OUTCOME, DROP_REASON], "How each call, range and device operation ended";
    ANOMALIES_METRIC = "cupti_otel.anomalies", Counter, "{record}", [ANOMALY], "Records that were incomplete or did not pair up";
    OBSERVED_TIME_METRIC = "cupti_otel.observed.time", Counter, "s", [], "Time in which collection was on";
    LAUNCHES_METRIC = "cupti_otel.launches", Counter, "{launch}", [BASIS], "Kernels run, by how they are known";
    COVERAGE_METRIC = "cupti_otel.coverage", Gauge, "1", [], "The share of the latest kernels that were measured";
    OVERHEAD_METRIC = "cupti_otel.overhead", Gauge, "1", [COST], "Under auto, the estimated cost as a share of the program's latest active time";
    ATTACHMENT_METRIC = "cupti_otel.attachment", UpDownCounter, "{process}", [ATTACHMENT_STATE], "Unless `detach` is `off`, 1 for CUPTI's present state, and 0 for the others";
    DETACHMENTS_METRIC = "cupti_otel.detachments", Counter, "{detachment}", [], "How often CUPTI was detached";
    STATUS_METRIC = "cupti_otel.status", UpDownCounter, "{process}", [STATE], "1 for the present state, and 0 for the others";
}

/// These are the upper bounds of the histograms' buckets, in nanoseconds: 1, 2.5 and 5 times each power of ten.
#[rustfmt::skip]
pub const DURATION_BOUNDS: [u64; 22] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 25_000_000, 50_000_000, 100_000_000, 250_000_000, 500_000_000,
    1_000_000_000, 2_500_000_000, 5_000_000_000, 10_000_000_000,
];

pub fn direction(direction: Direction) -> &'static str {
    match direction {
        Direction::Unknown => "unknown",
        Direction::HostToDevice => "host_to_device",
        Direction::DeviceToHost => "device_to_host",
        Direction::DeviceToDevice => "device_to_device",
        Direction::HostToHost => "host_to_host",
        Direction::PeerToPeer => "peer_to_peer",
    }
}

pub fn basis(is_estimated: bool) -> &'static str {
    if is_estimated { "estimated" } else { "measured" }
}

pub fn timing(timing: Timing) -> &'static str {
    match timing {
        Timing::Cupti => "cupti",
        Timing::Event => "event",
        Timing::Host => "host",
        Timing::None => "none",
    }
}

pub const SAMPLER_STATES: [(SamplerState, &str); 7] = [
    (SamplerState::Sampling, "sampling"),
    (SamplerState::Waiting, "waiting"),
    (SamplerState::Armed, "armed"),
    (SamplerState::NoPermission, "no_permission"),
    (SamplerState::CountersHeld, "counters_held"),
    (SamplerState::Unsupported, "unsupported"),
    (SamplerState::Failed, "failed"),
];

pub const ATTACHMENT_STATES: [(AttachmentState, &str); 12] = [
    (AttachmentState::Attached, "attached"),
    (AttachmentState::Detached, "detached"),
    (AttachmentState::Busy, "busy"),
    (AttachmentState::Settings, "settings"),
    (AttachmentState::PcSampling, "pc_sampling"),
    (AttachmentState::NoHooks, "no_hooks"),
    (AttachmentState::UnhookedCalls, "unhooked_calls"),
    (AttachmentState::Profiler, "profiler"),
    (AttachmentState::SeveralContexts, "several_contexts"),
    (AttachmentState::MemoryCap, "memory_cap"),
    (AttachmentState::Unsupported, "unsupported"),
    (AttachmentState::RecordsSwitched, "records_switched"),
];

pub const STATES: [(SourceState, &str); 6] = [
    (SourceState::Tracing, "tracing"),
    (SourceState::Paused, "paused"),
    (SourceState::NoDriver, "no_driver"),
    (SourceState::NoCupti, "no_cupti"),
    (SourceState::OtherTool, "other_tool"),
    (SourceState::Failed, "failed"),
];
