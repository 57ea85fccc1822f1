//! What every source of events shares, with no CUPTI in it.
//!
//! A source sees the program's calls on the program's own threads, where it must be quick and must not block. These
//! modules say what a call is (`functions`, `arguments`), keep track of the program's state (`contexts`, `graphs`,
//! `memory`, `open_calls`), hold calls back when they must (`gate`), and carry events to the worker (`queue`).
#![allow(unsafe_code)]

pub mod abandoned;
pub mod allocator;
pub mod annotations;
pub mod arguments;
pub mod collectives;
pub mod contexts;
pub mod faults;
pub mod foreign_context;
pub mod fork;
pub mod functions;
pub mod gate;
mod graph_nodes;
pub mod graphs;
pub mod kernels;
pub mod launch_layout;
pub mod loaded_code;
pub mod memo;
pub mod memory;
pub mod names;
pub mod open_calls;
pub mod pause;
pub mod probes;
pub mod process_gate;
pub mod python;
pub mod queue;
pub mod record_state;
pub mod requests;
pub mod ring;
mod sync;
pub mod this_thread;
pub mod thread_context;
pub mod training;
pub mod tsc_clock;
pub mod user_lines;
pub mod waits;

use std::sync::atomic::{AtomicBool, Ordering};

use crate::host::health::{self, Health};
use crate::host::memory::{NEEDED_TO_START, check_headroom};

static HAS_CUDA_STARTED: AtomicBool = AtomicBool::new(false);

/// Every way into the library calls this before it first posts an event. Returns false if tracing cannot go ahead.
pub fn prepare() -> bool {
    if !fork::is_watching() {
        match check_headroom(NEEDED_TO_START) {
            Ok(()) => fork::watch(),
            Err(cause) => health::fail(Health::Failed, cause),
        }
    }
    health::get() == Health::Well
}

/// A source calls this when it begins to attach, which is while CUDA starts.
pub fn note_cuda_started() {
    HAS_CUDA_STARTED.store(true, Ordering::Release);
}

fn has_cuda_started() -> bool {
    HAS_CUDA_STARTED.load(Ordering::Acquire)
}
