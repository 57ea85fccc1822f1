//! Seeded nonsense for everything that reads foreign bytes or events. `FUZZ_SEEDS=100000` makes a long run.

mod arbitrary;
mod buffers;
mod cases;
mod frames;
mod limits;
mod recordings;
mod training;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use crate::support::seeds;

#[track_caller]
fn for_each_seed(count: u64, case: impl Fn(&mut Rng)) {
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))).is_err();
    let failed: Vec<u64> = seeds("FUZZ_SEEDS", count).filter(fails).take(30).collect();
    assert!(failed.is_empty(), "seeds that failed: {failed:?}");
}

/// Flips a bit, or overwrites, cuts or repeats a run of bytes, a few times.
fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..16) {
        let start = rng.usize(..=bytes.len());
        let run = start..bytes.len().min(start + rng.usize(1..10));
        match rng.u8(..16) {
            0 => drop(bytes.drain(run)),
            1 => drop(bytes.splice(start..start, bytes[run].to_vec())),
            2..5 => bytes[run].fill(rng.choice([0, 0x7f, 0x80, 0xff]).unwrap()),
            _ => bytes[run].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
}

#[test]
fn the_guided_fuzzers_targets_take_any_bytes() {
    for_each_seed(20, |rng| {
        let input: Vec<u8> = (0..rng.usize(..2000)).map(|_| rng.u8(..) >> rng.u8(..8)).collect();
        [cases::file, cases::events, cases::records].into_iter().for_each(|target| target(&input));
    });
}
