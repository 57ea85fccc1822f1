//! The product inside real processes, against the stand-in for CUDA and CUPTI in `tests/stand_in`.

mod backend;
mod collection;
mod commands;
mod contexts;
mod data;
mod doctor;
mod endurance;
mod faults;
mod governor;
mod hostile_names;
mod install;
mod lifetime;
mod manners;
mod neighbours;
#[cfg(debug_assertions)]
mod panics;
mod profilers;
mod ranges;
mod rust_api;
mod source;
mod stress;
mod untraceable;
