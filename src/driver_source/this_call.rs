//! The hooked call that a thread is in.

use std::cell::Cell;

use super::hooks::Hook;

#[derive(Clone, Copy)]
pub enum ThisCall {
    None,
    /// CUPTI's callbacks make the call's event.
    LeftToCupti(&'static Hook),
    /// The hook makes the call's event, so any callback of CUPTI's for it is to be ignored.
    SeenByHook,
}

thread_local! {
    static THIS_CALL: Cell<ThisCall> = const { Cell::new(ThisCall::None) };
}

#[inline(always)]
pub fn get() -> ThisCall {
    THIS_CALL.get()
}

/// The thread is in the call until this is dropped.
pub struct Entered(());

#[inline(always)]
pub fn enter(call: ThisCall) -> Entered {
    THIS_CALL.set(call);
    Entered(())
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        THIS_CALL.set(ThisCall::None);
    }
}
