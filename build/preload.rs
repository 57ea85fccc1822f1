//! Compiles the small C libraries that are loaded into a process before its own. The command carries them.
//!
//! They go into programs that we know nothing of, which may have any release of the C library. So they are linked to
//! nothing, and the loader binds what they call to whatever the process has.

use std::env;
use std::error::Error;
use std::path::Path;

pub fn build() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=preload");
    compile(&["preload/environment.c", "preload/signals.c"], "libcupti_otel_preload.so")?;
    compile(&["preload/hooks.c"], "libcupti_otel_hooks.so")
}

/// Makes `library` in `OUT_DIR`.
fn compile(sources: &[&str], library: &str) -> Result<(), Box<dyn Error>> {
    let mut build = cc::Build::new();
    build.files(sources).pic(true).opt_level(2).debug(false).flag("-fvisibility=hidden");
    // Each of these keeps the compiler from adding calls of its own into the C library.
    build.flags(["-ffreestanding", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]);
    // On aarch64 an atomic operation would otherwise call libgcc, which the process may not have.
    build.flag_if_supported("-mno-outline-atomics");
    // Linking is a step of its own, because `-nostdlib` also takes the headers away from Zig's compiler.
    let objects = build.try_compile_intermediates()?;
    let mut linker = build.try_get_compiler()?.to_command();
    linker.args(["-shared", "-nostdlib", "-o"]).arg(Path::new(&env::var("OUT_DIR")?).join(library)).args(objects);
    let status = linker.status()?;
    if status.success() { Ok(()) } else { Err(format!("{library} could not be linked: {status}").into()) }
}
