//! Recording formats 1 and 2, variant by variant. Fields that lie side by side differ, so that a swap shows.

use std::path::Path;

use cupti_otel::internal::model::counts::DropReason;
use cupti_otel::internal::model::event::*;
use cupti_otel::internal::model::resource::Value;
use cupti_otel::internal::recording::{Recorder, Recording};
use cupti_otel::internal::semconv;

use crate::recordings::events;

const PARENT: Parent = Parent { trace_id: *b"0123456789abcdef", span_id: *b"ghijklmn", flags: 1 };
const THREAD: ThreadId = ThreadId(41);
const DEVICE: DeviceId = DeviceId(3);
const CORRELATION: CorrelationId = CorrelationId(4_000_000_000);
const STEP: StepId = StepId(6);
const DIRECTIONS: [Direction; 6] = {
    use Direction::*;
    [Unknown, HostToDevice, DeviceToHost, DeviceToDevice, HostToHost, PeerToPeer]
};

fn at(nanos: i64) -> Time {
    Time(1_800_000_000_000_000_000 + nanos)
}

fn process() -> Process {
    let resource = vec![("service.name".into(), Value::Text("α".into())), ("process.pid".into(), Value::Int(-7))];
    Process { start: at(0), seed: u64::MAX - 1, resource, parent: Some(PARENT), trace_state: String::new() }
}

fn calls() -> impl Iterator<Item = Event> {
    use CallKind::*;
    let kinds = [Other, Kernel, Graph, Memcpy, Memset, Synchronize, Allocate, Free, LoadModule];
    let errors = [None, Some(CudaError::Runtime(700)), Some(CudaError::Driver(2))];
    kinds.into_iter().enumerate().map(move |(place, kind)| {
        Event::Call(Call {
            start: at(100 - place as i64),
            end: at(200),
            correlation: CorrelationId(CORRELATION.0 + place as u32),
            thread: THREAD,
            device: DEVICE,
            function: NameId(1),
            kind,
            error: errors[place % 3],
            launched: match kind {
                Kernel => Launched::Kernel { name: NameId(2), blocks: 132 },
                Graph => Launched::Graph { number: 132 },
                _ => Launched::Unspecified,
            },
            bytes: 1 << 40,
            direction: DIRECTIONS[place % 6],
            module_bytes: 9000,
            captured: place == 1,
            // The first call follows the `Muted` event with its id, which in format 1 meant that it overlapped a switch.
            recorded: if place == 0 {
                Recorded::Partly
            } else {
                [Recorded::No, Recorded::OnDemand, Recorded::Always, Recorded::InWindow { one_in: 64 }][place % 4]
            },
            parent: (place > 0).then_some(PARENT),
            step: STEP,
            ..Call::default()
        })
    })
}

fn ops() -> impl Iterator<Item = Event> {
    let shape = Shape { grid: [70_000, 2, 3], block: [256, 4, 1], registers: 96, shared_bytes: 49_152 };
    let peers = Some([DeviceId(1), DeviceId(2)]);
    let all = [
        (Timing::Cupti, Work::Kernel { name: NameId(2), shape }),
        (Timing::Host, Work::Memcpy { bytes: 512, direction: Direction::PeerToPeer, pageable: true, peers, copies: 1 }),
        (Timing::None, Work::Memset { bytes: 64 }),
        (Timing::Event, Work::Graph),
    ];
    let site = Site { device: DEVICE, stream: 7, graph: 11 };
    let op = move |(timing, work)| Op { start: at(300), end: at(450), correlation: CORRELATION, timing, site, work };
    all.into_iter().map(op).map(Event::Op)
}

fn states() -> impl Iterator<Item = Event> {
    use DropReason::*;
    use SourceState::*;
    let states = [Tracing, Paused, NoDriver, NoCupti, OtherTool, Failed];
    let reasons = [Backlog, Cupti, UnknownKind, QueueFull, Rejected, NoCollector, Shutdown, Bug];
    let states = states.map(|state| Event::State { time: at(500), state });
    states.into_iter().chain(reasons.map(|reason| Event::Lost { reason, records: 99 }))
}

fn sampling() -> impl Iterator<Item = Event> {
    use SamplerState as State;
    let states = [
        State::Off,
        State::Sampling,
        State::Waiting,
        State::Armed,
        State::NoPermission,
        State::CountersHeld,
        State::Unsupported,
        State::Failed,
    ];
    let frame = Frame { function: NameId(2), file: NameId(1), line: 42 };
    let instructions = vec![Instruction {
        address: Address { module: 0xfeed, function: NameId(2), symbol: 5, offset: 0x90 },
        frames: vec![frame],
        stalls: vec![Stall { reason: NameId(1), index: 13, samples: 800 }],
    }];
    let frames = vec![HostFrame { frame, pc: 0x7f00_0000_1234, offset: 0x34 }];
    let rest = [
        Sampling::Samples(Samples { device: DEVICE, period: 1 << 18, dropped: 4, non_user: 5, instructions }),
        Sampling::Stack(Stack { thread: THREAD, kernel: NameId(2), weight: 20, frames }),
        Sampling::CallGraph(CallGraph {
            module: 0xfeed,
            functions: vec![DeviceFunction { name: NameId(2), start: 16, end: 160 }],
            calls: vec![DeviceCall { caller: 0, callee: 1, at: 48 }],
        }),
        Sampling::ProfileStart,
        Sampling::ProfileEnd { request: 8 },
    ];
    states.map(Sampling::State).into_iter().chain(rest).map(|one| Event::Sampling(Box::new(one)))
}

fn every_event() -> Vec<Event> {
    let (time, thread, step, parent, domain) = (at(50), THREAD, STEP, Some(PARENT), NameId(1));
    let key = RangeKey::Stacked { domain, depth: 2 };
    let members = vec![Member { request: parent, weight: 0.25 }, Member { request: None, weight: 3.0 }];
    let device =
        Device { id: DEVICE, uuid: "GPU-1".into(), model: "model".into(), multiprocessors: 132, mig_uuid: None };
    let mut all = vec![
        Event::Process(Box::new(process())),
        Event::Name { id: NameId(1), text: "one".into() },
        Event::Name { id: NameId(2), text: "two".into() },
        Event::Device(Box::new(device)),
        Event::Thread { id: thread, name: NameId(1) },
        Event::Memory { device: DEVICE, context: 1, bytes: -4096 },
        Event::ContextDestroyed { context: 1 },
        Event::CallDuringPause { correlation: CORRELATION },
        Event::RangeStart(Box::new(RangeStart { time, thread, key, name: "range".into(), domain, parent, step })),
        Event::RangeEnd { time, thread, key: RangeKey::Free(1 << 33) },
        Event::BackwardStart { thread, parent, step },
        Event::BackwardEnd { thread },
        Event::StepStart(Box::new(StepStart {
            time,
            thread,
            step,
            name: "step".into(),
            parent,
            members,
            ..StepStart::default()
        })),
        Event::StepEnd { time, step },
        Event::RequestEnd { request: PARENT },
        Event::Flush,
        Event::Graph(Graph { number: 11, replaces: 10, nodes: 144, is_dynamic: true }),
        Event::GraphDestroyed { number: 11 },
        Event::Overhead(Overhead { active: 1000, attachment: 30, tracing: 20, switches: 4 }),
        Event::Overwritten { correlation: CORRELATION },
        Event::Waiting { since: time },
    ];
    all.extend(calls().chain(ops()).chain(states()).chain(sampling()));
    all.extend([Event::Watermark(Watermark { now: at(900), settled: at(800) }), Event::End { time: at(999) }]);
    all
}

/// What format 1 had no place for.
fn every_newer_event() -> Vec<Event> {
    let (time, thread, step, parent, domain) = (at(50), THREAD, STEP, Some(PARENT), NameId(1));
    let call = |kind, launched| Event::Call(Call { kind, launched, ..Call::default() });
    let work = Work::Memcpy { bytes: 9, direction: Direction::HostToHost, pageable: false, peers: None, copies: 5 };
    let op =
        Op { start: at(1), end: at(2), correlation: CORRELATION, timing: Timing::Cupti, site: Site::default(), work };
    vec![
        Event::Process(Box::new(Process { trace_state: "vendor=1".into(), ..process() })),
        Event::Device(Box::new(Device { mig_uuid: Some("MIG-1".into()), ..Device::default() })),
        Event::ThreadNamed { id: thread, name: NameId(2) },
        Event::ServiceNamed { name: "checkout".into() },
        Event::Mark(Box::new(Mark { time, thread, name: "mark".into(), domain, parent, step })),
        Event::StepStart(Box::new(StepStart {
            omitted: OmittedMembers { count: 3, weight: 1.5 },
            ..StepStart::default()
        })),
        call(CallKind::Memcpy, Launched::Copies { count: 5 }),
        call(CallKind::HostFunction, Launched::Unspecified),
        call(CallKind::Prefetch, Launched::Unspecified),
        Event::Op(op),
        Event::Call(Call { stream: Stream::One([1, 2]), is_probed: true, ..Call::default() }),
        Event::Call(Call { stream: Stream::All, ..Call::default() }),
        Event::Probe { correlation: CORRELATION, reached: time },
        Event::GarbageCollection { start: at(1), end: at(2), generation: 2 },
        Event::DeviceUse(DeviceUse {
            device: DEVICE,
            start: at(1),
            end: at(2),
            other_processes: 3,
            busy_percent: Some(70),
        }),
        Event::Lost { reason: DropReason::BeforeCuda, records: 1 },
    ]
}

fn every_event_of_format_2() -> Vec<Event> {
    let mut all = every_event();
    all.splice(
        1..1,
        every_event_of_frameworks().into_iter().chain(every_newer_event()).chain(every_attachment_event()),
    );
    all
}

fn every_event_of_frameworks() -> Vec<Event> {
    let mut events = vec![Event::StepStart(Box::new(StepStart {
        details: StepDetails {
            number: Some(7),
            tokens: vec![Tokens { count: 9, is_prefill: true }],
            prefill_tokens: 9,
            decode_tokens: 3,
            attributes: [
                AttributeValue::Text("llama".into()),
                AttributeValue::Int(-1),
                AttributeValue::Double(0.5),
                AttributeValue::Bool(true),
            ]
            .map(|value| ("key".into(), value))
            .into(),
        },
        ..StepStart::default()
    }))];
    events.extend(every_training_event());
    events.extend(every_event_of_lines_and_memory());
    events.extend(every_collective_event().map(Event::Collective));
    events
}

fn every_attachment_event() -> impl Iterator<Item = Event> {
    let change = |(state, _)| AttachmentChange { start: at(1), end: at(2), state };
    semconv::ATTACHMENT_STATES.map(change).into_iter().map(Event::Attachment)
}

fn every_event_of_lines_and_memory() -> impl Iterator<Item = Event> {
    let line = |number| SourceLine { file: NameId(2), number };
    let usage = AllocatorUsage { device: DEVICE, allocated: 1 << 33, reserved: 1 << 35, peak: 1 << 34 };
    let news = [
        AllocatorNews::StepEnd { usage },
        AllocatorNews::OutOfMemory { asked: 1 << 40, usage },
        AllocatorNews::Searching { nanos: 9 },
        AllocatorNews::Found { allocates: Some(line(30)), keeps: Some(line(41)) },
    ];
    let sighting = Sighting { start: at(5), end: at(8), thread: THREAD, line: line(27), is_call: true };
    let reports = news.map(|news| Event::Allocator(AllocatorReport { time: at(9), thread: THREAD, news }));
    reports.into_iter().chain([Event::Sighting(sighting)])
}

fn every_collective_event() -> [CollectiveEvent; 4] {
    let (time, thread, operation) = (at(1), ThreadId(4), Operation::Receive);
    let (communicator, sequence, peer, rank, ranks) = (Some(u64::MAX), Some(2), Some(3), Some(4), Some(5));
    [
        CollectiveEvent::Called(Collective {
            time,
            thread,
            operation,
            bytes: 1,
            communicator,
            sequence,
            peer,
            rank,
            ranks,
            draw: 6,
        }),
        CollectiveEvent::Returned { time, thread, parent: Some(PARENT), step: StepId(5) },
        CollectiveEvent::GraphInstantiated { executable: 7 },
        CollectiveEvent::GraphNumbered { executable: 7, number: 8 },
    ]
}

fn every_training_event() -> Vec<Event> {
    use TrainingChange::{Layer, StepEnd, StepNamed, StepStart};
    let layer = LayerDefinition { id: LayerId(2), name: "blocks.0".into(), class: "Block".into(), parent: LayerId(1) };
    let changes = [StepStart, StepNamed { name: "train step".into(), number: Some(3) }, Layer(LayerId(2)), StepEnd];
    let changes = changes.into_iter().chain(Phase::ALL.map(|phase| TrainingChange::Phase(Some(phase))));
    let event = |change| Training { time: at(1), thread: ThreadId(4), parent: Some(PARENT), step: StepId(5), change };
    changes.map(event).map(Event::Training).chain([Event::Layer(Box::new(layer))]).collect()
}

fn read(path: impl AsRef<Path>) -> Vec<Vec<Event>> {
    events(&mut Recording::open(path.as_ref()).unwrap())
}

#[test]
fn every_event_of_format_1_is_migrated() {
    assert_eq!(read("tests/data/every-event.v1.rec"), [every_event()]);
}

#[test]
fn every_event_of_format_2_is_read_as_it_was_written() {
    assert_eq!(read("tests/data/every-event.v2.rec"), [every_event_of_format_2()]);
}

#[test]
fn every_event_comes_back_from_a_new_recording() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut recorder = Recorder::append(file.path(), &process()).unwrap();
    let mut events = every_event_of_format_2();
    events.insert(1, Event::GraphNodes { number: 11, nodes: vec![(Work::Memset { bytes: 9 }, 3)] });
    events.insert(1, Event::Call(Call { launched: Launched::CompiledCode, ..Call::default() }));
    events[1..].iter().for_each(|event| recorder.record(event).unwrap());
    assert_eq!(read(file.path()), [events]);
}
