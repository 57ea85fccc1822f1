//! Each stall reason in plain words. A test holds `docs/pc-sampling.md` to this table.

pub struct Explanation {
    pub reason: &'static str,
    /// Completes "The warp was".
    pub meaning: &'static str,
    /// What usually helps. Empty where there is nothing to mend.
    pub remedy: &'static str,
}

macro_rules! explanations {
    ($($reason:ident: $meaning:literal, $remedy:literal;)*) => {
        pub const EXPLANATIONS: &[Explanation] =
            &[$(Explanation { reason: stringify!($reason), meaning: $meaning, remedy: $remedy }),*];
    };
}

explanations! {
    long_scoreboard: "waiting for a load from global, local or texture memory",
        "Coalesce accesses, reuse data in shared memory, or keep more loads in flight";
    short_scoreboard: "waiting for shared memory, or for a special function such as exp or sin",
        "Remove bank conflicts, and keep reused values in registers";
    barrier: "waiting at a barrier for the rest of its block", "Even out the work before it, or use smaller blocks";
    membar: "waiting at a memory fence for its writes to be seen", "Use fewer fences, or a narrower scope";
    warpgroup_arrive: "waiting for its group of warps, or for the group's matrix products",
        "Usual in a fast matrix kernel; start the next product before waiting for this one";
    math_pipe_throttle: "waiting for a busy arithmetic unit", "Do less arithmetic, or use lower precision or tensor cores";
    lg_throttle: "waiting for room in the queue of global and local memory accesses",
        "Use fewer and wider accesses, and avoid register spills";
    mio_throttle: "waiting for room in the queue of shared memory and special functions",
        "Use fewer and wider accesses to shared memory";
    tex_throttle: "waiting for room in the queue of texture accesses", "Use fewer and wider fetches";
    wait: "waiting a fixed few cycles for the instruction before", "Unroll loops, or run more warps at once";
    no_instructions: "waiting for its next instruction to be fetched",
        "Merge very short kernels, or make a very large one smaller";
    imc_miss: "waiting for a constant or a kernel argument that was not cached",
        "Merge very short kernels, or read fewer constants";
    branch_resolving: "waiting to learn where a branch goes", "Branch less, or unroll loops";
    dispatch_stall: "held back by a conflict while its instruction was dispatched", "";
    drain: "finished, and waiting for its writes to leave", "Coalesce the last stores, or spread them out";
    sleeping: "asleep, or yielding to other warps", "Sleep for less time, or shorten what it waits for";
    not_selected: "ready, while another warp went first", "";
    selected: "running an instruction, and not stalled", "";
    misc: "waiting for a reason that the hardware does not name", "";
}

/// `None` for a reason of a GPU that is newer than this table.
pub fn explain(reason: &str) -> Option<&'static Explanation> {
    EXPLANATIONS.iter().find(|explanation| explanation.reason == reason)
}
