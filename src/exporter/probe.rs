//! Tries each destination once, with a request that holds no telemetry.

use std::sync::Arc;

use bytes::Bytes;

use super::ExportError;
use super::otlp::OtlpSink;
use super::sink::{Failure, Signal, Sink};
use crate::settings::{Destination, ExportSettings, Protocol};

/// One resource with nothing in it, which is encoded alike for both signals. Some servers refuse a body of no bytes.
const EMPTY_REQUEST: &[u8] = &[0x0a, 0x00];

pub struct Probed {
    pub signal: Signal,
    /// Without credentials or query.
    pub endpoint: String,
    pub protocol: Protocol,
    pub is_default: bool,
    pub result: Result<(), Failure>,
}

/// One entry for each signal that is on, traces first. Takes no longer than the `timeout` setting.
pub fn probe(settings: &ExportSettings) -> Result<Vec<Probed>, ExportError> {
    let (traces, metrics) = (settings.traces.as_ref(), settings.metrics.as_ref());
    let (trace_sink, metric_sink) = OtlpSink::pair(traces, metrics)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (traces, metrics) = runtime.block_on(async {
        tokio::join!(send(Signal::Traces, trace_sink.zip(traces)), send(Signal::Metrics, metric_sink.zip(metrics)))
    });
    // Dropping it would wait for a name lookup that has already timed out.
    runtime.shutdown_background();
    Ok(traces.into_iter().chain(metrics).collect())
}

async fn send(signal: Signal, to: Option<(OtlpSink, &Destination)>) -> Option<Probed> {
    let (sink, &Destination { protocol, is_default, .. }) = to?;
    let endpoint = sink.name().to_owned();
    let result = Arc::new(sink).send(Bytes::from_static(EMPTY_REQUEST)).await;
    Some(Probed { signal, endpoint, protocol, is_default, result })
}
