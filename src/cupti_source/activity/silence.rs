//! Notices launches that get no records. CUPTI does not tell us when another tool registers its own buffer callbacks.

use std::time::Duration;

use crate::model::event::{CallKind, Event, SourceState, Time};

/// This is more launches than can slip between a switch of the records and the event that tells of it.
const SETTLED_LAUNCHES: u64 = 16;
/// A buffer that went back to the other tool holds the watermark for good, just as one behind a long kernel does.
/// But CUDA queues only about a thousand launches behind a kernel, and other streams' make CUPTI take more buffers.
const UNSETTLED_LAUNCHES: u64 = 8192;
/// The times of this many launches are kept, which tells roughly when the last `UNSETTLED_LAUNCHES` began.
const MILESTONES: u64 = 8;
const UNSETTLED_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Silence {
    is_tracing: bool,
    has_heard: bool,
    /// This counts the recorded launches since the latest watermark that came after a record.
    launches: u64,
    /// When the last of the first `SETTLED_LAUNCHES` of them ended.
    since: Time,
    /// These are the end times of evenly spaced launches among the last `UNSETTLED_LAUNCHES`, in no order.
    milestones: [Time; MILESTONES as usize],
    /// When CUPTI last took an activity buffer from us.
    latest_buffer: Time,
    was_noticed: bool,
}

impl Silence {
    /// CUPTI asks for our buffers only while they are the ones that it uses, however slowly a budget lets them fill.
    pub fn note_latest_buffer(&mut self, given_at: Time) {
        self.latest_buffer = self.latest_buffer.max(given_at);
    }

    /// Gives true once, at the event that shows the records to have stopped.
    #[inline]
    pub fn is_shown_by(&mut self, event: &Event) -> bool {
        match event {
            Event::Call(call) if call.kind == CallKind::Kernel && call.ran_work() && call.recorded.is_whole() => {
                self.launches += 1;
                self.milestones[(self.launches / (UNSETTLED_LAUNCHES / MILESTONES) % MILESTONES) as usize] = call.end;
                if self.launches <= SETTLED_LAUNCHES {
                    self.since = call.end;
                }
            }
            Event::Op(_) | Event::Lost { .. } => self.has_heard = true,
            Event::State { state, .. } => (self.is_tracing, self.launches) = (*state == SourceState::Tracing, 0),
            Event::Watermark(_) if self.has_heard || !self.is_tracing => (self.has_heard, self.launches) = (false, 0),
            Event::Watermark(mark) => {
                let is_overdue = self.launches >= UNSETTLED_LAUNCHES && self.since + UNSETTLED_TIME < mark.now;
                let takes_buffers = self.milestones.iter().any(|&time| time <= self.latest_buffer);
                let is_silent =
                    (self.launches >= SETTLED_LAUNCHES && self.since < mark.settled) || (is_overdue && !takes_buffers);
                return is_silent && !std::mem::replace(&mut self.was_noticed, true);
            }
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::{Call, Recorded, Watermark};

    /// Makes 10,000 recorded launches behind a watermark that is held, and then waits.
    fn is_silent(launches_a_buffer: i64) -> bool {
        let mut silence = Silence::default();
        silence.is_shown_by(&Event::State { time: Time(0), state: SourceState::Tracing });
        for launch in 0..10_000 {
            silence.note_latest_buffer(Time(launch - launch % launches_a_buffer));
            let call =
                Call { kind: CallKind::Kernel, end: Time(launch + 1), recorded: Recorded::Always, ..Call::default() };
            silence.is_shown_by(&Event::Call(call));
        }
        silence.is_shown_by(&Event::Watermark(Watermark { settled: Time(0), now: Time(0) + 2 * UNSETTLED_TIME }))
    }

    #[test]
    fn launches_that_took_buffers_are_not_silent() {
        assert_eq!([is_silent(4000), is_silent(1_000_000)], [false, true]);
    }
}
