//! Checks, while CUPTI is attached, that the hooks would be enough without it.
//!
//! Each call that CUPTI reports must be inside a hook, and in the one context that we know of.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::hooked::callback_id;
use super::{BURSTS, Bursts};
use crate::cuda::{self, Handle};
use crate::cupti_source::callbacks;
use crate::cupti_source::catalog::Function;
use crate::cupti_source::ffi::abi::{self, CallbackData};
use crate::driver_source::this_call::{self, ThisCall};
use crate::host::{health, log};
use crate::model::event::AttachmentState;

/// Takes CUPTI's callbacks in place of `callbacks`, to compare them with what the hooks have seen.
pub(super) unsafe extern "C" fn on_callback(session: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let is_call = matches!(domain, abi::CB_DOMAIN_DRIVER_API | abi::CB_DOMAIN_RUNTIME_API);
    // SAFETY: this is passed on from CUPTI, and the data is of the domain's own kind.
    unsafe {
        match BURSTS.get().zip(data.cast::<CallbackData>().as_ref().filter(|_| is_call)) {
            Some((bursts, call)) => bursts.take_callback(domain, id, call),
            None => callbacks::on_callback(session, domain, id, data),
        }
    }
}

impl Bursts {
    #[inline(always)]
    unsafe fn take_callback(&self, domain: u32, id: u32, call: &CallbackData) {
        // SAFETY: this is passed on from CUPTI. A profiler gets the call with CUPTI's own id, which its records have too.
        unsafe { self.session.profiler.subscriptions.forward(domain, id, ptr::from_ref(call).cast()) };
        if self.session.catalog.has_hooks
            && let Some(function) = self.session.catalog.get(domain, id)
            && !cuda::is_own_call()
        {
            let is_hooked = match this_call::get() {
                ThisCall::LeftToCupti(hook) => callback_id(hook) != 0 || !function.kind.launches_work(),
                ThisCall::SeenByHook => return,
                ThisCall::None => false,
            };
            if !is_hooked {
                health::guard(|| self.note_unhooked_call(id));
            }
            let is_launched = function.kind.launches_work() && call.site == abi::API_EXIT && call.context != 0;
            if is_launched && !self.session.contexts.are_several() {
                // SAFETY: this is passed on from CUPTI.
                health::guard(|| unsafe { self.note_launch(function, call) });
            }
        }
        let correlation = call.correlation.wrapping_add(self.session.correlation_base.load(Relaxed));
        self.last_correlation.store(correlation, Relaxed);
        // SAFETY: this is CUPTI's data in all but the id.
        unsafe { callbacks::on_own_callback(self.session, domain, id, &CallbackData { correlation, ..*call }) }
    }

    /// Learns what will be needed when CUPTI goes.
    #[inline]
    unsafe fn note_launch(&self, function: &Function, call: &CallbackData) {
        if self.last_context.load(Relaxed) != call.context {
            self.last_context.store(call.context, Relaxed);
            self.check_context(call.context);
        }
        // SAFETY: this is passed on from the exit callback.
        unsafe { self.session.learn_stream_id(function, call) };
    }

    /// The context may be older than our first subscription, and the GPU cannot be found idle without it. A second one is
    /// not listed, since CUPTI might not tell of its end either.
    #[cold]
    fn check_context(&self, context: Handle) {
        let known = self.session.contexts.all();
        if known.is_empty() {
            self.session.contexts.created(context);
        } else if !known.contains(&context) {
            self.claims.add_obstacle(AttachmentState::SeveralContexts);
        }
    }

    #[cold]
    fn note_unhooked_call(&self, id: u32) {
        if self.claims.add_obstacle(AttachmentState::UnhookedCalls) {
            let name = self.session.catalog.name(abi::CB_DOMAIN_DRIVER_API, id);
            log::debug(format_args!("CUPTI stays attached, since a call of {name} did not pass the hooks"));
        }
    }
}
