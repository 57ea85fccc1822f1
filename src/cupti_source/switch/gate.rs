//! Keeps the program's threads out of the driver for a moment, while CUPTI takes its lock and the driver's in the wrong order.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::LONGEST_SWITCH;

/// For calls that are under way. One that takes longer is waiting for the GPU, perhaps for good.
pub const LONGEST_WAIT: Duration = Duration::from_millis(3);
/// Long enough for a thread that has lost its core.
const LONGEST_URGENT_WAIT: Duration = Duration::from_millis(100);

static IS_CLOSED: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static IS_ALONE: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn enter() {
    if DEPTH.replace(DEPTH.get() + 1) > 0 {
        return;
    }
    INSIDE.fetch_add(1, SeqCst);
    if IS_CLOSED.load(SeqCst) {
        wait_outside();
    }
}

#[cold]
fn wait_outside() {
    let mut is_patient = true;
    while is_patient && IS_CLOSED.load(SeqCst) {
        INSIDE.fetch_sub(1, SeqCst);
        is_patient = wait_until(LONGEST_SWITCH, || !IS_CLOSED.load(SeqCst));
        INSIDE.fetch_add(1, SeqCst);
    }
}

/// For a call that no other may run beside. It cannot be put off, so it goes ahead if the others take too long.
pub fn enter_alone() {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        IS_ALONE.set(wait_until(LONGEST_SWITCH, || !IS_CLOSED.swap(true, SeqCst)));
        INSIDE.fetch_add(1, SeqCst);
        wait_until(LONGEST_URGENT_WAIT, || INSIDE.load(SeqCst) == 1);
    }
}

#[inline]
pub fn leave() {
    if DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1 {
        INSIDE.fetch_sub(1, SeqCst);
        if IS_ALONE.take() {
            IS_CLOSED.store(false, SeqCst);
        }
    }
}

/// While it lives, only its own thread's calls pass.
pub struct Closed(());

/// `None` if some call did not return in time.
pub fn close(is_urgent: bool) -> Option<Closed> {
    let own = u32::from(DEPTH.replace(DEPTH.get() + 1) > 0);
    IS_CLOSED.store(true, SeqCst);
    let longest = if is_urgent { LONGEST_URGENT_WAIT } else { LONGEST_WAIT };
    Some(Closed(())).filter(|_| wait_until(longest, || INSIDE.load(SeqCst) <= own))
}

impl Drop for Closed {
    fn drop(&mut self) {
        IS_CLOSED.store(false, SeqCst);
        DEPTH.set(DEPTH.get().saturating_sub(1));
    }
}

/// Most waits are over before a sleep would be.
pub fn wait_until(longest: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        match began.elapsed() {
            waited if waited >= longest => return false,
            waited if waited < Duration::from_millis(1) => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
    true
}
