//! A `tokio` service whose requests launch kernels, each under its own span, traced with no command in front.
//!
//!     OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 cargo run --example tokio_service
//!
//! It serves 64 concurrent requests and ends. Request `n` launches `n` kernels, from whichever threads poll it.
#![allow(unsafe_code, clippy::print_stdout)]

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaFunction, DriverError, LaunchConfig, PushKernelArg, sys};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::task::JoinSet;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;

const SERVICE: &str = "tokio-service";
const LENGTH: u32 = 1 << 16;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The service's own spans, as any Rust service would send them.
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_tonic().build()?;
    let resource = Resource::builder().with_service_name(SERVICE).build();
    let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
    let own_spans = tracing_opentelemetry::layer().with_tracer(provider.tracer(SERVICE));
    let own_spans = own_spans.with_filter(filter_fn(|span| span.target() == module_path!()));

    // These two lines put the GPU's work under them.
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(own_spans).with(cupti_otel::layer()))?;
    let gpu = cupti_otel::Builder::new().set("service_name", SERVICE).set("protocol", "grpc").start()?;

    // SAFETY: loads the driver, if there is one.
    if !unsafe { sys::is_culib_present() } {
        return Err("this example needs an NVIDIA GPU".into());
    }
    let context = CudaContext::new(0)?;
    let kernel =
        context.load_module(include_str!("../src/cli/demo/vector_add.ptx").into())?.load_function("vector_add")?;
    let requests: JoinSet<_> = (1..=64).map(|kernels| serve(Arc::clone(&context), kernel.clone(), kernels)).collect();
    let sums = requests.join_all().await.into_iter().collect::<Result<Vec<f32>, _>>()?;
    println!("served {} requests, whose sums add up to {}", sums.len(), sums.iter().sum::<f32>());

    gpu.shutdown();
    Ok(tokio::task::spawn_blocking(move || provider.shutdown()).await??)
}

#[tracing::instrument(name = "POST /sum", skip(context, kernel))]
async fn serve(context: Arc<CudaContext>, kernel: CudaFunction, kernels: u32) -> Result<f32, DriverError> {
    let stream = context.new_stream()?;
    let ones = stream.clone_htod(&vec![1.0_f32; LENGTH as usize])?;
    let mut sum = stream.alloc_zeros::<f32>(LENGTH as usize)?;
    for _ in 0..kernels {
        // SAFETY: the arguments are the kernel's, and both vectors have this length.
        unsafe {
            stream
                .launch_builder(&kernel)
                .arg(&mut sum)
                .arg(&ones)
                .arg(&LENGTH)
                .launch(LaunchConfig::for_num_elems(LENGTH))
        }?;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let sum = stream.clone_dtoh(&sum)?;
    stream.synchronize()?;
    Ok(sum[0])
}
