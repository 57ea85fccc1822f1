//! Decides when to take our buffers back by force.
//!
//! CUPTI keeps a buffer until all its records are finished, and can keep the same thread's later buffers too. Behind a
//! kernel that never ends they would pile up for good, and so would the calls that wait for them. A forced flush ends
//! that, at the price of the running kernels' times.

use std::time::Duration;

use super::buffers::{MAX_BACKLOG_BYTES, Outstanding};
use crate::model::event::Time;

/// The buffers all come back at once, and the worker must have room for them.
const MAX_BYTES: usize = MAX_BACKLOG_BYTES / 2;
/// If CUPTI still takes new buffers this long after it last returned its oldest, that is not just a deep queue.
const PATIENCE: Duration = Duration::from_millis(300);
/// An attempt can hold the program's threads for 3 ms and free nothing.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// If CUPTI has taken no buffer for this long, the pile has stopped growing.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PileUp {
    /// When CUPTI was given the oldest buffer that it holds.
    oldest: Time,
    /// When that buffer was first seen to be the oldest.
    since: Time,
    retry_at: Time,
    /// When CUPTI was given the newest buffer that it holds.
    pub newest: Time,
}

impl PileUp {
    /// Says, after a flush, whether to follow it with a forced one. `is_crowded` means that the pipeline will soon have
    /// to let calls go without their records.
    pub fn is_too_much(&mut self, outstanding: Outstanding, is_crowded: bool, now: Time) -> bool {
        if std::mem::replace(&mut self.oldest, outstanding.oldest) != outstanding.oldest {
            self.since = now;
        }
        self.newest = outstanding.newest;
        let is_growing = self.since + PATIENCE < outstanding.newest && now < outstanding.newest + QUIET;
        let is_due = is_growing && (outstanding.bytes >= MAX_BYTES || is_crowded) && self.retry_at <= now;
        if is_due {
            self.retry_at = now + RETRY_AFTER;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_pile_that_still_grows_behind_the_same_buffer_is_too_much() {
        let (mut pile, at) = (PileUp::default(), |tenths: u64| Time(0) + Duration::from_millis(100 * tenths));
        let mut flush = |now, oldest, newest, bytes| {
            pile.is_too_much(Outstanding { oldest: at(oldest), newest: at(newest), bytes }, false, at(now))
        };
        assert!(!flush(20, 10, 19, MAX_BYTES) && !flush(24, 10, 22, MAX_BYTES), "a deep queue");
        assert!(!flush(26, 10, 25, 1 << 20), "small");
        assert!(flush(28, 10, 27, MAX_BYTES));
        assert!(!flush(30, 10, 29, MAX_BYTES), "just tried");
        assert!(!flush(50, 10, 29, MAX_BYTES), "not growing");
        assert!(flush(52, 10, 51, MAX_BYTES));
        assert!(!flush(70, 11, 69, MAX_BYTES), "moving");
    }
}
