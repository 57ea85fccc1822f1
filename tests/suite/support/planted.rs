//! What `examples/slow.py` does wrong.

/// Each kind of finding, and the range that it was planted in.
pub const PLANTED: [(&str, &str); 9] = [
    ("allocation_churn", "step > augment"),
    ("idle_gap", "step > load_batch"),
    ("late_load", "step > calibrate"),
    ("launch_bound", "step > smooth"),
    ("long_kernel", "step > similarity"),
    ("pageable_copy", "step > upload"),
    ("readback_in_loop", "step > score"),
    ("small_grid", "step > running_total"),
    ("sync_in_loop", "step > normalize"),
];
