//! Keeps what we know of the program's graphs, captures, contexts, code and memory up to date, from the calls and the
//! resource callbacks that change them. This goes on during a pause.

use std::sync::atomic::Ordering;

use crate::capture::functions::Role;
use crate::capture::memory::Owner;
use crate::capture::open_calls::during_call;
use crate::capture::pause;
use crate::cuda::Handle;
use crate::cupti_source::catalog::Function;
use crate::cupti_source::ffi::abi::{self, CallbackData, ModuleData, ResourceData};
use crate::cupti_source::session::CuptiSession;
use crate::driver_source::this_call::{self, ThisCall};
use crate::host::epoch;
use crate::host::health::{self, Health};
use crate::model::event::CallKind;

/// A process grows by about the size of each module that CUPTI tells of, and PyTorch loads some 200 MiB of them. So that
/// callback goes off after this much, unless PC sampling needs it.
const MAX_MODULE_BYTES: u64 = 12 << 20;

impl CuptiSession {
    /// # Safety
    /// `data` must be that of this function's running entry callback.
    pub(super) unsafe fn track_entry(&self, function: &Function, data: &CallbackData) {
        // SAFETY: the role comes from the function's name, which settles its first arguments.
        unsafe {
            match function.role {
                Role::StartProfiler | Role::StopProfiler if health::get() == Health::Well => {
                    pause::profiler_switched(function.role == Role::StartProfiler);
                }
                Role::UnloadCode => self.forget_kernel_addresses(),
                _ if data.arguments.is_null() => {}
                Role::DestroyGraph => self.graphs.destroyed(argument(data, 0)),
                Role::DestroyStream => {
                    self.contexts.stream_destroyed(argument(data, 0));
                    self.forget_streams();
                }
                Role::Memory(call) => self.memory.enter(call, data.arguments),
                _ => {}
            }
        }
    }

    /// # Safety
    /// `data` must be that of this function's running exit callback, and `code` its result.
    pub(super) unsafe fn track_exit(&self, function: &Function, code: u32, data: &CallbackData) {
        // SAFETY: the role comes from the function's name, which settles its first arguments.
        unsafe {
            match function.role {
                Role::UnloadCode | Role::DestroyContext => self.forget_kernel_addresses(),
                _ if data.arguments.is_null() => {}
                Role::LaunchGraph => self.finish_timing(function, code, data),
                Role::Instantiate if code == 0 => {
                    self.on_instantiated(*(argument(data, 0) as *const Handle), argument(data, 1))
                }
                Role::ChangeGraph if code == 0 => self.graphs.changed(argument(data, 0)),
                Role::BeginCapture if code == 0 => {
                    let stream = stream(function, data, 0);
                    // The stream ends with its own context, which need not be the current one.
                    let cuda = self.cuda.filter(|_| self.contexts.are_several());
                    let context = cuda.and_then(|cuda| cuda.context_of_stream(stream)).unwrap_or(data.context);
                    self.contexts.capture_began(context, stream);
                }
                Role::EndCapture => self.contexts.capture_ended(stream(function, data, 0), code),
                Role::Memory(call) => {
                    // Memory from a pool is on its stream's device.
                    let reader = function.arguments.filter(|_| code == 0 && self.contexts.are_several());
                    let stream_device = reader.and_then(|reader| self.device_of_stream(reader.stream(data.arguments)?));
                    let owner = Owner {
                        context: data.context,
                        device: stream_device.unwrap_or_else(|| self.current_device(data)),
                    };
                    self.memory.exit(call, data.arguments, code == 0, owner);
                }
                _ => {}
            }
        }
    }

    /// # Safety
    /// `data` must be that of the running resource callback, which has this `id`.
    #[cold]
    pub(super) unsafe fn on_resource(&self, id: u32, data: &ResourceData) {
        if let Some(pc_sampling) = self.pc_sampling {
            // SAFETY: this is passed on from the callback.
            unsafe { pc_sampling.on_resource(id, data) };
        }
        match id {
            // A launch or copy under capture makes a node, on its own thread, before it returns.
            abi::CBID_RESOURCE_GRAPHNODE_CREATED => _ = during_call(|call| call.captured = true),
            abi::CBID_RESOURCE_MODULE_LOADED => {
                // SAFETY: for this id the descriptor is the module's data.
                if let Some(module) = unsafe { data.descriptor.cast::<ModuleData>().as_ref() } {
                    self.on_module_loaded(module.cubin_bytes as u64);
                }
            }
            abi::CBID_RESOURCE_CONTEXT_CREATED => self.contexts.created(data.context),
            abi::CBID_RESOURCE_CONTEXT_DESTROY_STARTING => self.forget_context(data.context),
            _ => {}
        }
    }

    /// Asks the driver whether the open call is being captured, for when CUPTI is not there to tell of its node.
    ///
    /// # Safety
    /// `words` must be the arguments of this function, which is about to be called.
    #[cold]
    pub unsafe fn note_if_captured(&self, function: &Function, words: *const u64) {
        // SAFETY: this is the caller's promise, and the driver is about to be given the same stream.
        unsafe {
            let stream = match function.kind {
                CallKind::Kernel => Some(function.layout.stream(words)),
                CallKind::HostFunction => Some(*words as Handle),
                CallKind::Graph => Some(*words.add(1) as Handle),
                CallKind::Free if function.is_asynchronous => Some(*words.add(1) as Handle),
                _ => function.arguments.and_then(|reader| reader.stream(words)),
            };
            if stream
                .zip(self.cuda)
                .is_some_and(|(stream, cuda)| cuda.may_be_capturing(function.resolve_stream(stream)))
            {
                during_call(|call| call.captured = true);
            }
        }
    }

    /// Drops all that is cached about a destroyed CUDA context, since the driver may reuse its handles.
    pub fn forget_context(&self, context: Handle) {
        self.contexts.destroyed(context);
        self.event_timer.context_destroyed(context);
        self.memory.context_destroyed(context);
        self.context_devices.clear();
        self.forget_streams();
        epoch::advance();
    }

    fn on_module_loaded(&self, bytes: u64) {
        let in_all = self.module_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if in_all > MAX_MODULE_BYTES && self.pc_sampling.is_none() && health::get() == Health::Well {
            _ = self.profiler.subscriptions.set_ours(abi::CB_DOMAIN_RESOURCE, abi::CBID_RESOURCE_MODULE_LOADED, false);
        }
        during_call(|call| call.module_bytes = call.module_bytes.saturating_add(bytes.try_into().unwrap_or(u32::MAX)));
    }

    unsafe fn on_instantiated(&self, executable: Handle, graph: Handle) {
        // If a hook makes the callbacks itself, either CUPTI is detached or another thread has instantiated the graph.
        if let Some(leak) = self.launch_leak.as_ref().filter(|_| !matches!(this_call::get(), ThisCall::SeenByHook)) {
            leak.begins();
        }
        let may_hold_new_kernel = self.pc_sampling.is_some_and(|it| it.captures.take_may_hold_new_kernel());
        // SAFETY: the call that instantiated the graph has just returned on this thread.
        unsafe { self.graphs.instantiated(self.cuda, executable, graph, may_hold_new_kernel) };
    }

    /// A new stream, on any device, may get the handle of one that is destroyed.
    fn forget_streams(&self) {
        self.stream_ids.clear();
        if self.contexts.are_several() {
            self.stream_devices.clear();
            epoch::advance();
        }
    }
}

unsafe fn argument(data: &CallbackData, place: usize) -> Handle {
    // SAFETY: the caller's function has a word-sized argument at this place.
    unsafe { *data.arguments.add(place) as Handle }
}

unsafe fn stream(function: &Function, data: &CallbackData, place: usize) -> Handle {
    // SAFETY: the caller's function has a stream at this place.
    function.resolve_stream(unsafe { argument(data, place) })
}
