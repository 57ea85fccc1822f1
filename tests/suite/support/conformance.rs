//! Holds our requests against `opentelemetry-otlp`'s.

use std::sync::Arc;

use cupti_otel::internal::exporter::Exporter;
use cupti_otel::internal::settings::Protocol;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};

use super::export::{PROTOCOLS, settings};
use super::receiver::Receiver;
use super::samples::batch_of;
use super::{HANG, hang_deadline};

/// For each protocol, a receiver gets the same spans from us as from `opentelemetry-otlp` given them as `SpanData`.
pub fn assert_conforms(requests: &[ExportTraceServiceRequest]) {
    // Building a tonic channel needs a runtime, which must then outlive it.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    for protocol in PROTOCOLS {
        let ours = received(requests, |url| Exporter::start(&settings(url, protocol), Arc::default()).unwrap());
        let theirs = received(requests, |url| {
            let _entered = runtime.enter();
            Exporter::with_span_exporter(&settings(url, protocol), Arc::default(), reference(url, protocol)).unwrap()
        });
        assert_eq!(ours.len(), requests.iter().map(|request| batch_of(request).spans as usize).sum::<usize>());
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(&theirs) {
            assert_eq!(ours, theirs, "{protocol:?}");
        }
    }
}

fn reference(url: &str, protocol: Protocol) -> SpanExporter {
    let http = |protocol| {
        let builder = SpanExporter::builder().with_http().with_protocol(protocol);
        builder.with_endpoint(format!("{url}/v1/traces")).with_timeout(HANG).build()
    };
    match protocol {
        Protocol::Grpc => SpanExporter::builder().with_tonic().with_endpoint(url).with_timeout(HANG).build(),
        Protocol::HttpProtobuf => http(opentelemetry_otlp::Protocol::HttpBinary),
        Protocol::HttpJson => http(opentelemetry_otlp::Protocol::HttpJson),
    }
    .unwrap()
}

/// Each span alone with its scope and resource, in a fixed order.
fn received(requests: &[ExportTraceServiceRequest], start: impl Fn(&str) -> Exporter) -> Vec<ResourceSpans> {
    let receiver = Receiver::start();
    let exporter = start(&receiver.url());
    for request in requests {
        exporter.send_spans(batch_of(request));
        assert!(exporter.flush(hang_deadline()));
        assert_eq!(exporter.status().last_error, None);
    }
    let mut singles = Vec::new();
    for mut resource in receiver.trace_requests().into_iter().flat_map(|request| request.resource_spans) {
        // The SDK keeps a resource in a hash map.
        resource.resource.get_or_insert_default().attributes.sort_by(|a, b| a.key.cmp(&b.key));
        for mut scope in std::mem::take(&mut resource.scope_spans) {
            for mut span in std::mem::take(&mut scope.spans) {
                // OTLP defines a missing status as an unset one.
                span.status.get_or_insert_default();
                let order = (span.trace_id.clone(), span.span_id.clone());
                let scope_spans = vec![ScopeSpans { spans: vec![span], ..scope.clone() }];
                singles.push((order, ResourceSpans { scope_spans, ..resource.clone() }));
            }
        }
    }
    singles.sort_by(|a, b| a.0.cmp(&b.0));
    singles.into_iter().map(|(_, single)| single).collect()
}
