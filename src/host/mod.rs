//! Manners for living in someone else's process. Its signals, `errno`, stderr, environment, loader and memory are not ours.

mod environment;
pub mod epoch;
pub mod health;
pub mod heap;
pub mod loader;
pub mod log;
pub mod memory;
pub mod modules;
pub mod os;
pub mod sync;
#[cfg(feature = "tripwires")]
#[path = "../../tests/tripwires/mod.rs"]
pub mod tripwires;

pub use environment::Environment;
