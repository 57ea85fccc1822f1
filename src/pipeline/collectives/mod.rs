//! An NCCL kernel says little by itself: not what it moved, nor whether it worked or waited for another rank. This module
//! joins the program's calls of NCCL to the kernels that ran them.
//!
//! Calls that NCCL launches together are a batch. `graphs` keeps the batches that were captured, `floors` tells a batch's
//! wait from its transfer, `overlap` says how much of it other kernels hid, and `totals` adds all that up.

mod floors;
mod graphs;
mod overlap;
mod totals;

use foldhash::HashMap;
use smallvec::SmallVec;

use self::floors::Floors;
use self::graphs::CapturedGraphs;
use self::overlap::Overlap;
pub use self::totals::Totals;
use self::totals::{Amounts, RowKey};
use super::directory::{Directory, ShortId};
use super::estimates::{Basis, Estimate, What};
use super::item::{Launch, Scope, widened};
use crate::model::channel;
use crate::model::event::{
    Call, CallKind, Collective, CorrelationId, Op, Operation, Recorded, Site, ThreadId, Time, Timing, Work,
};
use crate::model::summary::findings::is_communication;

/// Past this many unfinished batches all are forgotten, and their kernels are counted by name.
const MAX_BATCHES: usize = 1 << 17;
/// Further calls in a group are counted, and get no time and no span.
const MAX_CALLS_IN_A_BATCH: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BatchId(u64);

#[derive(Default)]
struct Batch {
    calls: SmallVec<[Collective; 1]>,
    /// This is set when the calls return.
    returned: Option<(Time, Scope)>,
    /// This many of the batch's items are still to leave the correlator: its launches, and its own.
    unreleased: u32,
    /// If the batch was made under a capture, these are the kernels that it added to the graph.
    captured: Vec<ShortId>,
    work: DeviceWork,
}

/// What is known of the kernels that ran a batch.
#[derive(Clone, Copy, Default)]
pub struct DeviceWork {
    /// This has the first launch's id and start.
    pub launch: Option<(CorrelationId, Time)>,
    pub measured: Option<Measured>,
    is_in_graph: bool,
    /// This is the kernels' time for running totals, which may be an estimate.
    nanos: u64,
}

#[derive(Clone, Copy)]
pub struct Measured {
    pub times: (Time, Time),
    pub timing: Timing,
    pub site: Site,
    nanos: u64,
}

impl DeviceWork {
    fn add(&mut self, op: &Op) {
        if op.is_timed() {
            let times = widened(self.measured.map(|it| it.times), op.start, op.end);
            let nanos = self.measured.map_or(0, |it| it.nanos).saturating_add(op.nanos());
            self.measured = Some(Measured { times, timing: op.timing, site: op.site, nanos });
            self.nanos = self.nanos.saturating_add(op.nanos());
        }
    }
}

/// Identifies one collective in the same way on all of its ranks.
#[derive(Clone, Copy)]
pub struct SharedId {
    pub channel: u64,
    pub position: u64,
}

/// One collective that has run, with all that its spans say.
pub struct Finished {
    pub call: Collective,
    pub shared_id: Option<SharedId>,
    pub scope: Scope,
    pub work: DeviceWork,
    /// These are its times on the device, or on the host if it was not measured.
    pub times: (Time, Time),
    pub wait_nanos: Option<u64>,
    /// Its batch had this many calls, which all have the batch's times and wait.
    pub group_size: usize,
}

#[derive(Default)]
pub struct Collectives {
    /// Until the program shows that it uses NCCL, launches are not looked at.
    is_in_use: bool,
    batches: HashMap<BatchId, Batch>,
    opened: u64,
    calling: HashMap<ThreadId, BatchId>,
    /// The latest batch that returned with nothing launched. A communicator that does not block launches from a thread
    /// of its own.
    unlaunched: Option<BatchId>,
    by_launch: HashMap<CorrelationId, BatchId>,
    pub graphs: CapturedGraphs,
    /// This has the size of the largest communicator so far, and the process's rank in it.
    widest: Option<(u32, u32)>,
    floors: Floors,
    overlap: Overlap,
    pub totals: Totals,
    /// The caller takes these after each item.
    pub finished: Vec<Finished>,
}

impl Collectives {
    pub fn note_name(&mut self, text: &str) {
        self.is_in_use |= text.contains("nccl");
    }

    pub fn add_call(&mut self, call: Collective) {
        self.is_in_use = true;
        if let (Some(rank), Some(ranks)) = (call.rank, call.ranks)
            && ranks > self.widest.map_or(1, |(ranks, _)| ranks)
        {
            self.widest = Some((ranks, rank));
        }
        if self.batches.len().max(self.by_launch.len()) >= MAX_BATCHES {
            (self.batches, self.calling, self.by_launch) = Default::default();
        }
        let id = *self.calling.entry(call.thread).or_insert_with(|| {
            self.opened += 1;
            BatchId(self.opened)
        });
        let batch = self.batches.entry(id).or_insert_with(|| Batch { unreleased: 1, ..Batch::default() });
        if batch.calls.len() < MAX_CALLS_IN_A_BATCH {
            batch.calls.push(call);
        } else {
            self.totals.add(RowKey::of(&call, false), Amounts { count: 1, bytes: call.bytes, ..Amounts::default() });
        }
    }

    /// Ends the thread's batch. If this gives an id, the caller passes it to `release` in its turn among the launches.
    pub fn end_calls(&mut self, thread: ThreadId, time: Time, scope: Scope) -> Option<BatchId> {
        let id = self.calling.remove(&thread)?;
        let batch = self.batches.get_mut(&id)?;
        batch.returned = Some((time, scope));
        self.unlaunched = batch.work.launch.is_none().then_some(id);
        (!self.keep_if_captured(id)).then_some(id)
    }

    /// Is shown each call as it comes. Gives true for a launch that runs a batch, which must not be folded into others.
    #[inline]
    pub fn expect(&mut self, call: &Call, directory: &mut Directory) -> bool {
        (!self.calling.is_empty() || self.unlaunched.is_some()) && self.claim(call, directory).is_some()
    }

    fn claim(&mut self, call: &Call, directory: &mut Directory) -> Option<()> {
        if call.kind != CallKind::Kernel || call.error.is_some() {
            return None;
        }
        let kernel = directory.kernel(call.launched.kernel());
        if !is_communication(directory.short(kernel)) {
            return None;
        }
        let id = self.calling.get(&call.thread).copied().or_else(|| self.unlaunched.take())?;
        let batch = self.batches.get_mut(&id)?;
        batch.work.launch.get_or_insert((call.correlation, call.start));
        if !call.captured {
            batch.unreleased = batch.unreleased.saturating_add(1);
            self.by_launch.insert(call.correlation, id);
        } else if batch.captured.len() < MAX_CALLS_IN_A_BATCH {
            batch.captured.push(kernel);
            self.keep_if_captured(id);
        }
        Some(())
    }

    /// A captured batch runs only when its graph does.
    fn keep_if_captured(&mut self, id: BatchId) -> bool {
        let is_captured = self.batches.get(&id).is_some_and(|it| it.returned.is_some() && !it.captured.is_empty());
        if is_captured && let Some(batch) = self.batches.remove(&id) {
            self.graphs.capture(batch.calls.into_vec(), batch.captured);
        }
        is_captured
    }

    /// Is shown each launch as it leaves the correlator.
    #[inline]
    pub fn observe(&mut self, launch: &Launch, estimate: &Estimate, directory: &mut Directory) {
        if self.is_in_use {
            self.observe_in_use(launch, estimate, directory);
        }
    }

    #[inline(never)]
    fn observe_in_use(&mut self, launch: &Launch, estimate: &Estimate, directory: &mut Directory) {
        let mut kernels = SmallVec::<[(ShortId, &Op); 1]>::new();
        for op in &launch.ops {
            let Work::Kernel { name, .. } = op.work else { continue };
            let kernel = directory.kernel(name);
            if is_communication(directory.short(kernel)) {
                kernels.push((kernel, op));
            } else if op.is_timed() {
                self.overlap.add_compute(op);
            }
        }
        self.overlap.add_launch(launch);
        let estimated = estimate.parts.iter().filter_map(|part| match part.what {
            What::Kernel(kernel) if is_communication(directory.short(kernel)) => Some((kernel, part)),
            _ => None,
        });
        let estimated_nanos = estimated.clone().fold(0, |sum: u64, (_, part)| sum.saturating_add(part.nanos));
        let id = launch.call.as_ref().and_then(|call| self.by_launch.remove(&call.correlation));
        if let Some((id, batch)) = id.and_then(|id| Some((id, self.batches.get_mut(&id)?))) {
            for (_, op) in kernels {
                batch.work.add(op);
            }
            batch.work.nanos = batch.work.nanos.saturating_add(estimated_nanos);
            return self.release(id);
        }
        let counted = (estimate.basis == Basis::Counted).then(|| estimated.clone().map(|(_, part)| part.count).sum());
        if self.run_graph(launch, &mut kernels, counted, estimated_nanos) {
            return;
        }
        for (kernel, op) in kernels {
            let row = RowKey::of_kernel(directory.short(kernel));
            self.totals.add(row, Amounts { count: 1, nanos: op.nanos(), ..Amounts::default() });
            if let Some(call) = launch.call.as_ref().filter(|_| op.timing == Timing::Cupti) {
                self.overlap.ask_later(row, op.site.device, call.start, (op.start, op.end), op.nanos());
            }
        }
        for (kernel, part) in estimated {
            let amounts = Amounts { count: part.count, nanos: part.nanos, ..Amounts::default() };
            self.totals.add(RowKey::of_kernel(directory.short(kernel)), amounts);
        }
    }

    /// Counts the collectives of a graph launch. Gives false if it is no such launch, or they are not known.
    /// `counted` is the number of NCCL's kernels in a launch with no records, if that is exact.
    fn run_graph(
        &mut self,
        launch: &Launch,
        kernels: &mut [(ShortId, &Op)],
        counted: Option<u64>,
        estimated_nanos: u64,
    ) -> bool {
        let Some(call) = launch.call.as_ref().filter(|call| call.ran_work()) else { return false };
        let Some(number) = call.launched.graph() else { return false };
        let Some(mut graph) = self.graphs.take(number) else { return false };
        let launch_number = self.graphs.count_launch(&mut graph, call.start);
        if launch.unrecorded().is_some() {
            if counted.is_some_and(|kernels| kernels != graph.kernels() as u64) {
                return false;
            }
            graph.add_unrecorded_launch(&mut self.totals);
        } else {
            let Some(works) = graph.match_nodes(kernels) else { return false };
            // Ranks record different launches once they must choose, and a link would then lead to nothing measured.
            let launch_number = launch_number.filter(|_| call.recorded == Recorded::Always);
            let mut shares = Vec::new();
            for (batch, work) in graph.batches.iter().zip(works) {
                let work = DeviceWork { launch: Some((call.correlation, call.start)), is_in_graph: true, ..work };
                let calls = batch.calls.iter().map(|captured| self.graphs.launched(captured, call, launch_number));
                let calls: SmallVec<[_; 1]> = calls.collect();
                shares.extend(self.finish(&calls, work, call.end, &launch.scope));
            }
            graph.learn(shares);
        }
        graph.add_estimated_time(estimated_nanos, &mut self.totals);
        self.graphs.put_back(number, graph);
        true
    }

    /// One of the batch's items has left the correlator.
    pub fn release(&mut self, id: BatchId) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        batch.unreleased = batch.unreleased.saturating_sub(1);
        if batch.unreleased == 0
            && let Some(Batch { calls, returned: Some((returned, scope)), work, .. }) = self.batches.remove(&id)
        {
            self.unlaunched.take_if(|unlaunched| *unlaunched == id);
            let shared_id =
                |call: &Collective| Some(SharedId { channel: channel::id_of(call)?, position: call.sequence? });
            let calls: SmallVec<[_; 1]> = calls.into_iter().map(|call| (call, shared_id(&call))).collect();
            self.finish(&calls, work, returned, &scope);
        }
    }

    /// Divides a batch's time among its calls by their sizes. Returns what each was given.
    fn finish(
        &mut self,
        calls: &[(Collective, Option<SharedId>)],
        work: DeviceWork,
        returned: Time,
        scope: &Scope,
    ) -> SmallVec<[(RowKey, Amounts); 1]> {
        let (kind, bytes) = floors::classify(calls.iter().map(|(call, _)| call));
        let wait_nanos = work.measured.map(|measured| self.floors.measure_wait(kind, bytes, measured.nanos));
        let total_wait = wait_nanos.or_else(|| Some(work.nanos.saturating_sub(self.floors.transfer(kind, bytes)?)));
        let mut shares = SmallVec::new();
        for &(call, shared_id) in calls {
            let share = if bytes == 0 { 1.0 / calls.len() as f64 } else { call.bytes as f64 / bytes as f64 };
            let share_of = |nanos: u64| (nanos as f64 * share) as u64;
            let (row, nanos, wait) =
                (RowKey::of(&call, work.is_in_graph), share_of(work.nanos), share_of(total_wait.unwrap_or(0)));
            let amounts = Amounts { count: 1, bytes: call.bytes, nanos, wait_nanos: wait };
            self.totals.add(row, amounts);
            shares.push((row, amounts));
            if let (Some(measured), Some((_, launched))) = (work.measured, work.launch) {
                let nanos = share_of(measured.nanos);
                if let Some(id) = shared_id.filter(|_| !call.operation.is_point_to_point()) {
                    self.totals.offer_sample(row, id, nanos, wait);
                }
                if measured.timing == Timing::Cupti {
                    self.overlap.ask_later(row, measured.site.device, launched, measured.times, nanos);
                }
            }
            let times = work.measured.map_or((call.time, returned), |measured| measured.times);
            let wait_nanos = wait_nanos.map(|wait| wait.min(times.1.nanos_since(times.0)));
            let (scope, group_size) = (scope.clone(), calls.len());
            self.finished.push(Finished { call, shared_id, scope, work, times, wait_nanos, group_size });
        }
        shares
    }

    /// A stream has shown that NCCL's kernels with no records ran this much longer than their means, which is a wait.
    pub fn add_long_run(&mut self, kernel: &str, nanos: u64) {
        if is_communication(kernel) {
            self.totals.add(RowKey::of_kernel(kernel), Amounts { nanos, wait_nanos: nanos, ..Amounts::default() });
        }
    }

    /// Gives the part of a collective's time in which no other kernel of ours ran, if all that could have was recorded.
    pub fn exposed_nanos(&self, collective: &Finished) -> Option<u64> {
        let measured = collective.work.measured.filter(|measured| measured.timing == Timing::Cupti)?;
        self.overlap.exposed_nanos(measured.site.device, collective.work.launch?.1, measured.times)
    }

    /// Gives the process's rank by NCCL's count, for a job whose launcher does not say it.
    pub fn rank(&self) -> Option<i64> {
        self.widest.map(|(_, rank)| rank.into())
    }

    /// Every launch that was made before `released` has been observed.
    pub fn advance(&mut self, released: Time) {
        self.overlap.answer(released, &mut self.totals);
        self.graphs.advance(released);
    }
}

impl RowKey {
    fn of(call: &Collective, is_in_graph: bool) -> Self {
        Self { operation: call.operation, communicator: call.communicator, is_in_graph }
    }

    /// For a kernel whose call we did not see, the name is all there is, as in `ncclDevKernel_AllReduce_Sum_f32_RING_LL`.
    fn of_kernel(name: &str) -> Self {
        let operation = name.split(['_', '<']).find_map(|word| match word {
            "AllReduce" => Some(Operation::AllReduce),
            "AllGather" => Some(Operation::AllGather),
            "ReduceScatter" => Some(Operation::ReduceScatter),
            "Broadcast" => Some(Operation::Broadcast),
            "Reduce" => Some(Operation::Reduce),
            "SendRecv" => Some(Operation::SendReceive),
            _ => None,
        });
        Self { operation: operation.unwrap_or_default(), communicator: None, is_in_graph: false }
    }
}
