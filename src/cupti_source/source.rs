//! Attaches to CUPTI, and then gives the worker its events in an order in which each name and GPU is defined before use.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::activity::cupti_clock::Clock;
use super::activity::decode::BufferDecoder;
use super::activity::silence::Silence;
use super::bursts::{Bursts, CuptiUse};
use super::control::{Control, ControlFlags, Tick};
use super::ffi::error::SourceError;
use super::ffi::locate;
use super::other_tools;
use super::quirks::Release;
use super::session::CuptiSession;
use crate::capture::faults::FaultReporter;
use crate::capture::python::Python;
use crate::capture::queue::{EventQueue, NAMES};
use crate::capture::user_lines::{self, Silences};
use crate::capture::{self, pause};
use crate::cuda::Cuda;
use crate::cuda::device::Driver;
use crate::driver_source::hooks::Hooks;
use crate::host::health::{self, Health};
use crate::host::memory::{NEEDED_TO_GO_ON, check_headroom};
use crate::host::modules::Module;
use crate::host::sync::lock;
use crate::host::{Environment, log, os};
use crate::model::counts::DropReason;
use crate::model::event::{AttachmentChange, AttachmentState, DeviceId, Event, NameId, Op, SourceState, Time, Work};
use crate::model::name_set::NameSet;
use crate::model::summary::outliers::Suspects;
use crate::overhead::OverheadController;
use crate::settings::{Detach, SourceSettings};

/// The worker sleeps this long after it found something, and after it found nothing.
const BUSY_SLEEP: Duration = Duration::from_millis(10);
const IDLE_SLEEP: Duration = Duration::from_millis(40);
/// Suspects are recorded for this long after the last outlier, if their credit lasts.
const SUSPECTS_TIMEOUT: Duration = Duration::from_secs(600);

/// What the source needs from the layer that runs it.
#[derive(Clone, Copy)]
pub struct SessionCalls {
    /// Sends everything, and waits at most the given time for the collector.
    pub flush_and_wait: fn(Duration),
    /// Arranges for [`ExitHandle::stop_calling_cupti`] to be called at exit, before any handler that is registered by now.
    pub register_early_exit: fn(),
}

/// A source that is attached to CUPTI, or is known to be unable to attach, and has not started its threads yet.
pub struct Attachment {
    control: Control,
    state: SourceState,
    attached: Option<Attached>,
}

struct Attached {
    session: &'static CuptiSession,
    driver: Driver,
    controller: Option<OverheadController>,
    bursts: Option<&'static Bursts>,
    calls: SessionCalls,
}

impl Attachment {
    pub fn new(settings: &SourceSettings, environment: &Environment, calls: SessionCalls) -> Result<Self, SourceError> {
        capture::note_cuda_started();
        pause::configure(&settings.start);
        if let Some(tool) = other_tools::profiler_in(environment) {
            return Err(SourceError::OtherTool(tool.to_owned()));
        }
        user_lines::configure(settings.source_lines);
        let driver = Driver::load()?;
        let cupti = locate::load(settings, driver.cuda_major, environment)?;
        let hooks = if settings.detach == Detach::Off { None } else { Hooks::find() };
        let cuda = Cuda::load()
            .map_err(|error| log::debug(format_args!("graph launches will not be timed whole: {error}")))
            .ok();
        let cupti_use = CuptiUse::of(settings, environment, hooks, cuda.as_ref(), cupti.release())?;
        let faults = FaultReporter::new(calls.flush_and_wait);
        let counting_hooks = hooks.filter(|_| cupti_use.obstacle().is_none());
        let session = CuptiSession::create(cupti, cuda, settings, environment, faults, counting_hooks)?;
        EventQueue::get().expect_worker();
        let bursts = hooks.map(|hooks| Bursts::start(session, hooks, cupti_use));
        let control = Control::attach(session, bursts, cupti_use, calls.register_early_exit);
        let control = control.inspect_err(|_| _ = bursts.inspect(|bursts| bursts.stop()))?;
        if cupti_use == CuptiUse::StaysAttached(AttachmentState::NoHooks) {
            let (now, state) = (Time::now(), AttachmentState::NoHooks);
            EventQueue::get().post(Event::Attachment(AttachmentChange { start: now, end: now, state }));
        }
        let state = if pause::is_collecting() { SourceState::Tracing } else { SourceState::Paused };
        let controller = session
            .launch_sampler
            .as_ref()
            .zip(settings.overhead_budget)
            .map(|(it, budget)| it.new_controller(budget, Python::is_present()));
        Ok(Self { control, state, attached: Some(Attached { session, driver, controller, bursts, calls }) })
    }

    /// Makes a source that gives nothing but this state and the passing of time.
    pub fn idle(state: SourceState) -> Self {
        Self { control: Control::detached(), state, attached: None }
    }

    /// Starts the source's threads. If that fails, CUPTI is given up.
    pub fn start(self, start: Time) -> Result<(Source, ExitHandle), SourceError> {
        let Self { control, state, attached } = self;
        let session = attached.as_ref().map(|attached| attached.session);
        let mut clock = Clock::new(start);
        clock.follow(|| session?.cupti_timestamp());
        let flags = Arc::clone(&control.flags);
        let (sender, ticks) = mpsc::channel();
        os::spawn("cupti-otel-ctl", move || control.run(sender))?;
        if let Some(Attached { session, calls, .. }) = &attached
            && let Some(pc_sampling) = session.pc_sampling
        {
            pc_sampling.start(session.launch_sampler.as_ref(), calls.register_early_exit);
        }
        let source = Source {
            attached,
            flags: Arc::clone(&flags),
            ticks,
            decoder: BufferDecoder::new(clock, session.map_or(Release(0), |session| session.cupti.release())),
            posted: vec![Event::State { time: start, state }],
            decoded: Vec::new(),
            is_described: [false; 256],
            timed_kernels: NameSet::default(),
            silence: Silence::default(),
            silent_threads: Silences::new(),
            suspected_at: None,
            sleep: BUSY_SLEEP,
            flush: 0,
        };
        Ok((source, ExitHandle { session, flags }))
    }
}

/// What the exit handlers need of a source whose events another thread is reading.
pub struct ExitHandle {
    session: Option<&'static CuptiSession>,
    flags: Arc<ControlFlags>,
}

impl ExitHandle {
    /// Stops what would call CUPTI during its own teardown. Returns how long PC sampling took over its last samples.
    pub fn stop_calling_cupti(&self, timeout: Duration) -> Duration {
        self.flags.stop_trying_to_end();
        self.session.and_then(|session| session.pc_sampling).map_or(Duration::ZERO, |sampling| sampling.finish(timeout))
    }
}

/// Makes every other copy of libcupti that is loaded by now work through the one that we use.
pub fn share_cupti() {
    if let Some(session) = CuptiSession::get() {
        session.profiler.share_cupti(&Module::all());
    }
}

/// How far a poll has got.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// The number of the latest flush whose events have all been given.
    pub flush: u64,
    pub ended: bool,
}

pub struct Source {
    attached: Option<Attached>,
    flags: Arc<ControlFlags>,
    ticks: Receiver<Tick>,
    decoder: BufferDecoder,
    /// These two hold what is about to be given: events from the queue, and events from buffers and ticks.
    posted: Vec<Event>,
    decoded: Vec<Event>,
    is_described: [bool; 256],
    timed_kernels: NameSet,
    silence: Silence,
    /// This is `None` unless lines of Python are wanted and can be read.
    silent_threads: Option<Silences>,
    suspected_at: Option<Instant>,
    sleep: Duration,
    flush: u64,
}

impl Source {
    /// Sleeps a little, and then gives `take` what has happened. With `must_end`, it ends even without the last flush.
    pub fn poll(&mut self, must_end: bool, mut take: impl FnMut(Event)) -> Progress {
        let mut tick = self.ticks.recv_timeout(self.sleep);
        if let Ok(tick) = &mut tick {
            self.decoded.append(&mut tick.events);
            self.silence.note_latest_buffer(tick.newest_buffer);
        }
        self.sleep = IDLE_SLEEP;
        self.decoder.clock.advance(Time::now());
        has_headroom();
        self.give(&mut take);
        if self.silent_threads.as_mut().is_some_and(|threads| threads.read_stacks() < Time::now() + IDLE_SLEEP) {
            self.sleep = BUSY_SLEEP;
        }
        if let Some(session) = self.session() {
            self.read_buffers(session, &mut take);
        }
        if let Some(Attached { session, controller: Some(controller), bursts, .. }) = &mut self.attached
            && let Some(sampler) = &session.launch_sampler
        {
            if self.suspected_at.take_if(|since| since.elapsed() >= SUSPECTS_TIMEOUT).is_some() {
                sampler.forget_suspects();
            }
            sampler.consult(controller, session.switch.take_costs());
            if sampler.time_kernels_again() {
                session.fast_path.kernels.clear();
            }
            if let Some(bursts) = bursts {
                let wants_cupti = controller.wants_cupti() || sampler.needs_cupti_for_layers(Time::now());
                bursts.claims.set_budget(controller.changes_heard(), wants_cupti);
            }
            if let Some(costs) = tick.is_ok().then(|| controller.report()).filter(|costs| costs.active > 0) {
                take(Event::Overhead(costs));
            }
        }
        let ended = must_end
            || tick.as_ref().map_or_else(|error| *error == RecvTimeoutError::Disconnected, |tick| tick.is_last);
        if let Ok(tick) = tick {
            self.watch_for_silence(&Event::Watermark(tick.mark));
            take(Event::Watermark(tick.mark));
            if std::mem::replace(&mut self.flush, tick.flush) != tick.flush {
                take(Event::Flush);
            }
        }
        if ended {
            take(Event::End { time: Time::now() });
        }
        Progress { flush: self.flush, ended }
    }

    /// Tells the control thread whether the pipeline will soon have to let calls go without their records.
    pub fn note_crowding(&self, is_crowded: bool) {
        self.flags.is_pipeline_crowded.store(is_crowded, Relaxed);
    }

    /// Has these launches recorded for a while, so that the next slow request names its kernel.
    pub fn record_suspects(&mut self, suspects: &Suspects) {
        if let Some(session) = self.session()
            && let Some(sampler) = &session.launch_sampler
        {
            sampler.set_suspects(suspects);
            session.fast_path.kernels.clear();
            self.suspected_at = Some(Instant::now());
        }
    }

    fn session(&self) -> Option<&'static CuptiSession> {
        self.attached.as_ref().map(|attached| attached.session)
    }

    fn read_buffers(&mut self, session: &CuptiSession, take: &mut impl FnMut(Event)) {
        let waiting = session.buffers.waiting();
        // The clock is read after the buffers came back, so that the clock of each of their records is known.
        if waiting > 0 && health::get() != Health::CuptiFailed {
            let _reading = lock(&session.reading_records);
            self.decoder.clock.follow(|| session.cupti_timestamp());
        }
        // SAFETY: CUPTI filled these buffers, and keeps the names that they point to.
        let name_at = |address| unsafe { NAMES.intern_c(address as *const _) };
        for _ in 0..waiting {
            let reading = lock(&session.reading_records);
            self.decoder.correlation_base = session.correlation_base.load(Relaxed);
            session.buffers.read_next(|buffer| {
                let records = session.cupti.records(buffer);
                if has_headroom() {
                    self.decoder.decode(records, name_at, &mut self.decoded);
                } else {
                    self.decoded.push(Event::Lost { reason: DropReason::OutOfMemory, records: records.count() as u64 });
                }
            });
            drop(reading);
            self.give(take);
        }
        // These come before the watermark, which may be from a flush that returned their buffers.
        self.decoded.append(&mut lock(&session.reading_records));
        if !self.decoded.is_empty() {
            self.give(take);
        }
        session.buffers.restock();
        match session.buffers.lost.swap(0, Relaxed) {
            0 => {}
            records => take(Event::Lost { reason: DropReason::Backlog, records }),
        }
    }

    /// Gives the calls posted so far and then the decoded records, after the names that either uses.
    fn give(&mut self, take: &mut impl FnMut(Event)) {
        let mut events = std::mem::take(&mut self.posted);
        EventQueue::get().collect(&mut events);
        NAMES.take_fresh().into_iter().for_each(&mut *take);
        if let Some(threads) = &mut self.silent_threads {
            threads.follow(&events, &mut *take);
        }
        if let Some(leak) = self.session().and_then(|session| session.launch_leak.as_ref()) {
            leak.watch(&events);
        }
        let mut decoded = std::mem::take(&mut self.decoded);
        for event in events.drain(..).chain(decoded.drain(..)) {
            self.sleep = BUSY_SLEEP;
            match &event {
                Event::Call(call) if call.kind.launches_work() => self.describe(call.device, take),
                Event::Op(op) => {
                    op.devices().for_each(|device| self.describe(device, take));
                    self.note_timing(op);
                }
                Event::Memory { device, .. } => self.describe(*device, take),
                _ => {}
            }
            if let Some(Attached { controller: Some(controller), .. }) = &mut self.attached {
                controller.observe(&event);
            }
            self.watch_for_silence(&event);
            take(event);
        }
        (self.posted, self.decoded) = (events, decoded);
    }

    #[inline]
    fn describe(&mut self, id: DeviceId, take: &mut impl FnMut(Event)) {
        if !std::mem::replace(&mut self.is_described[usize::from(id.0)], true)
            && let Some(device) = self.attached.as_ref().and_then(|attached| attached.driver.describe(id))
        {
            take(Event::Device(Box::new(device)));
        }
    }

    /// Has a kernel recorded again if a forced flush took the only times that it had.
    #[inline]
    fn note_timing(&mut self, op: &Op) {
        let Work::Kernel { name, .. } = op.work else { return };
        if op.is_timed() {
            self.timed_kernels.insert(name);
        } else if !self.timed_kernels.contains(name)
            && name != NameId::UNKNOWN
            && let Some(session) = self.session()
            && let Some(sampler) = session.launch_sampler.as_ref().filter(|sampler| sampler.has_recorded(name))
        {
            sampler.note_untimed(name);
            session.fast_path.kernels.clear();
        }
    }

    #[inline]
    fn watch_for_silence(&mut self, event: &Event) {
        if self.silence.is_shown_by(event) {
            log::warn(
                "kernels are launched but CUPTI gives us no records of them, so they are counted and not timed. \
                 Another profiler in the process has probably taken CUPTI's buffers: run without it",
            );
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(session) = self.session() {
            session.buffers.set_has_reader(false);
        }
    }
}

/// Ends tracing if the process is near its limit on memory, before an allocation of ours can fail.
fn has_headroom() -> bool {
    check_headroom(NEEDED_TO_GO_ON).map_err(|cause| health::fail(Health::Failed, cause)).is_ok()
}
