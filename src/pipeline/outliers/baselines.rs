//! Says what is usual for an episode's like, and whether the episode lies far outside that.
//!
//! Its like are the recent episodes with its name that launched the same kernels, about as many and as large. If there are
//! too few of those, the kernels may differ, and after that the size too. So a rare huge input is an outlier among all
//! requests, and stops being one once such inputs are common. A step that says how many tokens it runs is only ever
//! compared with steps of about as many.

use std::hash::BuildHasher;

use foldhash::HashMap;

use super::episode::Workload;
use crate::model::event::Time;
use crate::model::summary::outliers::Parts;

/// Nothing is compared with fewer episodes than this.
const MIN_SAMPLES: usize = 12;
const MAX_SAMPLES: usize = 64;
/// Past this many classes, the half that was used longest ago is forgotten.
const MAX_CLASSES: usize = 768;
/// An outlier takes at least this many times the median, and this many times the 90th percentile.
const OVER_MEDIAN: f64 = 1.5;
const OVER_MOST: f64 = 1.25;
/// It also takes this much longer than the median.
const MIN_EXCESS_NANOS: u64 = 1_000_000;

/// What is kept of a finished episode.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub start: Time,
    pub nanos: u64,
    pub parts: Parts,
    pub collective_wait: u64,
    pub delayed: u64,
    pub in_other_calls: u64,
    pub unseen_wait: u64,
    pub workload: Workload,
}

/// Each figure is a median by itself, but for `start`, which is that of the episode with the median duration.
pub type Usual = Sample;

pub enum Comparison {
    /// There are too few of its like so far.
    Unknown,
    Usual,
    Outlier(Box<Usual>),
}

/// The recent episodes that are alike.
#[derive(Default)]
pub struct Class {
    samples: Vec<Sample>,
    /// This counts all the samples ever added, so the oldest is at this index modulo `MAX_SAMPLES`.
    added: usize,
    used: u64,
}

impl Class {
    fn is_known(&self) -> bool {
        self.samples.len() >= MIN_SAMPLES
    }

    pub fn usual(&self) -> Option<Usual> {
        self.is_known().then(|| usual(&self.samples))
    }

    /// Whether the sample took at least `factor` times as long as most of the class, and `margin` nanoseconds more.
    pub fn is_over_median(&self, sample: &Sample, factor: f64, margin: u64) -> bool {
        self.is_known() && self.count_under(sample, factor, margin) * 2 > self.samples.len()
    }

    /// Counting is quicker than sorting, and is all that nearly every episode needs.
    fn count_under(&self, sample: &Sample, factor: f64, margin: u64) -> usize {
        let is_under = |other: &&Sample| {
            other.nanos as f64 * factor <= sample.nanos as f64 && other.nanos.saturating_add(margin) <= sample.nanos
        };
        self.samples.iter().filter(is_under).count()
    }

    pub fn compare(&self, sample: &Sample) -> Comparison {
        if !self.is_known() {
            Comparison::Unknown
        } else if self.is_over_median(sample, OVER_MEDIAN, MIN_EXCESS_NANOS)
            && self.count_under(sample, OVER_MOST, 0) * 10 >= self.samples.len() * 9
        {
            Comparison::Outlier(Box::new(usual(&self.samples)))
        } else {
            Comparison::Usual
        }
    }

    pub fn learn(&mut self, sample: &Sample) {
        match self.samples.get_mut(self.added % MAX_SAMPLES) {
            Some(oldest) => *oldest = *sample,
            None => self.samples.push(*sample),
        }
        self.added += 1;
    }
}

#[derive(Default)]
pub struct Baselines {
    classes: HashMap<u64, Class>,
    uses: u64,
}

impl Baselines {
    /// Whether enough episodes of this name have been seen to compare one more with them.
    pub fn knows(&self, name: &str) -> bool {
        let widest = keys(name, Workload::default()).last();
        widest.and_then(|key| self.classes.get(&key)).is_some_and(Class::is_known)
    }

    /// Whether enough episodes of this name have launched about this much.
    pub fn knows_size(&self, name: &str, workload: Workload) -> bool {
        keys(name, workload).nth(1).and_then(|key| self.classes.get(&key)).is_some_and(Class::is_known)
    }

    pub fn compare(&self, name: &str, sample: &Sample) -> Comparison {
        let mut classes = keys(name, sample.workload).filter_map(|key| self.classes.get(&key));
        classes.find(|class| class.is_known()).map_or(Comparison::Unknown, |class| class.compare(sample))
    }

    /// Outliers are learnt from too, so that a lasting change soon becomes usual.
    pub fn learn(&mut self, name: &str, sample: &Sample) {
        self.uses += 1;
        if self.classes.len() >= MAX_CLASSES {
            let middle = median(self.classes.values().map(|class| class.used));
            self.classes.retain(|_, class| class.used > middle);
        }
        for key in keys(name, sample.workload) {
            let class = self.classes.entry(key).or_default();
            class.learn(sample);
            class.used = self.uses;
        }
    }
}

/// Gives the keys of an episode's classes, from the narrowest to the widest.
fn keys(name: &str, Workload { launches, blocks, kernels, tokens }: Workload) -> impl Iterator<Item = u64> {
    let hasher = foldhash::quality::FixedState::default();
    let name = hasher.hash_one(without_numbers(name));
    // There are two sizes for each doubling of the launches or the tokens, and one for each doubling of the blocks.
    let half_doublings = |count: u64| u128::from(count).pow(2).checked_ilog2();
    let size = match tokens {
        0 => (half_doublings(launches), blocks.checked_ilog2(), None),
        _ => (None, None, half_doublings(tokens)),
    };
    let any_size = (tokens == 0).then_some(name);
    [hasher.hash_one((name, size, kernels)), hasher.hash_one((name, size))].into_iter().chain(any_size)
}

/// Programs number their steps, as in `step 17`, and those are all alike.
pub fn without_numbers(name: &str) -> &str {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || matches!(letter, ']' | ')'));
    match stem.trim_end_matches([' ', '_', '-', '#', ':', '=', '[', '(', '/']) {
        // A number that is joined to a word, as in `gpt2`, is part of the name.
        word if word.len() < stem.len() && stem.len() < name.len() && !word.is_empty() => word,
        _ => name,
    }
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<u64> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable(middle).1
}

fn usual(samples: &[Sample]) -> Usual {
    let of = |figure: fn(&Sample) -> u64| median(samples.iter().map(figure));
    let nanos = of(|sample| sample.nanos);
    Usual {
        start: samples.iter().find(|sample| sample.nanos == nanos).map(|sample| sample.start).unwrap_or_default(),
        nanos,
        parts: Parts {
            waiting: of(|sample| sample.parts.waiting),
            loading_code: of(|sample| sample.parts.loading_code),
            collecting_garbage: of(|sample| sample.parts.collecting_garbage),
            host: of(|sample| sample.parts.host),
            gpu: of(|sample| sample.parts.gpu),
            queued: of(|sample| sample.parts.queued),
        },
        collective_wait: of(|sample| sample.collective_wait),
        delayed: of(|sample| sample.delayed),
        in_other_calls: of(|sample| sample.in_other_calls),
        unseen_wait: of(|sample| sample.unseen_wait),
        workload: Workload {
            launches: of(|it| it.workload.launches),
            blocks: of(|it| it.workload.blocks),
            kernels: 0,
            tokens: of(|it| it.workload.tokens),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_number_is_no_part_of_its_name() {
        for (name, stem) in [("step 17", "step"), ("iter_3", "iter"), ("batch[12]", "batch"), ("Step#4", "Step")] {
            assert_eq!(without_numbers(name), stem);
        }
        for name in ["gpt2", "17", "forward", "step ", "f(x)"] {
            assert_eq!(without_numbers(name), name);
        }
    }
}
