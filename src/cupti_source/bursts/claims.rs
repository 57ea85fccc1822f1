//! Who wants CUPTI attached, and who wants it gone. Only the control thread acts on that, and the others wait for it.

use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use super::CuptiUse;
use crate::capture::requests;
use crate::host::sync::{lock, wait_for};
use crate::model::event::{AttachmentState, Time};

/// Attaching takes some 10 ms. A thread waits this long only if the control thread is stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The time is that since which a thread of the program has been waiting for this.
    Attach {
        awaited_since: Option<Time>,
    },
    Detach,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cupti {
    Attached,
    Changing,
    Detached,
}

struct State {
    cupti: Cupti,
    /// This keeps CUPTI attached for good.
    obstacle: Option<AttachmentState>,
    /// An attempt at attaching has failed, and the next must wait until then.
    next_attempt: Option<Instant>,
    needed_since: Option<Time>,
    /// The count of changes that the overhead controller had heard of, and whether it then wanted CUPTI.
    budget: (u64, bool),
    /// The control thread will take no more steps.
    is_closed: bool,
}

impl State {
    fn may_attempt(&self) -> bool {
        self.next_attempt.is_none_or(|time| time <= Instant::now())
    }
}

pub struct Claims {
    state: Mutex<State>,
    changed: Condvar,
}

impl Claims {
    pub(super) fn new(cupti_use: CuptiUse) -> Self {
        let state = State {
            cupti: if cupti_use == CuptiUse::NeverAttached { Cupti::Detached } else { Cupti::Attached },
            obstacle: cupti_use.obstacle(),
            next_attempt: None,
            needed_since: None,
            budget: (0, true),
            is_closed: cupti_use == CuptiUse::NeverAttached,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Passes on the controller's wish, which holds only if nothing has changed since it last heard.
    pub fn set_budget(&self, changes_heard: u64, wants_cupti: bool) {
        if std::mem::replace(&mut lock(&self.state).budget, (changes_heard, wants_cupti)).1 != wants_cupti {
            requests::wake();
        }
    }

    pub(super) fn obstacle(&self) -> Option<AttachmentState> {
        lock(&self.state).obstacle
    }

    /// Keeps CUPTI attached for good. Returns true for the first reason, which is the one that is reported.
    pub(super) fn add_obstacle(&self, obstacle: AttachmentState) -> bool {
        let mut state = lock(&self.state);
        let is_first = state.obstacle.is_none();
        state.obstacle.get_or_insert(obstacle);
        is_first
    }

    /// Has CUPTI attached for good, since finalizing it would undo what the profiler sets. If that cannot be done, this
    /// returns false, and the profiler has CUPTI to itself from then on.
    pub(super) fn keep_for_profiler(&self) -> bool {
        self.add_obstacle(AttachmentState::Profiler);
        lock(&self.state).next_attempt = None;
        let is_attached = self.need_cupti();
        if !is_attached {
            self.close();
        }
        is_attached
    }

    /// Has one attempt made at attaching CUPTI, unless one has just failed. Returns whether it is attached.
    pub(super) fn need_cupti(&self) -> bool {
        let mut state = lock(&self.state);
        if state.cupti != Cupti::Attached && !state.is_closed && state.may_attempt() {
            state.needed_since.get_or_insert_with(Time::now);
            drop(state);
            requests::wake();
            let is_over = |state: &State| state.needed_since.is_none() || state.is_closed;
            state = wait_for(&self.changed, lock(&self.state), ANSWER_TIMEOUT, is_over);
            // A change that has begun is seen out. The program's calls are held for it anyway.
            state = wait_for(&self.changed, state, CHANGE_TIMEOUT, |state| state.cupti != Cupti::Changing);
        }
        state.cupti == Cupti::Attached
    }

    /// Tells the control thread, which has reported this many changes, what to do. It must then call `finish_step`.
    pub(super) fn begin_step(&self, changes: u64) -> Option<Step> {
        let mut state = lock(&self.state);
        let budget = (state.budget.0 == changes).then_some(state.budget.1);
        let step = match state.cupti {
            _ if state.is_closed => return None,
            Cupti::Attached if state.obstacle.is_none() && budget == Some(false) => Step::Detach,
            Cupti::Detached if !state.may_attempt() => return None,
            Cupti::Detached if state.needed_since.is_some() || state.obstacle.is_some() || budget == Some(true) => {
                Step::Attach { awaited_since: state.needed_since }
            }
            _ => return None,
        };
        state.cupti = Cupti::Changing;
        Some(step)
    }

    /// After a step that held the program in vain, no attempt at attaching is made for `backoff`.
    pub(super) fn finish_step(&self, step: Step, is_attached: bool, backoff: Duration) {
        let mut state = lock(&self.state);
        state.cupti = if is_attached { Cupti::Attached } else { Cupti::Detached };
        state.next_attempt = (step != Step::Detach && !is_attached).then(|| Instant::now() + backoff);
        if is_attached || step != Step::Detach {
            state.needed_since = None;
        }
        self.changed.notify_all();
    }

    /// Nobody waits for the control thread from now on.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wish_from_before_the_last_change_is_not_followed() {
        let claims = Claims::new(CuptiUse::MayDetach);
        claims.set_budget(1, false);
        assert_eq!(claims.begin_step(2), None);
        assert_eq!(claims.begin_step(1), Some(Step::Detach));
    }

    #[test]
    fn nothing_detaches_past_an_obstacle() {
        let claims = Claims::new(CuptiUse::MayDetach);
        claims.set_budget(0, false);
        claims.add_obstacle(AttachmentState::UnhookedCalls);
        assert_eq!(claims.begin_step(0), None);
    }
}
