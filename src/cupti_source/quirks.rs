//! The ways in which releases of CUPTI were seen to misbehave, and our answer to each.
//!
//! This is the only place that compares CUPTI's version. To handle a new release's quirk, add a row here, ask
//! [`Release::has`] where the answer belongs, and copy the behaviour into `tests/stand_in`. A test holds the table in
//! `docs/cupti.md` to these rows.

use std::fmt;

/// A release of CUPTI, by the number that `cuptiGetVersion` gives. The numbering changed at 13.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

const V12_0: Release = Release(18);
const V12_4: Release = Release(22);
const V12_8: Release = Release(26);
const V12_9: Release = Release(27);
const V13_0: Release = Release(130_000);
/// PyPI calls the release before this one 13.0.48, and this one 13.0.85.
const V13_0_UPDATE_1: Release = Release(130_001);
const V13_1: Release = Release(130_100);
const V13_4: Release = Release(130_400);
const V13_5: Release = Release(130_500);

pub struct Row {
    pub quirk: Quirk,
    /// The first release that has the quirk. A range is wider than what was run wherever that is the safe side.
    pub from: Release,
    /// The first release that no longer has it.
    pub until: Option<Release>,
    pub seen: &'static str,
    pub answer: &'static str,
}

macro_rules! quirks {
    ($($quirk:ident: $from:expr, $until:expr, $seen:literal, $answer:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Quirk { $(#[doc = $seen] $quirk),* }

        /// The rows are in the order of [`Quirk`]'s variants.
        pub const TABLE: &[Row] =
            &[$(Row { quirk: Quirk::$quirk, from: $from, until: $until, seen: $seen, answer: $answer }),*];
    };
}

quirks! {
    KernelRecordsAloneLeak: V12_0, None,
        "With kernel records on and copy records off, device memory grows at each launch of a graph that holds copies.",
        "Kernel, copy and memset records are switched together.";
    DisablingCallbackBreaksCalls: V12_0, None,
        "Disabling a callback under a running call loses that call's exit. After that, 13.0.85 repeats and drops \
         callbacks for good, and 13.0.48 can crash. Once Proton had disabled its own, 13.0.85 made none for the driver.",
        "No callback is ever disabled but that for modules, even if a profiler asks for it.";
    // On 13.0.85, `tests/gpu/programs/instantiating.cu` crashed or hung in 4 of 36 runs without the gate, and in none of
    // 60 with it.
    InstantiationRaces: V12_0, None,
        "Instantiating a graph that holds copies or memsets, while another thread launches or instantiates a graph, \
         crashed programs on 13.0 under any subscriber.",
        "An instantiation passes the gate apart from other threads' graph calls. Plain launches are not held.";
    BuffersStayUntilFull: V12_0, Some(V13_0),
        "A buffer that holds an unfinished record stays in use until it is full, and a flush does not retire it.",
        "Buffers are a quarter of the size, so that their records come back sooner.";
    ModuleLoadsBeforeLaunch: V12_0, Some(V13_0),
        "The runtime loads a kernel's module before the driver's launch begins.",
        "The runtime's launches are traced as well as the driver's, so that the load is part of the launch.";
    SwitchNeedsQuiet: V12_0, Some(V13_0_UPDATE_1),
        "Disabling records deadlocks with a launch on another thread, and waits for all running work, which may itself \
         wait for the host. NVIDIA's notes list the deadlock until 13.0 Update 1.",
        "Records are switched with the gate closed. Before they go off we wait up to 200 ms for \
         each context to be idle. If either wait fails, the switch is put off.";
    // On 13.0.48 a client that does nothing lost records too, past its first 300,000. Of 15 runs, one hung and one
    // faulted. Plain launches did not show it.
    DeviceBuffersRace: V12_9, Some(V13_0_UPDATE_1),
        "With several threads launching graphs, records are lost, and the program can hang or fault.",
        "CUPTI is told to keep the GPU's timestamps in pinned host memory.";
    LaunchesLeak: V13_0, Some(V13_4),
        "Once a thread has instantiated a graph, each of its plain launches loses 32 bytes, under any subscriber and \
         after it has unsubscribed.",
        "The driver's hooks have a thread of ours instantiate each graph. With no hooks, one line tells of the leak.";
    GraphRecordsStick: V13_0, Some(V13_5),
        "Records that were on when a context was made stay on for its graphs until they are disabled a second time.",
        "Records go off, on and off again.";
    GraphTimesOverwritten: V13_0, None,
        "A graph launch with records off overwrites the end times of that graph's last recorded launch, unless those \
         were delivered.",
        "One more launch is recorded after each window, and its times are not used.";
    ConditionalGraphDeadlocks: V13_1, None,
        "On 13.5, launching a graph with a conditional node deadlocks with a launch on another thread.",
        "That launch passes the gate alone.";
    FinalizeNeedsQuiet: V12_0, None,
        "`cuptiFinalize` crashes a program while another thread is launching or in a callback, and so can attaching again.",
        "Both are done with the driver's calls held at the hooks, and only hooked functions have callbacks.";
    FinalizeAfterSwitch: V13_0, None,
        "If graphs ran while the records were switched off, a launch fails after `cuptiFinalize`, even with them on again.",
        "They are not switched while CUPTI may still be detached. Once they have been, it stays.";
    OlderGraphsCopyWithKernels: V12_0, None,
        "In a graph that is older than CUPTI's attachment, a copy is recorded as a kernel of the driver's, with no size.",
        "In a burst it is taken for a copy again, with the size that it had before.";
    AttachingBarsCheckpoints: V12_0, None,
        "Once CUPTI has been attached, driver 580 refuses to checkpoint the process, even after `cuptiFinalize`.",
        "It is never attached in a program that links to `cuCheckpointProcessLock`, or if `detach` is `always`.";
    CannotDetach: V12_0, Some(V12_8),
        "Detaching has not been tried on these releases.",
        "CUPTI stays attached.";
}

impl Release {
    pub fn is_supported(self) -> bool {
        self >= V12_0
    }

    #[inline]
    pub fn has(self, quirk: Quirk) -> bool {
        let row = &TABLE[quirk as usize];
        row.from <= self && row.until.is_none_or(|until| self < until)
    }

    /// Whether the record of a copy says how many copies of a batch it stands for.
    pub fn counts_batched_copies(self) -> bool {
        self >= V12_8
    }

    /// Whether the record of a PC sample ends with a correlation id, which makes it a word longer.
    pub fn has_long_pc_records(self) -> bool {
        self >= V12_4
    }

    /// The major and minor version of CUDA. Before 13.0, the number does not tell them.
    pub fn cuda_version(self) -> Option<(u32, u32)> {
        (self >= V13_0).then_some((self.0 / 10_000, self.0 / 100 % 100))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (*self, self.cuda_version()) {
            (V12_0, _) => formatter.write_str("12.0"),
            (V12_8, _) => formatter.write_str("12.8"),
            (V12_9, _) => formatter.write_str("12.9"),
            (V13_0_UPDATE_1, _) => formatter.write_str("13.0 Update 1"),
            (_, Some((major, minor))) => write!(formatter, "{major}.{minor}"),
            (Self(number), None) => write!(formatter, "12, API version {number}"),
        }
    }
}
