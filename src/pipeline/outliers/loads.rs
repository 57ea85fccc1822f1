//! A just-in-time compile makes no CUDA call, so all that we see of it is a pause in the calls and then a load. `Loads`
//! says how much of an episode's host time went into compiling the code that it loaded.
//!
//! A *module* here is what `cuModuleLoad*` loads, and a *library* is what `cuLibraryLoad*` loads.
//! Each `host_nanos` here is the episode's own time on the host so far, without its waits and loads.

use crate::model::event::{Call, Launched, NameId};
use crate::pipeline::directory::Directory;

/// A kernel that comes precompiled with cuBLAS has one of these in its name, whether that is mangled or not.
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
    /// This is all the host's time up to the latest module's load. It all counts, since compilers that load modules,
    /// such as `torch.compile` and JAX, may launch kernels while they compile.
    host_before_module: Option<u64>,
    /// This is the compile time of the libraries that were loaded since then, and that a kernel launch has followed.
    library_compiles: u64,
    /// These are the pauses before the libraries that no kernel launch has followed yet.
    unlaunched: Pauses,
    /// This is the `host_nanos` of the latest launch or load, at which the pause before the next library begins.
    pause_start: u64,
}

/// Pauses on the host before cubins or PTX were loaded. They were compiles unless the next kernel is cuBLAS's.
#[derive(Default)]
struct Pauses {
    whole: u64,
    /// cuBLAS itself may have taken this part of `whole`.
    preparing: u64,
}

impl Loads {
    pub fn add(&mut self, call: &Call, host_nanos: u64, directory: &Directory) {
        let nanos = call.end.nanos_since(call.start);
        self.count = self.count.saturating_add(1);
        self.nanos = self.nanos.saturating_add(nanos);
        if directory.text(call.function).contains("ModuleLoad") {
            (self.host_before_module, self.pause_start) = (Some(host_nanos), host_nanos);
            (self.library_compiles, self.unlaunched) = Default::default();
        } else if call.launched == Launched::CompiledCode {
            let pause = host_nanos.saturating_sub(std::mem::replace(&mut self.pause_start, host_nanos));
            let preparing = pause.min(nanos.saturating_mul(PREPARING_PER_LOAD_TIME).saturating_add(PREPARING_NANOS));
            self.unlaunched.whole = self.unlaunched.whole.saturating_add(pause);
            self.unlaunched.preparing = self.unlaunched.preparing.saturating_add(preparing);
        }
    }

    /// Takes a call that launched work, or captured it into a graph.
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
        self.library_compiles = self.library_compiles.saturating_add(if is_prebuilt { preparing } else { whole });
    }

    pub fn has_module(&self) -> bool {
        self.host_before_module.is_some()
    }

    /// Gives the host's time that went into compiling. Similar episodes spend `usual_host_nanos` on the host.
    pub fn compile_nanos(&self, usual_host_nanos: u64) -> u64 {
        let libraries = self.library_compiles.saturating_add(self.unlaunched.whole);
        self.host_before_module.unwrap_or(0).saturating_sub(usual_host_nanos).saturating_add(libraries)
    }
}
