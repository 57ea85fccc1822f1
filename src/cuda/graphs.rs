//! Asks the driver what a graph holds.

use std::ffi::c_char;

use super::{Cuda, Handle, call, query};

// These constants have the same names in `cuda.h`, after `CU_` or `CUDA_`.
const GRAPH_NODE_TYPE_KERNEL: u32 = 0;
const GRAPH_NODE_TYPE_MEMCPY: u32 = 1;
const GRAPH_NODE_TYPE_MEMSET: u32 = 2;
const GRAPH_NODE_TYPE_GRAPH: u32 = 4;
const GRAPH_NODE_TYPE_HOST: u32 = 3;
const GRAPH_NODE_TYPE_WAIT_EVENT: u32 = 6;
const GRAPH_NODE_TYPE_EXT_SEMAS_WAIT: u32 = 9;
const GRAPH_NODE_TYPE_BATCH_MEM_OP: u32 = 12;
const GRAPH_NODE_TYPE_CONDITIONAL: u32 = 13;
const GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH: u64 = 4;

const MAX_GRAPH_DEPTH: u32 = 16;

/// This is `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
pub struct KernelNode {
    function: Handle,
    _launch: [u64; 6],
    /// This names the kernel if `function` is null.
    kernel: Handle,
    _context: Handle,
}

/// This is `CUDA_MEMCPY3D`, in words.
pub type CopyNode = [u64; 25];

/// This is `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub struct MemsetNode {
    _destination_and_value: [u32; 5],
    element_bytes: u32,
    width: u64,
    height: u64,
}

#[derive(Clone, Copy)]
pub struct Node {
    handle: Handle,
    kind: u32,
}

/// What a node has the GPU do.
pub enum NodeWork {
    Kernel {
        symbol: *const c_char,
    },
    Copy(CopyNode),
    Memset {
        bytes: u64,
    },
    /// The node runs a host function or waits for something, so the GPU may be idle in it for any time.
    Wait,
    /// Any other node, such as an event's record. CUPTI gives it no activity record, so it is not counted.
    Other,
}

#[derive(Clone, Copy)]
pub struct GraphShape {
    /// This count includes the nodes of child graphs.
    pub nodes: u32,
    pub has_conditional_node: bool,
}

impl GraphShape {
    pub fn of(nodes: &[Node]) -> Self {
        Self {
            nodes: nodes.len().try_into().unwrap_or(u32::MAX),
            has_conditional_node: nodes.iter().any(|node| node.kind == GRAPH_NODE_TYPE_CONDITIONAL),
        }
    }
}

impl Cuda {
    /// # Safety
    /// The executable graph must be alive.
    pub unsafe fn may_launch_from_device(&self, executable: Handle) -> bool {
        // SAFETY: this is the caller's promise.
        let flags = query(|flags| unsafe { (self.cuGraphExecGetFlags)(executable, flags) });
        flags.is_ok_and(|flags| flags & GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH != 0)
    }

    /// Gives the graph's nodes, with those of each child graph in its place.
    ///
    /// # Safety
    /// The graph must be alive, and no other thread may be changing it.
    pub unsafe fn graph_nodes(&self, graph: Handle) -> Option<Vec<Node>> {
        let (mut nodes, mut graphs) = (Vec::new(), vec![(graph, 0)]);
        while let Some((graph, depth)) = graphs.pop() {
            // SAFETY: a graph's nodes and child graphs live as long as it does.
            unsafe {
                let handles = self.own_nodes(graph)?;
                nodes.try_reserve(handles.len()).ok()?;
                for handle in handles {
                    let kind = query(|kind| (self.cuGraphNodeGetType)(handle, kind)).ok()?;
                    if kind == GRAPH_NODE_TYPE_GRAPH && depth < MAX_GRAPH_DEPTH {
                        let child = query(|child| (self.cuGraphChildGraphNodeGetGraph)(handle, child)).ok()?;
                        graphs.push((child, depth + 1));
                    } else {
                        nodes.push(Node { handle, kind });
                    }
                }
            }
        }
        Some(nodes)
    }

    /// Gives `None` if the driver cannot tell, or if the device decides.
    ///
    /// # Safety
    /// The node's graph must be alive, and no other thread may be changing it.
    pub unsafe fn node_work(&self, Node { handle, kind }: Node) -> Option<NodeWork> {
        // SAFETY: each call writes the struct for its kind of node, and a graph keeps its kernels alive.
        unsafe {
            Some(match kind {
                GRAPH_NODE_TYPE_KERNEL => {
                    let node = query(|node| (self.cuGraphKernelNodeGetParams_v2)(handle, node)).ok()?;
                    let kernel = if node.function == 0 { node.kernel } else { node.function };
                    NodeWork::Kernel { symbol: self.kernel_name(kernel) }
                }
                GRAPH_NODE_TYPE_MEMCPY => {
                    NodeWork::Copy(query(|node| (self.cuGraphMemcpyNodeGetParams)(handle, node)).ok()?)
                }
                GRAPH_NODE_TYPE_MEMSET => {
                    let node = query(|node| (self.cuGraphMemsetNodeGetParams)(handle, node)).ok()?;
                    let elements = node.width.saturating_mul(node.height);
                    NodeWork::Memset { bytes: elements.saturating_mul(node.element_bytes.into()) }
                }
                GRAPH_NODE_TYPE_GRAPH | GRAPH_NODE_TYPE_CONDITIONAL => return None,
                GRAPH_NODE_TYPE_HOST
                | GRAPH_NODE_TYPE_WAIT_EVENT
                | GRAPH_NODE_TYPE_EXT_SEMAS_WAIT
                | GRAPH_NODE_TYPE_BATCH_MEM_OP => NodeWork::Wait,
                _ => NodeWork::Other,
            })
        }
    }

    unsafe fn own_nodes(&self, graph: Handle) -> Option<Vec<Handle>> {
        // SAFETY: the graph is alive, and the list has the room that the driver is told of.
        unsafe {
            let mut count = query(|count| (self.cuGraphGetNodes)(graph, std::ptr::null_mut(), count)).ok()?;
            let mut nodes = Vec::new();
            nodes.try_reserve_exact(count).ok()?;
            nodes.resize(count, 0);
            if count > 0 {
                call(|| (self.cuGraphGetNodes)(graph, nodes.as_mut_ptr(), &mut count)).ok()?;
            }
            nodes.truncate(count);
            Some(nodes)
        }
    }
}

/// Lists what the structs above assume of `cuda.h`, as C expressions with their values.
#[cfg(test)]
pub fn layout() -> [(&'static str, usize); 7] {
    use std::mem::offset_of;
    [
        ("sizeof(CUDA_KERNEL_NODE_PARAMS_v2)", size_of::<KernelNode>()),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, kern)", offset_of!(KernelNode, kernel)),
        ("sizeof(CUDA_MEMCPY3D)", size_of::<CopyNode>()),
        ("sizeof(CUDA_MEMSET_NODE_PARAMS)", size_of::<MemsetNode>()),
        ("offsetof(CUDA_MEMSET_NODE_PARAMS, elementSize)", offset_of!(MemsetNode, element_bytes)),
        ("offsetof(CUDA_MEMSET_NODE_PARAMS, width)", offset_of!(MemsetNode, width)),
        ("offsetof(CUDA_MEMSET_NODE_PARAMS, height)", offset_of!(MemsetNode, height)),
    ]
}
