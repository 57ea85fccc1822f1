//! Turns the entry and exit of each traced API call into one event. In the steady state nothing here allocates or does I/O.

use super::Callback;
use super::timing::launch_stream;
use crate::capture::arguments::ArgumentReader;
use crate::capture::functions::{Awaited, identify_stream, plain_name};
use crate::capture::graphs::GraphLaunch;
use crate::capture::open_calls::{self, OpenCall, during_call};
use crate::capture::queue::{EventQueue, Message, NAMES};
use crate::capture::record_state::Records;
use crate::capture::{loaded_code, pause, thread_context, user_lines};
use crate::cuda::{self, Handle, NOT_READY};
use crate::cupti_source::arbiter::Wish;
use crate::cupti_source::catalog::Function;
use crate::cupti_source::ffi::abi::CallbackData;
use crate::cupti_source::session::CuptiSession;
use crate::model::event::{
    Call, CallKind, CorrelationId, CudaError, DeviceId, Direction, Event, Fault, Launched, NameId, Recorded, Stream,
    Time,
};
use crate::overhead::{Choice, Decision, LaunchSampler, Launching, Need};

/// The driver gives these when the GPU cannot run a kernel: no image for it, invalid PTX, no JIT compiler, PTX that is too
/// new, and JIT compilation that is disabled. The runtime then refuses the launch without passing it to the driver.
const CANNOT_RUN_CODE: [u32; 5] = [209, 218, 221, 222, 223];

impl CuptiSession {
    /// # Safety
    /// `data` must be that of this function's running entry callback.
    #[inline(always)]
    pub(super) unsafe fn enter(&self, callback: Callback, function: &Function, data: &CallbackData) {
        let mut open = open_calls::get();
        if open.encloses(data.correlation) || (function.kind != CallKind::Kernel && cuda::is_own_call()) {
            return;
        }
        if let Some(left) = open.innermost() {
            self.release_left_call(left);
            // The stream of a timed launch that was left may be gone by now.
            open.timing = None;
        }
        drop(open);
        let mut call = OpenCall::new(callback.function_id(), data.correlation, Time(0), Default::default());
        call.is_paused = !pause::is_collecting();
        let mut launching = Launching::Transfer;
        if function.kind == CallKind::Graph && !data.arguments.is_null() {
            // SAFETY: the graph is the first argument.
            launching = self.identify_graph(&mut call, unsafe { *data.arguments } as Handle);
        }
        if let Some(sampler) = &self.launch_sampler
            && function.kind.launches_work()
            && !call.is_paused
        {
            if function.kind == CallKind::Kernel {
                // SAFETY: CUPTI sets the symbol for launches only, to null or a C string.
                let name = unsafe { self.kernels.name(data.symbol) };
                call.launched = Launched::Kernel { name, blocks: 0 };
                launching = Launching::Kernel(name);
            }
            call.is_pinned = matches!(launching, Launching::Graph { need: Need::Always, .. });
            call.decision = self.decide_and_switch(sampler, launching, call.is_pinned);
        }
        call.start = Time::now();
        call.records_at_entry = self.switch.state();
        if call.executable != 0 {
            self.graphs.launch_began(call.executable, call.records_at_entry);
        }
        let may_wait = matches!(function.kind, CallKind::Synchronize | CallKind::Memcpy);
        if may_wait && call.records_at_entry.is_off() && !call.is_paused {
            call.is_listed_as_wait = true;
            self.waits.begin(call.start, EventQueue::get().thread());
        }
        let mut open = open_calls::get();
        if matches!(function.kind, CallKind::Kernel | CallKind::Graph)
            && call.records_at_entry.is_off()
            && !call.is_paused
        {
            call.wants_probe =
                self.launch_sampler.is_some() && open.probes.take(call.start, call.decision.changes_scope);
        }
        open.push(call);
    }

    /// A new call that is not inside the thread's last one shows that we missed that one's exit.
    #[cold]
    fn release_left_call(&self, left: &mut OpenCall) {
        if std::mem::take(&mut left.is_pinned) {
            self.switch.unpin();
        }
        if std::mem::take(&mut left.is_listed_as_wait) {
            self.waits.end(left.start);
        }
    }

    fn identify_graph(&self, call: &mut OpenCall, executable: Handle) -> Launching {
        call.executable = executable;
        if call.is_paused {
            call.is_dynamic = self.graphs.is_dynamic(executable);
            return Launching::Transfer;
        }
        let (graph, need) = self.graphs.version(executable);
        call.is_dynamic = graph.is_dynamic;
        call.launched = Launched::Graph { number: graph.number };
        Launching::Graph { nodes: graph.nodes, need }
    }

    /// Asks whether to record the launch, and switches the activity records to match.
    #[inline(always)]
    fn decide_and_switch(&self, sampler: &LaunchSampler, launching: Launching, is_pinned: bool) -> Decision {
        if is_pinned {
            self.switch.pin();
        }
        let (parent, step) = thread_context::current();
        let decision = sampler.decide(launching, parent, step);
        match decision.choice {
            Choice::Record(_) | Choice::Protect if !self.switch.state().is_on() => {
                _ = self.switch.switch_for_launch(Wish::On)
            }
            Choice::Skip if !self.switch.state().is_off() => _ = self.switch.switch_for_launch(Wish::Off),
            _ => {}
        }
        decision
    }

    /// # Safety
    /// `data` must be that of this function's running exit callback, and `code` its result.
    #[inline(always)]
    pub(super) unsafe fn exit(&self, callback: Callback, function: &Function, code: u32, data: &CallbackData) {
        if let Some(reader) = function.arguments.filter(|_| !data.arguments.is_null()) {
            // SAFETY: the catalog chose the reader by this function's name.
            unsafe { self.read_arguments(callback, function, reader, code, data) };
        }
        let mut open = open_calls::get();
        // The exit of a driver call inside a runtime call finds that call, and leaves it open.
        let Some(&mut call) = open.find(data.correlation).filter(|call| call.function == callback.function_id()) else {
            return;
        };
        open.count -= 1;
        drop(open);
        // SAFETY: this is passed on from the callback.
        unsafe { self.post(callback, &call, function, code, data) };
    }

    /// Adds what a copy, memset or allocation asked for to the open call, which may be the runtime's around it.
    unsafe fn read_arguments(
        &self,
        callback: Callback,
        function: &Function,
        reader: ArgumentReader,
        code: u32,
        data: &CallbackData,
    ) {
        // The driver may call back, so the open calls are not borrowed while it is asked.
        let Some(&mut mut call) = open_calls::get().find(data.correlation) else { return };
        // SAFETY: the reader is this function's, and a stream that a call has just used is alive.
        unsafe {
            let request = reader.read(data.arguments, code == 0);
            call.bytes = request.bytes;
            if let Some(count) = request.copies {
                call.launched = Launched::Copies { count };
            }
            if request.direction != Direction::Unknown {
                call.direction = request.direction;
            }
            if code == 0 && !call.is_paused && !call.captured {
                let is_recorded = call.records_at_entry.until(self.switch.state()) == Records::On;
                if call.direction == Direction::Unknown && !is_recorded {
                    call.direction =
                        self.cuda.and_then(|cuda| reader.find_direction(cuda, data.arguments)).unwrap_or_default();
                }
                // A copy or a memset that names no stream uses the default one.
                if callback.is_driver() {
                    call.stream = Some(function.resolve_stream(reader.stream(data.arguments).unwrap_or(0)));
                }
            }
        }
        during_call(|open| *open = call);
    }

    #[inline(always)]
    unsafe fn post(&self, callback: Callback, call: &OpenCall, function: &Function, code: u32, data: &CallbackData) {
        let end = Time::now();
        let queue = EventQueue::get();
        let correlation = CorrelationId(data.correlation);
        let records = call.records_at_entry.until(self.switch.state());
        if function.kind == CallKind::Graph {
            self.finish_graph_launch(
                call,
                GraphLaunch {
                    number: call.launched.graph(),
                    correlation,
                    end,
                    records,
                    is_chosen: matches!(call.decision.choice, Choice::Record(_)),
                },
                code,
            );
        }
        if function.kind != CallKind::Kernel && call.is_listed_as_wait {
            self.waits.end(call.start);
        }
        if call.is_paused {
            if function.kind.launches_work() && records != Records::Off {
                queue.post_message(Message::Whole(Event::CallDuringPause { correlation }));
            }
            return;
        }
        let launched = match function.kind {
            // SAFETY: this is passed on from the callback.
            CallKind::Kernel if code == 0 => unsafe { self.launched_kernel(call, function, records, data) },
            CallKind::Kernel => Launched::Unspecified,
            // SAFETY: this is passed on from the callback.
            CallKind::LoadModule if code == 0 => unsafe { loaded_code::of_load(data.arguments) },
            _ => call.launched,
        };
        if let Some(sampler) = self.launch_sampler.as_ref().filter(|_| function.kind == CallKind::Synchronize) {
            sampler.note_wait();
            if function.awaited != Awaited::Other {
                open_calls::get().probes.put_off(end);
            }
        }
        // SAFETY: this is passed on from the callback.
        let argument = if code == 0 { unsafe { stream_argument(function, data) } } else { None };
        let stream = argument.map(|stream| function.resolve_stream(stream)).or(call.stream);
        let stream_device = match stream {
            // SAFETY: a stream that a call has just used is alive.
            Some(stream) if self.contexts.are_several() && !call.captured => unsafe { self.device_of_stream(stream) },
            _ => None,
        };
        let error = if code == 0 { None } else { error_of(callback, code) };
        let (parent, step) = thread_context::current();
        let posted = Call {
            start: call.start.min(end),
            end,
            correlation,
            thread: queue.thread(),
            // SAFETY: this is passed on from the callback.
            device: stream_device.unwrap_or_else(|| unsafe { self.current_device(data) }),
            function: function.name,
            kind: function.kind,
            error,
            launched,
            bytes: call.bytes,
            direction: call.direction,
            module_bytes: call.module_bytes,
            captured: call.captured && function.kind != CallKind::Other,
            recorded: match records {
                _ if call.is_timed_by_events => Recorded::OnDemand,
                Records::On => call.decision.choice.recorded(),
                Records::Changing if function.kind.launches_work() => Recorded::Partly,
                Records::Changing | Records::Off => Recorded::No,
            },
            parent,
            step,
            stream: match stream {
                Some(stream) => identify_stream(stream, queue.thread()),
                None if function.awaited == Awaited::Device => Stream::All,
                None => Stream::Unknown,
            },
            is_probed: call.is_probed,
        };
        if function.kind == CallKind::Kernel
            && records == Records::Off
            && call.decision.choice == Choice::Skip
            && let Some(argument) = argument
        {
            self.set_launch_template(&posted, call.records_at_entry, data.context_id, argument);
        }
        user_lines::note_call(&posted);
        queue.post_call(posted);
        if let Some(fault) = error.and_then(CudaError::fault) {
            self.faults.report(fault);
        }
    }

    fn finish_graph_launch(&self, call: &OpenCall, launch: GraphLaunch, code: u32) {
        if call.is_pinned {
            self.switch.unpin();
        }
        if code == 0 && !call.captured {
            self.graphs.launched(call.executable, launch);
        } else {
            self.graphs.launch_ran_nothing(call.executable);
        }
    }

    #[inline(always)]
    unsafe fn launched_kernel(
        &self,
        call: &OpenCall,
        function: &Function,
        records: Records,
        data: &CallbackData,
    ) -> Launched {
        let name = match call.launched {
            Launched::Kernel { name, .. } => name,
            // SAFETY: this is passed on from the callback. In `full` mode nothing needed the name at the entry.
            _ => unsafe { self.name_late(data) },
        };
        if let Some(sampler) = self.launch_sampler.as_ref().filter(|_| records == Records::On && !call.captured) {
            sampler.note_recorded(name);
        }
        // SAFETY: the launch succeeded, and the catalog chose the layout by this function's name.
        Launched::Kernel { name, blocks: unsafe { function.layout.blocks(data.arguments) } }
    }

    #[inline(never)]
    unsafe fn name_late(&self, data: &CallbackData) -> NameId {
        // SAFETY: a launch's symbol is null or a C string.
        unsafe { self.kernels.name(data.symbol) }
    }

    /// Posts a call that is not traced otherwise, if it is the one that brings bad news.
    ///
    /// # Safety
    /// `data` must be that of the running exit callback, and `code` its result.
    #[cold]
    pub(super) unsafe fn post_if_fault(&self, callback: Callback, code: u32, data: &CallbackData) {
        let Some(error) = error_of(callback, code) else { return };
        let is_fault = error.fault() == Some(Fault::Device);
        // A traced call around this one reports the same error.
        let is_reported =
            || open_calls::get().encloses(data.correlation) || cuda::is_own_call() || !pause::is_collecting();
        if !(is_fault || CANNOT_RUN_CODE.contains(&code)) || is_reported() {
            return;
        }
        let name = self.catalog.name(callback.domain, callback.id);
        let (queue, now) = (EventQueue::get(), Time::now());
        let (parent, step) = thread_context::current();
        queue.post_call(Call {
            start: now,
            end: now,
            correlation: CorrelationId(data.correlation),
            thread: queue.thread(),
            // SAFETY: this is passed on from the callback.
            device: unsafe { self.current_device(data) },
            function: NAMES.intern(plain_name(name).as_bytes()),
            error: Some(error),
            parent,
            step,
            ..Call::default()
        });
        if is_fault {
            self.faults.report(Fault::Device);
        }
    }

    /// Gives the device of the call's current context.
    ///
    /// # Safety
    /// `data` must be that of the running callback.
    #[inline(always)]
    pub(super) unsafe fn current_device(&self, data: &CallbackData) -> DeviceId {
        let known = self.context_devices.get(data.context_id.into());
        // SAFETY: this is passed on from the callback.
        DeviceId::from_ordinal(known.unwrap_or_else(|| unsafe { self.learn_device(data) }))
    }

    #[cold]
    #[inline(never)]
    unsafe fn learn_device(&self, data: &CallbackData) -> u32 {
        if data.context == 0 {
            return 0;
        }
        // SAFETY: the context is the running callback's.
        let device = unsafe { self.device_of_context(data.context) }.unwrap_or(0);
        self.context_devices.set(data.context_id.into(), device);
        device
    }

    /// Gives `None` for a default stream, which is the current context's.
    ///
    /// # Safety
    /// The stream must be alive.
    #[inline(never)]
    pub(super) unsafe fn device_of_stream(&self, stream: Handle) -> Option<DeviceId> {
        if cuda::is_default_stream(stream) {
            return None;
        }
        let learn = || {
            // SAFETY: the stream is alive, and so is its context.
            let device = unsafe { self.device_of_context(self.cuda?.context_of_stream(stream)?) }?;
            self.stream_devices.set(stream as u64, device);
            Some(device)
        };
        self.stream_devices.get(stream as u64).or_else(learn).map(DeviceId::from_ordinal)
    }
}

/// Gives the stream that a launch put its work in, or that a call waited for.
///
/// # Safety
/// `data` must be that of a running callback of this function.
#[inline(always)]
unsafe fn stream_argument(function: &Function, data: &CallbackData) -> Option<Handle> {
    // SAFETY: this is the caller's promise.
    unsafe {
        match function.awaited {
            Awaited::Stream => data.arguments.as_ref().map(|&stream| stream as Handle),
            _ => launch_stream(function, data),
        }
    }
}

#[cold]
fn error_of(callback: Callback, code: u32) -> Option<CudaError> {
    let error = if callback.is_driver() { CudaError::Driver } else { CudaError::Runtime };
    (code != NOT_READY).then(|| error(code.try_into().unwrap_or(u16::MAX)))
}
