//! Names the process that the telemetry comes from.
