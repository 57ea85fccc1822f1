//! Owns everything that we hold of CUPTI: the subscription, the activity records, and what the callbacks keep track of.
//!
//! A [`CuptiSession`] can be started, ended and started again. The struct itself is never freed, because CUPTI may still be
//! running one of our callbacks on another thread when `cuptiUnsubscribe` returns. Only the control thread starts, pauses
//! and ends it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::activity::buffers::Buffers;
use super::activity::switch::RecordSwitch;
use super::arbiter::{Arbiter, LeaseStep, Phase, Wish};
use super::catalog::Catalog;
use super::ffi::abi::{self, BufferCompleted, BufferRequested, Callback};
use super::ffi::error::SourceError;
use super::ffi::library::Cupti;
use super::launch_leak::LaunchLeak;
use super::pc_sampling::{self, PcSampling, SwitchLease};
use super::profiler::Mediator;
use super::quirks::Quirk;
use crate::capture::contexts::Contexts;
use crate::capture::faults::FaultReporter;
use crate::capture::graphs::Graphs;
use crate::capture::kernels::Kernels;
use crate::capture::memo::Memo;
use crate::capture::memory::DeviceMemory;
use crate::capture::pause;
use crate::capture::queue::NAMES;
use crate::capture::requests::ANSWER_TIMEOUT;
use crate::capture::waits::Waits;
use crate::cuda::event_timer::EventTimer;
use crate::cuda::{Cuda, Handle};
use crate::driver_source::hooks::Hooks;
use crate::host::health::{self, Health};
use crate::host::{Environment, epoch, log};
use crate::model::counts::DropReason;
use crate::model::event::Event;
use crate::overhead::LaunchSampler;
use crate::settings::SourceSettings;

/// CUPTI's buffer callbacks are passed nothing of ours, so they find the session here.
static SESSION: OnceLock<CuptiSession> = OnceLock::new();

/// On an H100, larger, shared or pinned buffers each changed a recorded graph launch's time by less than 1%.
const BUFFER_BYTES: usize = 256 << 10;

/// The functions that CUPTI is to call.
#[derive(Clone, Copy)]
pub struct EntryPoints {
    pub callback: Callback,
    pub buffer_requested: BufferRequested,
    pub buffer_completed: BufferCompleted,
}

/// What the fast path looks up for each launch.
#[derive(Default)]
#[repr(C)]
pub struct FastPathTables {
    /// One more than the correlation id of a runtime launch that is under way on the fast path, or zero. If another
    /// thread overwrites it, only time is lost.
    pub outer_launch: AtomicU64,
    /// What the fast path needs to know of each launch function, by its callback.
    pub functions: Memo<64>,
    /// The kernels that have been recorded, by the address of their name.
    pub kernels: Memo<256>,
}

/// A framework leaves the caches cold between launches, so what the fast path reads comes first, on one page.
#[repr(C, align(4096))]
pub struct CuptiSession {
    pub fast_path: FastPathTables,
    /// This is `None` in `full` mode.
    pub launch_sampler: Option<LaunchSampler>,
    pub cupti: &'static Cupti,
    /// This is `None` if the driver lacks one of its functions.
    pub cuda: Option<&'static Cuda>,
    pub switch: &'static RecordSwitch,
    pub pc_sampling: Option<&'static PcSampling>,
    pub profiler: Mediator,
    pub catalog: Catalog,
    pub buffers: Buffers,
    /// Whoever reads the records in a buffer holds this, so that CUPTI is not finalized meanwhile. The control thread
    /// leaves a burst's last records in it for the worker.
    pub reading_records: Mutex<Vec<Event>>,
    /// CUPTI numbers calls anew each time it attaches. Adding this keeps them apart from the last burst's.
    pub correlation_base: AtomicU32,
    pub kernels: Kernels,
    pub contexts: &'static Contexts,
    /// The device of each context, by CUPTI's id of the context.
    pub context_devices: Memo<64>,
    /// The device of each stream, which is looked up only in a process with several contexts.
    pub stream_devices: Memo<256>,
    /// CUPTI's number for each stream, for while it is detached.
    pub stream_ids: Memo<256>,
    pub graphs: Graphs,
    pub event_timer: EventTimer,
    pub memory: DeviceMemory,
    pub waits: Waits,
    pub faults: FaultReporter,
    /// This is `None` in the releases that do not leak.
    pub launch_leak: Option<LaunchLeak>,
    /// The size of all the modules that CUPTI has told us of.
    pub module_bytes: AtomicU64,
}

/// The parts of a session refer to each other, and live as long as it does.
fn keep<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

impl CuptiSession {
    /// Makes the process's one session, which has not started yet.
    pub fn create(
        cupti: Cupti,
        cuda: Option<Cuda>,
        settings: &SourceSettings,
        environment: &Environment,
        faults: FaultReporter,
        hooks: Option<Hooks>,
    ) -> Result<&'static Self, SourceError> {
        let catalog = Catalog::new(&cupti, &NAMES, settings, hooks)?;
        let (cupti, cuda) = (keep(cupti), cuda.map(keep));
        let contexts = keep(Contexts::default());
        let switch = keep(RecordSwitch::new(cupti, cuda, contexts, settings.overhead_budget.is_some()));
        let pc_sampling = PcSampling::new(settings, switch).map(keep);
        let session = Self {
            fast_path: FastPathTables::default(),
            launch_sampler: settings.overhead_budget.map(|budget| LaunchSampler::new(budget, environment)),
            cupti,
            cuda,
            switch,
            pc_sampling,
            profiler: Mediator::new(switch, pc_sampling),
            catalog,
            buffers: Buffers::new(if cupti.has(Quirk::BuffersStayUntilFull) { BUFFER_BYTES / 4 } else { BUFFER_BYTES }),
            reading_records: Mutex::default(),
            correlation_base: AtomicU32::new(0),
            kernels: Kernels::default(),
            contexts,
            context_devices: Memo::default(),
            stream_devices: Memo::default(),
            stream_ids: Memo::default(),
            graphs: Graphs::new(cupti.has(Quirk::GraphTimesOverwritten), hooks.is_some()),
            event_timer: EventTimer::default(),
            memory: DeviceMemory::default(),
            waits: Waits::default(),
            faults,
            launch_leak: cupti.has(Quirk::LaunchesLeak).then(LaunchLeak::default),
            module_bytes: AtomicU64::new(0),
        };
        SESSION.set(session).map_err(|_| SourceError::AlreadyStarted)?;
        Ok(SESSION.wait())
    }

    /// Gives the process's session, unless this is a forked child.
    pub fn get() -> Option<&'static Self> {
        if health::get() == Health::Forked { None } else { SESSION.get() }
    }

    /// Subscribes to CUPTI, and switches the records on if we are to collect. On an error CUPTI is left as it was.
    pub fn start(&'static self, entry_points: EntryPoints, collect: bool) -> Result<(), SourceError> {
        // Subscribing comes before anything else, so that another tool's settings are not touched.
        self.profiler.subscriptions.subscribe(entry_points.callback, self)?;
        if self.profiler.has_profiler_come_first() {
            _ = self.profiler.subscriptions.unsubscribe();
            return Err(SourceError::OtherTool("a profiler in the program".to_owned()));
        }
        if let Err(error) = self.set_up(entry_points, collect) {
            self.begin_ending();
            self.try_finish_ending();
            return Err(error);
        }
        self.cupti.clear_last_error();
        self.profiler.start();
        Ok(())
    }

    /// Starts with CUPTI detached, and never calls it. A profiler in the program has it to itself.
    pub fn start_without_cupti(&self, collect: bool) -> Result<(), SourceError> {
        self.set_detached();
        if let Some(sampler) = &self.launch_sampler {
            sampler.do_without_records();
        }
        self.set_collecting(collect)
    }

    /// Gives the time on CUPTI's clock, or `None` while CUPTI is detached and must be left alone.
    pub fn cupti_timestamp(&self) -> Option<u64> {
        if self.switch.is_detached() { None } else { self.cupti.timestamp() }
    }

    /// Detaches CUPTI. Its records must never have been off and must be read, the GPU idle, and all of the program's driver calls held.
    pub fn finalize(&self) -> Result<(), SourceError> {
        self.cupti.finalize()?;
        self.set_detached();
        self.forget_cuptis_ids();
        Ok(())
    }

    fn set_detached(&self) {
        self.switch.set_detached(true);
        self.graphs.count_by_lists();
    }

    /// Undoes `finalize`. The program's driver calls must be held for this too.
    pub fn attach_again(&'static self, entry_points: EntryPoints) -> Result<(), SourceError> {
        self.profiler.subscriptions.subscribe(entry_points.callback, self)?;
        // CUPTI would tell of the modules that are loaded already, and the process would grow by their size again.
        let result = self.register(entry_points, false);
        self.forget_cuptis_ids();
        self.switch.set_detached(false);
        self.cupti.clear_last_error();
        result.and_then(|()| self.switch.switch_now(Wish::On))
    }

    /// Gives an event for the records that CUPTI has lost since this was last asked, if there are any.
    pub fn take_dropped_records(&self) -> Option<Event> {
        let records = self.cupti.dropped_records();
        (records > 0).then_some(Event::Lost { reason: DropReason::Cupti, records })
    }

    fn forget_cuptis_ids(&self) {
        self.context_devices.clear();
        self.forget_kernel_addresses();
        epoch::advance();
    }

    /// # Safety
    /// The context must be alive.
    pub unsafe fn device_of_context(&self, context: Handle) -> Option<u32> {
        // SAFETY: this is the caller's promise.
        unsafe {
            if self.switch.is_detached() {
                self.cuda?.device_of_context(context)
            } else {
                self.cupti.device_id(context)
            }
        }
    }

    fn set_up(&self, entry_points: EntryPoints, collect: bool) -> Result<(), SourceError> {
        self.register(entry_points, true)?;
        self.set_collecting(collect)
    }

    fn register(&self, entry_points: EntryPoints, follows_modules: bool) -> Result<(), SourceError> {
        if self.cupti.has(Quirk::DeviceBuffersRace) {
            self.cupti.keep_times_in_host_memory().unwrap_or_else(log::debug);
        }
        self.cupti.register_buffers(entry_points.buffer_requested, entry_points.buffer_completed)?;
        self.enable_callbacks(follows_modules)?;
        self.cupti.promise_zeroed_buffers(true)
    }

    fn enable_callbacks(&self, follows_modules: bool) -> Result<(), SourceError> {
        let enable = |(domain, id)| self.profiler.subscriptions.set_ours(domain, id, true);
        let resources = [
            abi::CBID_RESOURCE_CONTEXT_CREATED,
            abi::CBID_RESOURCE_CONTEXT_DESTROY_STARTING,
            abi::CBID_RESOURCE_GRAPHNODE_CREATED,
        ];
        let modules = follows_modules.then_some(abi::CBID_RESOURCE_MODULE_LOADED);
        let for_sampling = self.pc_sampling.map(|_| abi::CBID_RESOURCE_MODULE_UNLOAD_STARTING);
        resources
            .into_iter()
            .chain(modules)
            .chain(for_sampling)
            .try_for_each(|id| enable((abi::CB_DOMAIN_RESOURCE, id)))?;
        // Old releases lack the state domain, and later ones retire ids whose names they keep.
        let optional = self.catalog.callbacks().chain([(abi::CB_DOMAIN_STATE, abi::CBID_STATE_FATAL_ERROR)]);
        let (enabled, refused): (Vec<_>, Vec<_>) = optional.map(enable).partition(Result::is_ok);
        if refused.len() > enabled.len() { refused.into_iter().collect() } else { Ok(()) }
    }

    /// Starts or ends a pause. Records are on for the whole time that calls count, and a little longer at both ends.
    /// A switch that has to be put off follows later.
    pub fn set_collecting(&self, collect: bool) -> Result<(), SourceError> {
        // The thread that asked for this waits only so long.
        let _lease = self.make_sampling_yield(ANSWER_TIMEOUT / 2);
        if !collect {
            pause::confirm(false);
        }
        self.switch.update(|arbiter| arbiter.phase = if collect { Phase::Collecting } else { Phase::Paused });
        self.switch.switch_now(Wish::On)?;
        pause::confirm(collect);
        Ok(())
    }

    /// Grants or ends a profiler's lease of the records, if either is due. `announce` is called before the change.
    pub fn follow_profiler(&self, announce: impl FnOnce(LeaseStep)) -> Result<(), SourceError> {
        let Some(step) = self.switch.update(Arbiter::begin_lease_step) else { return Ok(()) };
        announce(step);
        let result = match step {
            LeaseStep::Grant => {
                log::debug("a profiler in the program has the GPU's records");
                self.give_up_records();
                Ok(())
            }
            LeaseStep::End => {
                log::debug("the profiler is done");
                self.take_records_back()
            }
        };
        self.switch.update(|arbiter| arbiter.finish_lease_step(step));
        result
    }

    /// Switches our records off and gets our buffers back. Kernels that are still running come back untimed.
    fn give_up_records(&self) {
        let _lease = self.make_sampling_yield(pc_sampling::HOLD_TIMEOUT);
        _ = self.switch.switch_now(Wish::Off);
        _ = self.cupti.flush(abi::ACTIVITY_FLAG_FLUSH_FORCED);
        _ = self.cupti.promise_zeroed_buffers(false);
    }

    fn take_records_back(&self) -> Result<(), SourceError> {
        let phase = self.switch.ask(|arbiter| arbiter.phase);
        if phase != Phase::ShutDown {
            self.cupti.promise_zeroed_buffers(true)?;
        }
        if phase != Phase::Collecting {
            return Ok(());
        }
        let _lease = self.make_sampling_yield(pc_sampling::HOLD_TIMEOUT);
        self.switch.switch_now(Wish::On)
    }

    /// Stops collecting, and switches the records off if that is safe now. Call `try_finish_ending` next.
    pub fn begin_ending(&self) {
        pause::confirm(false);
        self.switch.update(|arbiter| arbiter.phase = Phase::ShutDown);
        if !self.switch.are_buffers_the_profilers() && !self.switch.is_detached() {
            self.give_up_records();
        }
    }

    /// Unsubscribes, and returns true, once our records and PC sampling are off and no profiler relies on us.
    ///
    /// Those two may go off only at a quiet moment, and finding one takes our callbacks. So this may have to be called
    /// again and again. `cuptiFinalize` is no way out, since it crashes a program whose threads are launching.
    pub fn try_finish_ending(&self) -> bool {
        _ = self.follow_profiler(|_| ());
        let were_on = self.switch.ask(Arbiter::are_records_on);
        // Records that CUPTI refuses to disable are no reason to stay.
        let are_off = self.switch.retry().is_err() || !self.switch.ask(Arbiter::are_records_on);
        if were_on && are_off {
            _ = self.cupti.flush(abi::ACTIVITY_FLAG_FLUSH_FORCED);
        }
        if !(are_off && self.switch.ask(Arbiter::is_unclaimed) && self.profiler.try_stop()) {
            return false;
        }
        if !self.switch.is_detached() {
            _ = self.profiler.subscriptions.unsubscribe();
        }
        self.forget_program();
        true
    }

    /// Forgets every handle and address of the program's, since we are no longer told when they end.
    fn forget_program(&self) {
        self.contexts.forget_all();
        self.event_timer.forget_all();
        self.graphs.forget_all();
        self.memory.forget_pools();
        self.stream_devices.clear();
        self.forget_kernel_addresses();
        self.module_bytes.store(0, Ordering::Relaxed);
        if let Some(pc_sampling) = self.pc_sampling {
            pc_sampling.forget_contexts();
        }
        epoch::advance();
    }

    pub fn forget_kernel_addresses(&self) {
        self.kernels.forget_addresses();
        self.fast_path.kernels.clear();
    }

    fn make_sampling_yield(&self, timeout: Duration) -> Option<SwitchLease<'_>> {
        self.pc_sampling.map(|pc_sampling| pc_sampling.yield_to_switch(timeout))
    }
}
