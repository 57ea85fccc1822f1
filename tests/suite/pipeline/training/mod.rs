//! A training loop's steps, phases and layers, in traces, metrics, findings and causes.

mod memory;
mod nesting;
mod times;
mod traces;
pub mod trainer;

use cupti_otel::internal::settings::Mode;

use self::trainer::Trainer;
use crate::support::collected::{Collected, in_mode};

pub fn full() -> Trainer {
    Trainer::new(&in_mode(Mode::Full))
}

pub fn auto() -> Trainer {
    Trainer::new(&in_mode(Mode::Auto))
}

/// Such as `3 train step > gpu work > forward`.
fn paths(collected: &Collected, operation: &str) -> Vec<String> {
    collected.spans.paths(operation).into_iter().map(|(path, count)| format!("{count} {path}")).collect()
}

/// Gives the four phases' paths under `above`, each this many times.
fn phases_under(count: usize, above: &str) -> [String; 4] {
    ["backward", "data", "forward", "optimizer"].map(|phase| format!("{count} {above} > {phase}"))
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() <= expected * 0.02, "{found} is not near {expected}");
}
