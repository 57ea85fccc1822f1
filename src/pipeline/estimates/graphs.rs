//! A graph launch that has no records says only which graph it ran. This module learns what one launch of each graph
//! runs from the launches that were recorded, or else from the driver's list of its nodes.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::tally::{Tally, is_long_run};
use super::{Part, What};
use crate::model::event::{Graph, Op, Recorded, Work};
use crate::pipeline::directory::Directory;
use crate::pipeline::item::count_of;
use crate::semconv;

/// The source forgets graphs at the same number.
const MAX_GRAPHS: usize = 1 << 16;

/// This has the nanoseconds that one such node took in the latest graph to be learnt. They stand in for nodes whose own
/// times were lost, since a graph may be destroyed before it is recorded again.
pub type NodeTimes = HashMap<What, f64>;

#[derive(Clone)]
struct Line {
    what: What,
    /// These follow the line's count, bytes and nanoseconds in one graph launch.
    tallies: [Tally; 3],
    /// These are the same three in the launch that is being learnt from.
    latest: [u64; 3],
}

#[derive(Default)]
pub struct Template {
    graph: Graph,
    lines: Vec<Line>,
    places: HashMap<What, usize>,
    /// This is CUPTI's id of the graph.
    pub id: u32,
    /// The lines are those of this very version.
    is_current: bool,
    /// Two recorded launches ran different work.
    has_varied: bool,
    /// This many launches came before any was recorded.
    unknown_launches: u64,
    /// A launch of some version was recorded, or its nodes were listed. If there are no lines even so, the graph
    /// holds nothing that has records.
    pub was_recorded: bool,
    /// This follows the time of whole launches, while the nodes are only listed and have had no times of their own. It
    /// is `None` for a graph that has nodes which wait, since its time need not be the GPU's.
    whole: Option<Tally>,
    /// This many of the graph's launches are still with the correlator. The template stays until they have left.
    waiting: u32,
    is_gone: bool,
}

#[derive(Default)]
pub struct Graphs {
    templates: HashMap<u32, Template>,
    node_times: NodeTimes,
    /// This counts the launches of graphs that were destroyed with their nodes unknown.
    uncounted: u64,
}

impl Graphs {
    /// Defines a version of a graph. Events run ahead of launches, so the version before is still in use here.
    pub fn define(&mut self, graph: Graph) {
        if self.templates.len() >= MAX_GRAPHS {
            self.forget_all();
        }
        self.templates.insert(graph.number, Template { graph, ..Template::default() });
    }

    /// Counts a graph's launches by the driver's list of its nodes. Until one launch is recorded or timed whole, each
    /// kernel is charged the time that it took in other graphs.
    pub fn list(&mut self, number: u32, nodes: &[(Work, u32)], directory: &mut Directory) {
        let Some(template) = self.templates.get_mut(&number).filter(|template| template.lines.is_empty()) else {
            return;
        };
        let mut sums: BTreeMap<What, [f64; 2]> = BTreeMap::new();
        for &(work, count) in nodes {
            if let Some((what, bytes)) = What::of(work, directory) {
                let [counts, sizes] = sums.entry(what).or_default();
                *counts += f64::from(count);
                *sizes += f64::from(count) * bytes as f64;
            }
        }
        for (what, [count, bytes]) in sums {
            let nanos = self.node_times.get(&what).map(|each| each * count);
            let tallies = [Some(count), Some(bytes), nanos].map(|mean| Tally::after(template.unknown_launches, mean));
            template.places.insert(what, template.lines.len());
            template.lines.push(Line { what, tallies, latest: [0; 3] });
        }
        (template.is_current, template.was_recorded) = (true, true);
        template.whole = nodes.iter().all(|(work, _)| *work != Work::Graph).then(Tally::default);
    }

    pub fn expect_launch(&mut self, number: u32) {
        self.templates.entry(number).and_modify(|template| template.waiting = template.waiting.saturating_add(1));
    }

    pub fn forget(&mut self, mut number: u32) {
        while let Some(template) = self.templates.get_mut(&number) {
            template.is_gone = true;
            if template.waiting > 0 {
                return;
            }
            self.uncounted += template.uncounted();
            number = self.templates.remove(&number).map_or(0, |gone| gone.graph.replaces);
        }
    }

    pub fn forget_all(&mut self) {
        self.uncounted += self.templates.drain().map(|(_, template)| template.uncounted()).sum::<u64>();
    }

    pub fn take_uncounted(&mut self) -> u64 {
        std::mem::take(&mut self.uncounted)
    }

    /// Gives `assess` the template, if the graph is known.
    pub fn with_template<T>(
        &mut self,
        number: u32,
        assess: impl FnOnce(&mut Template, &mut NodeTimes) -> T,
    ) -> Option<T> {
        let replaces = std::mem::take(&mut self.templates.get_mut(&number)?.graph.replaces);
        if replaces != 0 {
            self.inherit(number, replaces);
        }
        let template = self.templates.get_mut(&number)?;
        let assessment = assess(template, &mut self.node_times);
        template.waiting = template.waiting.saturating_sub(1);
        if template.is_gone {
            self.forget(number);
        }
        Some(assessment)
    }

    /// Moves what was learnt of the version before to the version that replaces it.
    fn inherit(&mut self, number: u32, replaces: u32) {
        let Some(before) = self.templates.get_mut(&replaces) else { return };
        let (lines, places) = match before.waiting {
            0 => (std::mem::take(&mut before.lines), std::mem::take(&mut before.places)),
            _ => (before.lines.clone(), before.places.clone()),
        };
        let Template { id, has_varied, was_recorded, whole, .. } = *before;
        let unknown_launches = std::mem::take(&mut before.unknown_launches);
        self.forget(replaces);
        if let Some(template) = self.templates.get_mut(&number) {
            *template = Template {
                lines,
                places,
                id,
                has_varied,
                was_recorded,
                whole,
                unknown_launches,
                ..std::mem::take(template)
            };
        }
    }
}

impl Template {
    fn uncounted(&self) -> u64 {
        if self.was_recorded { 0 } else { self.unknown_launches }
    }

    pub fn is_dynamic(&self) -> bool {
        self.graph.is_dynamic
    }

    pub fn is_current(&self) -> bool {
        self.is_current
    }

    /// Whether the means have, or will be made to have, whatever a launch takes beyond them.
    pub fn is_erratic(&self) -> bool {
        if let Some(whole) = self.whole.filter(|whole| whole.mean().is_some()) {
            return whole.is_erratic();
        }
        self.lines.iter().any(|line| line.tallies[2].is_erratic() || line.tallies[2].mean().is_none())
            || self.lines.is_empty()
    }

    pub fn is_exact(&self) -> bool {
        self.is_current && !self.has_varied && !self.graph.is_dynamic
    }

    /// Learns from a recorded launch, and adds the corrections of earlier estimates to `parts`.
    pub fn measured(
        &mut self,
        ops: &[Op],
        recorded: Recorded,
        node_times: &mut NodeTimes,
        directory: &mut Directory,
        parts: &mut Vec<Part>,
    ) {
        let is_first = self.lines.is_empty();
        for (op, (what, bytes)) in ops.iter().filter_map(|op| Some((op, What::of(op.work, directory)?))) {
            let place = *self.places.entry(what).or_insert_with(|| {
                let tally =
                    if is_first { Tally::after(self.unknown_launches, None) } else { Tally::guessing(Some(0.0)) };
                self.lines.push(Line { what, tallies: [tally; 3], latest: [0; 3] });
                self.lines.len() - 1
            });
            for (sum, amount) in self.lines[place].latest.iter_mut().zip([count_of(op.work), bytes, op.nanos()]) {
                *sum = sum.saturating_add(amount);
            }
            self.id = op.site.graph;
        }
        let is_timed = ops.iter().all(Op::is_timed);
        self.whole.take_if(|_| is_timed);
        for Line { what, tallies: [counts, sizes, times], latest } in &mut self.lines {
            let [count, bytes, nanos] = std::mem::take(latest);
            if self.is_current {
                self.has_varied |= counts.mean() != Some(count as f64);
            } else if !is_first {
                // What the version before ran says nothing of this one's counts, nor of the time if they differ.
                if counts.mean() != Some(count as f64) {
                    *times = Tally::default();
                }
                (*counts, *sizes) = Default::default();
            }
            if is_timed && (!self.is_current || times.is_guess()) && count > 0 {
                node_times.insert(*what, nanos as f64 / count as f64);
            }
            let nanos = match times.mean() {
                _ if is_timed => times.measured_time(nanos, recorded),
                None => node_times.get(what).map_or(0, |each| times.assume(each * count as f64)),
                Some(_) => 0,
            };
            let has_run = count > 0;
            let count = counts.measured(count, recorded);
            // In a burst, CUPTI may not tell the size of a copy in a graph that is older than the burst.
            let is_unsized = has_run && bytes == 0 && sizes.mean().is_some_and(|mean| mean > 0.0);
            let bytes = if is_unsized { sizes.unmeasured() } else { sizes.measured(bytes, recorded) };
            Part { what: *what, count, bytes, nanos, likely_nanos: 0 }.add_to(parts);
        }
        self.is_current = true;
    }

    /// Gives the time to charge for a launch of a graph whose nodes have never been timed. `own` is that launch's time,
    /// if CUDA events have measured it.
    fn whole_nanos(&mut self, own: Option<u64>) -> Option<f64> {
        let whole = self.whole.as_mut().filter(|_| !self.lines.is_empty())?;
        let Some(own) = own else { return whole.mean() };
        let usual = whole.mean().unwrap_or(own as f64);
        // The first launches may have waited for other ranks, and must not stand for the rest.
        if is_long_run(usual as u64, own) && !whole.is_erratic() {
            *whole = Tally::default();
        }
        whole.measured_time(own, Recorded::Always);
        // The launch's stream adds the excess of a rare long run.
        Some(if is_long_run(own, usual as u64) && !whole.is_erratic() { usual } else { own as f64 })
    }

    pub fn unmeasured(&mut self, timed_whole: Option<u64>, directory: &mut Directory, parts: &mut Vec<Part>) {
        if let Some(nanos) = self.whole_nanos(timed_whole) {
            return self.divide(nanos, directory, parts);
        }
        self.unknown_launches += u64::from(self.lines.is_empty());
        for Line { what, tallies, .. } in &mut self.lines {
            let [count, bytes, nanos] = tallies.each_mut().map(Tally::unmeasured);
            let likely_nanos = tallies[2].mean().unwrap_or(0.0) as u64;
            Part { what: *what, count, bytes, nanos, likely_nanos }.add_to(parts);
        }
    }

    /// Gives each node at most what it took in other graphs. Nothing says whose the rest is, so that gets no kernel's name.
    /// The sum rests on a measurement, so no later record corrects it.
    fn divide(&mut self, whole: f64, directory: &mut Directory, parts: &mut Vec<Part>) {
        let guessed: f64 = self.lines.iter().filter_map(|line| line.tallies[2].mean()).sum();
        let scale = (whole / guessed.max(1.0)).min(1.0);
        for Line { what, tallies: [counts, sizes, times], .. } in &mut self.lines {
            let nanos = (times.mean().unwrap_or(0.0) * scale) as u64;
            let (count, bytes) = (counts.unmeasured(), sizes.unmeasured());
            Part { what: *what, count, bytes, nanos, likely_nanos: nanos }.add_to(parts);
        }
        let (what, nanos) = (What::Kernel(directory.short_id(semconv::UNTIMED_KERNELS)), (whole - guessed) as u64);
        Part { what, count: 0, bytes: 0, nanos, likely_nanos: nanos }.add_to(parts);
    }
}
