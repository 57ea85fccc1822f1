//! A profile covers a stretch of time. A window sums the samples of one such stretch, in bounded memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use foldhash::{HashMap, HashSet};

use super::callers::Callers;
use crate::model::event::{Address, CallGraph, DeviceId, Frame, Instruction, NameId, Samples, Time};
use crate::model::profile::Profile;
use crate::pipeline::directory::Directory;
use crate::pipeline::metrics::SampleMetrics;

/// This limit is for all devices together. Past it, a new instruction counts for its kernel alone.
const MAX_INSTRUCTIONS: usize = 1 << 16;
const MAX_REASONS: usize = 64;

pub struct Window {
    pub start: Time,
    devices: BTreeMap<DeviceId, Samples>,
    places: HashMap<(DeviceId, NameId, Address), usize>,
}

impl Window {
    pub fn new(start: Time) -> Self {
        Self { start, devices: BTreeMap::new(), places: HashMap::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn add(&mut self, samples: &Samples) {
        let sum = self.devices.entry(samples.device).or_default();
        (sum.device, sum.period) = (samples.device, samples.period);
        sum.dropped = sum.dropped.saturating_add(samples.dropped);
        sum.non_user = sum.non_user.saturating_add(samples.non_user);
        for instruction in &samples.instructions {
            let kernel = instruction.kernel();
            let is_known = |address| self.places.contains_key(&(samples.device, kernel, address));
            let (mut address, mut frames) = (instruction.address, instruction.frames.as_slice());
            let kernel_alone = [Frame { function: kernel, ..Frame::default() }];
            if self.places.len() >= MAX_INSTRUCTIONS && !is_known(address) {
                (address, frames) = (Address { function: kernel, ..Address::default() }, &kernel_alone);
                if self.places.len() >= 2 * MAX_INSTRUCTIONS && !is_known(address) {
                    sum.dropped = sum.dropped.saturating_add(instruction.samples());
                    continue;
                }
            }
            let place = *self.places.entry((samples.device, kernel, address)).or_insert_with(|| {
                sum.instructions.push(Instruction { address, frames: frames.to_vec(), stalls: Vec::new() });
                sum.instructions.len() - 1
            });
            let stalls = &mut sum.instructions[place].stalls;
            for stall in &instruction.stalls {
                match stalls.iter().position(|known| known.reason == stall.reason) {
                    Some(index) => stalls[index].samples = stalls[index].samples.saturating_add(stall.samples),
                    None if stalls.len() < MAX_REASONS => stalls.push(*stall),
                    None => sum.dropped = sum.dropped.saturating_add(stall.samples.into()),
                }
            }
        }
    }

    pub fn finish(
        self,
        end: Time,
        callers: &Callers,
        graphs: &VecDeque<CallGraph>,
        directory: &mut Directory,
    ) -> Profile {
        let mut profile = Profile { start: self.start, end, ..Profile::default() };
        let (mut totals, mut modules) = (SampleMetrics::default(), HashSet::default());
        let (mut on_device, mut plain) = (HashSet::default(), HashSet::default());
        for mut samples in self.devices.into_values() {
            samples.instructions.sort_by_cached_key(|instruction| Reverse(instruction.samples()));
            totals.count(&samples, directory);
            for instruction in &samples.instructions {
                let Instruction { address, frames, stalls } = instruction;
                modules.insert(address.module);
                on_device.extend(frames.iter().map(|frame| frame.function).chain([address.function]));
                plain.extend(frames.iter().map(|frame| frame.file).chain(stalls.iter().map(|stall| stall.reason)));
                profile.callers.entry(instruction.kernel()).or_insert_with_key(|kernel| callers.of(*kernel).to_vec());
            }
            profile.uuids.extend(directory.uuid(samples.device).map(|uuid| (samples.device, uuid.to_owned())));
            profile.samples.push(samples);
        }
        // A module that was loaded again may have given its graph twice.
        profile.call_graphs = graphs.iter().filter(|graph| modules.remove(&graph.module)).cloned().collect();
        on_device.extend(profile.call_graphs.iter().flat_map(|graph| &graph.functions).map(|function| function.name));
        for caller in profile.callers.values().flatten() {
            plain.extend(caller.frames.iter().flat_map(|host| [host.frame.function, host.frame.file]));
            profile.threads.extend(directory.thread_name(caller.thread).map(|name| (caller.thread, name.to_owned())));
        }
        profile.names.extend(plain.into_iter().map(|id| (id, directory.text(id).to_owned())));
        for id in on_device {
            profile.names.insert(id, directory.kernel_name(id).to_owned());
        }
        Profile { digest: totals.digest(directory), ..profile }
    }
}
