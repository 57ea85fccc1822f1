//! The product inside real processes, against the stand-in for CUDA and CUPTI in `tests/stand_in`.

mod collection;
mod commands;
mod contexts;
mod doctor;
mod lifetime;
mod manners;
mod ranges;
mod rust_api;
mod source;
mod untraceable;
