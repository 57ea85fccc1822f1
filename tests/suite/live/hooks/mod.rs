//! The hooks are preloaded into every child process, and must change nothing for any of them.

use std::process::Command;

use crate::support::stand_in::{Cuda, built, cc, clean_command, hooks, source, succeed};
use crate::support::traced::{COMMAND, Program, counts};

/// Runs a C program of this folder under the hooks, with `driver.c` as its driver.
#[track_caller]
fn call_through_hooks(program: &str) {
    let (folder, sources) = (tempfile::tempdir().unwrap(), source("tests/suite/live/hooks"));
    let compile = |file, flags: &[&str]| succeed(cc().current_dir(&folder).arg(sources.join(file)).args(flags));
    compile("driver.c", &["-shared", "-fPIC", "-o", "libcuda.so.1"]);
    compile(program, &["-fPIC", "libcuda.so.1", "-ldl", "-o", "caller"]);
    let mut caller = Command::new(folder.path().join("caller"));
    succeed(caller.env("LD_LIBRARY_PATH", folder.path()).env("LD_PRELOAD", hooks()).env("LD_BIND_NOW", "1"));
}

#[test]
fn every_argument_reaches_the_driver_and_the_stack_unwinds_through_a_hook() {
    call_through_hooks("caller.c");
}

#[test]
fn a_hook_reads_nothing_past_the_top_of_a_coroutines_stack() {
    call_through_hooks("coroutines.c");
}

#[test]
fn dlsym_means_what_it_did() {
    assert_eq!(Program::scenario("look_ups").hooked().trace().stdout, "done\n");
}

#[test]
#[ignore = "needs musl-gcc"]
fn a_child_that_is_linked_to_musl_keeps_its_dlsym() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("look_up.c"), folder.path().join("look_up"));
    std::fs::write(
        &source,
        "#include <dlfcn.h>\nint main(void) { return !dlsym(0, \"puts\") || dlsym(0, \"cuInit\"); }",
    )
    .unwrap();
    succeed(Command::new("musl-gcc").arg(source).arg("-o").arg(&program));
    succeed(Command::new(program).env("LD_PRELOAD", hooks()));
}

#[test]
fn a_program_with_address_sanitizer_starts_under_run_and_after_install() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("empty.c"), "int main(void) { return 0; }").unwrap();
    succeed(cc().current_dir(&folder).args(["empty.c", "-fsanitize=address", "-o", "empty"]));
    for script in [r#""$0" run -- ./empty"#, r#"eval "$("$0" install opt)" && ./empty"#] {
        succeed(clean_command("sh", Cuda::V13_0).current_dir(&folder).args(["-c", script, COMMAND]));
    }
}

#[test]
fn a_launch_that_another_library_leads_through_two_hooks_counts_once() {
    let both = format!("{}:{}", hooks(), built("interposer.so").display());
    let outcome = Program::scenario("usual_launches_while_detached").hooked().env("LD_PRELOAD", both).trace();
    assert_eq!(outcome.metrics.by("gpu.kernel.launches", "gpu.kernel.name")["plain"], 1001.0);
}

#[test]
fn a_graph_can_be_made_while_a_library_is_loaded_although_no_thread_can_start() {
    let outcome = Program::scenario("graph_in_a_constructor").hooked().env("PLUGIN", built("graph_at_load.so")).trace();
    assert_eq!(outcome.kernels(), counts(&[("node", 1), ("plain", 1)]));
}

#[test]
fn run_preloads_the_hooks_only_if_cupti_may_be_detached_and_keeps_the_users_own() {
    let theirs = built("plugin.so");
    let preloaded = |detach| {
        let mut command = clean_command(COMMAND, Cuda::V13_0);
        command.args(["run", "--", "printenv", "LD_PRELOAD"]).env("CUPTI_OTEL_DETACH", detach);
        String::from_utf8(command.env("LD_PRELOAD", &theirs).output().unwrap().stdout).unwrap()
    };
    assert_eq!(preloaded("off"), format!("{}\n", theirs.display()));
    let both = preloaded("auto");
    assert!(
        both.starts_with(&format!("{}:", theirs.display())) && both.ends_with("/libcupti_otel_hooks.so\n"),
        "{both}"
    );
}
