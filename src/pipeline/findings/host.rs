//! Remembers the host's latest long calls and ranges, to say what it was doing while the GPU sat idle.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::rc::Rc;

use super::tallies::{Place, Subject, enclosing};
use crate::event::{Call, CallKind, Time};
use crate::pipeline::item::{Range, Scope};

const REMEMBERED: usize = 32;

#[derive(Clone)]
struct Activity {
    start: Time,
    end: Time,
    subject: Subject,
    place: Place,
}

pub struct Host {
    /// Nothing shorter can fill half of a long gap.
    shortest: u64,
    ended: VecDeque<Activity>,
    /// When it was last known to be doing something else than what it does now.
    pub accounted_until: Time,
}

impl Host {
    pub fn new(long_gap: u64) -> Self {
        Self { shortest: long_gap / 2, ended: VecDeque::new(), accounted_until: Time::MAX }
    }

    #[inline]
    pub fn note_call(&mut self, call: &Call, scope: &Scope) {
        self.accounted_until = call.end;
        // A wait is the GPU's doing, and not what it waits for.
        if call.end.nanos_since(call.start) >= self.shortest && call.kind != CallKind::Synchronize {
            let (subject, place) = (Subject::Function(call.function), Place::of(call, scope));
            self.remember(Activity { start: call.start, end: call.end, subject, place });
        }
    }

    pub fn note_range(&mut self, range: &Rc<Range>, end: Time) {
        self.accounted_until = self.accounted_until.max(end);
        if end.nanos_since(range.start) >= self.shortest {
            self.remember(Activity::of(range, end));
        }
    }

    fn remember(&mut self, activity: Activity) {
        self.ended.truncate(REMEMBERED - 1);
        self.ended.push_front(activity);
    }

    /// The narrowest call or range that fills half of the gap, on the launching thread if that has one.
    pub fn blame(&self, start: Time, end: Time, launcher: Place) -> (Subject, Place) {
        let open = enclosing(launcher.scope.range.as_ref()).map(|range| Activity::of(range, Time::MAX));
        let fills_half = |it: &Activity| it.end.min(end).nanos_since(it.start.max(start)) >= end.nanos_since(start) / 2;
        let candidates = self.ended.iter().cloned().chain(open).filter(fills_half);
        let narrowest = candidates.min_by_key(|it| (it.place.thread != launcher.thread, Reverse(it.start), it.end));
        match narrowest {
            Some(activity) => (activity.subject, activity.place),
            None => (Subject::None, Place { scope: Scope { range: None, ..launcher.scope }, ..launcher }),
        }
    }
}

impl Activity {
    fn of(range: &Rc<Range>, end: Time) -> Self {
        let scope = Scope { range: Some(Rc::clone(range)), ..range.outer.clone() };
        Self { start: range.start, end, subject: Subject::None, place: Place { scope, thread: Some(range.thread) } }
    }
}
