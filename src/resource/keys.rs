//! The names of the resource's attributes.

/// The program's name, or the Python script's or module's.
pub const SERVICE_NAME: &str = "service.name";
/// A random UUID for each process.
pub const SERVICE_INSTANCE_ID: &str = "service.instance.id";
/// The process's id.
pub const PROCESS_PID: &str = "process.pid";
/// Its parent's id.
pub const PROCESS_PARENT_PID: &str = "process.parent_pid";
/// The executable's file name.
pub const PROCESS_EXECUTABLE_NAME: &str = "process.executable.name";
/// The host's name, as the process sees it.
pub const HOST_NAME: &str = "host.name";
/// The processor's architecture, such as `amd64` or `arm64`.
pub const HOST_ARCH: &str = "host.arch";
/// Always `linux`.
pub const OS_TYPE: &str = "os.type";
/// The container's id, from its runtime.
pub const CONTAINER_ID: &str = "container.id";
/// The pod's name.
pub const K8S_POD_NAME: &str = "k8s.pod.name";
/// The pod's UID.
pub const K8S_POD_UID: &str = "k8s.pod.uid";
/// The pod's namespace.
pub const K8S_NAMESPACE_NAME: &str = "k8s.namespace.name";
/// The node that the pod runs on.
pub const K8S_NODE_NAME: &str = "k8s.node.name";
/// The process's rank in a distributed job.
pub const GPU_JOB_RANK: &str = "gpu.job.rank";
/// Its rank among the job's processes on this host.
pub const GPU_JOB_LOCAL_RANK: &str = "gpu.job.local_rank";
/// The number of processes in the job.
pub const GPU_JOB_WORLD_SIZE: &str = "gpu.job.world_size";
/// Always `cupti-otel`.
pub const TELEMETRY_SDK_NAME: &str = "telemetry.sdk.name";
/// Always `rust`, whatever the program's language.
pub const TELEMETRY_SDK_LANGUAGE: &str = "telemetry.sdk.language";
/// The version of cupti-otel.
pub const TELEMETRY_SDK_VERSION: &str = "telemetry.sdk.version";
