//! A short, straight way through the commonest callbacks: those of a kernel launch that is only counted.
//!
//! A framework leaves the caches and the branch predictor cold between launches, so a launch costs by the pages and lines
//! that it touches and the branches that it takes. The fast path therefore only repeats what `calls` did for an earlier
//! launch on the same thread, the [`LaunchTemplate`]. If anything differs it leaves the callback to `calls`, even the exit
//! of a launch that it entered itself. Only a wait at the gate can set `errno`, so only that step keeps it.

use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;

use super::Callback;
use crate::capture::functions::identify_stream;
use crate::capture::gate::{Pass, Reasons};
use crate::capture::launch_layout::LaunchLayout;
use crate::capture::open_calls::{self, FunctionId, LaunchTemplate, OpenCalls};
use crate::capture::queue::EventQueue;
use crate::capture::record_state::RecordState;
use crate::capture::this_thread::{self, ThisThread};
use crate::capture::{foreign_context, pause, process_gate, thread_context};
use crate::cuda::Handle;
use crate::cupti_source::ffi::abi::{self, CallbackData};
use crate::cupti_source::session::CuptiSession;
use crate::host::epoch;
use crate::host::health::{self, Health};
use crate::model::event::{Call, CallKind, CorrelationId, Launched, NameId, Parent, Time};
use crate::overhead::{LaunchSampler, Scope};

/// What the fast path needs of a launch function, packed small enough for a `Memo`: the layout of its arguments, then
/// whether it passes the gate, then its name.
#[derive(Clone, Copy)]
struct LaunchFunction(u32);

impl LaunchFunction {
    const IS_GATED: u32 = 1 << LaunchLayout::BITS;
    const NAME_SHIFT: u32 = LaunchLayout::BITS + 1;

    #[inline(always)]
    fn layout(self) -> LaunchLayout {
        LaunchLayout::from_bits(self.0)
    }

    #[inline(always)]
    fn is_gated(self) -> bool {
        self.0 & Self::IS_GATED != 0
    }

    #[inline(always)]
    fn name(self) -> NameId {
        NameId(self.0 >> Self::NAME_SHIFT)
    }
}

impl CuptiSession {
    /// Whether a launch is known to be the driver's inside a runtime launch on the fast path, and so adds nothing.
    #[inline(always)]
    pub(super) fn is_inside_fast_launch(&self, callback: Callback, data: &CallbackData) -> bool {
        callback.is_driver() & (u64::from(data.correlation) + 1 == self.fast_path.outer_launch.load(Relaxed))
    }

    /// Makes a launch that `calls` has just skipped the template for this thread's next ones.
    pub(super) fn set_launch_template(&self, call: &Call, records: RecordState, context_id: u32, stream: Handle) {
        let epoch = epoch::now();
        let is_unchanged = records == self.switch.state();
        let is_ours_alone = health::get() == Health::Well && !self.profiler.subscriptions.has_client();
        if !(is_unchanged && is_ours_alone && pause::is_collecting()) || self.contexts.is_any_stream_capturing() {
            return;
        }
        let Call { thread, device, parent, step, .. } = *call;
        open_calls::get().template = Some(LaunchTemplate {
            call: Call { kind: CallKind::Kernel, thread, device, parent, step, stream: call.stream, ..Call::default() },
            entered: FunctionId::NONE,
            epoch,
            records,
            has_foreign_context: foreign_context::exists(),
            context_id,
            stream,
            thread_context: this_thread::get().context.get(),
            scope: Scope::of(parent, step),
            queue: EventQueue::get(),
        });
    }

    /// Returns false if the callback is left to `calls`. Each caller guards this against panics with a closure of its own,
    /// since a shared one would not be inlined.
    ///
    /// # Safety
    /// The arguments must be those of the running callback. Its symbol is only a key, and is never read.
    #[inline(always)]
    pub(super) unsafe fn count_launch(&self, callback: Callback, data: *const c_void) -> bool {
        let known = self.fast_path.functions.get(callback.function_id().0).map(LaunchFunction);
        let Some(function) = known.or_else(|| self.learn_function(callback)) else { return false };
        // SAFETY: the catalog has only API calls, and this is their kind of data.
        let Some(data) = (unsafe { data.cast::<CallbackData>().as_ref() }) else { return false };
        // SAFETY: this is passed on from the callback.
        if !self.is_inside_fast_launch(callback, data) && !unsafe { self.follow_template(function, callback, data) } {
            return false;
        }
        if function.is_gated() {
            self.pass_gate(callback, data);
        }
        true
    }

    #[inline(always)]
    unsafe fn follow_template(&self, function: LaunchFunction, callback: Callback, data: &CallbackData) -> bool {
        let this = this_thread::get();
        let Ok(mut open) = this.calls.try_borrow_mut() else { return false };
        if open.count != 0 && is_in_open_call(&mut open, data) {
            return false;
        }
        let probe_due = open.probes.due;
        match &mut open.template {
            Some(template) if template.epoch != epoch::now() => false,
            Some(template) if data.site == abi::API_ENTER => self.enter_fast(template, probe_due, this, callback, data),
            // SAFETY: this is the exit of this launch function.
            Some(template) => unsafe { self.exit_fast(template, function, this, callback, data) },
            None => false,
        }
    }

    #[inline(always)]
    fn enter_fast(
        &self,
        template: &mut LaunchTemplate,
        probe_due: Time,
        this: &ThisThread,
        callback: Callback,
        data: &CallbackData,
    ) -> bool {
        let Some(sampler) = &self.launch_sampler else { return false };
        if template.entered != FunctionId::NONE || !is_in_scope(template, this) {
            return false;
        }
        template.call.start = this.clock.now();
        let known = self.fast_path.kernels.get(data.symbol.addr() as u64).map(NameId);
        let name = known.unwrap_or_else(|| self.learn_kernel(data.symbol, sampler));
        if name == NameId::UNKNOWN || probe_due <= template.call.start || !sampler.skips(template.scope) {
            return false;
        }
        #[cfg(feature = "tripwires")]
        crate::host::tripwires::pass("entry of a counted launch");
        template.entered = callback.function_id();
        template.call.correlation = CorrelationId(data.correlation);
        template.call.launched = Launched::Kernel { name, blocks: 0 };
        let outer_launch = if callback.is_driver() { 0 } else { u64::from(data.correlation) + 1 };
        self.fast_path.outer_launch.store(outer_launch, Relaxed);
        true
    }

    #[inline(always)]
    unsafe fn exit_fast(
        &self,
        template: &mut LaunchTemplate,
        function: LaunchFunction,
        this: &ThisThread,
        callback: Callback,
        data: &CallbackData,
    ) -> bool {
        if template.entered != callback.function_id() || template.call.correlation.0 != data.correlation {
            return false;
        }
        // Correlation ids come round again.
        self.fast_path.outer_launch.store(0, Relaxed);
        // SAFETY: at the exit the result is set, and the arguments are read only if the launch succeeded.
        let blocks = unsafe {
            if data.result.as_ref() != Some(&0) || data.context_id != template.context_id {
                return false;
            }
            let stream = function.layout().stream(data.arguments);
            if stream != template.stream && !self.change_stream(template, callback, stream) {
                return false;
            }
            function.layout().blocks(data.arguments)
        };
        #[cfg(feature = "tripwires")]
        crate::host::tripwires::pass("exit of a counted launch");
        let call = &mut template.call;
        call.end = this.clock.now();
        call.function = function.name();
        call.launched = Launched::Kernel { name: call.launched.kernel(), blocks };
        let is_posted = call.start <= call.end && template.queue.try_post_call(call);
        if is_posted {
            template.entered = FunctionId::NONE;
        }
        is_posted
    }

    /// Returns false if the stream could be on another device.
    #[inline(never)]
    fn change_stream(&self, template: &mut LaunchTemplate, callback: Callback, stream: Handle) -> bool {
        let function = self.catalog.get(callback.domain, callback.id).filter(|_| !self.contexts.are_several());
        let Some(function) = function else { return false };
        template.stream = stream;
        template.call.stream = identify_stream(function.resolve_stream(stream), template.call.thread);
        true
    }

    #[inline(never)]
    fn pass_gate(&self, callback: Callback, data: &CallbackData) {
        health::contain(|| {
            if data.site != abi::API_ENTER {
                return process_gate::leave(callback.call_id(data));
            }
            let stops_for = self.catalog.get(callback.domain, callback.id).map_or(Reasons::NONE, |it| it.stops_for);
            process_gate::enter(callback.call_id(data), Pass { stops_for, closes: None });
        });
    }

    #[cold]
    #[inline(never)]
    fn learn_function(&self, callback: Callback) -> Option<LaunchFunction> {
        let function = self.catalog.get(callback.domain, callback.id).filter(|function| function.is_plain_launch())?;
        let gated = if function.stops_for == Reasons::NONE { 0 } else { LaunchFunction::IS_GATED };
        let packed = function.name.0 << LaunchFunction::NAME_SHIFT | gated | function.layout as u32;
        self.fast_path.functions.set(callback.function_id().0, packed);
        Some(LaunchFunction(packed))
    }

    /// Gives `NameId::UNKNOWN` for a kernel that must not be skipped, because it has never been recorded or is a suspect.
    #[cold]
    #[inline(never)]
    fn learn_kernel(&self, symbol: *const c_char, sampler: &LaunchSampler) -> NameId {
        let Some(name) = self.kernels.remembered(symbol).filter(|&name| sampler.may_skip(name)) else {
            return NameId::UNKNOWN;
        };
        self.fast_path.kernels.set(symbol.addr() as u64, name.0);
        name
    }
}

/// Any open call that does not enclose this one is a call whose exit was missed.
#[cold]
#[inline(never)]
fn is_in_open_call(open: &mut OpenCalls, data: &CallbackData) -> bool {
    open.encloses(data.correlation)
}

#[inline(always)]
fn is_in_scope(template: &LaunchTemplate, this: &ThisThread) -> bool {
    #[cold]
    #[inline(never)]
    fn is_under(parent: &Option<Parent>) -> bool {
        thread_context::current().0 == *parent
    }
    this.context.get().words() == template.thread_context.words()
        && (!template.has_foreign_context || is_under(&template.call.parent))
}
