//! Sends encoded OTLP requests from a private runtime.
