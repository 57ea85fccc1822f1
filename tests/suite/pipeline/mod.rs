//! The pipeline's logic, on events that a test writes.

mod collectives;
mod conventions;
mod correlation;
mod estimates;
mod faults;
mod findings;
mod folding;
mod hidden;
mod library_ranges;
mod limits;
mod marks;
mod metrics;
mod names;
mod outliers;
mod parents;
pub mod program;
mod ranges;
mod serving;
mod shared_traces;
mod steps;
pub mod training;
