fn main() -> std::process::ExitCode {
    cupti_otel::internal::cli::main()
}
