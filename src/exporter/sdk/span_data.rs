//! OTLP spans as the SDK's types: the reverse of what `opentelemetry-proto` offers.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Event, Link, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId};
use opentelemetry::{Array, InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_proto::tonic::common::v1 as common;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Otlp;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span, SpanFlags, span};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

pub fn convert(source: ResourceSpans) -> (Resource, Vec<SpanData>) {
    let attributes = attributes(source.resource.unwrap_or_default().attributes);
    let resource = if source.schema_url.is_empty() {
        Resource::builder_empty().with_attributes(attributes)
    } else {
        Resource::builder_empty().with_schema_url(attributes, source.schema_url)
    };
    let spans = source.scope_spans.into_iter().flat_map(|source| {
        let scope = scope(source.scope.unwrap_or_default(), source.schema_url);
        source.spans.into_iter().map(move |span| span_data(span, scope.clone()))
    });
    (resource.build(), spans.collect())
}

fn scope(source: common::InstrumentationScope, schema_url: String) -> InstrumentationScope {
    let mut scope = InstrumentationScope::builder(source.name).with_attributes(attributes(source.attributes));
    if !source.version.is_empty() {
        scope = scope.with_version(source.version);
    }
    if !schema_url.is_empty() {
        scope = scope.with_schema_url(schema_url);
    }
    scope.build()
}

fn span_data(span: Span, instrumentation_scope: InstrumentationScope) -> SpanData {
    let span_kind = match span.kind() {
        span::SpanKind::Unspecified | span::SpanKind::Internal => SpanKind::Internal,
        span::SpanKind::Server => SpanKind::Server,
        span::SpanKind::Client => SpanKind::Client,
        span::SpanKind::Producer => SpanKind::Producer,
        span::SpanKind::Consumer => SpanKind::Consumer,
    };
    let status = span.status.unwrap_or_default();
    let mut events = SpanEvents::default();
    events.events = span.events.into_iter().map(event).collect();
    events.dropped_count = span.dropped_events_count;
    let mut links = SpanLinks::default();
    links.links = span.links.into_iter().map(link).collect();
    links.dropped_count = span.dropped_links_count;
    SpanData {
        // On a span, the remote flag describes its parent.
        span_context: context(&span.trace_id, &span.span_id, span.flags, false, &span.trace_state),
        parent_span_id: span_id(&span.parent_span_id),
        parent_span_is_remote: is_remote(span.flags),
        span_kind,
        name: span.name.into(),
        start_time: time(span.start_time_unix_nano),
        end_time: time(span.end_time_unix_nano),
        attributes: attributes(span.attributes),
        dropped_attributes_count: span.dropped_attributes_count,
        events,
        links,
        status: match status.code() {
            StatusCode::Unset => Status::Unset,
            StatusCode::Ok => Status::Ok,
            StatusCode::Error => Status::error(status.message),
        },
        instrumentation_scope,
    }
}

fn event(event: span::Event) -> Event {
    Event::new(event.name, time(event.time_unix_nano), attributes(event.attributes), event.dropped_attributes_count)
}

fn link(link: span::Link) -> Link {
    let context = context(&link.trace_id, &link.span_id, link.flags, is_remote(link.flags), &link.trace_state);
    Link::new(context, attributes(link.attributes), link.dropped_attributes_count)
}

fn context(trace: &[u8], span: &[u8], flags: u32, is_remote: bool, state: &str) -> SpanContext {
    let trace_id = trace.try_into().map_or(TraceId::INVALID, TraceId::from_bytes);
    SpanContext::new(
        trace_id,
        span_id(span),
        TraceFlags::new(flags as u8),
        is_remote,
        state.parse().unwrap_or_default(),
    )
}

fn span_id(bytes: &[u8]) -> SpanId {
    bytes.try_into().map_or(SpanId::INVALID, SpanId::from_bytes)
}

fn is_remote(flags: u32) -> bool {
    flags & SpanFlags::ContextIsRemoteMask as u32 != 0
}

fn time(unix_nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_nanos)
}

fn attributes(source: Vec<common::KeyValue>) -> Vec<KeyValue> {
    source.into_iter().filter_map(|pair| Some(KeyValue::new(pair.key, value(pair.value?.value?)?))).collect()
}

/// The SDK has no maps, bytes or mixed arrays, and we make none.
fn value(source: Otlp) -> Option<Value> {
    match source {
        Otlp::StringValue(text) => Some(text.into()),
        Otlp::BoolValue(flag) => Some(flag.into()),
        Otlp::IntValue(number) => Some(number.into()),
        Otlp::DoubleValue(number) => Some(number.into()),
        Otlp::ArrayValue(items) => array(items.values).map(Value::Array),
        _ => None,
    }
}

fn array(items: Vec<common::AnyValue>) -> Option<Array> {
    let mut array = match items.first().and_then(|item| item.value.as_ref()) {
        Some(Otlp::BoolValue(_)) => Array::Bool(Vec::new()),
        Some(Otlp::IntValue(_)) => Array::I64(Vec::new()),
        Some(Otlp::DoubleValue(_)) => Array::F64(Vec::new()),
        _ => Array::String(Vec::new()),
    };
    for item in items {
        match (&mut array, item.value?) {
            (Array::Bool(flags), Otlp::BoolValue(flag)) => flags.push(flag),
            (Array::I64(numbers), Otlp::IntValue(number)) => numbers.push(number),
            (Array::F64(numbers), Otlp::DoubleValue(number)) => numbers.push(number),
            (Array::String(texts), Otlp::StringValue(text)) => texts.push(StringValue::from(text)),
            _ => return None,
        }
    }
    Some(array)
}
