//! CUPTI 13.0 to 13.3 lose 32 bytes on each kernel launch of a thread that has instantiated a graph.
//!
//! The driver's hooks prevent that, by having another thread instantiate it. A callback cannot take a call's place, so in a
//! process with no hooks all that can be done is to say so.

use std::sync::Mutex;

use foldhash::HashSet;

use crate::host::sync::lock;
use crate::host::{log, os};
use crate::model::event::{CallKind, Event, ThreadId};

/// This many launches lose 8 MiB.
const LAUNCHES_BEFORE_WARNING: usize = 1 << 18;
const MAX_THREADS: usize = 4096;

#[derive(Default)]
pub struct LaunchLeak(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    /// These are the threads that have instantiated a graph.
    threads: HashSet<ThreadId>,
    launches: usize,
}

impl LaunchLeak {
    /// Notes that the calling thread has just instantiated a graph.
    pub fn begins(&self) {
        let threads = &mut lock(&self.0).threads;
        if threads.len() >= MAX_THREADS {
            threads.clear();
        }
        threads.insert(ThreadId(os::thread_id()));
    }

    /// Counts the launches that leak among these events, and says once that memory is being lost.
    pub fn watch(&self, events: &[Event]) {
        let mut tally = lock(&self.0);
        if tally.threads.is_empty() || tally.launches >= LAUNCHES_BEFORE_WARNING {
            return;
        }
        let leaks = |event: &&Event| match event {
            Event::Call(call) => call.kind == CallKind::Kernel && tally.threads.contains(&call.thread),
            _ => false,
        };
        tally.launches += events.iter().filter(leaks).count();
        let is_due = tally.launches >= LAUNCHES_BEFORE_WARNING;
        // A blocked stderr must not hold up the next instantiation.
        drop(tally);
        if is_due {
            log::warn(
                "this libcupti leaks 32 bytes on each kernel launch of a thread that has made a CUDA graph past the \
                 driver's hooks. Start the program with cupti-otel run, or use libcupti 13.4 or later",
            );
        }
    }
}
