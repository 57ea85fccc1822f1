//! The product inside real processes, against the stand-in for CUDA and CUPTI in `tests/stand_in`.

mod annotations;
mod backend;
mod bursts;
mod collection;
mod commands;
mod contexts;
mod data;
mod doctor;
mod endurance;
mod export;
mod faults;
mod hooks;
mod hostile_names;
mod install;
mod lifetime;
mod manners;
mod memory;
mod missed_exits;
mod neighbours;
mod nvml;
mod outliers;
mod overhead;
#[cfg(debug_assertions)]
mod panics;
mod profilers;
mod ranges;
mod relay;
mod run;
mod rust_api;
mod session;
mod source;
mod stress;
mod telemetry;
mod termination;
mod untraceable;
