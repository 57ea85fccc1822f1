//! Keeps a graph's instantiation apart from other threads' graph calls.
//!
//! CUPTI adds a new graph's copies and memsets to a hash table with no lock, and crashes if another thread is using that
//! table. This is a readers' and writer's lock that serves in order, and writes off a holder that takes too long.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A replay that takes longer is waiting for the GPU, which may itself be waiting for us.
const LONGEST_READ: Duration = Duration::from_millis(100);
const LONGEST_WRITE: Duration = Duration::from_secs(1);

/// What CUPTI may do with the table during a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

struct State {
    /// Of all calls so far, in order.
    arrived: u64,
    admitted: u64,
    holders: u32,
    held_for: Access,
    /// A holder from before the latest write-off no longer counts.
    write_offs: u32,
}

static STATE: Mutex<State> =
    Mutex::new(State { arrived: 0, admitted: 0, holders: 0, held_for: Access::Read, write_offs: 0 });
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// `write_offs` when this thread's call was admitted.
    static HELD_SINCE: Cell<Option<u32>> = const { Cell::new(None) };
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn enter(access: Access) {
    // In case the exit of this thread's last call was missed.
    leave();
    let mut state = state();
    let place = state.arrived;
    state.arrived += 1;
    // Only the first in line needs a time limit.
    state = CHANGED.wait_while(state, |state| state.admitted != place).unwrap_or_else(PoisonError::into_inner);
    if state.holders > 0 && (access, state.held_for) != (Access::Read, Access::Read) {
        let longest = if state.held_for == Access::Read { LONGEST_READ } else { LONGEST_WRITE };
        let waited = CHANGED.wait_timeout_while(state, longest, |state| state.holders > 0);
        state = waited.unwrap_or_else(PoisonError::into_inner).0;
        if std::mem::take(&mut state.holders) > 0 {
            state.write_offs = state.write_offs.wrapping_add(1);
        }
    }
    (state.admitted, state.holders, state.held_for) = (place + 1, state.holders + 1, access);
    HELD_SINCE.set(Some(state.write_offs));
    wake_the_line(state);
}

pub fn leave() {
    let Some(since) = HELD_SINCE.take() else { return };
    let mut state = state();
    if since == state.write_offs {
        state.holders -= 1;
        wake_the_line(state);
    }
}

/// Waking is a system call even when nobody waits.
fn wake_the_line(state: MutexGuard<'_, State>) {
    let is_anyone_waiting = state.admitted != state.arrived;
    drop(state);
    if is_anyone_waiting {
        CHANGED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_another_thread(calls: impl FnOnce() + Send) {
        std::thread::scope(|scope| _ = scope.spawn(calls));
    }

    #[test]
    fn a_holder_that_takes_too_long_is_waited_for_once() {
        for (stuck, next) in
            [(Access::Read, Access::Write), (Access::Write, Access::Read), (Access::Write, Access::Write)]
        {
            let before = state().write_offs;
            enter(stuck);
            on_another_thread(|| (0..5).for_each(|_| enter(next)));
            assert_eq!(state().write_offs, before + 1);
            // The other thread still holds it, and this one's late exit does not change that.
            leave();
            assert_eq!(std::mem::take(&mut state().holders), 1);
        }
        let before = state().write_offs;
        enter(Access::Read);
        on_another_thread(|| enter(Access::Read));
        let state = state();
        assert_eq!((state.holders, state.write_offs), (2, before));
    }
}
