//! Short runs with threads, forks, ranges, pauses and an end at a random moment. `STRESS_SEEDS=1000` makes more.

use std::panic::catch_unwind;

use crate::support::seeds;
use crate::support::stand_in::Cuda;
use crate::support::traced::Program;

const AT_ONCE: usize = 4;

fn survives(seed: u64) -> bool {
    let run = || {
        let program = Program::scenario("stress").env("STRESS_SEED", seed.to_string());
        let cuda = Cuda::RELEASES[seed as usize / 4 % Cuda::RELEASES.len()];
        let program = program.on(cuda).set("mode", ["full", "auto"][seed as usize % 2]);
        // These runs are too short for `auto` to switch the records by itself.
        let program = if seed % 4 == 3 { program.env("CUPTI_OTEL_INTERNAL_RESTLESS", "1") } else { program };
        let program = program.set("pc_sampling", ["off", "off", "off", "on", "armed"][seed as usize % 5]);
        let status = program.trace().status;
        assert!(matches!(status.code(), Some(0 | 5 | 41)), "{status}");
    };
    catch_unwind(run).is_ok()
}

#[test]
fn no_run_hangs_crashes_or_changes_its_output() {
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let share = |first| seeds("STRESS_SEEDS", 40).skip(first).step_by(AT_ONCE);
        let failures = move |first| share(first).filter(|&seed| !survives(seed)).collect::<Vec<_>>();
        let runners: Vec<_> = (0..AT_ONCE).map(|first| scope.spawn(move || failures(first))).collect();
        runners.into_iter().flat_map(|runner| runner.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "seeds that failed: {failed:?}");
}
