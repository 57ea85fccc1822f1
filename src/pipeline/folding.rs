//! A launch-bound program makes far more launches than can have spans. This module folds runs of kernel launches that
//! have no activity records, so that each costs the worker little.
//!
//! A streak is one thread's launches under one span, with nothing but other threads' launches between them. Its first
//! launch goes through the pipeline as any does. So does its last, which carries the counts of those in between.

use std::collections::VecDeque;
use std::time::Duration;

use super::item::Folded;
use crate::model::event::{Call, CallKind, StepId};
use crate::model::name_set::NameSet;

/// This is far less than it takes a group to end, so that no launch is counted in a later group.
const MAX_STREAK_TIME: Duration = Duration::from_millis(5);
/// A slower call may be what a finding is about.
const MAX_CALL_TIME: Duration = Duration::from_micros(100);
/// After a wait this long, the launches just before it are not folded, since an outlier's trace must show them.
const LONG_WAIT: Duration = Duration::from_millis(2);
const LAUNCHES_BEFORE_A_WAIT: usize = 8;
const MAX_LAUNCHES: usize = 4096;
const MAX_THREADS: usize = 16;

/// Receives each call that goes on to the rest of the pipeline, with the launches that were folded into it.
pub trait Pass: FnMut(&Call, Option<Box<Folded>>) {}
impl<T: FnMut(&Call, Option<Box<Folded>>)> Pass for T {}

struct Streak {
    first: Call,
    /// These are the latest launches, which have not been folded yet.
    latest: VecDeque<Call>,
    between: Folded,
}

pub struct Streaks {
    /// After each watermark, this many launches that could have spans are not folded. With `None`, no launch is.
    singly: Option<u32>,
    passed: u32,
    open: Vec<Streak>,
    /// These kernels have been launched before. A first launch is never folded, since it may load the kernel.
    launched: NameSet,
}

impl Streaks {
    pub fn new(singly: Option<u32>) -> Self {
        Self { singly, passed: 0, open: Vec::new(), launched: NameSet::default() }
    }

    /// Offers a call of which no record will come. If this gives false, the caller must pass the call on itself.
    #[inline]
    pub fn hold(&mut self, call: &Call, mut pass: impl Pass) -> bool {
        if !self.is_plain(call) {
            self.close_before(call, pass);
            return false;
        }
        match self.open.iter().position(|streak| streak.first.thread == call.thread) {
            Some(at) if self.open[at].goes_on_with(call) => {
                self.open[at].add(call);
                return true;
            }
            Some(at) => self.open.remove(at).finish(1, &mut pass),
            None => {}
        }
        let is_unsampled = call.parent.is_some_and(|parent| !parent.is_sampled()) && call.step == StepId::NONE;
        self.passed = self.passed.saturating_add((!is_unsampled).into());
        if self.singly.is_some_and(|singly| is_unsampled || self.passed > singly) && self.open.len() < MAX_THREADS {
            self.open.push(Streak { first: *call, latest: VecDeque::new(), between: Folded::default() });
        }
        false
    }

    /// Passes on the launches that are held. The caller does this before any event that must not overtake them.
    #[inline]
    pub fn close(&mut self, pass: impl Pass) {
        self.close_with_last(1, pass);
    }

    /// A thread may be in a long wait just now, which is seen only when it returns.
    pub fn close_at_tick(&mut self, pass: impl Pass) {
        self.close_with_last(LAUNCHES_BEFORE_A_WAIT, pass);
    }

    #[inline]
    pub fn close_before(&mut self, call: &Call, pass: impl Pass) {
        self.close_with_last(if call.start + LONG_WAIT <= call.end { LAUNCHES_BEFORE_A_WAIT } else { 1 }, pass);
    }

    #[inline]
    fn close_with_last(&mut self, singly: usize, mut pass: impl Pass) {
        if !self.open.is_empty() {
            // The latest launch must go last, because a fault is blamed on it.
            self.open.sort_by_key(|streak| streak.latest.back().map(|call| call.end));
            for streak in self.open.drain(..) {
                streak.finish(singly, &mut pass);
            }
        }
    }

    pub fn renew_allowance(&mut self) {
        self.passed = 0;
    }

    #[inline]
    fn is_plain(&mut self, call: &Call) -> bool {
        if call.kind == CallKind::Kernel && !self.launched.contains(call.launched.kernel()) {
            self.launched.insert(call.launched.kernel());
            return false;
        }
        call.kind == CallKind::Kernel
            && call.ran_work()
            && call.module_bytes == 0
            && !call.is_probed
            && call.end < call.start + MAX_CALL_TIME
    }
}

impl Streak {
    #[inline]
    fn goes_on_with(&self, call: &Call) -> bool {
        let place = |call: &Call| (call.function, call.device, call.stream, call.step, call.parent);
        place(call) == place(&self.first)
            && (self.first.start..self.first.start + MAX_STREAK_TIME).contains(&call.start)
            && self.between.launches.len() < MAX_LAUNCHES
    }

    #[inline]
    fn add(&mut self, call: &Call) {
        self.fold_all_but(LAUNCHES_BEFORE_A_WAIT - 1);
        self.latest.push_back(*call);
    }

    #[inline]
    fn fold_all_but(&mut self, kept: usize) {
        while self.latest.len() > kept
            && let Some(earlier) = self.latest.pop_front()
        {
            self.between.launches.push((earlier.launched.kernel(), earlier.launched.blocks()));
            self.between.call_nanos += earlier.end.nanos_since(earlier.start);
        }
    }

    /// Passes on the last `singly` launches. The first of them carries those that were folded.
    fn finish(mut self, singly: usize, pass: &mut impl Pass) {
        self.fold_all_but(singly);
        let mut folded = (!self.between.launches.is_empty()).then(|| Box::new(self.between));
        for call in &self.latest {
            pass(call, folded.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::{Launched, NameId, Parent, ThreadId, Time};

    /// Gives the number of each call that went on, and how many were folded into it. Call `n` starts at `n`
    /// microseconds.
    fn passed(singly: Option<u32>, calls: u32, change: impl Fn(u32, &mut Call)) -> Vec<(u32, usize)> {
        let (mut streaks, mut passed) = (Streaks::new(singly), Vec::new());
        let mut pass = |call: &Call, folded: Option<Box<Folded>>| {
            passed.push((call.launched.blocks(), folded.map_or(0, |folded| folded.launches.len())));
        };
        for number in 0..calls {
            let start = Time(i64::from(number) * 1000);
            let mut call = Call {
                start,
                end: start,
                kind: CallKind::Kernel,
                launched: Launched::Kernel { name: NameId(0), blocks: number },
                ..Call::default()
            };
            change(number, &mut call);
            if !streaks.hold(&call, &mut pass) {
                pass(&call, None);
            }
        }
        streaks.close(pass);
        passed
    }

    #[test]
    fn only_launches_past_the_allowance_are_folded() {
        assert_eq!(passed(Some(2), 10, |_, _| {}), [(0, 0), (1, 0), (2, 0), (3, 0), (9, 5)]);
        assert_eq!(passed(None, 10, |_, _| {}).len(), 10);
    }

    #[test]
    fn unsampled_launches_leave_the_allowance_to_sampled_ones() {
        let parent = |flags| Some(Parent { trace_id: [1; 16], span_id: [1; 8], flags });
        let passed = passed(Some(3), 13, |number, call| call.parent = parent((number >= 10).into()));
        assert_eq!(passed, [(0, 0), (1, 0), (9, 7), (10, 0), (11, 0), (12, 0)]);
    }

    #[test]
    fn a_call_that_is_unlike_the_rest_is_not_folded() {
        let changes: [fn(&mut Call); 6] = [
            |call| call.launched = Launched::Kernel { name: NameId(5), blocks: 5 },
            |call| call.kind = CallKind::Memcpy,
            |call| call.captured = true,
            |call| call.module_bytes = 1,
            |call| call.end = call.start + MAX_CALL_TIME,
            |call| call.step = StepId(1),
        ];
        for change in changes {
            let passed = passed(Some(0), 10, |number, call| {
                if number == 5 {
                    change(call);
                }
            });
            assert_eq!(passed, [(0, 0), (1, 0), (4, 2), (5, 0), (6, 0), (9, 2)]);
        }
    }

    #[test]
    fn each_thread_has_its_own_streak_and_the_latest_goes_last() {
        let passed = passed(Some(0), 12, |number, call| call.thread = ThreadId(number % 2));
        assert_eq!(passed, [(0, 0), (1, 0), (2, 0), (10, 3), (11, 4)]);
    }
}
