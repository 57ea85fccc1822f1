//! Sees the program's calls of the driver with no CUPTI, through the hooks that `preload/hooks.c` puts in front of it.
//!
//! `hooks` is our side of that library. Every hooked call passes the `turnstile`, so that CUPTI can be detached at a
//! moment when no call is in flight. `arguments` and `this_call` supply what CUPTI would have told a callback, so a call
//! that is seen here goes through the same code, and gives the same events.
#![allow(unsafe_code)]

pub mod arguments;
pub mod checkpoints;
pub mod context_ends;
pub mod hooks;
pub mod instantiation;
pub mod purpose;
pub mod this_call;
pub mod turnstile;
