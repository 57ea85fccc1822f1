fn main() -> std::process::ExitCode {
    cupti_otel::internal::cli::main()
}

/// Lets the kernel run a file that is linked as a shared object. See `build.rs`.
#[cfg(command_is_library)]
#[allow(unsafe_code)]
mod interpreter {
    const PATH: &[u8] = concat!(env!("COMMAND_INTERPRETER"), "\0").as_bytes();

    #[used]
    #[unsafe(link_section = ".interp")]
    static INTERPRETER: [u8; PATH.len()] = *PATH.first_chunk().unwrap();
}
