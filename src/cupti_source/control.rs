//! The control thread: it follows requests to pause, flush and stop, and is the source of the pipeline's time.
//!
//! It is a thread of its own, so that a flush that is stuck inside CUPTI does not stop the worker.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::activity::outstanding::PileUp;
use super::arbiter::LeaseStep;
use super::bursts::{self, Bursts, CuptiUse, Cycle};
use super::callbacks;
use super::ffi::abi;
use super::ffi::error::SourceError;
use super::session::CuptiSession;
use crate::capture::foreign_context::Finder;
use crate::capture::queue::EventQueue;
use crate::capture::requests::{self, Requests, Stop};
use crate::capture::{pause, process_gate};
use crate::cuda::event_timer::EventReader;
use crate::host::health::{self, Health};
use crate::host::modules::Module;
use crate::host::sync::wait_until;
use crate::host::{loader, log};
use crate::model::event::{Event, SourceState, Time, Watermark};

/// A flush takes about 0.3 ms, and is how partly filled buffers come back.
const FLUSH_INTERVAL: Duration = Duration::from_millis(200);
/// The pipeline is told of a wait that has lasted this long, so that it does not take the request to be over.
const LONG_WAIT: Duration = Duration::from_millis(20);
/// Tracing stops after this many failed flushes in a row. Fewer may be passing trouble, and lose nothing.
const MAX_FAILED_FLUSHES: u32 = 5;
/// This is longer than a try at ending the session takes, unless it is stuck inside CUPTI.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
/// CUPTI must not be torn down while it is being attached, which has taken over 3 s on a crowded GPU.
const EXIT_TIMEOUT_FOR_CYCLE: Duration = Duration::from_secs(10);

/// What one flush has established.
pub struct Tick {
    pub mark: Watermark,
    /// These are probes, graph launches that were timed whole, changes in device memory, and records that CUPTI lost.
    pub events: Vec<Event>,
    /// When CUPTI was given the newest of the buffers that it holds.
    pub newest_buffer: Time,
    /// The number of the latest flush that the program had asked for.
    pub flush: u64,
    pub is_last: bool,
}

/// What other threads tell the control thread, besides their `requests`.
#[derive(Default)]
pub struct ControlFlags {
    /// The pipeline will soon have to let calls go without their records.
    pub is_pipeline_crowded: AtomicBool,
    is_exiting: AtomicBool,
    /// The control thread is attaching or detaching CUPTI.
    is_cycling: AtomicBool,
    /// The control thread is ending the CUPTI session, which the exit waits for.
    is_trying_to_end: AtomicBool,
}

impl ControlFlags {
    /// Stops the bursts, and the tries at ending the session, since the driver is about to be torn down.
    pub fn stop_trying_to_end(&self) {
        self.is_exiting.store(true, SeqCst);
        wait_until(EXIT_TIMEOUT_FOR_CYCLE, || !self.is_cycling.load(SeqCst));
        wait_until(EXIT_TIMEOUT, || !self.is_trying_to_end.load(SeqCst));
    }
}

#[derive(Clone, Copy)]
enum Link {
    Attached(&'static CuptiSession),
    /// Tracing is over, and the session is waiting for a moment at which it can unsubscribe.
    Ending(&'static CuptiSession),
    /// CUPTI is not ours to call.
    Detached,
}

pub struct Control {
    link: Link,
    pub flags: Arc<ControlFlags>,
    /// This is called when the session starts waiting to end, so that the exit can cut that short.
    on_ending_put_off: fn(),
    /// The requests as they were when this thread last woke.
    requests: Requests,
    /// When collection starts if nobody says otherwise.
    automatic_start: Time,
    /// The number of the latest flush that the program asked for and that has been made.
    flushed: u64,
    failed_flushes: u32,
    pile_up: PileUp,
    event_reader: EventReader,
    /// These events go out with the next tick.
    events: Vec<Event>,
    libraries_loaded: u64,
    foreign_context: Finder,
    /// This is `None` unless the driver's hooks are in use.
    cycle: Option<Cycle>,
}

impl Control {
    /// Keeps time for a pipeline that has only its state to report.
    pub fn detached() -> Self {
        Self {
            link: Link::Detached,
            flags: Arc::default(),
            on_ending_put_off: || (),
            requests: Requests { collect: requests::current().collect, ..Requests::NONE },
            automatic_start: pause::automatic_start(Time::now()),
            flushed: 0,
            failed_flushes: 0,
            pile_up: PileUp::default(),
            event_reader: EventReader::default(),
            events: Vec::new(),
            libraries_loaded: 0,
            foreign_context: Finder::default(),
            cycle: None,
        }
    }

    pub fn attach(
        session: &'static CuptiSession,
        bursts: Option<&'static Bursts>,
        cupti_use: CuptiUse,
        on_ending_put_off: fn(),
    ) -> Result<Self, SourceError> {
        let mut control = Self::detached();
        let entry_points = if bursts.is_some() { bursts::ENTRY_POINTS } else { callbacks::ENTRY_POINTS };
        match cupti_use {
            CuptiUse::NeverAttached => session.start_without_cupti(control.wants_to_collect())?,
            CuptiUse::MayDetach | CuptiUse::StaysAttached(_) => {
                session.start(entry_points, control.wants_to_collect())?
            }
        }
        control.cycle = bursts.map(|bursts| Cycle::new(bursts, on_ending_put_off));
        requests::set_has_control_thread(true);
        control.link = Link::Attached(session);
        control.on_ending_put_off = on_ending_put_off;
        control.look_at_new_libraries();
        Ok(control)
    }

    pub fn run(mut self, ticks: Sender<Tick>) {
        let stop = health::contain(|| self.keep_time(&ticks));
        if stop == Some(Stop::Exit) {
            // At exit nothing is worth the risk of one more call.
            self.link = Link::Detached;
        }
        // After a panic CUPTI must still be given up, or it would go on filling buffers that nobody reads.
        health::contain(|| self.end_if_failed());
        drop(ticks);
        while matches!(self.link, Link::Ending(_)) && !self.flags.is_exiting.load(SeqCst) {
            self.wait(FLUSH_INTERVAL);
            if health::contain(|| self.try_to_finish_ending()).is_none() {
                break;
            }
        }
    }

    /// Sends a tick after each flush, until it is told to stop or the worker is gone.
    fn keep_time(&mut self, ticks: &Sender<Tick>) -> Stop {
        let mut flushed_at = Instant::now();
        loop {
            self.wait(FLUSH_INTERVAL.saturating_sub(flushed_at.elapsed()));
            self.end_if_failed();
            if let Some(stop) = self.requests.stop {
                if stop == Stop::Shutdown {
                    self.end();
                }
                _ = ticks.send(self.flush(self.requests.flush, true));
                return stop;
            }
            if pause::is_collecting() && !self.wants_to_collect() {
                // During the pause, a graph's next launch would overwrite the times of its last.
                _ = ticks.send(self.flush(self.flushed, false));
            }
            self.follow_requests();
            if flushed_at.elapsed() >= FLUSH_INTERVAL || self.requests.flush != self.flushed {
                flushed_at = Instant::now();
                if ticks.send(self.flush(self.requests.flush, false)).is_err() {
                    self.end();
                    return Stop::Shutdown;
                }
                self.look_at_new_libraries();
            }
        }
    }

    /// Waits for a new request, for the delay of the `start` setting, or for `timeout`.
    fn wait(&mut self, mut timeout: Duration) {
        match Duration::from_nanos(self.automatic_start.nanos_since(Time::now())) {
            // The start then holds for good, even if the wall clock is set back.
            Duration::ZERO => self.automatic_start = Time(0),
            until_start => timeout = timeout.min(until_start),
        }
        self.requests = requests::wait(timeout, |requests| *requests != self.requests);
    }

    fn wants_to_collect(&self) -> bool {
        self.requests.collect.unwrap_or_else(|| self.automatic_start <= Time::now())
    }

    fn follow_requests(&mut self) {
        let Link::Attached(session) = self.link else { return self.try_to_finish_ending() };
        let collect = self.wants_to_collect();
        let mut result = Ok(());
        if health::get() == Health::Well && collect != pause::is_collecting() {
            // The new state is announced first, so that it comes before whatever the waiting thread does next.
            announce(collect, session.switch.are_buffers_the_profilers());
            result = session.set_collecting(collect);
        }
        let announce_lease = |step| announce(pause::is_collecting(), step == LeaseStep::Grant);
        result = result.and_then(|()| session.follow_profiler(announce_lease)).and_then(|()| session.switch.retry());
        result.and_then(|()| self.follow_cycle()).unwrap_or_else(|error| health::fail(Health::Failed, error));
        self.end_if_failed();
    }

    fn follow_cycle(&mut self) -> Result<(), SourceError> {
        let Some(cycle) = &mut self.cycle else { return Ok(()) };
        self.flags.is_cycling.store(true, SeqCst);
        if self.flags.is_exiting.load(SeqCst) || health::get() != Health::Well {
            cycle.bursts.claims.close();
        }
        let result = cycle.follow_claims();
        self.flags.is_cycling.store(false, SeqCst);
        result
    }

    fn end_if_failed(&mut self) {
        if matches!(self.link, Link::Attached(_)) && matches!(health::get(), Health::Failed | Health::CuptiFailed) {
            EventQueue::get().post(Event::State { time: Time::now(), state: SourceState::Failed });
            self.end();
        }
    }

    /// Gives CUPTI up while the program runs on, now or as soon as that is safe.
    fn end(&mut self) {
        let Link::Attached(session) = self.link else { return };
        self.link = Link::Ending(session);
        if let Some(cycle) = &self.cycle {
            cycle.bursts.claims.close();
        }
        if health::get() != Health::CuptiFailed {
            session.begin_ending();
            self.count_dropped_records(session);
            self.ask_driver(session);
            session.memory.report_changes(&mut self.events);
        }
        self.try_to_finish_ending();
        if matches!(self.link, Link::Ending(_)) {
            (self.on_ending_put_off)();
        }
    }

    fn try_to_finish_ending(&mut self) {
        let Link::Ending(session) = self.link else { return };
        self.flags.is_trying_to_end.store(true, SeqCst);
        if health::get() == Health::CuptiFailed || self.flags.is_exiting.load(SeqCst) || {
            self.ask_driver(session);
            session.try_finish_ending()
        } {
            self.link = Link::Detached;
            self.cycle.take().inspect(|cycle| cycle.bursts.stop());
            requests::set_has_control_thread(false);
        }
        self.flags.is_trying_to_end.store(false, SeqCst);
    }

    fn flush(&mut self, number: u64, is_last: bool) -> Tick {
        let now = Time::now();
        let is_forced = is_last || (self.flushed + 1..=number).contains(&self.requests.forced_flush);
        self.flushed = number;
        let mut settled = now;
        if let Link::Attached(session) = self.link {
            // A profiler's buffers are its own to flush, unless it has stopped and left some behind.
            let is_leased = session.switch.are_buffers_the_profilers();
            let is_left_behind = || !is_last && !session.switch.ask(|arbiter| arbiter.profiler.is_recording());
            if (!is_leased || is_left_behind()) && health::get() != Health::CuptiFailed && !session.switch.is_detached()
            {
                settled = self.flush_records(session, is_forced && !is_leased, now);
            }
            if let Some(since) = session.waits.earliest_before(now - LONG_WAIT) {
                EventQueue::get().post(Event::Waiting { since });
            }
            self.ask_driver(session);
            settled = settled.min(self.event_reader.earliest_unread_launch().unwrap_or(Time::MAX));
            session.memory.report_changes(&mut self.events);
        }
        let events = std::mem::take(&mut self.events);
        Tick { mark: Watermark { now, settled }, events, newest_buffer: self.pile_up.newest, flush: number, is_last }
    }

    /// Has CUPTI return our buffers, and gives the time before which every call has had all its records.
    fn flush_records(&mut self, session: &CuptiSession, is_forced: bool, now: Time) -> Time {
        // A forced flush returns running kernels untimed, and never again.
        let flushed = session.cupti.flush(if is_forced { abi::ACTIVITY_FLAG_FLUSH_FORCED } else { 0 });
        self.failed_flushes = if flushed.is_ok() { 0 } else { self.failed_flushes + 1 };
        match flushed {
            Err(error) if self.failed_flushes >= MAX_FAILED_FLUSHES => health::fail(Health::Failed, error),
            Err(error) => log::debug(error),
            Ok(()) => {}
        }
        let is_crowded = self.flags.is_pipeline_crowded.load(Relaxed);
        if self.pile_up.is_too_much(session.buffers.outstanding(), is_crowded, now)
            && !session.switch.are_buffers_the_profilers()
        {
            session.switch.force_flush_when_safe();
        }
        let settled = now.min(session.buffers.outstanding().oldest);
        session.graphs.settle(settled, session.switch.state());
        self.count_dropped_records(session);
        settled
    }

    fn count_dropped_records(&mut self, session: &CuptiSession) {
        if !session.switch.is_detached() {
            self.events.extend(session.take_dropped_records());
        }
    }

    /// Reads the CUDA events that have passed and the sizes of memory pools, and checks on open captures.
    fn ask_driver(&mut self, session: &CuptiSession) {
        self.event_reader.exchange(&session.event_timer);
        let measures_pools = session.memory.uses_pools();
        let is_capturing = session.contexts.is_any_stream_capturing();
        if !(measures_pools || is_capturing || self.event_reader.has_unread()) {
            return;
        }
        let (Some(cuda), Some(_handles)) = (session.cuda, process_gate::hold_handles()) else { return };
        if !cuda.relax_capture_mode() {
            return;
        }
        // SAFETY: the program's handles are held, and this thread's capture mode is relaxed.
        unsafe {
            self.event_reader.read(cuda, &session.event_timer, &mut self.events);
            if measures_pools {
                session.memory.measure_pools(cuda);
            }
        }
        session.contexts.forget_dead_captures(cuda);
    }

    fn look_at_new_libraries(&mut self) {
        let Link::Attached(session) = self.link else { return };
        let loaded = loader::load_count();
        if std::mem::replace(&mut self.libraries_loaded, loaded) != loaded {
            let modules = Module::all();
            self.foreign_context.look(&modules);
            session.profiler.share_cupti(&modules);
        }
    }
}

/// A `Control` is still attached when it is dropped only if its thread could not be started.
impl Drop for Control {
    fn drop(&mut self) {
        health::contain(|| self.end());
        if let Some(cycle) = &self.cycle {
            cycle.bursts.claims.close();
        }
        requests::set_has_control_thread(false);
    }
}

fn announce(is_collecting: bool, is_leased_to_profiler: bool) {
    let state = match (is_collecting, is_leased_to_profiler) {
        (false, _) => SourceState::Paused,
        (true, true) => SourceState::OtherTool,
        (true, false) => SourceState::Tracing,
    };
    EventQueue::get().post(Event::State { time: Time::now(), state });
}
