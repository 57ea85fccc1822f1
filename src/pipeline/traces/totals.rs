//! What a `gpu work` span says about all of its work, whether or not that has spans.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::event::{Call, CallKind, DeviceId, Op, Time, Timing, Work};
use crate::pipeline::breakdown::Breakdown;
use crate::pipeline::directory::{Directory, ShortId};
use crate::pipeline::item::Launch;
use crate::pipeline::otlp::Attributes;
use crate::pipeline::timeline::Timeline;
use crate::semconv;
use crate::summary::units;

const TOP_KERNELS: usize = 5;

#[derive(Clone, Copy, Default)]
pub struct KernelSum {
    pub count: u64,
    pub nanos: u64,
}

impl KernelSum {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.nanos = self.nanos.saturating_add(other.nanos);
    }
}

pub struct Totals {
    pub start: Time,
    pub end: Time,
    busy: Timeline,
    breakdown: Breakdown,
    calls: u32,
    failed_calls: u32,
    inferred_calls: u32,
    graphs: u32,
    copies: u32,
    copied_bytes: u64,
    memsets: u32,
    sync_nanos: u64,
    queued: KernelSum,
    kernels: KernelSum,
    by_kernel: HashMap<ShortId, KernelSum>,
    /// The source of its timed work, and whether there was other work.
    timing: Option<Timing>,
    has_untimed: bool,
    /// The lowest and the highest.
    devices: Option<(DeviceId, DeviceId)>,
}

impl Totals {
    pub fn new(time: Time) -> Self {
        Self {
            start: time,
            end: time,
            busy: Timeline::default(),
            breakdown: Breakdown::default(),
            calls: 0,
            failed_calls: 0,
            inferred_calls: 0,
            graphs: 0,
            copies: 0,
            copied_bytes: 0,
            memsets: 0,
            sync_nanos: 0,
            queued: KernelSum::default(),
            kernels: KernelSum::default(),
            by_kernel: HashMap::default(),
            timing: None,
            has_untimed: false,
            devices: None,
        }
    }

    #[inline]
    pub fn cover(&mut self, start: Time, end: Time) {
        (self.start, self.end) = (self.start.min(start), self.end.max(end));
    }

    /// Returns the launch's own kernels.
    #[inline]
    pub fn add(&mut self, launch: &Launch, directory: &mut Directory) -> KernelSum {
        let before = self.kernels;
        if let Some(call) = &launch.call {
            self.add_call(call, launch.scope.inferred);
            if let Some(start) = launch.ops.iter().filter(|op| op.is_timed()).map(|op| op.start).min() {
                self.queued.add(KernelSum { count: 1, nanos: start.nanos_since(call.start) });
            }
        }
        launch.ops.iter().for_each(|op| self.add_op(op, directory));
        if let Some(call) = launch.unrecorded() {
            self.has_untimed = true;
            match call.kind {
                CallKind::Kernel => self.add_kernel(directory.kernel(call.kernel), 0),
                CallKind::Memcpy => self.add_copy(call.bytes),
                CallKind::Memset => self.memsets += 1,
                _ => {}
            }
        }
        KernelSum { count: self.kernels.count - before.count, nanos: self.kernels.nanos - before.nanos }
    }

    #[inline]
    fn add_call(&mut self, call: &Call, inferred: bool) {
        self.cover(call.start, call.end);
        self.calls += 1;
        self.failed_calls += u32::from(call.error.is_some());
        self.inferred_calls += u32::from(inferred);
        self.graphs += u32::from(call.kind == CallKind::Graph && call.ran_work());
        if call.kind == CallKind::Synchronize {
            self.sync_nanos = self.sync_nanos.saturating_add(call.end.nanos_since(call.start));
        }
    }

    #[inline]
    fn add_op(&mut self, op: &Op, directory: &mut Directory) {
        if op.is_timed() {
            self.cover(op.start, op.end);
            self.breakdown.add(op, &self.busy, directory);
            self.busy.add(op.start, op.end);
            self.timing = Some(op.timing);
        } else {
            self.has_untimed = true;
        }
        let (lowest, highest) = self.devices.unwrap_or((op.site.device, op.site.device));
        self.devices = Some((lowest.min(op.site.device), highest.max(op.site.device)));
        match op.work {
            Work::Kernel { name, .. } => self.add_kernel(directory.kernel(name), op.nanos()),
            Work::Memcpy { bytes, .. } => self.add_copy(bytes),
            Work::Memset { .. } => self.memsets += 1,
            Work::Graph => {}
        }
    }

    #[inline]
    fn add_kernel(&mut self, name: ShortId, nanos: u64) {
        let one = KernelSum { count: 1, nanos };
        self.kernels.add(one);
        self.by_kernel.entry(name).or_default().add(one);
    }

    fn add_copy(&mut self, bytes: u64) {
        self.copies += 1;
        self.copied_bytes = self.copied_bytes.saturating_add(bytes);
    }

    pub fn describe(&mut self, attributes: Attributes, directory: &Directory) -> Attributes {
        let busy = self.busy.busy_nanos();
        let idle = self.end.nanos_since(self.start).saturating_sub(busy);
        let only_device = self.devices.filter(|(lowest, highest)| lowest == highest);
        let device = only_device.and_then(|(id, _)| directory.device(id));
        let timing = self.timing.unwrap_or(if self.has_untimed { Timing::None } else { Timing::Host });
        self.breakdown
            .describe(attributes, busy)
            .known(semconv::HW_ID, device.map(|device| &device.uuid))
            .known(semconv::HW_MODEL, device.map(|device| &device.model))
            .text(semconv::TIMING_SOURCE, semconv::timing(timing))
            .seconds(semconv::BUSY, busy)
            .seconds(semconv::IDLE, (!self.has_untimed).then_some(idle))
            .seconds(semconv::QUEUE_DELAY, self.queued.nanos.checked_div(self.queued.count))
            .seconds(semconv::SYNC_WAIT, self.sync_nanos)
            .count(semconv::CALLS, self.calls)
            .count(semconv::KERNELS, self.kernels.count)
            .seconds(semconv::KERNEL_TIME, self.kernels.nanos)
            .count(semconv::COPIES, self.copies)
            .count(semconv::COPIED_BYTES, self.copied_bytes)
            .nonzero(semconv::MEMSETS, self.memsets)
            .nonzero(semconv::GRAPHS, self.graphs)
            .nonzero(semconv::FAILED_CALLS, self.failed_calls)
            .nonzero(semconv::INFERRED_CALLS, self.inferred_calls)
            .known(semconv::TOP_KERNELS, self.top_kernels(directory))
    }

    /// One text, since not every backend shows or searches an array.
    fn top_kernels(&self, directory: &Directory) -> Option<String> {
        let mut kernels: Vec<_> = self.by_kernel.iter().collect();
        kernels.sort_unstable_by_key(|(name, sum)| (Reverse(sum.nanos), **name));
        let line = |(name, sum): &(&ShortId, &KernelSum)| {
            format!("{}: {} ({}×)", directory.short(**name), units::duration(sum.nanos), sum.count)
        };
        kernels.iter().take(TOP_KERNELS).map(line).reduce(|lines, line| lines + "; " + &line)
    }
}
