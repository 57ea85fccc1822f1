//! Format 2, which this version writes.
//!
//! Each event is stored behind its length, and the reader supplies zeros after its last byte. So the format has room
//! to grow with no migration: an enum may gain a variant at its end, and an event may gain fields at its end, provided
//! that zero bytes (`None`, `false`, 0 or an empty list) mean that the field is absent.

use super::sampling::Sampling;
use super::shared::*;
use super::{Wire, wire_types};
use crate::model::event as model;

/// An event may gain fields whose empty values take up to this many bytes.
const PADDING: [u8; 32] = [0; 32];

wire_types! {
    enum Event {
        Process(process: Box<Process>),
        Name { id: NameId, text: Box<str> },
        Device(device: Box<Device>),
        Thread { id: ThreadId, name: NameId },
        ThreadNamed { id: ThreadId, name: NameId },
        ServiceNamed { name: Box<str> },
        Call(call: Call),
        Op(op: Op),
        Memory { device: DeviceId, context: u32, bytes: i64 },
        ContextDestroyed { context: u32 },
        Lost { reason: DropReason, records: u64 },
        State { time: Time, state: SourceState },
        CallDuringPause { correlation: CorrelationId },
        Watermark(watermark: Watermark),
        End { time: Time },
        RangeStart(start: Box<RangeStart>),
        RangeEnd { time: Time, thread: ThreadId, key: RangeKey },
        Mark(mark: Box<Mark>),
        BackwardStart { thread: ThreadId, parent: Option<Parent>, step: StepId },
        BackwardEnd { thread: ThreadId },
        StepStart(start: Box<StepStart>),
        StepEnd { time: Time, step: StepId },
        RequestEnd { request: Parent },
        Flush,
        Graph(graph: Graph),
        GraphDestroyed { number: u32 },
        Overhead(overhead: Overhead),
        Sampling(sampling: Box<Sampling>),
        Overwritten { correlation: CorrelationId },
        Waiting { since: Time },
        Probe { correlation: CorrelationId, reached: Time },
        GarbageCollection { start: Time, end: Time, generation: u8 },
        DeviceUse(device_use: DeviceUse),
        Training(training: Training),
        Layer(definition: Box<LayerDefinition>),
        Collective(event: CollectiveEvent),
        Sighting(sighting: Sighting),
        Allocator(report: AllocatorReport),
        Attachment(change: AttachmentChange),
        GraphNodes { number: u32, nodes: Vec<(Work, u32)> },
    }

    struct Process { start: Time, seed: u64, resource: Vec<(String, Value)>, parent: Option<Parent>, trace_state: String }
    struct Device { id: DeviceId, uuid: String, model: String, multiprocessors: u32, mig_uuid: Option<String> }

    struct Call {
        start: Time, end: Time, correlation: CorrelationId, thread: ThreadId, device: DeviceId, function: NameId,
        kind: CallKind, error: Option<CudaError>, launched: Launched, bytes: u64, direction: Direction,
        module_bytes: u32, captured: bool, recorded: Recorded, parent: Option<Parent>, step: StepId, stream: Stream,
        is_probed: bool,
    }
    enum Stream { Unknown, All, One(hash: [u8; 2]) }
    enum Launched { Unspecified, Kernel { name: NameId, blocks: u32 }, Graph { number: u32 }, Copies { count: u32 }, CompiledCode }
    enum Recorded { No, Partly, Always, InWindow { one_in: u16 }, OnDemand }

    struct Op { start: Time, end: Time, correlation: CorrelationId, timing: Timing, site: Site, work: Work }
    enum Work {
        Kernel { name: NameId, shape: Shape },
        Memcpy { bytes: u64, direction: Direction, pageable: bool, peers: Option<[DeviceId; 2]>, copies: u32 },
        Memset { bytes: u64 },
        Graph,
    }

    struct Mark { time: Time, thread: ThreadId, name: Box<str>, domain: NameId, parent: Option<Parent>, step: StepId }
    struct StepStart {
        time: Time, thread: ThreadId, step: StepId, name: Box<str>, parent: Option<Parent>, members: Vec<Member>,
        omitted: OmittedMembers, details: StepDetails,
    }
    struct StepDetails {
        number: Option<u64>, tokens: Vec<Tokens>, prefill_tokens: u64, decode_tokens: u64,
        attributes: Vec<(Box<str>, AttributeValue)>,
    }
    struct Tokens { count: u32, is_prefill: bool }
    enum AttributeValue { Text(text: Box<str>), Int(number: i64), Double(number: f64), Bool(flag: bool) }
    struct DeviceUse { device: DeviceId, start: Time, end: Time, other_processes: u32, busy_percent: Option<u8> }
    struct OmittedMembers { count: u32, weight: f64 }

    struct Training { time: Time, thread: ThreadId, parent: Option<Parent>, step: StepId, change: TrainingChange }
    enum TrainingChange {
        StepStart, StepNamed { name: Box<str>, number: Option<u64> }, StepEnd, Phase(phase: Option<Phase>), Layer(id: LayerId),
    }
    enum Phase { Data, Forward, Backward, Optimizer, Checkpoint }
    struct LayerId(u32);
    struct LayerDefinition { id: LayerId, name: Box<str>, class: Box<str>, parent: LayerId }

    enum CollectiveEvent {
        Called(call: Collective),
        Returned { time: Time, thread: ThreadId, parent: Option<Parent>, step: StepId },
        GraphInstantiated { executable: u64 },
        GraphNumbered { executable: u64, number: u32 },
    }
    struct Collective {
        time: Time, thread: ThreadId, operation: Operation, bytes: u64, communicator: Option<u64>, sequence: Option<u64>,
        peer: Option<u32>, rank: Option<u32>, ranks: Option<u32>, draw: u32,
    }
    enum Operation {
        Unknown, AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter, Send, Receive, SendReceive,
    }

    struct SourceLine { file: NameId, number: u32 }
    struct Sighting { start: Time, end: Time, thread: ThreadId, line: SourceLine, is_call: bool }
    struct AttachmentChange { start: Time, end: Time, state: AttachmentState }
    enum AttachmentState {
        Attached, Detached, Busy, Settings, PcSampling, NoHooks, UnhookedCalls, Profiler, SeveralContexts, MemoryCap,
        Unsupported, RecordsSwitched,
    }

    struct AllocatorReport { time: Time, thread: ThreadId, news: AllocatorNews }
    enum AllocatorNews {
        StepEnd { usage: AllocatorUsage },
        OutOfMemory { asked: u64, usage: AllocatorUsage },
        Searching { nanos: u64 },
        Found { allocates: Option<SourceLine>, keeps: Option<SourceLine> },
    }
    struct AllocatorUsage { device: DeviceId, allocated: u64, reserved: u64, peak: u64 }
}

/// Encodes and decodes events through one buffer, so that neither allocates for a call or an operation.
#[derive(Default)]
pub struct Codec {
    scratch: Vec<u8>,
}

impl Codec {
    pub fn append(&mut self, event: &model::Event, payload: &mut Vec<u8>) -> postcard::Result<()> {
        self.scratch.clear();
        postcard::to_io(&Event::from_model(event), &mut self.scratch)?;
        postcard::to_io(&self.scratch.len(), &mut *payload)?;
        payload.extend_from_slice(&self.scratch);
        Ok(())
    }

    /// Returns the first event of `payload`, and the bytes after it.
    pub fn take<'a>(&mut self, payload: &'a [u8]) -> postcard::Result<(model::Event, &'a [u8])> {
        let (stored, rest) = postcard::take_from_bytes::<&[u8]>(payload)?;
        self.scratch.clear();
        self.scratch.extend_from_slice(stored);
        self.scratch.extend_from_slice(&PADDING);
        Ok((postcard::from_bytes::<Event>(&self.scratch)?.into_model(), rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_that_a_file_lacks_reads_as_absent_and_one_that_we_lack_is_skipped() {
        let event = model::Event::Device(Box::new(model::Device { multiprocessors: 132, ..Default::default() }));
        let whole = postcard::to_stdvec(&Event::from_model(&event)).unwrap();
        let (older, newer) = (&whole[..whole.len() - 1], &[&whole[..], &[1, 2, 3]].concat()[..]);
        let payload = postcard::to_stdvec(&(older, newer)).unwrap();
        let (first, rest) = Codec::default().take(&payload).unwrap();
        assert_eq!(first, event);
        assert_eq!(Codec::default().take(rest).unwrap(), (event, &[][..]));
    }
}
