//! OpenTelemetry traces and metrics for any CUDA program.

#[cfg(feature = "cli")]
mod cli;
mod exporter;
mod guest;
mod ledger;
mod resource;
mod settings;

/// For the command, the tests and the benchmarks. Not part of the API: it changes without notice.
#[doc(hidden)]
pub mod internal {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    #[cfg(feature = "cli")]
    expose!(cli);
    expose!(exporter, guest, ledger, resource, settings);
}
