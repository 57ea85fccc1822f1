//! Whether our hooks may run at all, and the guard around each way in from foreign code.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU8, Ordering};

use crate::guest::{log, os};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Well,
    /// The process is exiting, or the program shut us down.
    Stopped,
    /// Tracing has stopped, and what was collected still goes out.
    Failed,
    /// The same, and CUPTI must not be called again.
    CuptiFailed,
    /// A forked child of a traced process. Our threads are gone and our locks may be held.
    Forked,
}

const ALL: [Health; 5] = [Health::Well, Health::Stopped, Health::Failed, Health::CuptiFailed, Health::Forked];

static HEALTH: AtomicU8 = AtomicU8::new(Health::Well as u8);

#[inline]
pub fn get() -> Health {
    ALL[usize::from(HEALTH.load(Ordering::Relaxed)) % ALL.len()]
}

/// It only ever moves down the list.
pub fn worsen(health: Health) {
    HEALTH.fetch_max(health as u8, Ordering::Relaxed);
}

/// Only the first failure is told.
pub fn fail(health: Health, cause: impl Display) {
    if HEALTH.fetch_max(health as u8, Ordering::Relaxed) < Health::Failed as u8 {
        log::warn(format_args!("tracing has stopped, and the program runs on: {cause}"));
    }
}

/// Runs `hook` if all is well, keeping `errno` and catching a panic.
#[inline]
pub fn guard<T>(hook: impl FnOnce() -> T) -> Option<T> {
    if get() == Health::Well { contain(hook) } else { None }
}

/// The same for what must run in any state.
#[inline]
pub fn contain<T>(hook: impl FnOnce() -> T) -> Option<T> {
    let _errno = os::KeptErrno::new();
    panic::catch_unwind(AssertUnwindSafe(hook))
        .map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            fail(Health::Failed, format_args!("a bug in cupti-otel ({}). Please report it", text.unwrap_or("a panic")));
        })
        .ok()
}
