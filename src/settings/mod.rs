//! Every setting, resolved from flags, `CUPTI_OTEL_*`, `OTEL_*`, a YAML file and defaults, strongest first.

mod model;

pub use model::*;
