//! Knows which graphs may hold a kernel that has never run. Sampling must be on for their first replays.
//!
//! A server that captures the same kernels again and again must not have sampling switched on each time.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashSet;

use crate::cupti_source::cuda::Handle;

const MOST_GRAPHS: usize = 1 << 16;

thread_local! {
    /// The count of new kernels when this thread began its latest capture, until it next instantiates a graph.
    static AT_CAPTURE: Cell<Option<u64>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct UnrunGraphs {
    /// On any thread, since others may launch into a capture.
    new_kernels: AtomicU64,
    executables: Mutex<HashSet<Handle>>,
    has_any: AtomicBool,
}

impl UnrunGraphs {
    pub fn note_new_kernel(&self) {
        self.new_kernels.fetch_add(1, Relaxed);
    }

    pub fn begin_capture(&self) {
        AT_CAPTURE.set(Some(self.new_kernels.load(Relaxed)));
    }

    /// Of a graph that was built node by node, we have seen no launch and can tell nothing.
    pub fn instantiated(&self, executable: Handle) {
        if AT_CAPTURE.take() == Some(self.new_kernels.load(Relaxed)) {
            self.take(executable);
            return;
        }
        let mut executables = self.executables();
        if executables.len() >= MOST_GRAPHS {
            executables.clear();
        }
        executables.insert(executable);
        self.has_any.store(true, Relaxed);
    }

    /// Whether it was one. From now on it is not.
    #[inline]
    pub fn take(&self, executable: Handle) -> bool {
        self.has_any.load(Relaxed) && {
            let mut executables = self.executables();
            let was_unrun = executables.remove(&executable);
            self.has_any.store(!executables.is_empty(), Relaxed);
            was_unrun
        }
    }

    fn executables(&self) -> MutexGuard<'_, HashSet<Handle>> {
        self.executables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
