#![no_main]

use cupti_otel_fuzz::{cases, seeds};

libfuzzer_sys::fuzz_target!(init: seeds::records(), |input: &[u8]| cases::records(input));
