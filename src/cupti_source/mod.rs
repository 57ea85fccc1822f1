//! Turns CUPTI's callbacks and activity records into plain events. Nothing outside this folder sees a CUPTI type.
//!
//! The program's threads run our `callbacks`, which post to the event queue, while CUPTI fills `activity` buffers. The
//! `control` thread flushes those. The worker calls [`Source::poll`], which gathers it all in order.
//!
//! Each module here imports only from those that are declared after it.
#![allow(unsafe_code)]

mod source;

mod control;

mod bursts;

pub mod callbacks;

pub mod session;

mod profiler;

pub mod pc_sampling;

pub mod activity;

mod arbiter;
mod catalog;
pub mod launch_leak;
pub mod other_tools;

pub mod ffi;

pub mod quirks;

pub use self::bursts::{PROCESSOR_CAN_DETACH, obstacle_in_settings};
pub use self::source::{Attachment, ExitHandle, Progress, SessionCalls, Source, share_cupti};
