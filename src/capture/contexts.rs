//! The program's live contexts and stream captures, and whether its GPUs are idle.
//!
//! Some of our own driver calls would invalidate a capture, and some switches wait for all running work, which hangs the
//! program if a kernel is itself waiting for the host. So we must know of both before we act.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::process_gate;
use crate::cuda::{self, Cuda, Handle, Idleness};
use crate::host::epoch::{self, WatchedFlag};
use crate::host::os;
use crate::host::sync::lock;

/// Queued work keeps the GPU busy during this wait, so the program loses little by it.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);
/// With these errors a capture goes on: an invalid argument, or a stream that is not capturing, is not the capture's
/// first, or is another thread's.
const CAPTURE_GOES_ON: [u32; 4] = [1, 401, 903, 908];

#[derive(Clone, PartialEq)]
struct Capture {
    context: Handle,
    stream: Handle,
    thread: u32,
    /// This tells the capture from a later one on the same stream.
    began: Instant,
}

impl Capture {
    /// Every thread has a default stream of its own, and they all have the same handle.
    fn is_on(&self, stream: Handle) -> bool {
        self.stream == stream && (!cuda::is_default_stream(stream) || self.thread == os::thread_id())
    }
}

#[derive(Default)]
pub struct Contexts {
    live: Mutex<Vec<Handle>>,
    are_several: WatchedFlag,
    captures: Mutex<Vec<Capture>>,
    /// The length of `captures`, for launching threads to read with no lock.
    capture_count: AtomicUsize,
}

impl Contexts {
    pub fn created(&self, context: Handle) {
        let mut live = lock(&self.live);
        // CUPTI may tell of a context again each time that it attaches.
        live.retain(|known| *known != context);
        live.push(context);
        self.are_several.set(live.len() > 1);
    }

    pub fn destroyed(&self, context: Handle) {
        lock(&self.live).retain(|known| *known != context);
        self.change_captures(|captures| captures.retain(|capture| capture.context != context));
    }

    pub fn all(&self) -> Vec<Handle> {
        lock(&self.live).clone()
    }

    /// Whether a stream may belong to another context than the current one.
    #[inline]
    pub fn are_several(&self) -> bool {
        self.are_several.get()
    }

    /// Forgets everything, for a time in which we will not be told what the program destroys.
    pub fn forget_all(&self) {
        lock(&self.live).clear();
        self.change_captures(Vec::clear);
    }

    pub fn capture_began(&self, context: Handle, stream: Handle) {
        self.change_captures(|captures| {
            captures.retain(|capture| !capture.is_on(stream));
            captures.push(Capture { context, stream, thread: os::thread_id(), began: Instant::now() });
        });
        // A launch into a capturing stream runs nothing, but the fast path would count it, so its cache must go.
        epoch::advance();
    }

    /// `code` is what `cuStreamEndCapture` returned.
    pub fn capture_ended(&self, stream: Handle, code: u32) {
        if !CAPTURE_GOES_ON.contains(&code) {
            self.stream_destroyed(stream);
        }
    }

    pub fn stream_destroyed(&self, stream: Handle) {
        if self.is_any_stream_capturing() {
            self.change_captures(|captures| captures.retain(|capture| !capture.is_on(stream)));
        }
    }

    #[inline]
    pub fn is_any_stream_capturing(&self) -> bool {
        self.capture_count.load(SeqCst) > 0
    }

    /// Forgets the captures that are over although we saw no end: the program may abandon one that failed, or its
    /// thread may end. The calling thread must be one of ours, and must hold the program's handles.
    pub fn forget_dead_captures(&self, cuda: &Cuda) {
        // The lock cannot be held across a driver call, which may wait for a thread whose callback wants the lock.
        let known = lock(&self.captures).clone();
        for capture in known {
            let is_live = match cuda::is_default_stream(capture.stream) {
                true => os::cpu_time_of_thread(capture.thread).is_some(),
                // SAFETY: a destroyed stream is no longer listed, and the caller keeps others from being destroyed.
                false => unsafe { cuda.may_be_capturing(capture.stream) },
            };
            if !is_live {
                self.change_captures(|captures| captures.retain(|other| *other != capture));
            }
        }
    }

    /// Waits a short while for the work that is queued in every context to end. New work must be held at the gate.
    pub fn wait_until_idle(&self, cuda: &Cuda) -> Idleness {
        // Asking would invalidate a capture.
        if self.is_any_stream_capturing() {
            return Idleness::Busy;
        }
        let Some(_handles) = process_gate::hold_handles() else { return Idleness::Busy };
        let mut all = self.all();
        // The current context may be from before we were attached.
        all.extend(cuda.current_context().filter(|current| !all.contains(current)));
        let deadline = Instant::now() + IDLE_TIMEOUT;
        // SAFETY: the held handles keep the contexts alive.
        all.into_iter()
            .map(|context| unsafe { cuda.wait_until_idle(context, deadline) })
            .max()
            .unwrap_or(Idleness::Idle)
    }

    fn change_captures<T>(&self, change: impl FnOnce(&mut Vec<Capture>) -> T) -> T {
        let mut captures = lock(&self.captures);
        let result = change(&mut captures);
        self.capture_count.store(captures.len(), SeqCst);
        result
    }
}
