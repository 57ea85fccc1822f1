//! Users must be able to tell how far to trust the totals. These metrics say how much was measured, and what that is
//! estimated to have cost.

use super::points::{Counter, Points};
use crate::model::event::{AttachmentState, Overhead};
use crate::model::summary::CoverageSummary;
use crate::pipeline::estimates::Basis;
use crate::pipeline::otlp::Attributes;
use crate::semconv;

/// The labels are indexed by `Basis`.
const BASES: [&str; 3] = ["measured", "counted", "estimated"];

#[derive(Default)]
pub struct Coverage {
    launches: [Counter; 3],
    costs: Overhead,
    attachment: Option<AttachmentState>,
    detachments: Counter,
    /// Each gauge has the totals when it last moved, and its value since. An idle program keeps the value that it had.
    share: (CoverageSummary, Option<f64>),
    overhead: (Overhead, Option<[f64; 2]>),
}

impl Coverage {
    #[inline]
    pub fn count(&mut self, basis: Basis, kernels: u64) {
        self.launches[basis as usize].add(kernels);
    }

    pub fn add_costs(&mut self, costs: Overhead) {
        self.costs.active = self.costs.active.saturating_add(costs.active);
        self.costs.attachment = self.costs.attachment.saturating_add(costs.attachment);
        self.costs.tracing = self.costs.tracing.saturating_add(costs.tracing);
        self.costs.switches = self.costs.switches.saturating_add(costs.switches);
    }

    pub fn set_attachment(&mut self, state: AttachmentState) {
        let is_change = self.attachment.replace(state).is_some_and(|before| before != state);
        self.detachments.add((is_change && state == AttachmentState::Detached).into());
    }

    pub fn summary(&self) -> CoverageSummary {
        let [measured, counted, estimated] = self.launches.map(|launches| launches.total);
        CoverageSummary {
            measured,
            counted,
            estimated,
            costs: self.costs,
            attachment: self.attachment,
            detachments: self.detachments.total,
        }
    }

    pub fn collect(&mut self, points: &mut Points) {
        let (now, before) = (self.summary(), self.share.0);
        if now.launches() > before.launches() {
            let share = (now.measured - before.measured) as f64 / (now.launches() - before.launches()) as f64;
            self.share = (now, Some(share));
        }
        let (now, before) = (self.costs, self.overhead.0);
        if now.active > before.active {
            let costs = [now.attachment - before.attachment, now.tracing - before.tracing];
            self.overhead = (now, Some(costs.map(|cost| cost as f64 / (now.active - before.active) as f64)));
        }
        for (basis, launches) in BASES.into_iter().zip(&mut self.launches) {
            points.counter(semconv::LAUNCHES_METRIC, Attributes::default().text(semconv::BASIS, basis), launches);
        }
        if let Some(present) = self.attachment {
            points.counter(semconv::DETACHMENTS_METRIC, Attributes::default(), &mut self.detachments);
            for (state, name) in semconv::ATTACHMENT_STATES {
                let labels = Attributes::default().text(semconv::ATTACHMENT_STATE, name);
                points.level(semconv::ATTACHMENT_METRIC, labels, (state == present).into());
            }
        }
        if let Some(share) = self.share.1 {
            points.gauge(semconv::COVERAGE_METRIC, Attributes::default(), share);
        }
        for (cost, share) in ["attachment", "tracing"].into_iter().zip(self.overhead.1.into_iter().flatten()) {
            points.gauge(semconv::OVERHEAD_METRIC, Attributes::default().text(semconv::COST, cost), share);
        }
    }
}
