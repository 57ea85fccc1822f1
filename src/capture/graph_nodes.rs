//! Lists what one launch of a graph runs by asking the driver, so that it can be counted with no activity record.

use foldhash::HashMap;

use super::arguments::ArgumentReader;
use super::queue::NAMES;
use crate::cuda::Cuda;
use crate::cuda::graphs::{Node, NodeWork};
use crate::model::event::{Graph, Shape, Work};

/// Gives each distinct piece of work with its count, or `None` if any node's is unknown or there are too many.
/// `Work::Graph` stands for the nodes that only wait.
///
/// # Safety
/// The nodes' graph must be alive, and no other thread may be changing it.
pub unsafe fn list(cuda: &Cuda, nodes: &[Node]) -> Option<Vec<(Work, u32)>> {
    // A copy's node holds the struct that this function takes.
    let copies = ArgumentReader::of("cuMemcpy3D_v2")?;
    let mut counts = HashMap::default();
    for &node in nodes {
        // SAFETY: this is the caller's promise. A symbol is null or a C string.
        let work = unsafe {
            match cuda.node_work(node)? {
                NodeWork::Kernel { symbol } => Work::Kernel { name: NAMES.intern_c(symbol), shape: Shape::default() },
                NodeWork::Copy(copy) => {
                    let arguments = [copy.as_ptr() as u64];
                    let bytes = copies.read(arguments.as_ptr(), true).bytes;
                    let direction = copies.find_direction(cuda, arguments.as_ptr()).unwrap_or_default();
                    Work::Memcpy { bytes, direction, pageable: false, peers: None, copies: 1 }
                }
                NodeWork::Memset { bytes } => Work::Memset { bytes },
                NodeWork::Wait => Work::Graph,
                NodeWork::Other => continue,
            }
        };
        *counts.entry(work).or_insert(0) += 1;
    }
    (counts.len() <= Graph::MAX_LISTED).then(|| counts.into_iter().collect())
}
