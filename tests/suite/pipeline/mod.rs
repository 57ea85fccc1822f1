//! The pipeline's logic, on events that a test writes.

mod correlation;
mod faults;
mod findings;
mod limits;
mod metrics;
mod parents;
mod program;
mod ranges;
mod steps;
