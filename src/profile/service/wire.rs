//! The messages of `proto/gpu_profiling.proto`, which says what their fields mean.

use std::collections::BTreeMap;

use prost::Message;

pub const SAMPLES_METHOD: &str = "/gpuprofiling.GPUProfilingService/PerformGPUProfiling";
pub const PPROF_METHOD: &str = "/gpuprofiling.PprofService/Profile";

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(uint32, tag = "1")]
    pub duration: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct PprofResponse {
    #[prost(bytes, tag = "1")]
    pub pprof: Vec<u8>,
    #[prost(string, repeated, tag = "2")]
    pub summary: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Response {
    #[prost(string, tag = "1")]
    pub message: String,
    #[prost(bool, tag = "2")]
    pub version: bool,
    #[prost(message, repeated, tag = "3")]
    pub pc_sampling_data: Vec<DeviceData>,
    #[prost(message, repeated, tag = "4")]
    pub cpu_calling_ctx_tree: Vec<Tree>,
    #[prost(btree_map = "uint32, string", tag = "100")]
    pub stall_reason_names: BTreeMap<u32, String>,
    #[prost(message, repeated, tag = "101")]
    pub gpu_calling_graphs: Vec<Graph>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceData {
    #[prost(uint32, tag = "1")]
    pub size: u32,
    #[prost(uint32, tag = "2")]
    pub collect_num_pcs: u32,
    #[prost(uint64, tag = "3")]
    pub total_samples: u64,
    #[prost(uint64, tag = "4")]
    pub dropped_samples: u64,
    #[prost(uint32, tag = "5")]
    pub total_num_pcs: u32,
    #[prost(uint32, tag = "6")]
    pub remaining_num_pcs: u32,
    #[prost(uint64, tag = "7")]
    pub range_id: u64,
    #[prost(message, repeated, tag = "8")]
    pub p_pc_data: Vec<PcData>,
    #[prost(uint64, tag = "9")]
    pub non_usr_kernels_total_samples: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct PcData {
    #[prost(uint32, tag = "1")]
    pub size: u32,
    #[prost(uint64, tag = "2")]
    pub cubin_crc: u64,
    #[prost(uint64, tag = "3")]
    pub pc_offset: u64,
    #[prost(uint32, tag = "4")]
    pub function_index: u32,
    #[prost(uint32, tag = "5")]
    pub pad: u32,
    #[prost(string, tag = "6")]
    pub function_name: String,
    #[prost(uint32, tag = "7")]
    pub stall_reason_count: u32,
    #[prost(message, repeated, tag = "8")]
    pub stall_reason: Vec<StallReason>,
    #[prost(int64, tag = "9")]
    pub parent_cpu_pc_id: i64,
    #[prost(uint32, tag = "10")]
    pub correlation_id: u32,
    #[prost(string, tag = "100")]
    pub file_name: String,
    #[prost(uint32, tag = "101")]
    pub line_number: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct StallReason {
    #[prost(uint32, tag = "1")]
    pub pc_sampling_stall_reason_index: u32,
    #[prost(uint32, tag = "2")]
    pub samples: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Tree {
    #[prost(message, optional, tag = "1")]
    pub root: Option<Node>,
    #[prost(uint64, tag = "2")]
    pub root_pc: u64,
    #[prost(uint64, tag = "3")]
    pub root_id: u64,
    #[prost(btree_map = "int64, message", tag = "4")]
    pub node_map: BTreeMap<i64, Node>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub pc: u64,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    #[prost(string, tag = "4")]
    pub func_name: String,
    #[prost(uint64, tag = "5")]
    pub parent_id: u64,
    #[prost(uint64, tag = "6")]
    pub parent_pc: u64,
    #[prost(message, repeated, tag = "7")]
    pub childs: Vec<Node>,
    #[prost(uint64, repeated, tag = "8")]
    pub child_ids: Vec<u64>,
    #[prost(uint64, repeated, tag = "9")]
    pub child_pcs: Vec<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<GraphNode>,
    #[prost(message, repeated, tag = "2")]
    pub edges: Vec<GraphEdge>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphNode {
    #[prost(uint64, tag = "1")]
    pub cubin_crc: u64,
    #[prost(string, tag = "2")]
    pub func_name: String,
    #[prost(uint64, tag = "3")]
    pub addr_begin: u64,
    #[prost(uint64, tag = "4")]
    pub addr_end: u64,
    #[prost(uint64, tag = "5")]
    pub weight: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphEdge {
    #[prost(string, tag = "1")]
    pub src_func_name: String,
    #[prost(uint64, tag = "2")]
    pub src_pc_offset: u64,
    #[prost(string, tag = "3")]
    pub dst_func_name: String,
    #[prost(uint64, tag = "4")]
    pub dst_pc_offset: u64,
    #[prost(uint64, tag = "5")]
    pub weight: u64,
}
