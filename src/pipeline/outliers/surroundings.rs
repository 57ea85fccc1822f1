//! Remembers what went on around the episodes of the last while: garbage collections, our own stalls, and other
//! processes on the GPU.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::model::event::{DeviceId, DeviceUse, Time};

const MAX_COLLECTIONS: usize = 1024;
const MAX_STALLS: usize = 64;
const MAX_SAMPLES: usize = 256;
/// Our own use of a GPU is added up in slices of this length, of which this many are kept.
const SLICE_NANOS: i64 = 10_000_000;
const MAX_SLICES: usize = 4096;
/// The share of a GPU's time that is usually not ours is taken from this many of NVML's latest samples.
const USUAL_SAMPLES: RangeInclusive<usize> = 5..=64;
/// That share varies with our own load, so a sample stands out only with over twice as much, and this many points more.
const MIN_RISE_PERCENT: u64 = 5;

#[derive(Default)]
struct Device {
    /// This process's busy nanoseconds, by the number of the slice of time.
    own: BTreeMap<i64, u64>,
    samples: VecDeque<DeviceUse>,
}

/// What the driver said of other processes during an episode.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbours {
    /// NVML has said nothing of that time, and may still do so.
    NotYetKnown,
    /// NVML has never said anything of this GPU.
    Unknown,
    None,
    /// This many other processes had the GPU open. It was busy for `percent` of the time with work that was not ours,
    /// and for `unusual_nanos` longer with such work than it had been of late, in the samples that stand out.
    Present {
        count: u32,
        percent: u64,
        unusual_nanos: u64,
    },
}

#[derive(Default)]
pub struct Surroundings {
    collections: VecDeque<(Time, Time)>,
    /// These are the times in which we held the program's calls, to attach or detach CUPTI.
    stalls: VecDeque<(Time, Time)>,
    devices: BTreeMap<DeviceId, Device>,
}

impl Surroundings {
    pub fn add_collection(&mut self, start: Time, end: Time) {
        if self.collections.len() == MAX_COLLECTIONS {
            self.collections.pop_front();
        }
        self.collections.push_back((start, end));
    }

    /// Says how long the garbage collector ran between these times.
    pub fn collecting(&self, start: Time, end: Time) -> u64 {
        overlap(&self.collections, start, end)
    }

    pub fn add_stall(&mut self, start: Time, end: Time) {
        if self.stalls.len() == MAX_STALLS {
            self.stalls.pop_front();
        }
        self.stalls.push_back((start, end));
    }

    /// Says how long we held the program's calls between these times.
    pub fn stalled(&self, start: Time, end: Time) -> u64 {
        overlap(&self.stalls, start, end)
    }

    pub fn add_device_use(&mut self, sample: DeviceUse) {
        let samples = &mut self.devices.entry(sample.device).or_default().samples;
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
    }

    /// Notes that this process kept the device busy for `nanos`, up to `end`. That matters only beside other processes.
    #[inline]
    pub fn add_own_work(&mut self, device: DeviceId, end: Time, mut nanos: u64) {
        let has_neighbours = |device: &&mut Device| device.samples.back().is_some_and(|it| it.other_processes > 0);
        let Some(Device { own, .. }) = self.devices.get_mut(&device).filter(has_neighbours) else { return };
        let mut room = end.0.rem_euclid(SLICE_NANOS) as u64;
        for slice in (i64::MIN..=end.0.div_euclid(SLICE_NANOS)).rev().take(MAX_SLICES) {
            let part = nanos.min(std::mem::replace(&mut room, SLICE_NANOS as u64));
            *own.entry(slice).or_default() += part;
            nanos -= part;
            if nanos == 0 {
                break;
            }
        }
        while own.len() > MAX_SLICES {
            own.pop_first();
        }
    }

    pub fn neighbours(&self, device: DeviceId, start: Time, end: Time) -> Neighbours {
        let Some(device) = self.devices.get(&device) else { return Neighbours::Unknown };
        if device.samples.back().is_none_or(|latest| latest.end < end) {
            return Neighbours::NotYetKnown;
        }
        let during = device.samples.iter().filter(|sample| sample.start < end && start < sample.end);
        let count = match during.clone().map(|sample| sample.other_processes).max() {
            None => return Neighbours::Unknown,
            Some(0) => return Neighbours::None,
            Some(count) => count,
        };
        let usual_percent = device.usual_percent_not_ours(start).unwrap_or(100);
        let (mut percent, mut unusual_nanos) = (0, 0_u64);
        for sample in during {
            let not_ours = device.percent_not_ours(sample).unwrap_or(0);
            let rise = not_ours.saturating_sub(usual_percent);
            if rise > usual_percent.max(MIN_RISE_PERCENT) {
                let nanos = (sample.end.nanos_since(sample.start) / 100).saturating_mul(rise);
                unusual_nanos = unusual_nanos.saturating_add(nanos);
            }
            percent = percent.max(not_ours);
        }
        Neighbours::Present { count, percent, unusual_nanos }
    }
}

impl Device {
    fn percent_not_ours(&self, sample: &DeviceUse) -> Option<u64> {
        let busy_percent = u64::from(sample.busy_percent.filter(|_| sample.start <= sample.end)?);
        let slices = sample.start.0.div_euclid(SLICE_NANOS)..=sample.end.0.div_euclid(SLICE_NANOS);
        let ours: u64 = self.own.range(slices).map(|(_, nanos)| *nanos.min(&(SLICE_NANOS as u64))).sum();
        Some(busy_percent.saturating_sub(ours * 100 / sample.end.nanos_since(sample.start).max(1)))
    }

    /// Gives the 90th percentile before this time. It is seldom zero even beside an idle process, since NVML counts
    /// more time for each short kernel than it runs.
    fn usual_percent_not_ours(&self, before: Time) -> Option<u64> {
        let earlier = self.samples.iter().rev().filter(|sample| sample.end <= before);
        let mut percents: Vec<u64> =
            earlier.filter_map(|sample| self.percent_not_ours(sample)).take(*USUAL_SAMPLES.end()).collect();
        let rank = percents.len() * 9 / 10;
        USUAL_SAMPLES.contains(&percents.len()).then(|| *percents.select_nth_unstable(rank).1)
    }
}

/// Says how much of these intervals, which are in order, lies between the two times.
fn overlap(intervals: &VecDeque<(Time, Time)>, start: Time, end: Time) -> u64 {
    let recent = intervals.iter().rev().take_while(|(_, until)| start < *until);
    recent.map(|&(from, until)| until.min(end).nanos_since(from.max(start))).fold(0, u64::saturating_add)
}
