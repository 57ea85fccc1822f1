//! Names the one cause of an outlier's excess, and says what was seen.
//!
//! A cause is named only if it accounts for at least half of the excess. Otherwise it is `unknown`.

use super::baselines::{Sample, Usual};
use super::collectives;
use super::episode::{Episode, UntimedExcess};
use super::surroundings::Neighbours;
use crate::model::event::{Sighting, SourceLine, Work};
use crate::model::summary::outliers::{Cause, Suspects};
use crate::model::units::{duration, times};
use crate::pipeline::directory::Directory;
use crate::pipeline::lines::Lines;
use crate::semconv;

/// An episode launched more work if it launched this many times the usual kernels or blocks.
const MORE_WORK: f64 = 1.5;
/// GPU work is worth naming if it took the excess divided by this, or more. Only then does loading kernels for a larger
/// input count as GPU work.
const NOTABLE_GPU_WORK: u64 = 4;
/// Much less will do if no `cuModuleLoad` function was called. The code then most likely came with a library such as
/// cuBLAS, and a slow host takes long over those loads.
const NOTABLE_GPU_WORK_WITH_NO_COMPILE: u64 = 32;
/// Other processes count as having used the GPU if this share of its time, in percent, was not ours.
const MIN_OTHERS_PERCENT: u64 = 15;
/// Processes take turns of a few milliseconds on a GPU, so none of them holds up one operation for longer than this.
const MAX_TURN_NANOS: u64 = 10_000_000;
/// Any host is late by a few milliseconds now and then, for reasons that are nobody's fault.
const MIN_HOST_EXCESS_NANOS: u64 = 10_000_000;
/// A stay at one line may be what held an outlier up if it lasted this part of the excess.
const NOTABLE_STAY: u64 = 8;
const KERNELS_NAMED: usize = 5;

pub struct Explanation {
    pub cause: Cause,
    pub evidence: String,
    pub suspects: Option<Suspects>,
}

pub struct Case<'a> {
    pub episode: &'a Episode,
    pub sample: &'a Sample,
    pub usual: &'a Usual,
    pub neighbours: Neighbours,
}

impl Case<'_> {
    fn excess(&self) -> u64 {
        self.more(|it| it.nanos)
    }

    /// Says how far a figure is above its usual value.
    pub fn more(&self, figure: fn(&Sample) -> u64) -> u64 {
        figure(self.sample).saturating_sub(figure(self.usual))
    }

    pub fn is_most(&self, nanos: u64) -> bool {
        nanos >= self.excess() / 2
    }

    /// Whether this much time on the host explains the excess, and is more than the host's noise.
    pub fn is_host_excess(&self, nanos: u64) -> bool {
        self.is_most(nanos) && self.excess() >= MIN_HOST_EXCESS_NANOS
    }

    /// Whether the time went to the GPU's side, where another process could be the cause.
    pub fn waited_for_gpu(&self) -> bool {
        self.is_most(self.more(|it| it.parts.waiting).saturating_sub(self.more(|it| it.in_other_calls)))
    }

    /// Gives `None` if the excess is too small to tell from the host's noise.
    pub fn explain(&self, directory: &mut Directory) -> Option<Explanation> {
        let explanation = self.on_the_gpu(directory).unwrap_or_else(|| self.on_the_host(directory));
        let min_excess = match explanation.cause {
            Cause::GpuWork | Cause::Queued | Cause::OtherProcess | Cause::Collective => 0,
            Cause::CodeLoad | Cause::GarbageCollection | Cause::DataLoader | Cause::Checkpoint => MIN_HOST_EXCESS_NANOS,
            Cause::Host | Cause::Unknown => MIN_HOST_EXCESS_NANOS.max(self.usual.nanos),
        };
        (self.excess() >= min_excess).then_some(explanation)
    }

    /// Gives the line at which the episode's thread was held up, or else the one at which it was seen for longest.
    pub fn line(&self, cause: Cause, lines: &Lines) -> Option<SourceLine> {
        let (_, thread) = self.episode.longest_silence?;
        let times = (self.episode.start, self.episode.end);
        let fits_cause = |seen: &Sighting| match cause {
            Cause::GpuWork | Cause::Queued | Cause::OtherProcess | Cause::Collective => seen.is_call,
            Cause::GarbageCollection | Cause::DataLoader | Cause::Checkpoint | Cause::Host => !seen.is_call,
            Cause::CodeLoad | Cause::Unknown => true,
        };
        let notable =
            lines.during(thread, times, |seen, nanos| fits_cause(seen) && nanos >= self.excess() / NOTABLE_STAY);
        notable.or_else(|| lines.during(thread, times, |seen, _| fits_cause(seen)))
    }

    fn on_the_gpu(&self, directory: &mut Directory) -> Option<Explanation> {
        let Self { episode, sample, usual, .. } = *self;
        if self.waited_for_gpu()
            && let Some(explanation) = collectives::explain(self, directory)
        {
            return Some(explanation);
        }
        let own = self.more(|it| it.parts.gpu).saturating_sub(episode.doubtful);
        let times = format!(
            "The GPU ran its work for {}, where {} is usual.",
            duration(sample.parts.gpu),
            duration(usual.parts.gpu)
        );
        let is_more = |own: u64, usual: u64| own as f64 >= MORE_WORK * usual as f64 && own > usual;
        let (launched, usually) = (sample.workload, usual.workload);
        if is_more(launched.launches, usually.launches) || is_more(launched.blocks, usually.blocks) {
            // More work also takes more memory and more launching. A compile that launches kernels to tune them does not count.
            let for_memory = if own > 0 { self.more(|it| it.in_other_calls) } else { 0 };
            let per_launch = usual.parts.host as f64 / usually.launches.max(1) as f64;
            let for_launches = (per_launch * self.more(|it| it.workload.launches) as f64) as u64;
            let explained =
                own.saturating_add(for_memory).saturating_add(for_launches.min(self.more(|it| it.parts.host)));
            // The first input of a size also has libraries choose, build and load the kernels for that size.
            let notable = if episode.loads.has_module() { NOTABLE_GPU_WORK } else { NOTABLE_GPU_WORK_WITH_NO_COMPILE };
            let is_first_of_its_size = episode.loads.count > 0 && own >= self.excess() / notable;
            let setting_up = self.more(|it| it.parts.loading_code.saturating_add(it.parts.host));
            if self.is_most(explained) || (is_first_of_its_size && self.is_most(own.saturating_add(setting_up))) {
                let mut evidence = format!(
                    "It made {} launches of {} blocks in all, where {} of {} are usual. {times}",
                    launched.launches, launched.blocks, usually.launches, usually.blocks
                );
                if is_first_of_its_size {
                    evidence += &format!(
                        " It needed new kernels, and loading them and the host's extra work took {}.",
                        duration(setting_up)
                    );
                }
                return Some(explained_by(Cause::GpuWork, evidence + &self.name_the_work(directory)));
            }
        }
        if !self.waited_for_gpu() {
            return None;
        }
        if self.is_most(self.more(|it| it.parts.queued)) {
            let evidence = format!(
                "Its work stood behind other work of this process for {}, where {} is usual.",
                duration(sample.parts.queued),
                duration(usual.parts.queued)
            );
            return Some(explained_by(Cause::Queued, evidence));
        }
        let recorded = episode.longest_operation.map_or(0, |(nanos, _)| nanos);
        let untimed = episode.untimed_excess.as_ref().map_or(0, |excess| excess.nanos);
        let is_one_long_run = recorded.max(untimed) > MAX_TURN_NANOS && self.is_most(recorded.max(untimed));
        if !is_one_long_run {
            let is_spread = !self.is_most(recorded.max(untimed));
            match self.neighbours {
                Neighbours::Present { count, percent, unusual_nanos } => {
                    let was_delayed = self.more(|it| it.delayed) >= self.excess() / 4;
                    // Without activity records, only NVML's utilisation shows that another process used the GPU briefly.
                    // This request's kernels may have run unmeasured for as long as the host was launching them, so the
                    // extra busy time must be longer than that to be another process's.
                    let is_unrecorded = is_spread && untimed > recorded;
                    let is_short_spell = self.is_most(unusual_nanos) && unusual_nanos > sample.parts.host;
                    if percent >= MIN_OTHERS_PERCENT || was_delayed || (is_unrecorded && is_short_spell) {
                        return Some(explained_by(Cause::OtherProcess, self.neighbours_evidence(count, percent)));
                    } else if is_unrecorded {
                        return None;
                    }
                }
                Neighbours::None => {}
                // Many short delays look the same whether the kernels were slow or had to share the GPU.
                Neighbours::Unknown | Neighbours::NotYetKnown if is_spread => return None,
                Neighbours::Unknown | Neighbours::NotYetKnown => {}
            }
        }
        if !self.is_most(own) {
            return None;
        }
        let suspects = match (self.main_untimed_excess(), episode.longest_operation) {
            (Some(excess), _) => Some(excess.suspects.clone()),
            // The culprit is known now, and recording it alone costs so little that it can go on for much longer.
            (None, Some((nanos, Work::Kernel { name, .. }))) if self.is_most(nanos) => {
                Some(Suspects { kernels: vec![name], has_graph: false })
            }
            (None, _) => None,
        };
        Some(Explanation { cause: Cause::GpuWork, evidence: times + &self.name_the_work(directory), suspects })
    }

    pub fn on_the_host(&self, directory: &Directory) -> Explanation {
        let Self { episode, sample, usual, .. } = *self;
        let (host, collecting) = (self.more(|it| it.parts.host), self.more(|it| it.parts.collecting_garbage));
        // A compiler makes garbage too, so collections before the load count as its time.
        let compiling = episode.loads.compile_nanos(usual.parts.host).min(host.saturating_add(collecting));
        if self.is_most(compiling.saturating_add(self.more(|it| it.parts.loading_code))) && episode.loads.count > 0 {
            let mut evidence = format!(
                "It loaded code for the GPU {}, which took {}.",
                times(episode.loads.count.into()),
                duration(sample.parts.loading_code)
            );
            if compiling > sample.parts.loading_code {
                evidence += &format!(
                    " The host spent {} more than usual before that, as a compiler does.",
                    duration(compiling)
                );
            }
            return explained_by(Cause::CodeLoad, evidence);
        }
        if self.is_most(collecting) {
            let evidence = format!("Python's garbage collector ran for {}.", duration(sample.parts.collecting_garbage));
            return explained_by(Cause::GarbageCollection, evidence);
        }
        if self.is_most(host) && !self.is_most(host.saturating_sub(self.more(|it| it.unseen_wait))) {
            let evidence = format!(
                "It made no call for {} after queueing a host function, and may have waited for launches that were not timed.",
                duration(episode.unseen_wait.nanos)
            );
            return Explanation { cause: Cause::Unknown, evidence, suspects: episode.unseen_wait.suspects.clone() };
        }
        if self.is_most(host) {
            let evidence = format!(
                "The host spent {} outside CUDA, where {} is usual.",
                duration(sample.parts.host),
                duration(usual.parts.host)
            );
            return explained_by(Cause::Host, evidence);
        }
        let mut evidence = format!(
            "No one cause accounts for half of the excess. It spent {} more than usual waiting, {} more loading code, and {} more on the host.",
            duration(self.more(|it| it.parts.waiting)),
            duration(self.more(|it| it.parts.loading_code)),
            duration(host.saturating_add(collecting))
        );
        if let (nanos @ 1.., function) = episode.slowest_other_call {
            evidence += &format!(" One call of {} took {}.", directory.text(function), duration(nanos));
        }
        if self.waited_for_gpu() && matches!(self.neighbours, Neighbours::Present { .. }) {
            evidence += " Another process had the GPU open meanwhile.";
        }
        explained_by(Cause::Unknown, evidence)
    }

    fn neighbours_evidence(&self, count: u32, percent: u64) -> String {
        let waited = duration(self.more(|it| it.parts.waiting));
        let mut evidence = format!(
            "It waited {waited} more than usual for a GPU that {count} other {} open.",
            if count == 1 { "process had" } else { "processes had" }
        );
        if percent > 0 {
            evidence += &format!(" Work that was not this process's kept the GPU busy for {percent}% of the time.");
        }
        if self.sample.delayed > 0 {
            evidence += &format!(" Its own work was ready, and not started, for {}.", duration(self.sample.delayed));
        }
        evidence
    }

    /// Gives the excess of launches with no records, if that is more than any one timed operation took.
    fn main_untimed_excess(&self) -> Option<&UntimedExcess> {
        let recorded = self.episode.longest_operation.map_or(0, |(nanos, _)| nanos);
        self.episode.untimed_excess.as_ref().filter(|excess| excess.nanos > recorded)
    }

    /// Gives a sentence to append, which names the operation that took longest, or the few that it may be. What was
    /// timed only by chance, or ran only a little over its mean, would mislead, and is not named.
    fn name_the_work(&self, directory: &mut Directory) -> String {
        let is_notable = |nanos: u64| nanos >= self.excess() / NOTABLE_GPU_WORK;
        let untimed = self.main_untimed_excess().filter(|_| is_notable(self.episode.over_means));
        if let Some(UntimedExcess { nanos, suspects }) = untimed {
            let among = list(suspects, directory);
            return format!(" Launches that were not timed singly ran {} over: {among}.", duration(*nanos));
        }
        let is_mostly_timed = self.episode.timed >= self.sample.parts.gpu / 2;
        let timed = self.episode.longest_operation.filter(|&(nanos, _)| is_mostly_timed || is_notable(nanos));
        let Some((nanos, work)) = timed else {
            return match self.episode.largest_launch {
                (blocks, kernel) if u64::from(blocks) > self.usual.workload.blocks => {
                    format!(" Its largest launch was {}, with {blocks} blocks.", directory.kernel_name(kernel))
                }
                _ => String::new(),
            };
        };
        let name = match work {
            Work::Kernel { name, .. } => directory.kernel_name(name).to_owned(),
            Work::Memcpy { direction, .. } => format!("memcpy {}", semconv::direction(direction)),
            Work::Memset { .. } | Work::Graph => semconv::MEMSET_SPAN.to_owned(),
        };
        format!(" The longest that was timed is {name}, at {}.", duration(nanos))
    }
}

fn explained_by(cause: Cause, evidence: String) -> Explanation {
    Explanation { cause, evidence, suspects: None }
}

fn list(suspects: &Suspects, directory: &mut Directory) -> String {
    let mut names: Vec<String> = suspects.has_graph.then(|| "a graph".to_owned()).into_iter().collect();
    for &kernel in &suspects.kernels {
        let name = directory.kernel_name(kernel).to_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    match names.len() {
        0 => "a copy or a memset".to_owned(),
        1 => names.concat(),
        count @ ..=KERNELS_NAMED => format!("one of these {count}: {}", names.join("; ")),
        count => format!("one of {count} kernels, of which the latest were {}", names[..KERNELS_NAMED].join("; ")),
    }
}
