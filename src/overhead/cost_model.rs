//! Estimates what each thing that we do costs the program, in nanoseconds.
//!
//! The fixed prices come from timing a graph of 144 small kernels, and plain launches, with and without each thing. A
//! launch's price on the device comes from the training step of `benches/gpu`.
//!
//! Time on the host counts only as far as the GPU waits for the host. A training step is queued far ahead, and hides it.

use crate::model::event::{Call, CallKind, CorrelationId, Op, Time, Timing};

/// This is what a traced call costs with the records off, as a share of a launch. Our callbacks are the smaller
/// part. Once kernel records have been on, CUPTI adds about 500 ns to every launch, which
/// stayed after every record and callback was disabled, and after unsubscribing. Only `cuptiFinalize` ended it.
const CALLBACKS: f64 = 0.22;
const USUAL_LAUNCH: f64 = 4000.0;
/// This first guess is high, since only sampling shows the real price. If that fits, everything is recorded again.
const UNTRIED_RECORD: f64 = 2500.0;
/// What CUPTI takes merely by being attached.
const ATTACHED_LAUNCH: f64 = 150.0;
const ATTACHED_NODE: f64 = 200.0;
/// The next five are in units of the time that the driver takes for a launch, since hosts differ threefold. They come
/// from turning each part off in turn under vLLM, and from a profile of the training benchmark.
///
/// With CUPTI detached, these are the hooks' prices for a kernel launch and for any other traced call.
const HOOKED_LAUNCH: f64 = 0.25;
const HOOKED_CALL: f64 = 0.7;
/// These are the prices of our Python code in a batching step, and in a training step.
const PYTHON_STEP: f64 = 8.0;
const PYTHON_TRAINING_STEP: f64 = 40.0;
/// With CUPTI detached, this is the host's part of timing a launch by two events.
const HOOKED_EVENTS: f64 = 2.0;
/// These are the prices on the device of a record, and of a pair of CUDA events.
const LAUNCH_ON_DEVICE: f64 = 1000.0;
const NODE_ON_DEVICE: f64 = 350.0;
const EVENT_PAIR: f64 = 3200.0;
/// Recording the first event of the pair holds up the graph launch on the host.
const FIRST_EVENT: f64 = 2500.0;
/// A recorded call takes longer, and also leaves the program's caches colder.
const INDIRECT_COSTS: f64 = 1.5;
/// Work that starts this soon after its launch found the GPU waiting.
const PROMPT_NANOS: u64 = 40_000;
const WATCHED_LAUNCHES: usize = 1 << 12;

pub struct Price {
    pub callbacks: f64,
    pub attachment: f64,
    pub records: f64,
    pub events: f64,
    /// How long the work itself is likely to take.
    pub device_nanos: f64,
}

/// A mean in which the past fades once there are `MEMORY` samples.
#[derive(Clone, Copy, Default)]
struct Mean<const MEMORY: u32> {
    sum: f64,
    weight: f64,
}

impl<const MEMORY: u32> Mean<MEMORY> {
    #[inline]
    fn add(&mut self, sum: f64, weight: f64) {
        if self.weight > f64::from(MEMORY) {
            *self = Self { sum: self.sum / 2.0, weight: self.weight / 2.0 };
        }
        *self = Self { sum: self.sum + sum, weight: self.weight + weight };
    }

    fn get(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

/// A record's price on the host, from how much longer recorded calls take than others. Hosts differ fivefold.
struct HostPrice {
    /// The mean durations of unrecorded calls and of recorded ones.
    durations: [Mean<2048>; 2],
    /// A longer call was waiting for something else.
    longest: f64,
    /// The price is kept between these two.
    least: f64,
    most: f64,
    nanos: f64,
    is_measured: bool,
}

impl HostPrice {
    #[inline]
    fn learn(&mut self, call: &Call, size: f64) {
        let nanos = call.end.nanos_since(call.start) as f64;
        self.durations[usize::from(call.recorded.is_whole())].add(nanos.min(self.longest * size), size);
    }

    fn revise(&mut self, is_sampling: bool) {
        if !is_sampling {
            // They would be another phase's calls.
            self.durations[0] = Mean::default();
        } else if let [Some(unrecorded), Some(recorded)] = self.durations.map(Mean::get) {
            self.nanos = ((recorded - unrecorded) * INDIRECT_COSTS).clamp(self.least, self.most);
            self.is_measured = true;
        }
    }
}

pub struct CostModel {
    launch: HostPrice,
    node: HostPrice,
    /// Some recorded launches whose work has not come yet, each with its end and size.
    watched: Box<[(CorrelationId, Time, u32)]>,
    prompt: Mean<1024>,
    /// The share of the host's costs that the program feels.
    exposure: f64,
    op_durations: Mean<8192>,
    op_nanos: f64,
    /// The time that the driver takes for a launch on this host.
    launch_nanos: f64,
    pub is_detached: bool,
    launch_record: f64,
    switch: Mean<16>,
}

impl Default for CostModel {
    fn default() -> Self {
        let host = |longest, [least, nanos, most]: [f64; 3]| HostPrice {
            durations: Default::default(),
            longest,
            least,
            most,
            nanos,
            is_measured: false,
        };
        Self {
            launch: host(25_000.0, [700.0, 1200.0, 6000.0]),
            node: host(3000.0, [500.0, 900.0, 2500.0]),
            watched: vec![Default::default(); WATCHED_LAUNCHES].into(),
            prompt: Mean::default(),
            exposure: 1.0,
            op_durations: Mean::default(),
            op_nanos: 0.0,
            launch_nanos: USUAL_LAUNCH,
            is_detached: false,
            launch_record: UNTRIED_RECORD,
            switch: Mean::default(),
        }
    }
}

impl CostModel {
    /// Gives the price of a plain launch, or of launching a graph with this many nodes.
    #[inline]
    pub fn of(&self, nodes: Option<u32>) -> Price {
        let (felt, callbacks) = (self.exposure, self.in_launches(CALLBACKS));
        match nodes.map(f64::from) {
            None => Price {
                callbacks,
                attachment: ATTACHED_LAUNCH * felt,
                records: self.launch_record * felt + LAUNCH_ON_DEVICE * (1.0 - felt),
                events: 0.0,
                device_nanos: self.op_nanos,
            },
            Some(nodes) => Price {
                callbacks,
                attachment: ATTACHED_NODE * felt * nodes,
                records: (self.node.nanos * felt + NODE_ON_DEVICE) * nodes,
                events: self.events(),
                device_nanos: self.op_nanos * nodes,
            },
        }
    }

    #[inline]
    fn events(&self) -> f64 {
        EVENT_PAIR + if self.is_detached { self.in_launches(HOOKED_EVENTS) } else { FIRST_EVENT * self.exposure }
    }

    /// Gives the price of a call in the driver's hooks, which takes the place of CUPTI's callbacks and attachment.
    #[inline]
    pub fn hooks(&self, kind: CallKind) -> f64 {
        self.in_launches(if kind == CallKind::Kernel { HOOKED_LAUNCH } else { HOOKED_CALL })
    }

    pub fn python_step(&self, is_training: bool) -> f64 {
        self.in_launches(if is_training { PYTHON_TRAINING_STEP } else { PYTHON_STEP })
    }

    /// Gives what the program feels of the host's time for this many launches.
    #[inline]
    fn in_launches(&self, launches: f64) -> f64 {
        launches * self.launch_nanos * self.exposure
    }

    /// Gives the price of switching the records on and off once.
    pub fn switches(&self) -> f64 {
        2.0 * self.switch.get().unwrap_or(100_000.0)
    }

    #[inline]
    pub fn learn_from_call(&mut self, call: &Call, nodes: Option<u32>) {
        match nodes {
            Some(nodes) => self.node.learn(call, nodes.into()),
            None if call.kind == CallKind::Kernel => self.launch.learn(call, 1.0),
            None => return,
        }
        if call.recorded.is_whole() {
            self.watched[slot(call.correlation)] = (call.correlation, call.end, nodes.unwrap_or(1));
        }
    }

    /// Returns the price of the events that timed it, if any did.
    #[inline]
    pub fn learn_from_op(&mut self, op: &Op) -> f64 {
        if op.timing == Timing::Event {
            return self.events();
        }
        self.op_durations.add(op.nanos() as f64, 1.0);
        let (correlation, launched, size) = &mut self.watched[slot(op.correlation)];
        if *correlation == op.correlation && *size > 0 && op.is_timed() {
            let size = f64::from(std::mem::take(size));
            self.prompt.add(if op.start.nanos_since(*launched) < PROMPT_NANOS { size } else { 0.0 }, size);
        }
        0.0
    }

    pub fn learn_from_switches(&mut self, switches: u64, nanos: u64) {
        if switches > 0 {
            self.switch.add(nanos as f64, switches as f64);
        }
    }

    pub fn revise(&mut self, is_sampling: bool) {
        self.launch.revise(is_sampling);
        self.node.revise(is_sampling);
        // The share counts twice, since a host that holds the GPU up still gets ahead of it behind each long kernel.
        self.exposure = self.prompt.get().map_or(1.0, |share| (2.0 * share).min(1.0));
        // Hosts differ threefold. Only while the GPU waits for it are a host's calls free of waits for the GPU.
        let launch = self.launch.durations[0].get().filter(|_| self.exposure == 1.0);
        self.launch_nanos = launch.unwrap_or(USUAL_LAUNCH).min(4.0 * USUAL_LAUNCH);
        let is_untried = !self.launch.is_measured && self.exposure == 1.0;
        self.launch_record =
            if is_untried { UNTRIED_RECORD } else { self.launch.nanos.max(CALLBACKS * self.launch_nanos) };
        self.op_nanos = self.op_durations.get().unwrap_or(0.0);
    }
}

/// Ids come in strides, since every API call takes one.
#[inline]
fn slot(correlation: CorrelationId) -> usize {
    (correlation.0.wrapping_mul(0x9e37_79b1) >> (32 - WATCHED_LAUNCHES.ilog2())) as usize
}
