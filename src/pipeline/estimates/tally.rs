//! A tally keeps an unbiased total of an amount that is measured only now and then.
//!
//! A launch that was not measured is charged the mean of the latest ones that were. When the next window has shown how
//! the mean moved, those launches are put halfway between the two. Windows fall at random, so that has no bias. Scaling
//! a window by its weight would have none either, but is far noisier: it estimates the number of launches too.
//!
//! Launches that were recorded on demand, such as a sampled request's, may be unlike the rest. They only improve a
//! guess.
//!
//! A rare long run is left out of the mean. Each such run is measured by its stream, and would otherwise count twice.

use crate::model::event::Recorded;

/// The mean follows about this many of the latest samples, or the latest window if that had more.
const MEMORY: f64 = 8.0;
/// A long run is at least this far above what is expected, and at least twice as long.
const MIN_LONG_RUN_NANOS: u64 = 5_000_000;

pub fn is_long_run(nanos: u64, expected: u64) -> bool {
    nanos.saturating_sub(expected) >= expected.max(MIN_LONG_RUN_NANOS)
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    mean: f64,
    /// This is zero while the mean is a guess.
    samples: f64,
    /// A guess rests on this many launches.
    hints: f64,
    has_mean: bool,
    /// These are the open window's sum and count.
    window: (f64, f64),
    /// This many launches have been charged the present mean.
    charged: f64,
    /// Counters cannot go down, so what is below zero comes off later charges.
    owed: f64,
    /// Each bit says whether one of the latest samples was a long run.
    long_runs: u16,
}

impl Tally {
    /// Starts from a guess, which the first samples replace.
    pub fn guessing(mean: Option<f64>) -> Self {
        Self { mean: mean.unwrap_or(0.0), has_mean: mean.is_some(), ..Self::default() }
    }

    /// Starts after this many launches that could not be charged at all. If there is a guess, they are owed that.
    pub fn after(launches: u64, guess: Option<f64>) -> Self {
        let charged = launches as f64;
        Self { charged, owed: charged * guess.unwrap_or(0.0), ..Self::guessing(guess) }
    }

    #[inline]
    pub fn mean(&self) -> Option<f64> {
        self.has_mean.then_some(self.mean)
    }

    pub fn is_guess(&self) -> bool {
        self.samples == 0.0
    }

    /// Whether long runs are so common that the mean has them.
    pub fn is_erratic(&self) -> bool {
        self.long_runs.count_ones() > 1
    }

    /// This many launches that were charged a guess have since been measured together, so nothing more is owed for them.
    pub fn settle(&mut self, launches: u64) {
        self.charged = (self.charged - launches as f64).max(0.0);
    }

    /// Does what `measured` does, for an amount that is a time.
    #[inline]
    pub fn measured_time(&mut self, nanos: u64, recorded: Recorded) -> u64 {
        let is_long = self.has_mean && !self.is_guess() && is_long_run(nanos, self.mean as u64);
        if recorded != Recorded::OnDemand {
            self.long_runs = self.long_runs << 1 | u16::from(is_long);
        }
        if is_long && !self.is_erratic() { self.pay() } else { self.measured(nanos, recorded) }
    }

    /// Returns what to charge beyond the amount itself.
    #[inline]
    pub fn measured(&mut self, amount: u64, recorded: Recorded) -> u64 {
        if recorded != Recorded::OnDemand {
            self.window = (self.window.0 + amount as f64, self.window.1 + 1.0);
            if recorded.stands_for() <= 1 || !self.has_mean {
                self.close_window();
            }
        } else if self.samples == 0.0 {
            self.improve_guess(amount as f64);
        }
        self.pay()
    }

    /// Gives a tally with no mean a guess, which the first sample replaces. Returns what to charge for earlier
    /// launches.
    pub fn assume(&mut self, mean: f64) -> u64 {
        self.improve_guess(mean);
        self.hints = 0.0;
        self.pay()
    }

    fn improve_guess(&mut self, amount: f64) {
        self.hints += 1.0;
        let moved = (amount - self.mean) / self.hints;
        self.mean += moved;
        self.owed += self.charged * moved;
        self.has_mean = true;
    }

    /// Returns what to charge.
    #[inline]
    pub fn unmeasured(&mut self) -> u64 {
        if self.window.1 > 0.0 {
            self.close_window();
        }
        self.charged += 1.0;
        self.owed += self.mean;
        self.pay()
    }

    #[inline]
    fn close_window(&mut self) {
        let (sum, count) = std::mem::take(&mut self.window);
        let moved = (sum / count - self.mean) * count / (self.samples + count);
        self.owed += std::mem::take(&mut self.charged) * if self.samples > 0.0 { moved / 2.0 } else { moved };
        self.mean += moved;
        self.samples = MEMORY.min(self.samples + count);
        self.has_mean = true;
    }

    #[inline]
    fn pay(&mut self) -> u64 {
        // The conversion is to a signed integer, since x86 converts only those in one instruction.
        let paid = (self.owed as i64).max(0);
        self.owed -= paid as f64;
        paid as u64
    }
}
