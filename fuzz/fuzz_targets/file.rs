#![no_main]

use cupti_otel_fuzz::{cases, seeds};

libfuzzer_sys::fuzz_target!(init: seeds::file(), |input: &[u8]| cases::file(input));
