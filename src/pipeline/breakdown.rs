//! A device can run kernels and copies at once. This module splits busy time into compute, communication and copies so
//! that they add up. Where they overlap, the first of these gets the time.

use super::directory::Directory;
use super::otlp::Attributes;
use super::timeline::Timeline;
use crate::model::event::{Op, Work};
use crate::model::summary::findings::is_communication;
use crate::semconv;

/// Each timeline is the union of fewer operations than the one before. It is `None` while it equals the next wider one,
/// so a program with only compute kernels pays for a single timeline.
#[derive(Default)]
pub struct Breakdown {
    kernels: Option<Timeline>,
    compute: Option<Timeline>,
}

impl Breakdown {
    /// Takes a timed operation. The caller adds it to `busy`, the union of all operations, afterwards.
    #[inline]
    pub fn add(&mut self, op: &Op, busy: &Timeline, directory: &mut Directory) {
        if matches!(op.work, Work::Memcpy { .. } | Work::Memset { .. }) {
            self.kernels.get_or_insert_with(|| busy.clone());
            return;
        }
        if let Work::Kernel { name, .. } = op.work
            && is_communication(directory.kernel_name(name))
        {
            self.compute.get_or_insert_with(|| self.kernels.as_ref().unwrap_or(busy).clone());
        } else if let Some(compute) = &mut self.compute {
            compute.add(op.start, op.end);
        }
        if let Some(kernels) = &mut self.kernels {
            kernels.add(op.start, op.end);
        }
    }

    /// Gives the nanoseconds of compute, communication and copies, which add up to `busy`.
    pub fn split(&mut self, busy: u64) -> [u64; 3] {
        let kernels = self.kernels.as_mut().map_or(busy, Timeline::busy_nanos).min(busy);
        let compute = self.compute.as_mut().map_or(kernels, Timeline::busy_nanos).min(kernels);
        [compute, kernels - compute, busy - kernels]
    }

    pub fn describe(&mut self, attributes: Attributes, busy: u64) -> Attributes {
        let [compute, communication, copies] = self.split(busy);
        attributes
            .seconds(semconv::BUSY_COMPUTE, compute)
            .seconds(semconv::BUSY_COMMUNICATION, communication)
            .seconds(semconv::BUSY_COPIES, copies)
    }
}
