//! A step is slow on every rank when it is slow on one. This module recognises the ranks that only waited.

use super::cause::{Case, Explanation};
use crate::model::event::Operation;
use crate::model::summary::findings::is_communication;
use crate::model::summary::outliers::Cause;
use crate::model::units::duration;
use crate::pipeline::collectives::Finished;
use crate::pipeline::directory::Directory;

/// An episode's waits for other ranks.
#[derive(Clone, Copy, Default)]
pub struct CollectiveWaits {
    pub nanos: u64,
    /// This has the longest wait, with its collective's operation and sequence number.
    longest: (u64, Operation, Option<u64>),
}

impl CollectiveWaits {
    pub fn add(&mut self, Finished { call, wait_nanos, group_size, .. }: &Finished) {
        let wait = wait_nanos.unwrap_or(0);
        // Each call of a group has the whole group's wait.
        self.nanos = self.nanos.saturating_add(wait / *group_size as u64);
        if self.longest.0 < wait {
            self.longest = (wait, call.operation, call.sequence);
        }
    }
}

pub fn explain(case: &Case, directory: &mut Directory) -> Option<Explanation> {
    let Case { episode, sample, usual, .. } = *case;
    let evidence = if case.is_most(sample.collective_wait.saturating_sub(usual.collective_wait)) {
        let (longest, operation, sequence) = episode.collective_waits.longest;
        format!(
            "It waited {} for other ranks, where {} is usual. The longest wait was {}, in {}{}.",
            duration(sample.collective_wait),
            duration(usual.collective_wait),
            duration(longest),
            operation.name(),
            sequence.map(|sequence| format!(" number {sequence}")).unwrap_or_default()
        )
    } else {
        let excess = episode.untimed_excess.as_ref().filter(|excess| case.is_most(excess.nanos))?;
        let is_nccls = |&kernel| is_communication(directory.kernel_name(kernel));
        let suspects = &excess.suspects;
        if suspects.has_graph || suspects.kernels.is_empty() || !suspects.kernels.iter().all(is_nccls) {
            return None;
        }
        format!("NCCL's kernels, which were not timed singly, ran {} over.", duration(excess.nanos))
    };
    Some(Explanation { cause: Cause::Collective, evidence, suspects: None })
}
