//! A short way through the commonest callbacks: those of a kernel launch that is only counted.
//!
//! A framework leaves the caches and the branch predictor cold between launches, so a launch costs by the lines of code
//! that it touches and the branches that it takes. This does what `calls` would do, in one straight run of code. It
//! leaves any callback to `calls` if something is unusual, and that may be the exit of a launch that it entered.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{self, CallbackData};
use super::callbacks::{HOOKS, Hooks};
use super::health::{self, Health};
use super::inbox::Inbox;
use super::open_calls::OpenCall;
use super::pacer::Decision;
use super::switch::State;
use super::{collection, this_thread, thread_context};
use crate::event::{Call, CallKind, CorrelationId, NameId};
use crate::guest::tripwire;

const NO_LAUNCH: u64 = u64::MAX;

/// The correlation id of a runtime launch that is under way. If another thread overwrites it, only time is lost.
static OUTER_LAUNCH: AtomicU64 = AtomicU64::new(NO_LAUNCH);

/// Whether it is known to be the driver's launch inside the runtime's, which adds nothing to that. It runs unguarded,
/// so it must neither panic nor call anything.
///
/// # Safety
/// The arguments must be those of the running callback.
#[inline(always)]
pub unsafe fn is_inner_launch(domain: u32, id: u32, data: *const c_void) -> bool {
    domain == abi::CB_DOMAIN_DRIVER_API
        // SAFETY: that is this domain's kind of data.
        && unsafe { data.cast::<CallbackData>().as_ref() }
            .is_some_and(|data| u64::from(data.correlation) == OUTER_LAUNCH.load(Relaxed))
        && HOOKS.get().and_then(|hooks| hooks.catalog.get(domain, id)).is_some_and(|function| function.is_plain_launch)
}

impl Hooks {
    /// `None` if the callback is left to `calls`.
    ///
    /// # Safety
    /// `data` must be that of this running callback, of one of the two domains of API calls.
    #[inline(always)]
    pub(super) unsafe fn count(&self, callback: (u32, u32), data: &CallbackData) -> Option<()> {
        let function = self.catalog.get(callback.0, callback.1)?;
        usually(function.is_plain_launch & (health::get() == Health::Well))?;
        // Correlation ids come round again.
        if OUTER_LAUNCH.load(Relaxed) != NO_LAUNCH {
            OUTER_LAUNCH.store(NO_LAUNCH, Relaxed);
        }
        let records = State::now();
        usually(records.is_off())?;
        let mut open = this_thread::get().calls.try_borrow_mut().ok()?;
        let entered = open.innermost().map(|call| &*call).filter(|call| call.correlation == data.correlation);
        if entered.is_some_and(|outer| outer.callback != callback) {
            return Some(());
        }
        let ((parent, step), now) = (thread_context::current(), this_thread::get().clock.now());
        if data.site == abi::API_ENTER {
            usually(entered.is_none() & collection::is_on())?;
            // SAFETY: a launch's symbol is null or a C string.
            let (pacer, kernel) = (self.pacer.as_ref()?, unsafe { self.kernels.name(data.symbol) });
            usually(pacer.skips(kernel, parent, step))?;
            tripwire::pass("entry of a counted launch");
            open.push(OpenCall {
                kernel,
                ..OpenCall::new(callback, data.correlation, now, records, Decision::SKIPPED)
            });
            let is_outer = callback.0 == abi::CB_DOMAIN_RUNTIME_API;
            OUTER_LAUNCH.store(if is_outer { data.correlation.into() } else { NO_LAUNCH }, Relaxed);
            return Some(());
        }
        // SAFETY: at exit the result is set.
        let (call, code) = (entered?, *unsafe { data.result.as_ref() }?);
        usually((code == 0) & (call.records == records) & !call.is_muted & (call.kernel != NameId::UNKNOWN))?;
        let OpenCall { start, kernel, bytes, direction, module_bytes, captured, .. } = *call;
        open.count -= 1;
        drop(open);
        tripwire::pass("exit of a counted launch");
        let inbox = Inbox::get();
        // SAFETY: the launch succeeded, and the catalog chose the reader by this function's name.
        let (variant, device) = unsafe { (function.grid.blocks(data.arguments), self.device(data)) };
        inbox.post_call(Call {
            start: start.min(now),
            end: now,
            correlation: CorrelationId(data.correlation),
            thread: inbox.thread(),
            device,
            function: function.name,
            kind: CallKind::Kernel,
            error: None,
            kernel,
            variant,
            bytes,
            direction,
            module_bytes,
            captured,
            weight: 0.0,
            parent,
            step,
        });
        Some(())
    }
}

/// Has the compiler move the other case out of the way.
#[inline(always)]
fn usually(holds: bool) -> Option<()> {
    #[cold]
    fn otherwise() -> Option<()> {
        None
    }
    if holds { Some(()) } else { otherwise() }
}
