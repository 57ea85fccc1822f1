//! What CUPTI calls on the program's threads. In the steady state nothing here allocates, locks or does I/O.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::abi::{self, CallbackData, Context, ModuleData, ResourceData};
use super::buffers::Buffers;
use super::catalog::{Catalog, Function};
use super::error::CuptiError;
use super::health::{self, Health};
use super::inbox::{Inbox, NAMES};
use super::library::Cupti;
use super::profiler::{activity, subscription};
use super::{collection, decode, driver, faults, thread_context};
use crate::event::{Call, CallKind, CorrelationId, CudaError, DeviceId, Direction, Event, NameId, Time};

/// What a query answers while the work is still running.
const NOT_READY: u32 = 600;
/// One is the rule. More are calls whose exit we missed, such as one that was left by an exception.
const MOST_OPEN_CALLS: usize = 4;

pub const RESOURCE_CALLBACKS: [u32; 3] = [
    abi::CBID_RESOURCE_CONTEXT_DESTROY_STARTING,
    abi::CBID_RESOURCE_MODULE_LOADED,
    abi::CBID_RESOURCE_GRAPHNODE_CREATED,
];

pub struct Hooks {
    pub cupti: Cupti,
    pub catalog: Catalog,
    pub buffers: Buffers,
    /// Each holds a context's id and, in its lowest byte, that context's device.
    pub devices: [AtomicU64; 64],
}

pub static HOOKS: OnceLock<Hooks> = OnceLock::new();

/// A call that has been entered, and what has been learnt during it.
#[derive(Clone, Copy)]
struct OpenCall {
    callback: (u32, u32),
    correlation: u32,
    start: Time,
    is_muted: bool,
    captured: bool,
    module_bytes: u32,
    bytes: u64,
    direction: Direction,
}

thread_local! {
    /// Innermost first.
    static OPEN: RefCell<[Option<OpenCall>; MOST_OPEN_CALLS]> = const { RefCell::new([None; MOST_OPEN_CALLS]) };
}

pub unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: passed on from CUPTI.
    unsafe { subscription::forward(domain, id, data) };
    health::guard(|| {
        let hooks = HOOKS.get().filter(|_| !data.is_null())?;
        // SAFETY: CUPTI passes the domain's own kind of data, valid until we return.
        unsafe {
            match domain {
                abi::CB_DOMAIN_DRIVER_API | abi::CB_DOMAIN_RUNTIME_API => hooks.on_call((domain, id), &*data.cast()),
                abi::CB_DOMAIN_RESOURCE => hooks.on_resource(id, &*data.cast()),
                abi::CB_DOMAIN_STATE if id == abi::CBID_STATE_FATAL_ERROR => on_fatal_error(&*data.cast()),
                _ => None,
            }
        }
    });
}

pub unsafe extern "C" fn on_buffer_requested(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    // SAFETY: passed on from CUPTI.
    if unsafe { activity::lend(buffer, size, most_records) } {
        return;
    }
    let loan = health::contain(|| HOOKS.get()?.buffers.lend()).flatten();
    let (memory, bytes) = loan.unwrap_or((std::ptr::null_mut(), 0));
    // SAFETY: CUPTI passes three places for the answer.
    unsafe { (*buffer, *size, *most_records) = (memory, bytes, 0) };
}

pub unsafe extern "C" fn on_buffer_completed(context: Context, stream: u32, buffer: *mut u8, size: usize, used: usize) {
    let was_ours = health::contain(|| {
        let hooks = HOOKS.get().filter(|_| health::get() != Health::Forked)?;
        Some(hooks.buffers.take_back(buffer, used, |records| hooks.cupti.records(records).count()))
    });
    if was_ours == Some(Some(false)) {
        // SAFETY: passed on from CUPTI.
        unsafe { activity::give_back(context, stream, buffer, size, used) };
    }
}

/// `CUpti_StateData`.
#[repr(C)]
struct Notification {
    result: u32,
    message: *const c_char,
}

unsafe fn on_fatal_error(notification: &Notification) -> Option<()> {
    let error = CuptiError::check(notification.result).err()?;
    // SAFETY: CUPTI's message is null or a C string.
    let message = (!notification.message.is_null()).then(|| unsafe { CStr::from_ptr(notification.message) });
    let message = message.unwrap_or_default().to_string_lossy();
    health::fail(Health::CuptiFailed, format_args!("CUPTI gave up with {error} ({message}). Try a newer libcupti"));
    Some(())
}

impl Hooks {
    /// Whether this callback is enabled for our own sake.
    pub fn wants(&self, domain: u32, id: u32) -> bool {
        match domain {
            abi::CB_DOMAIN_DRIVER_API | abi::CB_DOMAIN_RUNTIME_API => self.catalog.get(domain, id).is_some(),
            abi::CB_DOMAIN_RESOURCE => RESOURCE_CALLBACKS.contains(&id),
            _ => (domain, id) == (abi::CB_DOMAIN_STATE, abi::CBID_STATE_FATAL_ERROR),
        }
    }

    #[inline]
    unsafe fn on_call(&self, callback: (u32, u32), data: &CallbackData) -> Option<()> {
        let function = self.catalog.get(callback.0, callback.1)?;
        if data.site == abi::API_ENTER {
            return enter(callback, function, data.correlation);
        }
        // SAFETY: at exit the result is set. It is an error code in the functions that say so.
        let code = unsafe { data.result.as_ref() }.filter(|_| function.returns_status).map_or(0, |code| *code);
        let finished = OPEN.with_borrow_mut(|open| {
            let at = open.iter().position(|call| call.is_some_and(|call| call.correlation == data.correlation))?;
            let call = open[at].as_mut()?;
            if let Some(arguments) = function.arguments.filter(|_| !data.arguments.is_null()) {
                // SAFETY: the catalog chose the reader by this function's name.
                let (bytes, direction) = unsafe { arguments.read(data.arguments, code == 0) };
                call.bytes = bytes;
                call.direction = if direction == Direction::Unknown { call.direction } else { direction };
            }
            // The driver calls inside a runtime call have its correlation id, and add to it.
            let finished = open[at].take_if(|call| call.callback == callback)?;
            open[at..].rotate_left(1);
            Some(finished)
        })?;
        // SAFETY: passed on from the callback.
        unsafe { self.post(finished, function, code, data) };
        Some(())
    }

    #[inline]
    unsafe fn post(&self, call: OpenCall, function: &Function, code: u32, data: &CallbackData) {
        let (end, inbox, correlation) = (Time::now(), Inbox::get(), CorrelationId(data.correlation));
        if call.is_muted {
            // On 13.0 a graph that was instantiated while records were on stays traced for good.
            if function.kind == CallKind::Graph
                || (function.kind.launches_work() && collection::records_may_be_on(call.start))
            {
                inbox.post(Event::Muted { correlation });
            }
            return;
        }
        let error = if call.callback.0 == abi::CB_DOMAIN_RUNTIME_API { CudaError::Runtime } else { CudaError::Driver };
        let error = (code != 0 && code != NOT_READY).then(|| error(code.try_into().unwrap_or(u16::MAX)));
        let (parent, step) = thread_context::current();
        inbox.post(Event::Call(Call {
            start: call.start,
            end,
            correlation,
            thread: inbox.thread(),
            // SAFETY: passed on from the callback.
            device: unsafe { self.device(data) },
            function: function.name,
            kind: function.kind,
            error,
            kernel: if function.kind == CallKind::Kernel && code == 0 {
                // SAFETY: CUPTI sets the symbol for launches only, to null or a C string.
                unsafe { NAMES.intern_c(data.symbol) }
            } else {
                NameId::UNKNOWN
            },
            variant: 0,
            bytes: call.bytes,
            direction: call.direction,
            module_bytes: call.module_bytes,
            captured: call.captured && function.kind != CallKind::Other,
            weight: if activity::is_handed_over() { 0.0 } else { 1.0 },
            parent,
            step,
        }));
        error.and_then(CudaError::fault).into_iter().for_each(faults::report);
    }

    #[inline]
    unsafe fn device(&self, data: &CallbackData) -> DeviceId {
        let (context, slot) =
            (u64::from(data.context_id), &self.devices[data.context_id as usize % self.devices.len()]);
        let mut known = slot.load(Ordering::Relaxed);
        if known >> 8 != context && !data.context.is_null() {
            // SAFETY: the context is the running callback's.
            let device = decode::device(unsafe { self.cupti.device_id(data.context) }.unwrap_or(0));
            known = context << 8 | u64::from(device.0);
            slot.store(known, Ordering::Relaxed);
        }
        DeviceId(known as u8)
    }

    unsafe fn on_resource(&self, id: u32, data: &ResourceData) -> Option<()> {
        let during_call = |note: &dyn Fn(&mut OpenCall)| OPEN.with_borrow_mut(|open| open[0].as_mut().map(note));
        match id {
            // A launch or copy under capture makes a node, on its own thread, before it returns.
            abi::CBID_RESOURCE_GRAPHNODE_CREATED => during_call(&|call| call.captured = true),
            abi::CBID_RESOURCE_MODULE_LOADED => {
                // SAFETY: for this id the descriptor is the module's data.
                let bytes = unsafe { data.descriptor.cast::<ModuleData>().as_ref() }?.cubin_bytes;
                during_call(&|call| {
                    call.module_bytes = call.module_bytes.saturating_add(bytes.try_into().unwrap_or(u32::MAX))
                })
            }
            abi::CBID_RESOURCE_CONTEXT_DESTROY_STARTING => {
                // SAFETY: the context is the running callback's, and not destroyed yet.
                Inbox::get().post(Event::ContextDestroyed { context: unsafe { self.cupti.context_id(data.context) }? });
                Some(())
            }
            _ => None,
        }
    }
}

#[inline]
fn enter(callback: (u32, u32), function: &Function, correlation: u32) -> Option<()> {
    if let Some(on) = function.switches_profiler {
        collection::profiler_switched(on);
        return None;
    }
    if function.kind == CallKind::Other && driver::is_our_thread() {
        return None;
    }
    OPEN.with_borrow_mut(|open| {
        if open[0].is_some_and(|outer| outer.correlation == correlation) {
            return None;
        }
        open.rotate_right(1);
        let (start, is_muted, direction) = (Time::now(), !collection::is_on(), Direction::Unknown);
        open[0] = Some(OpenCall {
            callback,
            correlation,
            start,
            is_muted,
            captured: false,
            module_bytes: 0,
            bytes: 0,
            direction,
        });
        Some(())
    })
}
