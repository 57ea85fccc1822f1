//! What happens on the program's thread at each hooked call of the driver.
//!
//! While CUPTI is attached, the call is left to its callbacks. While it is detached, the hook plays CUPTI's part and makes
//! those callbacks itself.

use std::ffi::c_char;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::{BURSTS, Bursts};
use crate::capture::functions::Role;
use crate::capture::launch_layout::LaunchLayout;
use crate::capture::open_calls::during_call;
use crate::cuda::{self, Cuda, Handle, NOT_READY};
use crate::cupti_source::callbacks;
use crate::cupti_source::catalog::Function;
use crate::cupti_source::ffi::abi::{self, CallbackData};
use crate::cupti_source::quirks::Quirk;
use crate::driver_source::context_ends::EndingContexts;
use crate::driver_source::hooks::{Hook, Words};
use crate::driver_source::purpose::Purpose;
use crate::driver_source::this_call::{self, ThisCall};
use crate::driver_source::{arguments, instantiation};
use crate::host::health::{self, Health};
use crate::host::os;
use crate::model::event::CallKind;

/// A hook's note has its `Purpose` in the low byte, and above that the id of its callback, or zero if it has none.
const ID_SHIFT: u32 = 8;

#[inline(always)]
pub(super) fn callback_id(hook: &Hook) -> u32 {
    (hook.note.load(Relaxed) >> ID_SHIFT) as u32
}

pub(super) unsafe extern "C-unwind" fn on_hook(hook: &'static Hook, words: &Words) -> u32 {
    // SAFETY: the words are the arguments with which the program called this hook.
    unsafe {
        match BURSTS.get().filter(|_| health::get() != Health::Forked) {
            Some(bursts) => bursts.count_launch(hook, words).unwrap_or_else(|| bursts.take_call(hook, words)),
            None => hook.call_driver(words),
        }
    }
}

impl Bursts {
    /// While CUPTI is detached, a context is known only by its calls.
    #[inline(always)]
    fn note_context(&self, context: Handle) {
        if context != 0 && self.last_context.load(Relaxed) != context {
            health::guard(|| self.session.contexts.created(context));
            self.last_context.store(context, Relaxed);
        }
    }

    #[cold]
    fn learn_hook(&self, hook: &Hook) -> Purpose {
        let (catalog, name) = (&self.session.catalog, hook.name());
        let learn = || {
            let id = catalog.driver_id(name).unwrap_or(0);
            let is_left_to_hook =
                catalog.get(abi::CB_DOMAIN_DRIVER_API, id).is_some_and(|it| catalog.is_left_to_hook(it));
            match Purpose::of(name) {
                Purpose::Other if is_left_to_hook => (Purpose::WatchForFaults, id),
                purpose => (purpose, id),
            }
        };
        let (purpose, id) = health::contain(learn).unwrap_or((Purpose::Other, 0));
        hook.note.store(u64::from(id) << ID_SHIFT | purpose as u64, Relaxed);
        purpose
    }

    /// Makes a launch that is only counted, which nearly all are while CUPTI is detached. It asks the driver no more than
    /// it must, and gives `None`, with the call not made, for anything that the fast path does not take.
    #[inline(always)]
    unsafe fn count_launch(&self, hook: &Hook, words: &Words) -> Option<u32> {
        let purpose = hook.note.load(Relaxed) as u8;
        let is_configured = purpose == Purpose::ConfiguredLaunch as u8;
        let session = self.session;
        if !(is_configured || purpose == Purpose::Launch as u8) || !self.is_detached.load(Relaxed) {
            return None;
        }
        // Another library that stands in front of the driver may lead one launch through two hooks.
        let ThisCall::None = this_call::get() else { return None };
        let (_in_flight, _entered) = (self.turnstile.pass(), this_call::enter(ThisCall::SeenByHook));
        // CUPTI may have come back while the call was held.
        if !self.is_detached.load(Relaxed) {
            return None;
        }
        let (launch, id) = (arguments::of_launch(words), callback_id(hook));
        // This does without the catalog, which `arguments_of` would read at the price of a cache miss.
        let (arguments, kernel) = if is_configured { (words.as_ptr(), words[1]) } else { (launch.as_ptr(), words[0]) };
        let context = self.current_context?.ask();
        let entry = call_data(context, arguments, kernel as *const c_char, self.next_correlation());
        // SAFETY: the data is what CUPTI would pass, and the fast path knows a kernel by its handle too.
        unsafe {
            if !callbacks::try_fast_path::<{ abi::API_ENTER }>(session, id, &entry) {
                return None;
            }
            let code = hook.call_driver(words);
            let exit = CallbackData { site: abi::API_EXIT, result: &raw const code, ..entry };
            if !callbacks::try_fast_path::<{ abi::API_EXIT }>(session, id, &exit) {
                self.finish_unusual_launch(id, exit);
            }
            Some(code)
        }
    }

    /// The entry has named the kernel already, so the exit needs no symbol.
    #[cold]
    unsafe fn finish_unusual_launch(&self, id: u32, exit: CallbackData) {
        self.note_context(exit.context);
        let exit = CallbackData { symbol: ptr::null(), ..exit };
        // SAFETY: this is the exit of the launch that the fast path entered.
        unsafe { callbacks::on_own_callback(self.session, abi::CB_DOMAIN_DRIVER_API, id, &exit) }
    }

    /// Gives a call that CUPTI does not see its correlation id. CUPTI numbers its own from 1, so ours are in the upper half.
    #[inline(always)]
    fn next_correlation(&self) -> u32 {
        1 << 31 | self.hooked_calls.fetch_add(1, Relaxed)
    }

    #[inline(never)]
    unsafe fn take_call(&self, hook: &'static Hook, words: &Words) -> u32 {
        if !matches!(this_call::get(), ThisCall::None) || cuda::is_own_call() {
            // SAFETY: this is passed on from the hook.
            return unsafe { hook.call_driver(words) };
        }
        let purpose = Purpose::from_number(hook.note.load(Relaxed) as u8).unwrap_or_else(|| self.learn_hook(hook));
        if purpose == Purpose::WatchForFaults {
            // SAFETY: this is passed on from the hook.
            return unsafe { self.watch_for_fault(hook, words) };
        }
        let Bursts { session, turnstile, .. } = self;
        let function = session.catalog.get(abi::CB_DOMAIN_DRIVER_API, callback_id(hook));
        // SAFETY: this is passed on from the hook.
        unsafe {
            let mut in_flight = turnstile.pass();
            if session.switch.is_detached() && self.needs_cupti(function, purpose, words) {
                drop(in_flight);
                health::guard(|| self.claims.need_cupti());
                in_flight = turnstile.pass();
            }
            let code = match function {
                Some(function) if session.switch.is_detached() || session.catalog.is_left_to_hook(function) => self
                    .play_cupti(
                        hook,
                        function,
                        words,
                        || self.next_correlation(),
                        || self.call_without_resource_callbacks(hook, function, words),
                    ),
                Some(function) if purpose == Purpose::Instantiate && self.would_leak() => {
                    self.instantiate_without_leak(hook, function, words)
                }
                _ => {
                    let _entered = this_call::enter(ThisCall::LeftToCupti(hook));
                    hook.call_driver(words)
                }
            };
            drop(in_flight);
            code
        }
    }

    /// A framework makes several such calls for each launch, so the catalog is read only after a failure.
    #[inline(always)]
    unsafe fn watch_for_fault(&self, hook: &Hook, words: &Words) -> u32 {
        let (_in_flight, _entered) = (self.turnstile.pass(), this_call::enter(ThisCall::SeenByHook));
        // SAFETY: this is passed on from the hook.
        unsafe {
            let code = hook.call_driver(words);
            if !matches!(code, 0 | NOT_READY)
                && let Some(function) = self.session.catalog.get(abi::CB_DOMAIN_DRIVER_API, callback_id(hook))
            {
                self.play_cupti(hook, function, words, || self.next_correlation(), || code);
            }
            code
        }
    }

    /// A graph whose nodes the driver has listed can be counted without CUPTI, so it waits for the next burst.
    #[inline(always)]
    fn needs_cupti(&self, function: Option<&Function>, purpose: Purpose, words: &Words) -> bool {
        let needs_records = || health::guard(|| self.session.graphs.needs_records(words[0] as Handle)) == Some(true);
        purpose == Purpose::ChangeContexts || (function.is_some_and(|it| it.kind == CallKind::Graph) && needs_records())
    }

    /// Makes a call, and does what CUPTI's resource callbacks would have done. CUPTI does not come back for a
    /// capture, and cannot always for the end of a context.
    #[inline(always)]
    unsafe fn call_without_resource_callbacks(&self, hook: &Hook, function: &Function, words: &Words) -> u32 {
        // SAFETY: these are the arguments of this function.
        unsafe {
            if function.role == Role::DestroyContext && self.session.switch.is_detached() {
                return self.end_context(hook, words);
            }
            if self.session.contexts.is_any_stream_capturing() {
                let launch = arguments::of_launch(words);
                health::contain(|| self.session.note_if_captured(function, arguments_of(function, words, &launch)));
            }
            hook.call_driver(words)
        }
    }

    #[cold]
    unsafe fn end_context(&self, hook: &Hook, words: &Words) -> u32 {
        let session = self.session;
        // SAFETY: this is passed on from the hook.
        let (ending, code) = unsafe {
            let find = || Some(EndingContexts::by_call(session.cuda?, hook, words, session.contexts.all()));
            (health::contain(find).flatten(), hook.call_driver(words))
        };
        if let Some((ending, cuda)) = ending.zip(session.cuda) {
            self.last_context.store(0, Relaxed);
            health::contain(|| ending.ended(cuda, code).into_iter().for_each(|it| session.forget_context(it)));
        }
        code
    }

    /// A profiler expects its callbacks on the program's own thread, so beside one the leak is left alone.
    fn would_leak(&self) -> bool {
        let session = self.session;
        session.cupti.has(Quirk::LaunchesLeak)
            && !session.profiler.subscriptions.has_client()
            && health::get() == Health::Well
    }

    #[cold]
    unsafe fn instantiate_without_leak(&self, hook: &'static Hook, function: &Function, words: &Words) -> u32 {
        // A call of the runtime's may be open around this one.
        let outer = || health::guard(|| during_call(|call| call.correlation)).flatten();
        let correlation =
            || outer().filter(|_| self.session.catalog.has_runtime()).unwrap_or_else(|| self.next_correlation());
        // SAFETY: this is passed on from the hook.
        unsafe {
            self.play_cupti(hook, function, words, correlation, || {
                let aside = health::contain(|| instantiation::on_helper_thread(self.session.cuda?, hook, words));
                aside.flatten().unwrap_or_else(|| hook.call_driver(words))
            })
        }
    }

    /// Makes the two callbacks around `call` that CUPTI would have made.
    #[inline(always)]
    unsafe fn play_cupti(
        &self,
        hook: &Hook,
        function: &Function,
        words: &Words,
        correlation: impl Fn() -> u32,
        call: impl FnOnce() -> u32,
    ) -> u32 {
        let _entered = this_call::enter(ThisCall::SeenByHook);
        let Some(cuda) = self.session.cuda else { return call() };
        let launch = arguments::of_launch(words);
        // SAFETY: the data is what CUPTI would pass for this function, and its pointers outlive the callbacks.
        unsafe {
            let describe = || self.describe_call(cuda, function, arguments_of(function, words, &launch), correlation());
            let callback = |data: &CallbackData| {
                callbacks::on_own_callback(self.session, abi::CB_DOMAIN_DRIVER_API, callback_id(hook), data)
            };
            let entry = function.is_followed().then(describe);
            if let Some(entry) = &entry {
                if self.session.switch.is_detached() {
                    self.note_context(entry.context);
                }
                callback(entry);
            }
            let code = call();
            if entry.is_some() || !matches!(code, 0 | NOT_READY) {
                callback(&CallbackData {
                    site: abi::API_EXIT,
                    result: &raw const code,
                    ..entry.unwrap_or_else(describe)
                });
            }
            code
        }
    }

    /// # Safety
    /// `arguments` must be those of this function.
    #[inline(always)]
    unsafe fn describe_call(&self, cuda: &Cuda, function: &Function, arguments: *const u64, id: u32) -> CallbackData {
        let _errno = os::KeptErrno::new();
        let mut symbol = ptr::null();
        if function.kind == CallKind::Kernel {
            // SAFETY: the handle is the one that the program is about to launch.
            unsafe {
                let kernel = function.layout.kernel(arguments) as Handle;
                symbol = cuda.kernel_name(kernel);
                health::guard(|| self.session.kernels.remember_handle(kernel, symbol));
            }
        }
        call_data(cuda.current_context().unwrap_or(0), arguments, symbol, id)
    }
}

/// Chooses between a call's words as they came, and as they are packed for a launch.
#[inline(always)]
fn arguments_of(function: &Function, words: &Words, launch: &[u64; 6]) -> *const u64 {
    let is_packed = function.kind == CallKind::Kernel && function.layout == LaunchLayout::Driver;
    if is_packed { launch.as_ptr() } else { words.as_ptr() }
}

/// Gives what CUPTI would tell the callback at a call's entry.
#[inline(always)]
fn call_data(context: Handle, arguments: *const u64, symbol: *const c_char, correlation: u32) -> CallbackData {
    // The top bit keeps a context's address apart from CUPTI's small ids.
    let context_id = context as u32 | 1 << 31;
    CallbackData {
        site: abi::API_ENTER,
        _function_name: ptr::null(),
        arguments,
        result: ptr::null(),
        symbol,
        context,
        context_id,
        _correlation_data: ptr::null_mut(),
        correlation,
    }
}
