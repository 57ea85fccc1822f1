//! One device's totals.

use std::collections::BTreeMap;

use super::kernels::Kernels;
use super::points::{Counter, Points};
use crate::event::{Call, CallKind, DeviceId, Direction, Op, Time, Work};
use crate::pipeline::directory::Directory;
use crate::pipeline::otlp::Attributes;
use crate::pipeline::timeline::Timeline;
use crate::semconv;
use crate::summary::{CopyTotal, DeviceSummary};

const MOST_CONTEXTS: usize = 4096;

#[derive(Default)]
struct Copies {
    bytes: Counter,
    count: u64,
    nanos: u64,
}

pub struct DeviceMetrics {
    pub kernels: Kernels,
    launches: u64,
    kernel_nanos: u64,
    timeline: Timeline,
    busy: Counter,
    active: Option<(Time, Time)>,
    copies: BTreeMap<Direction, Copies>,
    set_bytes: Counter,
    /// Bytes by context.
    held: BTreeMap<u32, i64>,
}

impl DeviceMetrics {
    pub fn new(most_series: usize) -> Self {
        Self {
            kernels: Kernels::new(most_series),
            launches: 0,
            kernel_nanos: 0,
            timeline: Timeline::default(),
            busy: Counter::default(),
            active: None,
            copies: BTreeMap::new(),
            set_bytes: Counter::default(),
            held: BTreeMap::new(),
        }
    }

    #[inline]
    pub fn count_op(&mut self, op: &Op, weight: f32, directory: &mut Directory) {
        if op.is_timed() {
            self.timeline.add(op.start, op.end);
            let (first, last) = self.active.unwrap_or((op.start, op.end));
            self.active = Some((first.min(op.start), last.max(op.end)));
        }
        match op.work {
            Work::Kernel { name, .. } => {
                self.kernels.count(directory.kernel(name), op.is_timed().then(|| op.nanos()), weight);
                self.launches += 1;
                self.kernel_nanos = self.kernel_nanos.saturating_add(op.nanos());
            }
            Work::Memcpy { bytes, direction, .. } => self.count_copy(direction, bytes, op.nanos()),
            Work::Memset { bytes } => self.set_bytes.add(bytes),
            Work::Graph => {}
        }
    }

    /// Work of which only the call is known.
    pub fn count_unrecorded(&mut self, call: &Call, directory: &mut Directory) {
        match call.kind {
            CallKind::Kernel => {
                self.kernels.count(directory.kernel(call.kernel), None, 0.0);
                self.launches += 1;
            }
            CallKind::Memcpy => self.count_copy(call.direction, call.bytes, 0),
            CallKind::Memset => self.set_bytes.add(call.bytes),
            _ => {}
        }
    }

    fn count_copy(&mut self, direction: Direction, bytes: u64, nanos: u64) {
        let copies = self.copies.entry(direction).or_default();
        copies.bytes.add(bytes);
        copies.count += 1;
        copies.nanos = copies.nanos.saturating_add(nanos);
    }

    pub fn count_memory(&mut self, context: u32, bytes: i64) {
        let has_room = self.held.len() < MOST_CONTEXTS || self.held.contains_key(&context);
        let held = self.held.entry(if has_room { context } else { 0 }).or_default();
        *held = held.saturating_add(bytes);
    }

    pub fn destroy_context(&mut self, context: u32) {
        self.held.remove(&context);
    }

    pub fn collect(&mut self, id: DeviceId, directory: &Directory, points: &mut Points) {
        let labels = || Attributes::default().known(semconv::HW_ID, directory.uuid(id));
        self.kernels.collect(directory.uuid(id), directory, points);
        self.busy.raise_to(self.timeline.busy_nanos());
        points.counter(semconv::BUSY_TIME_METRIC, labels(), &mut self.busy);
        for (direction, copies) in &mut self.copies {
            let labels = labels().text(semconv::MEMCPY_DIRECTION, semconv::direction(*direction));
            points.counter(semconv::MEMCPY_IO_METRIC, labels, &mut copies.bytes);
        }
        points.counter(semconv::MEMSET_IO_METRIC, labels(), &mut self.set_bytes);
        // Below zero if the program frees what it allocated before we started.
        let held = self.held.values().fold(0_i64, |sum, bytes| sum.saturating_add(*bytes)).max(0);
        points.level(semconv::MEMORY_ALLOCATED_METRIC, labels(), held);
    }

    pub fn summary(&mut self, id: DeviceId, directory: &Directory, most_kernels: usize) -> DeviceSummary {
        let copy = |(&direction, copies): (_, &Copies)| CopyTotal {
            direction,
            count: copies.count,
            bytes: copies.bytes.total,
            nanos: copies.nanos,
        };
        DeviceSummary {
            id,
            device: directory.device(id).cloned(),
            busy_nanos: self.timeline.busy_nanos(),
            active_nanos: self.active.map_or(0, |(first, last)| last.nanos_since(first)),
            launches: self.launches,
            kernel_nanos: self.kernel_nanos,
            kernels: self.kernels.totals(most_kernels, directory),
            copies: self.copies.iter().map(copy).collect(),
        }
    }
}
