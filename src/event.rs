//! What the source tells the pipeline: plain owned data, with no CUPTI type in it.
//!
//! These types are also the recording's payload. Adding a variant at the end of an enum keeps old recordings
//! readable. Any other change needs a new format version.

mod sampling;

use std::ops::{Add, Sub};
use std::time::Duration;

use opentelemetry::trace::SpanContext;
use serde::{Deserialize, Serialize};

pub use self::sampling::*;
use crate::guest::os;
use crate::ledger::DropReason;
use crate::resource;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Always the first event.
    Process(Box<Process>),
    /// Comes before the first use of `id`.
    Name {
        id: NameId,
        text: Box<str>,
    },
    /// Comes before the first use of its id.
    Device(Box<Device>),
    /// Comes before the thread's first call.
    Thread {
        id: ThreadId,
        name: NameId,
    },
    Call(Call),
    Op(Op),
    /// Device memory taken (positive) or given back.
    Memory {
        device: DeviceId,
        context: u32,
        bytes: i64,
    },
    /// The context's memory is free again, with no event for each allocation.
    ContextDestroyed {
        context: u32,
    },
    Lost {
        reason: DropReason,
        records: u64,
    },
    /// Opens a coverage window. Until the next one, device work is observed or not as `state` says.
    State {
        time: Time,
        state: SourceState,
    },
    /// Records of a call may come although none were asked for. If the call itself follows, it overlapped a switch.
    /// Otherwise it was made while paused, and they are to be left out.
    Muted {
        correlation: CorrelationId,
    },
    Watermark(Watermark),
    /// Always the last event of a process that exited in order.
    End {
        time: Time,
    },
    RangeStart(Box<RangeStart>),
    /// One that matches no open range is an extra pop.
    RangeEnd {
        time: Time,
        thread: ThreadId,
        key: RangeKey,
    },
    /// The thread now waits while PyTorch's autograd threads launch on its behalf.
    BackwardStart {
        thread: ThreadId,
        parent: Option<Parent>,
        step: StepId,
    },
    BackwardEnd {
        thread: ThreadId,
    },
    StepStart(Box<StepStart>),
    StepEnd {
        time: Time,
        step: StepId,
    },
    /// The request with this span will be in no more steps.
    RequestEnd {
        request: Parent,
    },
    /// The program asked for everything so far to be sent.
    Flush,
    /// Comes before the first replay with its number.
    Graph(Graph),
    GraphDestroyed {
        number: u32,
    },
    Overhead(Overhead),
    Sampling(Box<Sampling>),
    /// The graph of this recorded replay has since been replayed with the records off. From CUPTI 13.0 that overwrites
    /// the end times of the earlier replay's nodes, unless they had been delivered.
    Overwritten {
        correlation: CorrelationId,
    },
    /// A thread has been waiting for the GPU since then, with the records off.
    Waiting {
        since: Time,
    },
}

impl Event {
    /// Moves every time in it by this many nanoseconds.
    pub fn shift(&mut self, nanos: i64) {
        let shift = |time: &mut Time| time.0 = time.0.saturating_add(nanos);
        match self {
            Self::Call(Call { start, end, .. }) | Self::Op(Op { start, end, .. }) => {
                [start, end].into_iter().for_each(shift)
            }
            Self::Watermark(Watermark { now, settled }) => [now, settled].into_iter().for_each(shift),
            Self::State { time, .. }
            | Self::End { time }
            | Self::Waiting { since: time }
            | Self::RangeEnd { time, .. }
            | Self::StepEnd { time, .. } => shift(time),
            Self::Process(process) => shift(&mut process.start),
            Self::RangeStart(range) => shift(&mut range.time),
            Self::StepStart(step) => shift(&mut step.time),
            Self::Name { .. }
            | Self::Device(_)
            | Self::Thread { .. }
            | Self::Memory { .. }
            | Self::ContextDestroyed { .. }
            | Self::Lost { .. }
            | Self::Muted { .. }
            | Self::BackwardStart { .. }
            | Self::BackwardEnd { .. }
            | Self::RequestEnd { .. }
            | Self::Graph(_)
            | Self::GraphDestroyed { .. }
            | Self::Overhead(_)
            | Self::Overwritten { .. }
            | Self::Sampling(_)
            | Self::Flush => {}
        }
    }
}

/// Nanoseconds since the Unix epoch, whichever clock CUPTI used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    pub const MAX: Self = Self(i64::MAX);

    #[inline]
    pub fn now() -> Self {
        Self(os::wall_clock())
    }

    /// Zero if `earlier` is later.
    pub fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0).max(0) as u64
    }

    pub fn unix_nanos(self) -> u64 {
        self.0.max(0) as u64
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_nanos().try_into().unwrap_or(i64::MAX)))
    }
}

pub fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

/// An interned kernel, function or thread name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NameId(pub u32);

impl NameId {
    /// No name was given, or there was no room for another.
    pub const UNKNOWN: Self = Self(0);
    /// Every id is below this.
    pub const LIMIT: u32 = 1 << 16;
}

/// CUDA's ordinal within the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId(pub u8);

/// The kernel's id of a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ThreadId(pub u32);

impl ThreadId {
    /// How the names of the threads that run PyTorch's backward pass begin.
    pub const AUTOGRAD_NAME: &str = "pt_autograd";
}

/// Ties a call to the device work that it caused. It wraps, so it is never ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CorrelationId(pub u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub start: Time,
    /// Seeds trace and span ids, so that a replay can give the very same ones.
    pub seed: u64,
    pub resource: Vec<(String, resource::Value)>,
    /// From `TRACEPARENT`.
    pub parent: Option<Parent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub id: DeviceId,
    /// `GPU-<uuid>`.
    pub uuid: String,
    pub model: String,
    pub multiprocessors: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceState {
    #[default]
    Tracing,
    Paused,
    NoDriver,
    NoCupti,
    OtherTool,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    /// The pipeline's clock. It reads no other.
    pub now: Time,
    /// Calls that ended before this have had all their device work delivered.
    pub settled: Time,
}

/// One version of an executable graph. A change that may alter its work makes another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Graph {
    pub number: u32,
    /// The version before it, or zero.
    pub replaces: u32,
    /// Of all kinds.
    pub nodes: u32,
    /// The device decides some of its work, with conditional nodes or by launching graphs.
    pub is_dynamic: bool,
}

/// The governor's estimate, in nanoseconds since the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overhead {
    /// In which the program was at work with the GPU.
    pub active: u64,
    /// What any tool would have added to that by being attached, and what we added beyond it.
    pub attachment: u64,
    pub tracing: u64,
    /// How often the records were switched on or off meanwhile.
    pub switches: u64,
}

/// A span of the application's. It is copied for every call, which is slow at an odd address.
#[repr(align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parent {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub flags: u8,
}

impl Parent {
    pub fn of(span: &SpanContext) -> Option<Self> {
        let (trace_id, span_id) = (span.trace_id().to_bytes(), span.span_id().to_bytes());
        span.is_valid().then_some(Self { trace_id, span_id, flags: span.trace_flags().to_u8() })
    }

    pub fn is_sampled(&self) -> bool {
        self.flags & 1 == 1
    }
}

/// An NVTX range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangeStart {
    pub time: Time,
    pub thread: ThreadId,
    pub key: RangeKey,
    pub name: Box<str>,
    /// `UNKNOWN` is the default domain.
    pub domain: NameId,
    pub parent: Option<Parent>,
    pub step: StepId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RangeKey {
    /// Pushed and popped on one thread. The depth lets the stack mend itself after a lost event.
    Stacked { domain: NameId, depth: u32 },
    /// Started on one thread and ended on any.
    Free(u64),
}

/// One step of a server that batches requests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStart {
    pub time: Time,
    pub thread: ThreadId,
    pub step: StepId,
    pub name: Box<str>,
    pub parent: Option<Parent>,
    pub members: Vec<Member>,
}

/// A request in a step. One with no span still takes its share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub request: Option<Parent>,
    pub weight: f64,
}

/// A batching step. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepId(pub u32);

/// One call that the program made. A traced runtime call and the driver calls inside it are one.
///
/// Calls are the ledger of launches: there is one even when no `Op` will follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub start: Time,
    pub end: Time,
    pub correlation: CorrelationId,
    pub thread: ThreadId,
    pub device: DeviceId,
    pub function: NameId,
    pub kind: CallKind,
    pub error: Option<CudaError>,
    /// The kernel that it launched.
    pub kernel: NameId,
    /// Tells apart launches that take different times: a kernel's count of blocks, or the number of a replay's graph.
    pub variant: u32,
    /// What it asked to copy, set or allocate.
    pub bytes: u64,
    pub direction: Direction,
    /// Size of the code that was loaded during the call. Kernels load at their first launch.
    pub module_bytes: u32,
    /// It added a node to a graph under capture, and ran nothing.
    pub captured: bool,
    /// 0 if the records were off, and 1 while everything is recorded. In a window, how many such calls it stands for.
    /// Otherwise `SINGLED_OUT`.
    pub weight: f32,
    pub parent: Option<Parent>,
    pub step: StepId,
}

impl Call {
    /// The weight of a call that was recorded for a reason of its own, and so says nothing of those that were not.
    pub const SINGLED_OUT: f32 = 0.5;

    /// Whether it put work on the device.
    pub fn ran_work(&self) -> bool {
        self.kind.launches_work() && !self.captured && self.error.is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CallKind {
    #[default]
    Other,
    Kernel,
    Graph,
    Memcpy,
    Memset,
    Synchronize,
    Allocate,
    Free,
    LoadModule,
}

impl CallKind {
    pub fn launches_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Graph | Self::Memcpy | Self::Memset)
    }
}

/// The runtime and the driver number their errors nearly alike, and name them differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CudaError {
    Runtime(u16),
    Driver(u16),
}

impl CudaError {
    pub fn fault(self) -> Option<Fault> {
        let (Self::Runtime(code) | Self::Driver(code)) = self;
        match code {
            2 => Some(Fault::OutOfMemory),
            // Uncorrectable memory and link errors, an illegal address, a time-out, an assert, and other traps.
            214 | 220 | 700 | 702 | 710 | 714..=719 => Some(Fault::Device),
            _ => None,
        }
    }
}

/// An error that fails the work around it, and not only the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    OutOfMemory,
    /// The context is dead. The call that reports it is seldom the one that launched the guilty kernel.
    Device,
}

/// Something that ran on a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Op {
    /// Both times are meaningless when `timing` is `None`.
    pub start: Time,
    pub end: Time,
    pub correlation: CorrelationId,
    pub timing: Timing,
    pub site: Site,
    pub work: Work,
}

impl Op {
    pub fn is_timed(&self) -> bool {
        self.timing != Timing::None
    }

    /// The device that ran it, and the two ends of a peer-to-peer copy.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        let peers = if let Work::Memcpy { peers, .. } = self.work { peers } else { None };
        peers.into_iter().flatten().chain([self.site.device])
    }

    pub fn nanos(&self) -> u64 {
        if self.is_timed() { self.end.nanos_since(self.start) } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Timing {
    Cupti,
    Event,
    Host,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub device: DeviceId,
    pub stream: u32,
    /// The graph that it is a node of, or zero.
    pub graph: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Work {
    Kernel {
        name: NameId,
        shape: Shape,
    },
    Memcpy {
        bytes: u64,
        direction: Direction,
        pageable: bool,
        peers: Option<[DeviceId; 2]>,
    },
    Memset {
        bytes: u64,
    },
    /// A whole replay whose nodes were not recorded. The device may have waited during part of it.
    Graph,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u16; 3],
    pub registers: u16,
    /// Static and dynamic together, for each block.
    pub shared_bytes: u32,
}

/// CUDA arrays count as device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Direction {
    #[default]
    Unknown,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    HostToHost,
    PeerToPeer,
}
