//! The pipeline's logic, on events that a test writes.

mod bursts;
mod correlation;
mod estimates;
mod faults;
mod findings;
mod limits;
mod metrics;
mod parents;
pub mod program;
mod ranges;
mod steps;
