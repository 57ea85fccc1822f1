//! What a source tells the pipeline: plain owned data, with no CUPTI type in it.
//!
//! Events may change freely. A recording stores them as the separate types of `recording::wire`.

mod allocator;
mod attachment;
mod call;
mod collective;
mod ids;
mod lines;
mod op;
mod sampling;
mod scope;
mod time;
mod training;

pub use self::allocator::*;
pub use self::attachment::*;
pub use self::call::*;
pub use self::collective::*;
pub use self::ids::*;
pub use self::lines::*;
pub use self::op::*;
pub use self::sampling::*;
pub use self::scope::*;
pub use self::time::*;
pub use self::training::*;
use super::counts::DropReason;
use super::resource;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// This is always the first event.
    Process(Box<Process>),
    /// Defines a name, before the first use of its `id`.
    Name {
        id: NameId,
        text: Box<str>,
    },
    /// Describes a GPU, before the first use of its id.
    Device(Box<Device>),
    /// Gives a thread's name in the operating system, before that thread's first call.
    Thread {
        id: ThreadId,
        name: NameId,
    },
    /// The program has named a thread itself, through NVTX or Python. This name wins, whichever event comes first.
    ThreadNamed {
        id: ThreadId,
        name: NameId,
    },
    /// The application has set `service.name` in its own OpenTelemetry SDK.
    ServiceNamed {
        name: Box<str>,
    },
    Call(Call),
    Op(Op),
    /// The process took this much device memory, or gave it back if `bytes` is negative.
    Memory {
        device: DeviceId,
        /// Recordings in format 1 say here which context owns the memory. It is zero otherwise.
        context: u32,
        bytes: i64,
    },
    /// In a recording in format 1, the context's memory is free again, with no event for each allocation.
    ContextDestroyed {
        context: u32,
    },
    Lost {
        reason: DropReason,
        records: u64,
    },
    /// From this time until the next such event, device work is observed or not as `state` says.
    State {
        time: Time,
        state: SourceState,
    },
    /// A call was made during a pause, while CUPTI still recorded. Its activity records are to be left out.
    CallDuringPause {
        correlation: CorrelationId,
    },
    Watermark(Watermark),
    /// This is always the last event of a process that exited in order.
    End {
        time: Time,
    },
    RangeStart(Box<RangeStart>),
    /// Ends a range. An end that matches no open range is an extra pop.
    RangeEnd {
        time: Time,
        thread: ThreadId,
        key: RangeKey,
    },
    Mark(Box<Mark>),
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
    /// Describes a graph, before the first launch with its number.
    Graph(Graph),
    /// The kernels, copies and memsets in one launch of the graph with this number, as the driver lists them, with counts.
    /// `Work::Graph` stands for the nodes that only wait.
    GraphNodes {
        number: u32,
        nodes: Vec<(Work, u32)>,
    },
    GraphDestroyed {
        number: u32,
    },
    Overhead(Overhead),
    Sampling(Box<Sampling>),
    /// The graph of this recorded launch has since been launched with activity records off. From CUPTI 13.0 that
    /// overwrites the end times of the earlier launch's nodes, unless they had been delivered.
    Overwritten {
        correlation: CorrelationId,
    },
    /// A thread has been waiting for the GPU since then, with activity records off.
    Waiting {
        since: Time,
    },
    /// By this time the stream of a probed call had finished all the work that was launched before the call.
    Probe {
        correlation: CorrelationId,
        reached: Time,
    },
    /// Python's garbage collector ran, which stops all of the program's Python threads.
    GarbageCollection {
        start: Time,
        end: Time,
        generation: u8,
    },
    DeviceUse(DeviceUse),
    Training(Training),
    Layer(Box<LayerDefinition>),
    Collective(CollectiveEvent),
    Sighting(Sighting),
    Allocator(AllocatorReport),
    Attachment(AttachmentChange),
}

impl Event {
    /// Moves every time in the event by this many nanoseconds.
    pub fn shift(&mut self, nanos: i64) {
        let shift = |time: &mut Time| time.0 = time.0.saturating_add(nanos);
        match self {
            Self::Call(Call { start, end, .. })
            | Self::Op(Op { start, end, .. })
            | Self::GarbageCollection { start, end, .. }
            | Self::Sighting(Sighting { start, end, .. })
            | Self::Attachment(AttachmentChange { start, end, .. })
            | Self::DeviceUse(DeviceUse { start, end, .. })
            | Self::Watermark(Watermark { settled: start, now: end }) => {
                shift(start);
                shift(end);
            }
            Self::State { time, .. }
            | Self::End { time }
            | Self::Allocator(AllocatorReport { time, .. })
            | Self::Training(Training { time, .. })
            | Self::Collective(
                CollectiveEvent::Called(Collective { time, .. }) | CollectiveEvent::Returned { time, .. },
            )
            | Self::Waiting { since: time }
            | Self::Probe { reached: time, .. }
            | Self::RangeEnd { time, .. }
            | Self::StepEnd { time, .. } => shift(time),
            Self::Process(process) => shift(&mut process.start),
            Self::RangeStart(range) => shift(&mut range.time),
            Self::Mark(mark) => shift(&mut mark.time),
            Self::StepStart(step) => shift(&mut step.time),
            Self::Name { .. }
            | Self::Device(_)
            | Self::Thread { .. }
            | Self::ThreadNamed { .. }
            | Self::ServiceNamed { .. }
            | Self::Memory { .. }
            | Self::ContextDestroyed { .. }
            | Self::Lost { .. }
            | Self::CallDuringPause { .. }
            | Self::BackwardStart { .. }
            | Self::BackwardEnd { .. }
            | Self::RequestEnd { .. }
            | Self::Layer(_)
            | Self::Collective(CollectiveEvent::GraphInstantiated { .. } | CollectiveEvent::GraphNumbered { .. })
            | Self::Graph(_)
            | Self::GraphNodes { .. }
            | Self::GraphDestroyed { .. }
            | Self::Overhead(_)
            | Self::Overwritten { .. }
            | Self::Sampling(_)
            | Self::Flush => {}
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub start: Time,
    /// Trace and span ids are made from this seed, so that a recording can give the very same ones again.
    pub seed: u64,
    pub resource: Vec<(String, resource::Value)>,
    /// The span that `TRACEPARENT` names.
    pub parent: Option<Parent>,
    /// The W3C `tracestate` of that span, from `TRACESTATE`. It is empty if there is none.
    pub trace_state: String,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Device {
    pub id: DeviceId,
    /// The whole GPU's id, as `GPU-<uuid>`.
    pub uuid: String,
    pub model: String,
    pub multiprocessors: u32,
    /// If the device is a MIG slice of that GPU, this is the slice's own id, as `MIG-<uuid>`.
    pub mig_uuid: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SourceState {
    #[default]
    Tracing,
    Paused,
    NoDriver,
    NoCupti,
    OtherTool,
    Failed,
}

/// What the driver says of a whole GPU, with all its processes, in one stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceUse {
    pub device: DeviceId,
    pub start: Time,
    pub end: Time,
    /// This many other processes had a context on the GPU. They may have been idle.
    pub other_processes: u32,
    /// Some kernel ran for this share of the time. The driver is asked only if there are other processes.
    pub busy_percent: Option<u8>,
}

/// Tells the pipeline how far the source has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermark {
    /// This is the pipeline's clock. It reads no other.
    pub now: Time,
    /// Calls that ended before this time have had all their device work delivered.
    pub settled: Time,
}

/// One version of an executable graph. A change that may alter the graph's work makes another version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    /// Versions are numbered from 1.
    pub number: u32,
    /// The number of the version before this one, or zero.
    pub replaces: u32,
    /// The count of nodes of all kinds.
    pub nodes: u32,
    /// The device decides some of the graph's work, with conditional nodes or by launching other graphs.
    pub is_dynamic: bool,
}

impl Graph {
    /// An `Event::GraphNodes` lists at most this many distinct pieces of work.
    pub const MAX_LISTED: usize = 4096;
}

/// The estimated cost of tracing since the previous such event, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Overhead {
    /// The time in which the program was at work with the GPU.
    pub active: u64,
    /// What any tool would have added to that time by being attached to CUPTI.
    pub attachment: u64,
    /// What we added beyond that.
    pub tracing: u64,
    /// How often activity records were switched on or off meanwhile.
    pub switches: u64,
}
