//! Stops CUPTI 13.0 to 13.3 from leaking 32 bytes on each kernel launch of a thread that has instantiated a graph.
//!
//! Instantiating sets a flag in CUPTI's state for the thread, which then takes every launch for a node of that graph.
//! No call resets it. So in the builds that we know, we do, and the thread is as if another had made the graph.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::library::{Cupti, Functions, VERSION_13, VERSION_13_4};
use super::loaded::Module;
use crate::event::{CallKind, Event};
use crate::guest::log;
use crate::text::hex;

/// Each such build for x86-64 on PyPI: its id, where in it the key of threads' state is, and where in that the flag is.
const BUILDS: [(&str, usize, usize); 9] = [
    ("bbad40f4d45ac026ab43703fe5ff6445ae061b9e", 0x3f6a68, 0x20a), // 13.0.48
    ("a2d7685d1c4e3235965acbcfa7ea61310d541191", 0x3f5a68, 0x20a), // 13.0.85
    ("971bd62e61c1bb7750e798672cd8649b672952a4", 0x463260, 0x21a), // 13.1.75
    ("a2570fd37b726cea6c37b4e1450713cb07968383", 0x467340, 0x21a), // 13.1.115
    ("718f72189503c318dfc86681b6ec17ae646f0ff7", 0x5a3a40, 0x222), // 13.2.23
    ("69de6aa741b01dcbb30d8c3b5b614ef1e7410e49", 0x5a3a40, 0x222), // 13.2.75
    ("21fa0cea8c6cf8754abfa5484f5b9d332da60ea2", 0x5a3a40, 0x222), // 13.2.86
    ("043dacf648dee7c9b1270f8df0fd6d01cb0f86b5", 0x5b7a28, 0x202), // 13.3.35
    ("255b46b55862a70a9863853ae306b2e6ac1f8c11", 0x5b8a28, 0x202), // 13.3.75
];
/// 8 MiB, if all were on such threads.
const LAUNCHES_BEFORE_WARNING: usize = 1 << 18;

pub enum LaunchLeak {
    Absent,
    Stopped(Flag),
    /// In a build that we do not know, whose memory we leave alone.
    Open {
        has_graph: AtomicBool,
        launches: AtomicUsize,
    },
}

impl LaunchLeak {
    pub fn of(cupti: &Cupti) -> Self {
        if !(VERSION_13..VERSION_13_4).contains(&cupti.version) {
            return Self::Absent;
        }
        let open = Self::Open { has_graph: false.into(), launches: 0.into() };
        Flag::find(&cupti.functions).map_or(open, Self::Stopped)
    }

    /// # Safety
    /// The exit callback of the driver's call on a graph must be running on this thread.
    pub unsafe fn after_graph_call(&self) {
        match self {
            Self::Absent => {}
            // SAFETY: only this thread uses its state, which CUPTI keeps through the callback.
            Self::Stopped(flag) => flag.of_this_thread().into_iter().for_each(|flag| unsafe { flag.write(0) }),
            Self::Open { has_graph, .. } => has_graph.store(true, Relaxed),
        }
    }

    /// For the worker: says once that memory is being lost.
    pub fn watch(&self, events: &[Event]) {
        let Self::Open { has_graph, launches } = self else { return };
        if has_graph.load(Relaxed) && launches.load(Relaxed) < LAUNCHES_BEFORE_WARNING {
            let is_launch = |event: &&Event| matches!(event, Event::Call(call) if call.kind == CallKind::Kernel);
            let count = events.iter().filter(is_launch).count();
            if launches.fetch_add(count, Relaxed) + count >= LAUNCHES_BEFORE_WARNING {
                log::warn(
                    "this libcupti leaks 32 bytes on each kernel launch of a thread that has made a CUDA graph. \
                     Tracing goes on. For a long run, upgrade libcupti to 13.4 or later",
                );
            }
        }
    }
}

pub struct Flag {
    /// One more than the key of threads' state, or 0 until CUPTI has made it.
    key: &'static AtomicU32,
    offset: usize,
}

impl Flag {
    fn find(functions: &Functions) -> Option<Self> {
        let modules = Module::all();
        let cupti = modules.iter().find(|module| module.protection(functions.cuptiGetVersion as usize).is_some())?;
        // SAFETY: libcupti stays loaded.
        let id = hex(unsafe { cupti.build_id() }?);
        let (_, key, offset) = BUILDS.into_iter().find(|build| build.0 == id)?;
        cupti.protection(cupti.base + key).filter(|rights| rights & libc::PROT_WRITE != 0)?;
        // SAFETY: an aligned integer in the data of this very build.
        Some(Self { key: unsafe { AtomicU32::from_ptr((cupti.base + key) as *mut u32) }, offset })
    }

    fn of_this_thread(&self) -> Option<*mut u8> {
        // SAFETY: takes a plain integer.
        let state = unsafe { libc::pthread_getspecific(self.key.load(Relaxed).checked_sub(1)?) };
        (!state.is_null()).then(|| state.cast::<u8>().wrapping_add(self.offset))
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::cupti_source::library::open;

    /// That resetting it ends the leak is for a GPU to show.
    #[test]
    #[ignore = "needs NVIDIA's libraries, which .ci/headers fetches"]
    fn each_threads_flag_is_found_in_every_release_that_leaks_and_no_other() {
        let releases = std::fs::read_dir(std::env::var("CUPTI_OTEL_TEST_HEADERS").unwrap()).unwrap();
        let is_found = |release: &std::fs::DirEntry| {
            let functions = Functions::load(&open(&release.path().join("libcupti.so")).unwrap()).unwrap();
            let Some(flag) = Flag::find(&functions) else { return false };
            let on_new_thread = || {
                assert_eq!(flag.of_this_thread(), None);
                // SAFETY: CUPTI refuses the null, and makes this thread's state to keep the error in.
                unsafe {
                    (functions.cuptiGetCallbackName)(0, 0, std::ptr::null_mut());
                    assert_eq!(flag.of_this_thread().unwrap().read(), 0);
                }
            };
            (0..2).for_each(|_| std::thread::scope(|scope| _ = scope.spawn(on_new_thread)));
            true
        };
        let mut found: Vec<_> = releases.flatten().filter(is_found).map(|release| release.file_name()).collect();
        found.sort();
        assert_eq!(found, ["13.0.48", "13.0.85"]);
    }
}
