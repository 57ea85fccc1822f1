#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cupti_otel_fuzz::cases::file(input));
