//! The suite's own checks, for libFuzzer to drive.

#[path = "../../tests/suite/fuzz/cases.rs"]
pub mod cases;
#[path = "../../tests/suite/fuzz/frames.rs"]
pub mod frames;
pub mod seeds;

#[path = "../../tests/suite/support"]
pub mod support {
    pub mod buffers;
    pub mod collected;
    pub mod telemetry;
}
