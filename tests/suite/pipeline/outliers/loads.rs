//! The host's time before a load counts as compiling only where a compiler can have spent it.

use cupti_otel::internal::model::event::*;

use super::explain;
use super::server::{Server, USUAL_KERNEL, millis};

const CUBLAS_KERNELS: [&str; 2] = [
    "nvjet_sm90_tst_64x8_64x16_4x1_v_bz_TNT",
    "_ZN7cutlass7Kernel2I42cutlass_80_simt_sgemm_128x32_8x5_nn_align1EEvNT_6ParamsE",
];

/// Loads a cubin as a library, after a pause on the host. Both times are in milliseconds.
fn load_cubin(server: &mut Server, pause: u64, load: u64) {
    server.rest(pause);
    let call = server.call("cuLibraryLoadData", CallKind::LoadModule);
    server.program.now = call.end + millis(load);
    server.program.event(Event::Call(Call { end: server.program.now, launched: Launched::CompiledCode, ..call }));
}

#[test]
fn a_compile_is_a_code_load_though_the_request_looked_finished_meanwhile() {
    let load = |function: &'static str| {
        move |server: &mut Server| {
            server.rest(3000);
            let call = server.call(function, CallKind::LoadModule);
            server.program.event(Event::Call(call));
        }
    };
    assert_eq!(explain(load("cuModuleLoadData")).0, "code_load");
    assert_eq!(explain(load("cuLibraryLoadData")).0, "host", "the runtime loads a library at any first use");
}

#[test]
fn the_pause_before_a_cubin_is_a_compile_unless_the_kernel_came_with_cublas() {
    let cause_with = |kernel| explain(|server| (load_cubin(server, 80, 0), server.launch(kernel, USUAL_KERNEL)).1).0;
    assert_eq!(["payoff", "cudnn_generated_fort_native_sdpa"].map(cause_with), ["code_load"; 2]);
    assert_eq!(CUBLAS_KERNELS.map(cause_with), ["host"; 2]);
}

#[test]
fn a_captured_launch_tells_whose_the_cubin_was_too() {
    let (cause, evidence) = explain(|server| {
        load_cubin(server, 80, 0);
        let launched = Launched::Kernel { name: server.program.name(CUBLAS_KERNELS[0]), blocks: 1 };
        let call = server.call("cuLaunchKernel", CallKind::Kernel);
        server.program.event(Event::Call(Call { launched, captured: true, ..call }));
    });
    assert_eq!(cause, "host", "{evidence}");
}

#[test]
fn a_delay_with_launches_between_it_and_the_cubin_is_the_hosts() {
    let (cause, evidence) = explain(|server| {
        server.rest(80);
        server.layers(1);
        load_cubin(server, 4, 0);
        server.launch("payoff", USUAL_KERNEL);
    });
    assert_eq!(cause, "host", "{evidence}");
}

#[test]
fn the_short_pauses_in_which_cublas_prepares_its_cubins_are_part_of_loading_them() {
    for (pause, load) in [(4, 0), (20, 9)] {
        let (cause, evidence) = explain(|server| {
            for _ in 0..6 {
                load_cubin(server, pause, load);
                server.launch(CUBLAS_KERNELS[0], USUAL_KERNEL);
            }
        });
        assert_eq!(cause, "code_load", "{evidence}");
    }
}
