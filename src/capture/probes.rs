//! Says before which launches a thread puts a probe: a CUDA event that shows how far behind the stream is.
//!
//! Probes catch a slow kernel that has no activity record, and tell one request's work from another's in a shared stream.
//! Each costs a few microseconds, so they are spaced out in time. They cannot show another process's turn on the GPU: on an
//! H200, an idle stream reached its probe at once while the kernel behind it waited for that turn to end.

use std::time::Duration;

use crate::model::event::Time;

/// A thread that keeps launching probes this often. Time that a kernel takes beyond this is measured.
const INTERVAL: Duration = Duration::from_millis(5);
/// A change of span or step gets a probe too, this often on average, and up to `BURST` of them in a row.
const CHANGE_INTERVAL: Duration = Duration::from_millis(1);
const BURST: u32 = 8;

/// One thread's schedule.
#[derive(Clone, Copy)]
pub struct ProbeSchedule {
    /// The first launch from this time on gets a probe.
    pub due: Time,
    /// The probes at changes have used up their allowance until this time.
    changes_paid_until: Time,
    /// While the thread is in NCCL and its kernels are to be timed, this keeps what `due` was before.
    suspended: Option<Time>,
}

impl ProbeSchedule {
    pub const NEW: Self = Self { due: Time(0), changes_paid_until: Time(0), suspended: None };

    /// Whether a launch at this time gets a probe. `changes_scope` says that the process's last launch was in another
    /// span or step.
    #[inline]
    pub fn take(&mut self, now: Time, changes_scope: bool) -> bool {
        if self.times_launches() {
            return true;
        }
        // If the wall clock was set back, the schedule would otherwise wait for it to catch up.
        if now + INTERVAL < self.due {
            *self = Self::NEW;
        }
        if now < self.due {
            if !changes_scope || now + CHANGE_INTERVAL * BURST <= self.changes_paid_until {
                return false;
            }
            self.changes_paid_until = self.changes_paid_until.max(now) + CHANGE_INTERVAL;
        }
        self.put_off(now);
        true
    }

    /// Starts or ends a spell in which each launch with no record is timed by a pair of events. None of them may take the fast path.
    pub fn time_launches(&mut self, starts: bool) {
        let due = self.suspended.take().unwrap_or(self.due);
        (self.due, self.suspended) = if starts { (Time(0), Some(due)) } else { (due, None) };
    }

    pub fn times_launches(&self) -> bool {
        self.suspended.is_some()
    }

    /// A wait for the GPU has just shown as much as a probe would.
    #[inline]
    pub fn put_off(&mut self, now: Time) {
        *self.suspended.as_mut().unwrap_or(&mut self.due) = now + INTERVAL;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the probes among launches that are 10 µs apart, for one second from each start.
    fn probes(starts: &[i64], changes_scope: bool) -> usize {
        let mut schedule = ProbeSchedule::NEW;
        let times = starts.iter().flat_map(|start| (0..100_000).map(move |index| Time(start + index * 10_000)));
        times.filter(|&now| schedule.take(now, changes_scope)).count()
    }

    #[test]
    fn probes_are_spaced_out_however_often_the_span_changes_or_the_clock_is_set_back() {
        const HOUR: i64 = 3_600_000_000_000;
        assert_eq!(probes(&[HOUR], false), 200);
        assert_eq!(probes(&[2 * HOUR, HOUR], false), 400);
        assert!((1000..1020).contains(&probes(&[HOUR], true)));
    }
}
