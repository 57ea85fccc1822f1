//! What CUPTI calls on the program's threads.
//!
//! A kernel launch that is only counted takes the `fast_path`. Every other API call passes the gate here, becomes an event
//! in `calls`, and updates what we know of the program in `tracking`. A few launches get CUDA events from `timing`.

mod calls;
mod fast_path;
mod timing;
mod tracking;

use std::ffi::{CStr, c_void};

use super::catalog::{Function, Traced};
use super::ffi::abi::{self, CallbackData, Context, StateData};
use super::ffi::error::CuptiError;
use super::session::{CuptiSession, EntryPoints};
use crate::capture::functions::{Awaited, Role};
use crate::capture::gate::{Pass, Reason, Reasons};
use crate::capture::open_calls::{FunctionId, during_call};
use crate::capture::process_gate::{self, CallId};
use crate::cuda;
use crate::host::health::{self, Health};
use crate::model::event::CallKind;

pub const ENTRY_POINTS: EntryPoints =
    EntryPoints { callback: on_callback, buffer_requested: on_buffer_requested, buffer_completed: on_buffer_completed };

/// One of CUPTI's API callbacks.
#[derive(Clone, Copy)]
struct Callback {
    domain: u32,
    id: u32,
}

impl Callback {
    #[inline(always)]
    fn function_id(self) -> FunctionId {
        FunctionId(u64::from(self.domain) << 32 | u64::from(self.id))
    }

    #[inline(always)]
    fn is_driver(self) -> bool {
        self.domain == abi::CB_DOMAIN_DRIVER_API
    }

    #[inline(always)]
    fn call_id(self, data: &CallbackData) -> CallId {
        CallId { function: self.id, correlation: data.correlation }
    }
}

/// # Safety
/// The arguments must be those that CUPTI passes to our subscription.
pub unsafe extern "C" fn on_callback(session: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: the session is what we subscribed with, and the rest is passed on from CUPTI.
    unsafe {
        let session = &*session.cast::<CuptiSession>();
        if health::catch(|| session.count_launch(Callback { domain, id }, data)) == Some(false) {
            leave_fast_path(session, domain, id, data);
        }
    }
}

/// Takes an API callback that is for us alone, and not for a profiler too.
///
/// # Safety
/// `data` must be what CUPTI passes, or would have passed, for this callback.
pub unsafe fn on_own_callback(session: &CuptiSession, domain: u32, id: u32, data: &CallbackData) {
    let callback = Callback { domain, id };
    // SAFETY: this is the caller's promise.
    unsafe {
        let is_counted = health::catch(|| session.count_launch(callback, std::ptr::from_ref(data).cast()));
        if is_counted == Some(false) && health::get() != Health::Forked {
            health::contain(|| session.on_call(callback, data));
        }
    }
}

/// Offers one end of a launch of the driver's to the fast path alone. Returns false if that did not take it.
///
/// # Safety
/// `data` must be what CUPTI would have passed, but for its site, and its symbol may be the kernel's handle.
#[inline(always)]
pub unsafe fn try_fast_path<const SITE: u32>(session: &CuptiSession, id: u32, data: &CallbackData) -> bool {
    let (callback, data) = (Callback { domain: abi::CB_DOMAIN_DRIVER_API, id }, CallbackData { site: SITE, ..*data });
    // SAFETY: this is the caller's promise.
    health::catch(|| unsafe { session.count_launch(callback, (&raw const data).cast()) }) != Some(false)
}

/// This step has the compiler lay the fast path out straight, without also making `take_callback` small and slow.
#[cold]
#[inline(never)]
unsafe extern "C" fn leave_fast_path(session: &CuptiSession, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: this is passed on from CUPTI.
    unsafe { take_callback(session, domain, id, data) }
}

/// With C's ABI, the call of this function is a jump.
#[inline(never)]
unsafe extern "C" fn take_callback(session: &CuptiSession, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: this is passed on from CUPTI.
    unsafe { session.profiler.subscriptions.forward(domain, id, data) };
    if data.is_null() || health::get() == Health::Forked {
        return;
    }
    // This goes on after a failure, since giving CUPTI up needs to know which calls are under way and which contexts live.
    // SAFETY: CUPTI passes the domain's own kind of data, which is valid until we return.
    health::contain(|| unsafe {
        match domain {
            abi::CB_DOMAIN_DRIVER_API | abi::CB_DOMAIN_RUNTIME_API => {
                session.on_call(Callback { domain, id }, &*data.cast())
            }
            abi::CB_DOMAIN_RESOURCE => session.on_resource(id, &*data.cast()),
            abi::CB_DOMAIN_STATE if id == abi::CBID_STATE_FATAL_ERROR => on_fatal_error(&*data.cast()),
            _ => {}
        }
    });
}

unsafe extern "C" fn on_buffer_requested(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    // SAFETY: CUPTI passes three places for the answer.
    unsafe {
        (*buffer, *size, *max_records) = (std::ptr::null_mut(), 0, 0);
        let Some(session) = CuptiSession::get() else { return };
        health::contain(|| {
            if !session.profiler.request_buffer(buffer, size, max_records)
                && let Some(ours) = session.buffers.give_out()
            {
                (*buffer, *size) = ours;
            }
        });
    }
}

unsafe extern "C" fn on_buffer_completed(context: Context, stream: u32, buffer: *mut u8, size: usize, used: usize) {
    let Some(session) = CuptiSession::get() else { return };
    health::contain(|| {
        if !session.buffers.take_back(buffer, used, |records| session.cupti.records(records).count()) {
            // SAFETY: this is passed on from CUPTI.
            unsafe { session.profiler.return_buffer(context, stream, buffer, size, used) };
        }
    });
}

#[cold]
unsafe fn on_fatal_error(data: &StateData) {
    let Err(error) = CuptiError::check(data.result) else { return };
    // SAFETY: CUPTI's message is null or a C string.
    let message = (!data.message.is_null()).then(|| unsafe { CStr::from_ptr(data.message) });
    let message = message.unwrap_or_default().to_string_lossy();
    health::fail(Health::CuptiFailed, format_args!("CUPTI gave up with {error} ({message}). Try a newer libcupti"));
}

impl CuptiSession {
    #[inline(never)]
    unsafe fn on_call(&self, callback: Callback, data: &CallbackData) {
        let Some(function) = self.catalog.get(callback.domain, callback.id) else { return };
        // SAFETY: this is passed on from the callback.
        unsafe {
            if function.is_plain_launch() {
                // Kernels get a shorter copy of the code to themselves, from which these constants remove all else.
                let launch = Function {
                    kind: CallKind::Kernel,
                    role: Role::None,
                    traced: Traced::Always,
                    arguments: None,
                    returns_status: true,
                    awaited: Awaited::Other,
                    ..*function
                };
                self.take_call(callback, &launch, data);
            } else {
                self.take_any_call(callback, function, data);
            }
        }
    }

    #[inline(never)]
    unsafe fn take_any_call(&self, callback: Callback, function: &Function, data: &CallbackData) {
        // SAFETY: this is passed on from the callback.
        unsafe {
            if let Some(pc_sampling) = self.pc_sampling.filter(|_| data.site == abi::API_ENTER) {
                pc_sampling.enter(&self.graphs, callback.call_id(data), function, data);
            }
            self.take_call(callback, function, data);
        }
    }

    #[inline(always)]
    unsafe fn take_call(&self, callback: Callback, function: &Function, data: &CallbackData) {
        let is_inner = function.kind == CallKind::Kernel && self.is_inside_fast_launch(callback, data);
        let traced = if is_inner || health::get() != Health::Well { Traced::Never } else { function.traced };
        let is_gated = function.stops_for != Reasons::NONE && !cuda::is_own_call();
        let is_tracked = function.role != Role::None && !cuda::is_own_call();
        // SAFETY: this is passed on from the callback. At the exit the result is set, and is an error code where the
        // catalog says so.
        unsafe {
            if data.site == abi::API_ENTER {
                if traced == Traced::Always {
                    self.enter(callback, function, data);
                }
                if is_gated {
                    process_gate::enter(callback.call_id(data), pass_of(function));
                }
                if is_tracked {
                    self.track_entry(function, data);
                }
                if traced == Traced::Always
                    && callback.is_driver()
                    && matches!(function.kind, CallKind::Kernel | CallKind::Graph)
                {
                    self.start_timing(function, data);
                }
                return;
            }
            let code = if function.returns_status { data.result.as_ref().map_or(0, |code| *code) } else { 0 };
            if is_tracked {
                self.track_exit(function, code, data);
            }
            if traced == Traced::Always && callback.is_driver() && function.kind == CallKind::Kernel {
                self.finish_timing(function, code, data);
            }
            if is_gated {
                process_gate::leave(callback.call_id(data));
            }
            match traced {
                Traced::Always => self.exit(callback, function, code, data),
                Traced::OnFault if code != 0 => self.post_if_fault(callback, code, data),
                Traced::OnFault | Traced::Never => {}
            }
        }
    }
}

/// Says how a call that has been entered passes the gate.
#[inline(always)]
fn pass_of(function: &Function) -> Pass {
    let closes = match function.role {
        Role::Instantiate => Some(Reason::Instantiation),
        Role::LaunchGraph if during_call(|call| call.is_dynamic) == Some(true) => Some(Reason::ConditionalGraph),
        _ => None,
    };
    Pass { stops_for: function.stops_for, closes: closes.filter(|&reason| function.stops_for.contains(reason)) }
}
