//! Other copies of libcupti on the machine, and other users of it in the process.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::stand_in::Cuda;
use crate::support::traced::{Program, counts};
use crate::support::wait_until;

#[test]
fn the_mapped_libcupti_is_used_then_the_python_environments_then_the_toolkits() {
    let copies = [
        "mapped/libcupti.so.13",
        "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libcupti.so.13",
        "toolkit/extras/CUPTI/lib64/libcupti.so.13",
    ];
    for (best, chosen) in copies.iter().enumerate() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().canonicalize().unwrap().join(path);
        copies.iter().for_each(|copy| fs::create_dir_all(at(copy).parent().unwrap()).unwrap());
        // The stand-in is one file, so the driver's file name decides whether a libcupti counts as mapped.
        let file = at(if best == 0 { chosen } else { "driver" });
        fs::copy(Cuda::V13_0.folder().join("libcuda.so.1"), &file).unwrap();
        for link in copies[best.max(1)..].iter().chain(&["mapped/libcuda.so.1"]) {
            symlink(&file, at(link)).unwrap();
        }
        let program = Program::scenario("three_kernels").set("log_level", "debug").env("LD_LIBRARY_PATH", at("mapped"));
        let outcome = program.env("VIRTUAL_ENV", at("venv")).env("CUDA_HOME", at("toolkit")).start().finish();
        assert!(outcome.stderr.contains(&format!("using {} ", at(chosen).display())), "{}", outcome.stderr);
        assert_eq!(outcome.kernels(), counts(&[("add", 3)]));
    }
}

#[test]
fn of_two_mapped_copies_tritons_is_passed_over() {
    let root = tempfile::tempdir().unwrap();
    let copy_into = |folder: &str| {
        let file = root.path().canonicalize().unwrap().join(folder).join("libcupti.so.13");
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::copy(Cuda::V13_0.folder().join("libcuda.so.1"), &file).unwrap();
        file
    };
    let (programs, tritons) = (copy_into("program"), copy_into("triton"));
    symlink(&programs, programs.with_file_name("libcuda.so.1")).unwrap();
    let program = Program::scenario("with_a_file_mapped").env("MAPPED_FILE", &tritons).set("log_level", "debug");
    let outcome = program.env("LD_LIBRARY_PATH", programs.parent().unwrap()).start().finish();
    assert!(outcome.stderr.contains(&format!("using {} ", programs.display())), "{}", outcome.stderr);
    assert_eq!(outcome.kernels(), counts(&[("add", 3)]));
}

#[test]
fn a_tool_that_takes_the_buffers_over_is_noticed_while_the_program_runs_and_launches_still_count() {
    for (scenario, launches) in [("takeover", 101.0), ("takeover_with_our_buffer_lent", 10_002.0)] {
        let run = Program::scenario(scenario).set("mode", "auto").start();
        wait_until("it is noticed", || !run.stderr().is_empty());
        let outcome = run.finish().said_once("CUPTI gives us no records");
        let metrics = &outcome.metrics;
        assert_eq!((metrics.total("gpu.kernel.launches"), metrics.total("gpu.kernel.duration")), (launches, 1.0));
    }
}
