//! OpenTelemetry traces and metrics for any CUDA program, from NVIDIA's CUPTI.
//!
//! Most programs need only the command: `cupti-otel run -- PROGRAM`. A Rust program uses this crate to
//!
//! - put GPU work under its own spans, with [`layer`] or [`enter`];
//! - say which requests a batching [`Step`] serves;
//! - [`pause`] and [`resume`] collection;
//! - trace itself with no command in front, with a [`Builder`].

mod api;
mod c_api;
#[cfg(feature = "cli")]
mod cli;
mod cupti_source;
mod event;
mod exporter;
mod governor;
mod guest;
mod injection;
mod ledger;
mod name_set;
mod pipeline;
mod profile;
mod recording;
mod replay;
#[cfg(feature = "cli")]
mod report;
mod resource;
mod semconv;
mod session;
mod settings;
mod summary;
mod text;

pub use api::{Builder, ContextLayer, Entered, Error, Step, Tracing, enter, layer, pause, request_finished, resume};

/// For the command, the tests and the benchmarks. Not part of the API: it changes without notice.
#[doc(hidden)]
pub mod internal {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    #[cfg(feature = "cli")]
    expose!(cli, report);
    expose!(
        cupti_source,
        event,
        exporter,
        governor,
        guest,
        ledger,
        pipeline,
        profile,
        recording,
        replay,
        resource,
        semconv,
        settings,
        summary
    );
}
