//! An unbiased total of an amount that is measured only now and then.
//!
//! Each launch that was not measured is charged the mean of earlier ones. A measured launch that stands for `weight`
//! launches then corrects that by `weight - 1` times its own difference from the mean. Scaling alone would be unbiased
//! too, but far noisier, since it would estimate the number of launches as well, which we know.

/// The mean follows about this many of the latest samples, or the latest window if that had more.
const MEMORY: f64 = 8.0;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    mean: f64,
    /// Zero until there is a mean.
    samples: f64,
    /// The open window's sum and count. The mean stands still meanwhile, or it would hide the error that it made.
    window: (f64, f64),
    /// Not yet charged. Counters cannot go down, so what is below zero comes off later charges.
    owed: f64,
    /// Launches from before there was a mean.
    unpriced: f64,
}

impl Tally {
    /// Starts from a guess, which the first sample replaces.
    pub fn guessing(mean: Option<f64>) -> Self {
        mean.map_or_else(Self::default, |mean| Self { mean, samples: f64::MIN_POSITIVE, ..Self::default() })
    }

    pub fn unpriced(launches: u64) -> Self {
        Self { unpriced: launches as f64, ..Self::default() }
    }

    #[inline]
    pub fn mean(&self) -> Option<f64> {
        (self.samples > 0.0).then_some(self.mean)
    }

    /// Returns what to charge beyond the amount itself.
    #[inline]
    pub fn measured(&mut self, amount: u64, weight: f32) -> u64 {
        let amount = amount as f64;
        if self.samples > 0.0 && weight > 1.0 {
            self.owed += f64::from(weight - 1.0) * (amount - self.mean);
            self.window = (self.window.0 + amount, self.window.1 + 1.0);
        } else {
            self.owed += std::mem::take(&mut self.unpriced) * amount;
            self.learn(amount, 1.0);
        }
        self.pay()
    }

    /// Returns what to charge.
    #[inline]
    pub fn unmeasured(&mut self) -> u64 {
        if self.window.1 > 0.0 {
            let (sum, count) = std::mem::take(&mut self.window);
            self.learn(sum / count, count);
        }
        self.unpriced += f64::from(self.samples == 0.0);
        self.owed += self.mean;
        self.pay()
    }

    #[inline]
    fn learn(&mut self, mean: f64, count: f64) {
        self.mean += (mean - self.mean) * count / (self.samples + count);
        self.samples = MEMORY.min(self.samples + count);
    }

    #[inline]
    fn pay(&mut self) -> u64 {
        let paid = self.owed as u64;
        self.owed -= paid as f64;
        paid
    }
}
