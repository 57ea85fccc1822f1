//! Whether there is a collector at all. At the default endpoint there need not be.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::lock;

/// A refused connection costs microseconds, and a collector that starts late misses this much at most.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);

pub struct Presence(Mutex<State>);

enum State {
    Unknown,
    Absent { checked: Instant },
    Expected,
}

impl Presence {
    pub fn unknown() -> Self {
        Self(Mutex::new(State::Unknown))
    }

    pub fn expected() -> Self {
        Self(Mutex::new(State::Expected))
    }

    /// From now on silence is an outage.
    pub fn answered(&self) {
        *lock(&self.0) = State::Expected;
    }

    pub fn unanswered(&self) {
        let mut state = lock(&self.0);
        if !matches!(*state, State::Expected) {
            *state = State::Absent { checked: Instant::now() };
        }
    }

    pub fn is_absent(&self) -> bool {
        matches!(*lock(&self.0), State::Absent { .. })
    }

    pub fn is_worth_trying(&self) -> bool {
        !matches!(*lock(&self.0), State::Absent { checked } if checked.elapsed() < LOOK_AGAIN_AFTER)
    }
}
