//! Tests in real processes, as one binary so that it is linked once.

mod command;
