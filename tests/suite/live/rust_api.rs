//! A Rust program that links the crate. Each test runs this binary again, to be that program.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use cupti_otel::{Builder, Step, StepBuilder};
use libloading::Library;
use opentelemetry::Context;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracer, SdkTracerProvider};
use tracing::{Instrument, Subscriber, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry;

use cupti_otel::internal::session::summary_file::FOLDER_VARIABLE;

use crate::support::stand_in::Cuda;
use crate::support::telemetry::{SpanExt, hex, tally};
use crate::support::traced::{Program, counts, span_id};
use crate::support::{HANG, wait_until};

/// The program whose `main` is given. `test` must be the calling test's name.
fn program(test: &str, main: impl FnOnce()) -> Program {
    const IS_PROGRAM: &str = "IS_PROGRAM_OF_A_TEST";
    if env::var_os(IS_PROGRAM).is_some() {
        main();
        std::process::exit(0);
    }
    let test = format!("{}::{test}", module_path!().split_once("::").unwrap().1);
    let words = [env::current_exe().unwrap().into(), test.into(), "--exact".into(), "--nocapture".into()];
    Program::new(words).env(IS_PROGRAM, "1")
}

/// `Function` must be its type in `tests/stand_in/stand_in.h`.
fn cuda<Function: Copy>(name: &str) -> Function {
    // SAFETY: the library is the stand-in.
    static CUDA: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    // SAFETY: the callers below give the header's types.
    *unsafe { CUDA.get(name) }.unwrap()
}

/// Launches kernels of 10 µs named `add`, and waits for them.
fn launch(times: u8) {
    let kernel = cuda::<extern "C" fn(*const c_char, u64) -> *mut c_void>("stand_in_kernel")(c"add".as_ptr(), 10_000);
    (0..times).for_each(|_| assert_eq!(cuda::<extern "C" fn(*mut c_void) -> i32>("stand_in_launch")(kernel), 0));
    assert_eq!(cuda::<extern "C" fn() -> i32>("cudaDeviceSynchronize")(), 0);
}

/// Its trace id and span id have this number in every byte.
fn request(number: u8) -> Context {
    let (trace, span) = (TraceId::from_bytes([number; 16]), SpanId::from_bytes([number; 8]));
    Context::new().with_remote_span_context(SpanContext::new(trace, span, TraceFlags::SAMPLED, true, TraceState::NONE))
}

fn tracer() -> SdkTracer {
    SdkTracerProvider::builder().build().tracer("test")
}

/// Request `n` launches `n` kernels, and yields after each.
fn serve_64_requests(subscriber: impl Subscriber + Send + Sync) {
    tracing::subscriber::set_global_default(subscriber).unwrap();
    let serve = |number| {
        let span = info_span!("request");
        span.set_parent(request(number)).unwrap();
        let work = async move {
            for _ in 0..number {
                launch(1);
                tokio::task::yield_now().await;
            }
        };
        work.instrument(span)
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    runtime.block_on(async { (1..=64).map(serve).collect::<tokio::task::JoinSet<()>>().join_all().await });
}

#[track_caller]
fn assert_each_request_has_its_own(program: Program) {
    let spans = program.trace().spans;
    let by_trace = tally(spans.of("kernel").iter().map(|span| hex(&span.trace_id)));
    assert_eq!(by_trace, (1..=64).map(|number| (span_id(number).repeat(2), number.into())).collect());
    let owners = spans.kernels_by_owner();
    assert!(owners.len() == 64 && (1..=64).all(|remote| !owners.contains_key(&span_id(remote))), "{owners:?}");
}

#[test]
fn the_layer_follows_tasks() {
    let program = program("the_layer_follows_tasks", || {
        Builder::new().start().unwrap();
        serve_64_requests(
            registry().with(tracing_opentelemetry::layer().with_tracer(tracer())).with(cupti_otel::layer()),
        );
    });
    assert_each_request_has_its_own(program.not_injected());
}

#[test]
fn the_layer_may_come_first() {
    let program = program("the_layer_may_come_first", || {
        Builder::new().start().unwrap();
        serve_64_requests(
            registry().with(cupti_otel::layer()).with(tracing_opentelemetry::layer().with_tracer(tracer())),
        );
    });
    assert_each_request_has_its_own(program.not_injected());
}

/// To our version of `tracing-opentelemetry`, a layer of another version is the same as none.
#[test]
fn spans_that_our_tracing_opentelemetry_never_sees_cost_one_line() {
    let program = || {
        program("spans_that_our_tracing_opentelemetry_never_sees_cost_one_line", || {
            Builder::new().start().unwrap();
            tracing::subscriber::set_global_default(registry().with(cupti_otel::layer())).unwrap();
            tracing::debug_span!("detail").in_scope(|| launch(1));
            for _ in 0..3 {
                info_span!("request").in_scope(|| launch(1));
            }
        })
    };
    let (_, version) =
        include_str!("../../../Cargo.toml").split_once("tracing-opentelemetry = { version = \"").unwrap();
    let version = version.split('"').next().unwrap();
    let cause = format!("`request` gets no parent, because no layer of tracing-opentelemetry {version} has seen");
    for program in [program().not_injected(), program()] {
        assert_eq!(program.start().finish().said_once(&cause).kernels(), counts(&[("add", 4)]));
    }
    program().set("log_level", "off").trace();
}

#[test]
fn linked_and_injected_is_traced_once() {
    let program = program("linked_and_injected_is_traced_once", || {
        let gpu = Builder::new().start().unwrap();
        let entered = cupti_otel::enter(&request(1));
        launch(2);
        drop(entered);
        gpu.shutdown();
        launch(1);
    });
    let outcome = program.under_run(&[]).trace();
    assert_eq!(outcome.spans.kernels_by_owner(), [(span_id(1), 2), (String::new(), 1)].into());
    assert_eq!(outcome.summary().records.seen, 8);
}

#[test]
fn guards_steps_and_pauses() {
    let program = program("guards_steps_and_pauses", || {
        Builder::new().start().unwrap();
        let (outer, inner) = (cupti_otel::enter(&request(1)), cupti_otel::enter(&request(2)));
        drop(outer);
        launch(1);
        drop(inner);
        launch(2);
        cupti_otel::pause();
        launch(9);
        cupti_otel::resume();
        let batch = [request(3), request(4)];
        Step::start("decode", &batch).in_scope(|| launch(4));
        batch.iter().for_each(cupti_otel::request_finished);
    });
    let spans = program.not_injected().trace().spans;
    let step = hex(&spans.only("decode").span_id);
    assert_eq!(spans.kernels_by_owner(), [(span_id(2), 1), (String::new(), 2), (step, 4)].into());
    let shares = spans.of("request").into_iter().map(|span| (span.number("gpu.request.busy") * 1e6).round());
    assert_eq!(shares.collect::<Vec<_>>(), [20.0; 2]);
}

#[test]
fn a_step_is_described_and_shared_by_tokens() {
    let program = program("a_step_is_described_and_shared_by_tokens", || {
        Builder::new().start().unwrap();
        let step = Step::builder("prefill").number(7).decode(&request(1), 1).prefill(&request(2), 3);
        let attributes = [KeyValue::new("model", "llama"), KeyValue::new("load", 0.5), KeyValue::new("graph", true)];
        attributes.into_iter().fold(step, StepBuilder::attribute).start().in_scope(|| launch(4));
    });
    let spans = program.not_injected().trace().spans;
    let values = ["gpu.step.number", "gpu.step.tokens", "model", "load", "graph"];
    assert_eq!(values.map(|key| spans.only("prefill").attribute(key).unwrap()), ["7", "4", "llama", "0.5", "true"]);
    let micros = |span: &_, key| (SpanExt::number(span, key) * 1e6).round();
    let parts = |span| ["gpu.request.decode_busy", "gpu.request.prefill_busy"].map(|key| micros(span, key));
    assert_eq!(spans.of("request").into_iter().map(parts).collect::<Vec<_>>(), [[10.0, 0.0], [0.0, 30.0]]);
}

#[test]
fn any_exporter_can_be_flushed_and_shut_down() {
    let program = program("any_exporter_can_be_flushed_and_shut_down", || {
        let exporter = InMemorySpanExporter::default();
        let gpu = Builder::new().span_exporter(exporter.clone()).start().unwrap();
        if gpu.is_active() {
            assert!(Builder::new().start().unwrap_err().to_string().contains("already started"));
            launch(3);
            assert!(gpu.flush(HANG));
            assert_eq!(exporter.get_finished_spans().unwrap().iter().filter(|span| span.name == "add").count(), 3);
            launch(2);
            gpu.shutdown();
            launch(9);
            assert_eq!(cuda::<extern "C" fn() -> i32>("stand_in_has_subscriber")(), 0);
        }
    });
    // With no summary, the receiver is not expected to have the spans.
    let outcome = program.not_injected().env(FOLDER_VARIABLE, "").trace();
    assert_eq!((outcome.kernels(), outcome.metrics.total("gpu.kernel.launches")), (counts(&[]), 5.0));
}

#[test]
fn a_shutdown_that_cupti_12_cannot_follow_at_once_switches_the_records_off_later() {
    let program = program("a_shutdown_that_cupti_12_cannot_follow_at_once_switches_the_records_off_later", || {
        let gpu = Builder::new().start().unwrap();
        if gpu.is_active() {
            let ask = |name| cuda::<extern "C" fn() -> i32>(name)() != 0;
            let (mut stream, mut graph) = (0, 0);
            launch(3);
            cuda::<extern "C" fn(&mut usize) -> i32>("cudaStreamCreate")(&mut stream);
            cuda::<extern "C" fn(usize, i32) -> i32>("cudaStreamBeginCapture")(stream, 0);
            gpu.shutdown();
            assert!(ask("stand_in_records_kernels"), "switching would have broken the capture");
            cuda::<extern "C" fn(usize, &mut usize) -> i32>("cudaStreamEndCapture")(stream, &mut graph);
            wait_until("CUPTI is given up", || !ask("stand_in_records_kernels") && !ask("stand_in_has_subscriber"));
        }
    });
    assert_eq!(program.not_injected().on(Cuda::V12_8).trace().kernels(), counts(&[("add", 3)]));
}

#[test]
fn with_no_driver_it_all_does_nothing() {
    let program = program("with_no_driver_it_all_does_nothing", || {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let threads_before = threads();
        let gpu = Builder::new().start().unwrap();
        wait_until("no thread of ours is left", || threads() == threads_before);
        let _entered = cupti_otel::enter(&request(1));
        Step::start("decode", &[request(2)]).in_scope(cupti_otel::pause);
        cupti_otel::resume();
        assert!(!gpu.is_active() && gpu.flush(HANG));
        gpu.shutdown();
        println!("ran to its end");
    });
    let outcome = program.not_injected().on(Cuda::WithoutDriver).trace();
    assert!(outcome.stdout.ends_with("ran to its end\n") && outcome.metrics.series.is_empty());
}
