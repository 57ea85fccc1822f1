//! A compile makes no CUDA call, so all that we see of it is a quiet host and then a load. This module says how much of
//! an episode's host time went into the code that it loaded.
//!
//! Each `host_nanos` here is the episode's own time on the host so far, without its waits and loads.

use crate::model::event::{Call, Launched, NameId};
use crate::pipeline::directory::Directory;

/// Parts of the names of kernels that come ready-made with cuBLAS. They read the same in a mangled name.
#[rustfmt::skip]
const PREBUILT_KERNELS: &[&str] = &[
    "nvjet_", "_xmma_", "cutlass_75_", "cutlass_80_", "cutlass3x_", "cublas", "gemvx", "gemv2", "gemmSN", "gemmk1",
    "splitKreduce", "volta_", "turing_", "ampere_",
];
/// cuBLAS works on the host before it loads a cubin, for up to this long plus a multiple of the load's own time. Both
/// were fitted to recordings of PyTorch on an H200, where the longest pause was 25 ms before a load of 10 ms.
const PREPARING_NANOS: u64 = 8_000_000;
const PREPARING_PER_LOAD_TIME: u64 = 3;

#[derive(Default)]
pub struct Loads {
    pub count: u32,
    /// The calls themselves took this long.
    pub nanos: u64,
    /// A `cuModuleLoad` function was called.
    pub has_module: bool,
    /// This is all the host's time up to the latest module. Those who load modules, such as `torch.compile` and JAX,
    /// launch kernels while they compile.
    host_before_module: u64,
    /// This is the time that went into the libraries that were loaded since then, and whose first kernel has been seen.
    making_libraries: u64,
    unlaunched: Pauses,
    /// A pause before a library is counted from here, which is the latest launch or load.
    pause_start: u64,
}

/// The pauses before the loads of cubins and PTX. The next kernel tells whether a compiler can have filled them.
#[derive(Default)]
struct Pauses {
    whole: u64,
    /// This much of them is explained even if the code was prebuilt.
    preparing: u64,
}

impl Loads {
    pub fn add(&mut self, call: &Call, host_nanos: u64, directory: &Directory) {
        let nanos = call.end.nanos_since(call.start);
        self.count = self.count.saturating_add(1);
        self.nanos = self.nanos.saturating_add(nanos);
        if directory.text(call.function).contains("ModuleLoad") {
            (self.has_module, self.host_before_module, self.pause_start) = (true, host_nanos, host_nanos);
            (self.making_libraries, self.unlaunched) = Default::default();
        } else if call.launched == Launched::CompiledCode {
            let pause = host_nanos.saturating_sub(std::mem::replace(&mut self.pause_start, host_nanos));
            let preparing = pause.min(nanos.saturating_mul(PREPARING_PER_LOAD_TIME).saturating_add(PREPARING_NANOS));
            self.unlaunched.whole = self.unlaunched.whole.saturating_add(pause);
            self.unlaunched.preparing = self.unlaunched.preparing.saturating_add(preparing);
        }
    }

    /// Takes a call that launched work, or had it captured.
    #[inline]
    pub fn add_launch(&mut self, call: &Call, host_nanos: u64, directory: &Directory) {
        self.pause_start = host_nanos;
        if self.unlaunched.whole > 0
            && let Launched::Kernel { name, .. } = call.launched
        {
            self.settle(name, directory);
        }
    }

    #[cold]
    fn settle(&mut self, kernel: NameId, directory: &Directory) {
        let Pauses { whole, preparing } = std::mem::take(&mut self.unlaunched);
        let is_prebuilt = PREBUILT_KERNELS.iter().any(|part| directory.text(kernel).contains(part));
        self.making_libraries = self.making_libraries.saturating_add(if is_prebuilt { preparing } else { whole });
    }

    /// Gives the host's time that went into making the code, in an episode whose like spend `usual_host_nanos` there.
    pub fn making_nanos(&self, usual_host_nanos: u64) -> u64 {
        let libraries = self.making_libraries.saturating_add(self.unlaunched.whole);
        self.host_before_module.saturating_sub(usual_host_nanos).saturating_add(libraries)
    }
}
