#![no_main]

use cupti_otel_fuzz::{cases, seeds};

libfuzzer_sys::fuzz_target!(init: seeds::events(), |input: &[u8]| cases::events(input));
