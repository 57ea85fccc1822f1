//! What a program tells us besides its span: its batching steps, and its calls of PyTorch's `backward()`.

use std::sync::atomic::{AtomicU32, Ordering};

use super::inbox::{Inbox, MOST_MEMBERS, Note};
use super::{HAS_STARTED, collection, thread_context};
use crate::event::{Event, Member, Parent, StepId, Time};

static STEPS: AtomicU32 = AtomicU32::new(0);

/// Zero if we are paused. A step before CUDA starts counts, since it may be the one that starts it.
pub fn start_step(name: &[u8], members: impl Iterator<Item = Member>) -> StepId {
    if HAS_STARTED.load(Ordering::Acquire) && !collection::is_on() {
        return StepId(0);
    }
    super::watch_for_fork();
    let inbox = Inbox::get();
    let (thread, (parent, _)) = (inbox.thread(), thread_context::current());
    let step = StepId(STEPS.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1);
    inbox.post_label(thread, name);
    for Member { request, weight } in members.take(MOST_MEMBERS) {
        let weight = if weight.is_finite() { weight.clamp(0.0, 1e18) } else { 0.0 };
        inbox.post_part(Note::Member { thread, member: Member { request, weight } });
    }
    inbox.post_part(Note::StepStart { time: Time::now(), thread, step, parent });
    step
}

pub fn end_step(step: StepId) {
    if step != StepId(0) {
        Inbox::get().post(Event::StepEnd { time: Time::now(), step });
    }
}

pub fn end_request(request: Parent) {
    if STEPS.load(Ordering::Relaxed) > 0 {
        Inbox::get().post(Event::RequestEnd { request });
    }
}

/// Before CUDA starts there is nothing on a GPU to differentiate.
pub fn backward(starts: bool) {
    if HAS_STARTED.load(Ordering::Acquire) {
        let inbox = Inbox::get();
        let (thread, (parent, step)) = (inbox.thread(), thread_context::current());
        inbox.post(if starts { Event::BackwardStart { thread, parent, step } } else { Event::BackwardEnd { thread } });
    }
}
