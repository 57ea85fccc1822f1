//! Two lines that each make the host wait are two things to mend. But whether waits cost enough to mention is a question
//! about all of them together. So a tally is raised as a whole, and this module divides it among the user's lines.

use std::cell::Cell;

use super::phases::Phases;
use super::sums::{PhaseSums, Sum};
use crate::model::event::SourceLine;

/// Further lines go with the commonest.
const MAX_SHARES: usize = 16;
/// Where lines are folded, one with less than this part of the cost goes with the costliest.
const MINOR_SHARE: u64 = 10;

/// A share is the occurrences of one tally at one line.
#[derive(Default)]
pub struct Share {
    pub line: Option<SourceLine>,
    occurrences: u64,
    /// These came in the present window, which has not been raised yet.
    pending: Sum,
    /// These came in windows that were raised, and are too few to make this line a loop.
    held: Sum,
    is_raised: bool,
    /// The line has interrupted this many training steps in a row, the last of which had this number.
    streak: (u64, u64),
    sums: PhaseSums,
    /// A span has carried this finding.
    pub is_said: Cell<bool>,
}

#[derive(Default)]
pub struct Shares(Vec<Share>);

impl Shares {
    pub fn get(&self, index: usize) -> Option<&Share> {
        self.0.get(index)
    }

    /// Gives the index of the line's share. An occurrence whose line is not known goes with the commonest.
    pub fn index_of(&mut self, line: Option<SourceLine>) -> usize {
        if self.0.is_empty() {
            self.0.push(Share::default());
        }
        if let (Some(line), None) = (line, self.0[0].line) {
            self.set_first_line(line);
        }
        if let Some(index) = self.0.iter().position(|share| share.line == line) {
            return index;
        }
        if line.is_some() && self.0.len() < MAX_SHARES {
            self.0.push(Share { line, ..Share::default() });
            return self.0.len() - 1;
        }
        (0..self.0.len()).max_by_key(|&index| self.0[index].occurrences).unwrap_or(0)
    }

    /// Names the line of a tally that is not divided. A finding that was said with no line is said once more.
    pub fn set_first_line(&mut self, line: SourceLine) {
        if let Some(first) = self.0.first_mut()
            && first.line.replace(line).is_none()
        {
            first.is_said.set(false);
        }
    }

    /// `step` is the number of the training step that the occurrence interrupted, if it did.
    pub fn add(&mut self, index: usize, sum: &Sum, step: Option<u64>) {
        let share = &mut self.0[index];
        share.occurrences += 1;
        let Some(step) = step else { return share.pending.add(sum) };
        let (length, latest) = share.streak;
        match step.checked_sub(latest) {
            Some(0) if length > 0 => {}
            Some(1) => share.streak = (length + 1, step),
            _ => (share.streak, share.held) = ((1, step), Sum::default()),
        }
        share.held.add(sum);
    }

    /// Forgets the occurrences of a window that was not raised. The end of the start-up also ends what was held.
    pub fn start_window(&mut self, ends_start_up: bool) {
        for share in &mut self.0 {
            share.pending = Sum::default();
            if ends_start_up {
                share.held = Sum::default();
            }
        }
    }

    /// Counts what can now be counted, and tells `raise` of it. A line needs `repeats` occurrences in raised windows, or
    /// one in each of as many steps.
    pub fn settle(&mut self, is_window_raised: bool, repeats: u64, phases: &Phases, mut raise: impl FnMut(usize, Sum)) {
        for (index, share) in self.0.iter_mut().enumerate() {
            if is_window_raised && share.pending.count > 0 {
                share.held.add(&std::mem::take(&mut share.pending));
            }
            share.is_raised |= (is_window_raised && share.held.count >= repeats) || share.streak.0 >= repeats;
            if share.is_raised && share.held.count > 0 {
                let sum = std::mem::take(&mut share.held);
                share.sums.add(&sum, phases);
                raise(index, sum);
            }
        }
    }

    pub fn update(&mut self, phases: &Phases) {
        for share in &mut self.0 {
            share.sums.update(phases);
        }
    }

    pub fn certain_count(&self, phases: &Phases) -> u64 {
        self.0.iter().map(|share| share.sums.certain(phases).count).sum()
    }

    /// Gives the index and the total of each share that has any.
    pub fn totals(&self, folds_minor_lines: bool, phases: &Phases) -> Vec<(usize, Sum)> {
        let all = self.0.iter().map(|share| share.sums.total(phases)).enumerate();
        let mut totals: Vec<_> = all.filter(|(_, sum)| sum.count > 0).collect();
        if folds_minor_lines {
            totals.sort_by_key(|(_, sum)| std::cmp::Reverse(sum.nanos));
            let least = totals.iter().map(|(_, sum)| sum.nanos / MINOR_SHARE).fold(0, u64::saturating_add);
            while totals.len() > 1
                && let Some((_, minor)) = totals.pop_if(|(_, sum)| sum.nanos < least)
            {
                totals[0].1.add(&minor);
            }
        }
        totals
    }
}
