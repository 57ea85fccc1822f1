//! Finds `memory_growth`: tensors take more memory after each training step than after the one before.
//!
//! Unlike the other findings it costs no time, and it is withdrawn if the growth stops, since that was a cache filling.
//! So it has no tally. The summary has it while it lasts, and a span and the counter get it once it has lasted a while.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::trend::{Reading, Rise, Trend};
use crate::model::event::{AllocatorUsage, DeviceId, SourceLine, ThreadId, Time};
use crate::model::summary::findings::{Finding, Instance, Kind};
use crate::pipeline::directory::Directory;
use crate::pipeline::lines::spell_out;
use crate::pipeline::training::Label;

/// A list of each step's loss grows too, and harms nobody. Growth must be this fast, or have added this much.
const MIN_BYTES_A_STEP: u64 = 16 << 10;
const MIN_BYTES_IN_ALL: u64 = 256 << 20;
/// Growth is certain once it has been a finding for this many readings.
const READINGS_UNTIL_CERTAIN: u64 = 24;
/// A search slows a few steps, so a process has only this many, this many readings apart.
const MAX_SEARCHES: u32 = 3;
const READINGS_BETWEEN_SEARCHES: u64 = 100;
const MAX_SERIES: usize = 64;

/// Follows the steps of one name on one device. An evaluation between them holds other memory, and has its own series.
#[derive(Default)]
struct Series {
    trend: Trend,
    /// It has been a finding for this many readings in a row.
    readings_as_finding: u64,
    /// This is its latest step.
    latest: Instance,
}

#[derive(Default)]
pub struct Growth {
    series: BTreeMap<(Rc<str>, DeviceId), Series>,
    /// These are the lines that allocate and keep the memory, from the latest search that found either.
    lines: (Option<SourceLine>, Option<SourceLine>),
    searches: u32,
    readings_until_search: u64,
    /// The source takes this, and passes it on to the framework.
    pub wants_search: bool,
    /// This says that growth has been certain at some time.
    was_certain: bool,
    /// A span has carried the finding.
    is_said: Cell<bool>,
}

impl Growth {
    /// Takes the reading of a step that ran from `start` to `end`.
    pub fn add(&mut self, label: &Label, (thread, start, end): (ThreadId, Time, Time), usage: AllocatorUsage) {
        let key = (Rc::clone(&label.name), usage.device);
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&key) {
            return;
        }
        let series = self.series.entry(key).or_default();
        series.trend.add(Reading { step: label.number, bytes: usage.allocated });
        series.latest = Instance { start, end, device: usage.device, thread: Some(thread), ..Instance::default() };
        series.readings_as_finding = if series.rise().is_some() { series.readings_as_finding + 1 } else { 0 };
        let readings = series.readings_as_finding;
        self.was_certain |= readings >= READINGS_UNTIL_CERTAIN;
        self.readings_until_search = self.readings_until_search.saturating_sub(1);
        // Lines that were found for growth that has since stopped say nothing of this one.
        if readings > 0 && self.series.values().map(|series| series.readings_as_finding).sum::<u64>() == 1 {
            self.lines = (None, None);
        }
        if readings > 0 && self.lines == (None, None) && self.readings_until_search == 0 && self.searches < MAX_SEARCHES
        {
            self.wants_search = true;
            self.searches += 1;
            self.readings_until_search = READINGS_BETWEEN_SEARCHES;
        }
    }

    pub fn set_lines(&mut self, allocates: Option<SourceLine>, keeps: Option<SourceLine>) {
        self.lines = (allocates, keeps);
    }

    /// Counts the finding once. Growth that goes on to the program's end is certain too.
    pub fn count(&self, has_ended: bool) -> u64 {
        (self.was_certain || (has_ended && self.longest().is_some())).into()
    }

    /// Gives the finding for a span that will be sent, once it is certain, unless one has had it.
    pub fn say(&self, directory: &Directory) -> Option<Finding> {
        if self.was_certain && !self.is_said.replace(true) { self.finding(directory) } else { None }
    }

    pub fn finding(&self, directory: &Directory) -> Option<Finding> {
        let (name, series, rise) = self.longest()?;
        let (allocates, keeps) = (spell_out(self.lines.0, directory), spell_out(self.lines.1, directory));
        Some(Finding {
            kind: Kind::MemoryGrowth,
            subject: None,
            range: Some(name.to_owned()),
            count: rise.last.step.saturating_sub(rise.first.step),
            nanos: 0,
            worst: Instance { size: rise.bytes_a_step, ..series.latest },
            thread_name: series.latest.thread.and_then(|thread| directory.thread_name(thread)).map(str::to_owned),
            stack: Vec::new(),
            code: allocates.or_else(|| keeps.clone()),
            kept_by: keeps,
        })
    }

    /// Steps that come seldom see all the growth of those between them. So the series with the most readings is believed.
    fn longest(&self) -> Option<(&str, &Series, Rise)> {
        let rising = self.series.iter().filter_map(|((name, _), series)| Some((&**name, series, series.rise()?)));
        rising.max_by_key(|(_, series, rise)| (series.readings_as_finding, rise.bytes_a_step))
    }
}

impl Series {
    fn rise(&self) -> Option<Rise> {
        let matters = |rise: &Rise| {
            rise.bytes_a_step >= MIN_BYTES_A_STEP || rise.last.bytes - rise.first.bytes >= MIN_BYTES_IN_ALL
        };
        self.trend.rise().filter(matters)
    }
}
