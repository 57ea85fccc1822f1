//! What it costs a Rust thread to say which span it is in. Each iteration is two switches: in, and out again.

use criterion::{Criterion, criterion_group, criterion_main};
use opentelemetry::Context;
use opentelemetry::trace::{TraceContextExt, Tracer, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::layer::SubscriberExt;

fn enter_and_leave(criterion: &mut Criterion) {
    let tracer = SdkTracerProvider::builder().build().tracer("bench");
    let context = Context::new().with_span(tracer.start("request"));
    criterion.bench_function("cupti_otel::enter", |bencher| bencher.iter(|| drop(cupti_otel::enter(&context))));

    let opentelemetry =
        || tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer.clone()));
    let mut with_subscriber = |name, subscriber: tracing::Dispatch| {
        let span = tracing::dispatcher::with_default(&subscriber, || tracing::info_span!("request"));
        criterion.bench_function(name, |bencher| bencher.iter(|| drop(span.enter())));
    };
    with_subscriber("tracing span, without our layer", opentelemetry().into());
    with_subscriber("tracing span, with our layer", opentelemetry().with(cupti_otel::layer()).into());
}

criterion_group!(benches, enter_and_leave);
criterion_main!(benches);
