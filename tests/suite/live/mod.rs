//! The product inside real processes, against the stand-in for CUDA and CUPTI in `tests/stand_in`.

mod source;
