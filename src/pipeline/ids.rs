//! Trace and span ids. They follow from a seed, so a replay can give the same ones as the live run.

pub struct Ids(fastrand::Rng);

impl Ids {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    #[inline]
    pub fn span(&mut self) -> [u8; 8] {
        self.0.u64(..).max(1).to_be_bytes()
    }

    pub fn trace(&mut self) -> [u8; 16] {
        self.0.u128(..).max(1).to_be_bytes()
    }
}
