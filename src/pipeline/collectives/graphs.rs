//! A launch of a CUDA graph makes no call of NCCL. This module remembers the calls that were captured into each graph,
//! so that its launches still have their collectives' operations and sizes.
//!
//! Nothing says which graph a capture went into, so it is taken to be the next one that is instantiated. The graph's
//! launches check that: if their NCCL kernels are not the captured ones, the capture is dropped.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::totals::{Amounts, RowKey, Totals};
use super::{DeviceWork, SharedId};
use crate::model::channel;
use crate::model::event::{Call, Collective, Op, Time, seconds};
use crate::pipeline::directory::ShortId;

/// Past this many captured calls and kernels in all, every capture is forgotten.
const MAX_CAPTURED: usize = 1 << 18;
/// A destroyed graph is kept for this long, since its launches may still be waiting for their records.
const KEPT_AFTER_DESTRUCTION: Duration = Duration::from_secs(30);
const RATE_INTERVAL: Duration = Duration::from_millis(200);

pub struct CapturedBatch {
    pub calls: Vec<Collective>,
    kernels: Vec<ShortId>,
}

#[derive(Default)]
pub struct CapturedGraph {
    pub batches: Vec<CapturedBatch>,
    /// This is what one launch adds to each row of the totals. The times are those of the latest recorded launch.
    rows: BTreeMap<RowKey, Amounts>,
    /// This counts the launches, and is `None` once some may have been missed.
    launches: Option<u64>,
    destroyed: Option<Time>,
}

impl CapturedGraph {
    fn size(&self) -> usize {
        self.batches.iter().map(|batch| batch.calls.len() + batch.kernels.len()).sum()
    }

    pub fn kernels(&self) -> usize {
        self.batches.iter().map(|batch| batch.kernels.len()).sum()
    }

    /// Gives each batch its nodes of a recorded launch. Nodes of the same name are taken to run in the captured order.
    pub fn match_nodes(&self, nodes: &mut [(ShortId, &Op)]) -> Option<Vec<DeviceWork>> {
        let mut captured: Vec<(ShortId, usize)> = Vec::new();
        for (index, batch) in self.batches.iter().enumerate() {
            captured.extend(batch.kernels.iter().map(|&kernel| (kernel, index)));
        }
        captured.sort_unstable();
        nodes.sort_by_key(|&(kernel, op)| (kernel, op.start));
        if !captured.iter().map(|it| it.0).eq(nodes.iter().map(|it| it.0)) {
            return None;
        }
        let mut works = vec![DeviceWork::default(); self.batches.len()];
        for (&(_, index), &(_, op)) in captured.iter().zip(&*nodes) {
            works[index].add(op);
        }
        Some(works)
    }

    pub fn learn(&mut self, shares: impl IntoIterator<Item = (RowKey, Amounts)>) {
        self.rows.clear();
        for (row, amounts) in shares {
            self.rows.entry(row).or_default().add(amounts);
        }
    }

    pub fn add_unrecorded_launch(&self, totals: &mut Totals) {
        for (&row, &amounts) in &self.rows {
            totals.add(row, Amounts { nanos: 0, wait_nanos: 0, ..amounts });
        }
    }

    /// Divides an estimate among the rows, and into transfer and wait, as the latest recorded launch was divided.
    pub fn add_estimated_time(&self, nanos: u64, totals: &mut Totals) {
        let weight = |amounts: &Amounts| amounts.nanos.max(amounts.count) as f64;
        let factor = nanos as f64 / self.rows.values().map(weight).sum::<f64>();
        for (&row, amounts) in &self.rows {
            let (nanos, wait_nanos) = ((weight(amounts) * factor) as u64, (amounts.wait_nanos as f64 * factor) as u64);
            totals.add(row, Amounts { nanos, wait_nanos, ..Amounts::default() });
        }
    }
}

#[derive(Default)]
pub struct CapturedGraphs {
    /// These batches have been captured since the last instantiation.
    capturing: Vec<CapturedBatch>,
    unlaunched: HashMap<u64, CapturedGraph>,
    by_number: HashMap<u32, CapturedGraph>,
    /// This is no less than the sum of all their sizes.
    size: usize,
    /// Graphs have run this many collectives since this time.
    recent: (u64, Time),
    /// They ran this many a second in the interval before.
    rate: f64,
}

impl CapturedGraphs {
    pub(super) fn capture(&mut self, calls: Vec<Collective>, kernels: Vec<ShortId>) {
        if self.size >= MAX_CAPTURED {
            *self = Self::default();
        }
        self.size += calls.len() + kernels.len();
        self.capturing.push(CapturedBatch { calls, kernels });
    }

    pub fn instantiate(&mut self, executable: u64) {
        self.unlaunched.remove(&executable);
        if self.capturing.is_empty() {
            return;
        }
        let batches = std::mem::take(&mut self.capturing);
        let calls = batches.iter().flat_map(|batch| &batch.calls);
        let one =
            |call: &Collective| (RowKey::of(call, true), Amounts { count: 1, bytes: call.bytes, ..Amounts::default() });
        let mut graph = CapturedGraph { launches: Some(0), ..CapturedGraph::default() };
        graph.learn(calls.map(one));
        self.unlaunched.insert(executable, CapturedGraph { batches, ..graph });
    }

    pub fn number(&mut self, executable: u64, number: u32) {
        self.by_number.extend(self.unlaunched.remove(&executable).map(|graph| (number, graph)));
    }

    pub fn destroy(&mut self, number: u32, now: Time) {
        self.by_number.entry(number).and_modify(|graph| graph.destroyed = Some(now));
    }

    /// Launches may have gone unseen, so their numbers no longer match those of the other ranks.
    pub fn lose_count(&mut self) {
        for graph in self.unlaunched.values_mut().chain(self.by_number.values_mut()) {
            graph.launches = None;
        }
    }

    pub(super) fn advance(&mut self, released: Time) {
        let is_gone = |graph: &CapturedGraph| graph.destroyed.is_some_and(|it| it + KEPT_AFTER_DESTRUCTION < released);
        for (_, gone) in self.by_number.extract_if(|_, graph| is_gone(graph)) {
            self.size = self.size.saturating_sub(gone.size());
        }
    }

    pub(super) fn take(&mut self, number: u32) -> Option<CapturedGraph> {
        self.by_number.remove(&number)
    }

    pub(super) fn put_back(&mut self, number: u32, graph: CapturedGraph) {
        self.by_number.insert(number, graph);
    }

    /// Gives the launch's number, if that is known.
    pub(super) fn count_launch(&mut self, graph: &mut CapturedGraph, time: Time) -> Option<u64> {
        let (count, since) = self.recent;
        if since + RATE_INTERVAL <= time {
            self.rate = count as f64 / seconds(time.nanos_since(since).max(1));
            self.recent = (0, time);
        }
        self.recent.0 += graph.rows.values().map(|amounts| amounts.count).sum::<u64>();
        graph.launches = graph.launches.map(|launches| launches + 1);
        graph.launches
    }

    /// Gives a captured call as one launch runs it. The launches of each such call are a channel of their own.
    pub(super) fn launched(
        &self,
        captured: &Collective,
        launch: &Call,
        launch_number: Option<u64>,
    ) -> (Collective, Option<SharedId>) {
        let channel =
            channel::id_of(captured).zip(captured.sequence).map(|(id, sequence)| channel::derive(&[id, sequence]));
        let id = channel.zip(launch_number).map(|(channel, position)| SharedId { channel, position });
        // A burst must not get by on the rate of a quiet time before it.
        let rate = self.rate.max(self.recent.0 as f64 / RATE_INTERVAL.as_secs_f64());
        let draw = id.map_or(u32::MAX, |id| channel::draw(id.channel, id.position, rate));
        (Collective { time: launch.start, thread: launch.thread, draw, ..*captured }, id)
    }
}
