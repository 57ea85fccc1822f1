//! The program's executable graphs: a number for each version, its size, and whether its nodes have been recorded.
//!
//! The launches of a graph can be counted only once its nodes are known. They are learnt from the activity records of one
//! launch. Where CUPTI may be detached, the driver's list of them is kept until then, in case there are no records to be had.

use std::sync::Mutex;

use foldhash::HashMap;

use super::queue::EventQueue;
use super::record_state::{RecordState, Records};
use super::{collectives, graph_nodes};
use crate::cuda::graphs::GraphShape;
use crate::cuda::{Cuda, Handle};
use crate::host::sync::lock;
use crate::model::event::{CorrelationId, Event, Graph, Time, Work};
use crate::overhead::Need;

const MAX_GRAPHS: usize = 1 << 16;
/// A graph that we could not look into is taken to have this shape.
const ASSUMED_SHAPE: GraphShape = GraphShape { nodes: 100, has_conditional_node: false };

struct Entry {
    graph: Graph,
    /// The graph has not been launched since it was instantiated or changed.
    is_new: bool,
    /// The program has updated the graph since its instantiation, so `listed` may be out of date.
    was_changed: bool,
    /// The graph may hold a kernel that has never run, which PC sampling must be on for.
    may_hold_new_kernel: bool,
    need: Need,
    /// What one launch runs, according to the driver. It is kept until the pipeline knows the nodes.
    listed: Option<Vec<(Work, u32)>>,
    /// The graph's last launch and the time of that call, if it may have activity records.
    recorded: Option<(CorrelationId, Time)>,
    /// If a launch of the graph is under way, this is the state of the records at its entry.
    launching: Option<RecordState>,
}

impl Entry {
    fn new(shape: GraphShape) -> Self {
        Self {
            graph: Graph { number: 0, replaces: 0, nodes: shape.nodes, is_dynamic: shape.has_conditional_node },
            is_new: true,
            was_changed: false,
            may_hold_new_kernel: false,
            need: Need::Always,
            listed: None,
            recorded: None,
            launching: None,
        }
    }
}

/// How a graph launch went.
pub struct GraphLaunch {
    /// The number of the version that was launched. This is `None` during a pause.
    pub number: Option<u32>,
    pub correlation: CorrelationId,
    pub end: Time,
    pub records: Records,
    /// The launch was recorded for its times, and not only to protect an earlier launch's.
    pub is_chosen: bool,
}

#[derive(Default)]
struct Table {
    entries: HashMap<Handle, Entry>,
    last_number: u32,
    /// Calls that ended before this time have had their records delivered.
    settled: Time,
    /// Once one graph may be launched from the device, any other may be the one that launches it.
    has_device_launches: bool,
    /// CUPTI has been detached, so a graph's nodes are taken from the driver's list.
    counts_by_lists: bool,
}

pub struct Graphs {
    /// Whether a launch with no records overwrites the end times of the graph's last recorded launch.
    overwrites: bool,
    /// Whether to ask the driver for each graph's nodes, so that its launches can be counted while CUPTI is detached.
    lists_nodes: bool,
    table: Mutex<Table>,
}

impl Graphs {
    pub fn new(overwrites: bool, lists_nodes: bool) -> Self {
        Self { overwrites, lists_nodes, table: Mutex::default() }
    }

    /// Must be called after a flush. A launch whose call has not returned may already have spoilt what that delivered.
    pub fn settle(&self, settled: Time, records: RecordState) {
        let table = &mut *lock(&self.table);
        for entry in table.entries.values_mut() {
            if entry.launching.take_if(|at_entry| at_entry.until(records) != Records::On).is_some() {
                self.give_up_times(entry, table.settled);
            }
        }
        table.settled = settled;
    }

    /// # Safety
    /// `executable` must have just been instantiated from `graph`, on this thread.
    pub unsafe fn instantiated(
        &self,
        cuda: Option<&Cuda>,
        executable: Handle,
        graph: Handle,
        may_hold_new_kernel: bool,
    ) {
        // SAFETY: both handles are alive.
        let nodes = cuda.and_then(|cuda| unsafe { cuda.graph_nodes(graph) });
        let shape = nodes.as_deref().map_or(ASSUMED_SHAPE, GraphShape::of);
        let listed = match (cuda, nodes) {
            // SAFETY: as above.
            (Some(cuda), Some(nodes)) if self.lists_nodes => unsafe { graph_nodes::list(cuda, &nodes) },
            _ => None,
        };
        // SAFETY: as above.
        let may_launch_from_device = cuda.is_some_and(|cuda| unsafe { cuda.may_launch_from_device(executable) });
        self.destroyed(executable);
        collectives::graph_instantiated(executable);
        let mut table = lock(&self.table);
        table.has_device_launches |= may_launch_from_device;
        table.entries.insert(executable, Entry { may_hold_new_kernel, listed, ..Entry::new(shape) });
    }

    pub fn changed(&self, executable: Handle) {
        if let Some(entry) = lock(&self.table).entries.get_mut(&executable) {
            (entry.is_new, entry.was_changed) = (true, true);
            // With any other need, the next launch is recorded anyway.
            if entry.need == Need::None {
                entry.need = Need::IfAffordable;
            }
        }
    }

    pub fn destroyed(&self, executable: Handle) {
        let mut table = lock(&self.table);
        if let Some(entry) = table.entries.remove(&executable).filter(|entry| entry.graph.number != 0) {
            EventQueue::get().post(Event::GraphDestroyed { number: entry.graph.number });
        } else if table.entries.len() >= MAX_GRAPHS {
            table.entries.clear();
        }
    }

    /// Has every graph learnt again, after a time in which we were not told of changes to them.
    pub fn forget_all(&self) {
        lock(&self.table).entries.clear();
    }

    /// Gives true at most once for each graph, for the launch that is about to be made.
    pub fn take_may_hold_new_kernel(&self, executable: Handle) -> bool {
        let mut table = lock(&self.table);
        table.entries.get_mut(&executable).is_some_and(|entry| std::mem::take(&mut entry.may_hold_new_kernel))
    }

    /// Has the graphs that were never recorded counted from the driver's lists from now on. That holds during a burst too,
    /// since CUPTI then records an older graph's copies as kernels with no size (`Quirk::OlderGraphsCopyWithKernels`).
    pub fn count_by_lists(&self) {
        lock(&self.table).counts_by_lists = true;
    }

    /// Whether nothing but activity records can tell what the graph runs.
    pub fn needs_records(&self, executable: Handle) -> bool {
        let entries = &lock(&self.table).entries;
        entries.get(&executable).is_none_or(|entry| entry.need == Need::Always && entry.listed.is_none())
    }

    /// Whether the device decides some of the graph's work.
    pub fn is_dynamic(&self, executable: Handle) -> bool {
        let table = lock(&self.table);
        table.has_device_launches || table.entries.get(&executable).is_some_and(|entry| entry.graph.is_dynamic)
    }

    /// Gives the version that is about to be launched and how much it needs records. The pipeline is told of a new one.
    pub fn version(&self, executable: Handle) -> (Graph, Need) {
        let Table { entries, last_number, has_device_launches, counts_by_lists, .. } = &mut *lock(&self.table);
        let Entry { graph, is_new, was_changed, need, listed, .. } =
            entries.entry(executable).or_insert_with(|| Entry::new(ASSUMED_SHAPE));
        let is_dynamic = graph.is_dynamic || *has_device_launches;
        if std::mem::take(is_new) || is_dynamic != graph.is_dynamic {
            *last_number = last_number.wrapping_add(1).max(1);
            *graph = Graph { number: *last_number, replaces: graph.number, nodes: graph.nodes, is_dynamic };
            EventQueue::get().post(Event::Graph(*graph));
            if graph.replaces == 0 {
                collectives::graph_numbered(executable, graph.number);
            }
        }
        if let Some(nodes) = listed.take_if(|_| *counts_by_lists) {
            EventQueue::get().post(Event::GraphNodes { number: graph.number, nodes });
            // The nodes were listed at instantiation. An updated graph therefore gets a new version number after
            // this, which has the pipeline mark its counts as estimates.
            (*need, *is_new) = (Need::IfAffordable, *was_changed);
        }
        (*graph, *need)
    }

    pub fn launch_began(&self, executable: Handle, records: RecordState) {
        lock(&self.table).entries.entry(executable).and_modify(|entry| entry.launching = Some(records));
    }

    /// The launch failed or was captured.
    pub fn launch_ran_nothing(&self, executable: Handle) {
        lock(&self.table).entries.entry(executable).and_modify(|entry| entry.launching = None);
    }

    pub fn launched(&self, executable: Handle, launch: GraphLaunch) {
        let table = &mut *lock(&self.table);
        let Some(entry) = table.entries.get_mut(&executable) else { return };
        if launch.records != Records::On {
            self.give_up_times(entry, table.settled);
        }
        entry.launching = None;
        entry.recorded = (launch.records != Records::Off).then_some((launch.correlation, launch.end));
        let is_learnt = launch.records == Records::On && launch.number == Some(entry.graph.number) && !entry.is_new;
        if is_learnt {
            entry.listed = None;
        }
        if is_learnt || matches!(entry.need, Need::None | Need::ToProtect) {
            entry.need = if is_learnt && launch.is_chosen && self.overwrites { Need::ToProtect } else { Need::None };
        }
    }

    fn give_up_times(&self, entry: &mut Entry, settled: Time) {
        if let Some((correlation, end)) = entry.recorded.take()
            && self.overwrites
            && end >= settled
        {
            EventQueue::get().post(Event::Overwritten { correlation });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_during_an_unrecorded_launch_gives_up_the_times_of_the_one_before() {
        for (has_begun, has_failed) in [(false, false), (true, false), (true, true)] {
            let (graphs, correlation, off) = (Graphs::new(true, false), CorrelationId(7), RecordState::default());
            let number = Some(graphs.version(1).0.number);
            graphs
                .launched(1, GraphLaunch { number, correlation, end: Time(10), records: Records::On, is_chosen: true });
            if has_begun {
                graphs.launch_began(1, off);
            }
            if has_failed {
                graphs.launch_ran_nothing(1);
            }
            graphs.settle(Time(20), off);
            let mut events = Vec::new();
            EventQueue::get().collect(&mut events);
            assert_eq!(events.contains(&Event::Overwritten { correlation }), has_begun && !has_failed);
        }
    }
}
