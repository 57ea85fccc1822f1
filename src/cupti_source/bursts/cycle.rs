//! Detaches CUPTI with `cuptiFinalize`, and attaches it again. Only the control thread does either.
//!
//! Either is done only while the program's calls are held, with none in flight and no capture open. For detaching, the
//! GPU must be idle too. If such a moment does not come soon, the attempt is given up.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::claims::Step;
use super::{Bursts, ENTRY_POINTS};
use crate::capture::queue::{EventQueue, NAMES};
use crate::capture::record_state::{RecordState, Records};
use crate::cuda::{self, Idleness};
use crate::cupti_source::activity::cupti_clock::Clock;
use crate::cupti_source::activity::decode::BufferDecoder;
use crate::cupti_source::ffi::abi;
use crate::cupti_source::ffi::error::SourceError;
use crate::driver_source::turnstile::Hold;
use crate::host::sync::lock;
use crate::host::{heap, log};
use crate::model::event::{AttachmentChange, AttachmentState, Event, Time};
use crate::overhead::Phase;

/// A call that is in flight for longer is waiting for the GPU. Other threads' calls are held meanwhile.
const CALLS_TIMEOUT: Duration = Duration::from_millis(25);
/// Other threads' calls may have had somewhat later ids than the last that we were told of.
const CORRELATION_GAP: u32 = 1 << 16;
/// The wait is longer for a call that cannot do without CUPTI.
const AWAITED_CALLS_TIMEOUT: Duration = Duration::from_millis(500);
/// After an attempt at attaching that failed, the next waits this many times as long as that one took. The factor
/// doubles with each failure in a row.
const BACKOFF_FACTOR: u32 = 2;
const MAX_DOUBLINGS: u32 = 10;
/// Each cycle loses about 0.6 MiB of device memory and up to 170 KiB of the heap, so this many lose 55 MiB and 16 MiB.
const MAX_CYCLES: u32 = 96;
/// Attaching again took 16 MiB of this thread's heap on CUPTI 13.0.85, of which 13 stayed resident after detaching.
const CUPTIS_HEAP_BYTES: usize = 24 << 20;

pub struct Cycle {
    pub bursts: &'static Bursts,
    decoder: BufferDecoder,
    /// This arranges for the exit to stop the cycle before CUPTI's own teardown.
    register_early_exit: fn(),
    state: AttachmentState,
    /// The state of the records when CUPTI was last attached.
    records: RecordState,
    /// The count of `Event::Attachment` so far.
    changes: u64,
    /// The queue had no room for these. The overhead controller must hear of every change.
    unposted: VecDeque<AttachmentChange>,
    cycles: u32,
    /// The count of attempts at attaching that have failed in a row.
    failures: u32,
}

impl Cycle {
    /// The session must have just started.
    pub fn new(bursts: &'static Bursts, register_early_exit: fn()) -> Self {
        let decoder = BufferDecoder::new(Clock::new(Time::now()), bursts.session.cupti.release());
        let records = bursts.session.switch.state();
        let state = match bursts.session.switch.is_detached() {
            true => AttachmentState::Detached,
            false => bursts.claims.obstacle().unwrap_or_default(),
        };
        let mut cycle = Self {
            bursts,
            decoder,
            register_early_exit,
            state,
            records,
            changes: 0,
            unposted: VecDeque::new(),
            cycles: 0,
            failures: 0,
        };
        cycle.report(None, state);
        cycle
    }

    /// Takes the step that the claims call for, if any.
    pub fn follow_claims(&mut self) -> Result<(), SourceError> {
        let Bursts { session, claims, .. } = self.bursts;
        self.post_changes();
        if session.contexts.are_several() {
            claims.add_obstacle(AttachmentState::SeveralContexts);
        }
        if self.have_records_been_switched() {
            claims.add_obstacle(AttachmentState::RecordsSwitched);
        }
        let (step, began) = (claims.begin_step(self.changes), Instant::now());
        let result = cuda::as_own_calls(|| match step {
            Some(Step::Attach { awaited_since }) => self.attach(awaited_since),
            Some(Step::Detach) => self.detach(),
            None => Ok(()),
        });
        if let Some(step) = step {
            let is_attached = !session.switch.is_detached();
            self.failures = if is_attached || step == Step::Detach { 0 } else { MAX_DOUBLINGS.min(self.failures + 1) };
            claims.finish_step(step, is_attached, began.elapsed() * (BACKOFF_FACTOR << self.failures));
            if step == Step::Detach && !is_attached {
                heap::release_free_pages(CUPTIS_HEAP_BYTES);
            }
        }
        if let Some(obstacle) = claims.obstacle().filter(|_| !self.state.is_final() && !session.switch.is_detached()) {
            if obstacle == AttachmentState::UnhookedCalls && self.cycles > 0 {
                log::warn(
                    "the program has begun to call the driver past our hooks, so some launches since the last burst \
                     may be missing. CUPTI stays attached from now on. To keep it so from the start, set detach to off",
                );
            }
            self.report(None, obstacle);
        }
        result
    }

    /// If so, `Quirk::FinalizeAfterSwitch` rules detaching out.
    fn have_records_been_switched(&self) -> bool {
        let switch = self.bursts.session.switch;
        !switch.is_detached() && self.records.until(switch.state()) != Records::On
    }

    fn attach(&mut self, awaited_since: Option<Time>) -> Result<(), SourceError> {
        let Bursts { session, claims, turnstile, .. } = self.bursts;
        let (start, hold) = (Time::now(), turnstile.hold());
        let timeout = if awaited_since.is_some() { AWAITED_CALLS_TIMEOUT } else { CALLS_TIMEOUT };
        let is_capturing = || session.contexts.is_any_stream_capturing();
        if is_capturing() || !hold.wait_until_empty(timeout) || is_capturing() {
            self.report(awaited_since.or(Some(start)), AttachmentState::Detached);
            return Ok(());
        }
        self.bursts.is_detached.store(false, Relaxed);
        session.attach_again(ENTRY_POINTS)?;
        self.records = session.switch.state();
        (self.register_early_exit)();
        if self.cycles >= MAX_CYCLES {
            claims.add_obstacle(AttachmentState::MemoryCap);
        }
        self.report(awaited_since.or(Some(start)), claims.obstacle().unwrap_or(AttachmentState::Attached));
        Ok(())
    }

    fn detach(&mut self) -> Result<(), SourceError> {
        let Bursts { session, turnstile, .. } = self.bursts;
        if self.cycles == 0 {
            (self.register_early_exit)();
        }
        // The program's threads must not be held for an attempt that cannot succeed.
        if session.contexts.is_any_stream_capturing() {
            self.report(None, AttachmentState::Busy);
            return Ok(());
        }
        // The worker must be out of CUPTI too. Most of the records are read before the program is held.
        let events = &mut *lock(&session.reading_records);
        self.decoder.clock.advance(Time::now());
        self.decoder.clock.follow(|| session.cupti.timestamp());
        self.read_records(0, events)?;
        let (start, hold) = (Time::now(), turnstile.hold());
        let is_quiet = hold.wait_until_empty(CALLS_TIMEOUT) && session.switch.wait_until_idle() == Idleness::Idle;
        let is_detached = is_quiet && self.finalize(&hold, events)?;
        self.cycles += u32::from(is_detached);
        self.report(Some(start), if is_detached { AttachmentState::Detached } else { AttachmentState::Busy });
        Ok(())
    }

    /// Returns false if CUPTI is still attached.
    fn finalize(&mut self, hold: &Hold, events: &mut Vec<Event>) -> Result<bool, SourceError> {
        let Bursts { session, claims, last_correlation, .. } = self.bursts;
        if self.have_records_been_switched() {
            return Ok(false);
        }
        // The names in the records are CUPTI's memory, so they must be read first.
        self.read_records(abi::ACTIVITY_FLAG_FLUSH_FORCED, events)?;
        session.graphs.settle(Time::now(), session.switch.state());
        events.extend(session.take_dropped_records());
        if session.buffers.outstanding().bytes > 0 || !hold.is_in_force() || claims.obstacle().is_some() {
            return Ok(false);
        }
        session.finalize()?;
        // The worker is locked out here, so it cannot read the old base and then take a buffer of the next burst.
        session.correlation_base.store(last_correlation.load(Relaxed).wrapping_add(CORRELATION_GAP), Relaxed);
        Ok(true)
    }

    fn read_records(&mut self, flush_flags: u32, events: &mut Vec<Event>) -> Result<(), SourceError> {
        let session = self.bursts.session;
        session.cupti.flush(flush_flags)?;
        self.decoder.correlation_base = session.correlation_base.load(Relaxed);
        // SAFETY: CUPTI filled these buffers, and keeps the names that they point to while it is attached.
        let name_at = |address| unsafe { NAMES.intern_c(address as *const _) };
        for _ in 0..session.buffers.waiting() {
            session.buffers.read_next(|buffer| self.decoder.decode(session.cupti.records(buffer), name_at, events));
        }
        Ok(())
    }

    /// Tells the sampler and the pipeline. This comes before the held calls go on, so that their events follow it.
    fn report(&mut self, held_since: Option<Time>, state: AttachmentState) {
        let end = Time::now();
        let phase = match (self.state, state) {
            (_, AttachmentState::Detached) => Phase::Detached,
            (AttachmentState::Detached, _) => Phase::Burst,
            _ => Phase::Attached,
        };
        self.changes += 1;
        self.bursts.is_detached.store(phase == Phase::Detached, Relaxed);
        if let Some(sampler) = &self.bursts.session.launch_sampler {
            sampler.begin_phase(phase, end);
        }
        let change = AttachmentChange { start: held_since.unwrap_or(end), end, state };
        log::debug(format_args!("CUPTI: {state:?}, after a stall of {} µs", change.stall_nanos() / 1000));
        self.state = state;
        self.unposted.push_back(change);
        self.post_changes();
    }

    fn post_changes(&mut self) {
        while self.unposted.front().is_some_and(|&change| EventQueue::get().try_post(Event::Attachment(change))) {
            self.unposted.pop_front();
        }
    }
}
