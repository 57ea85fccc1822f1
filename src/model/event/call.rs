//! The CUDA calls that the program makes. Every launch is known from its call, whether or not CUPTI records its work.

use std::time::Duration;

use super::{CorrelationId, DeviceId, Direction, NameId, Parent, StepId, ThreadId, Time};

/// One call that the program made. A traced runtime call and the driver calls inside it are one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Call {
    pub start: Time,
    pub end: Time,
    pub correlation: CorrelationId,
    pub thread: ThreadId,
    pub device: DeviceId,
    pub function: NameId,
    pub kind: CallKind,
    pub error: Option<CudaError>,
    pub launched: Launched,
    /// How many bytes the call asked to copy, set or allocate.
    pub bytes: u64,
    pub direction: Direction,
    /// The size of the code that was loaded during the call. Kernels load at their first launch.
    pub module_bytes: u32,
    /// The call added a node to a graph under capture, and ran nothing.
    pub captured: bool,
    pub recorded: Recorded,
    pub parent: Option<Parent>,
    pub step: StepId,
    /// The stream that the call put work in, or waited for.
    pub stream: Stream,
    /// A CUDA event was put in the stream just before the call's work, so an `Event::Probe` will follow.
    pub is_probed: bool,
}

impl Call {
    /// Whether the call put a kernel, graph, copy or memset on the device.
    pub fn ran_work(&self) -> bool {
        self.kind.launches_work() && !self.captured && self.error.is_none()
    }

    /// Whether the thread waited for the GPU. A copy does so if it involves pageable memory, or is not asynchronous.
    #[inline]
    pub fn waits(&self) -> bool {
        const MAX_TIME_TO_QUEUE: Duration = Duration::from_micros(50);
        self.kind == CallKind::Synchronize
            || (self.kind == CallKind::Memcpy && self.start + MAX_TIME_TO_QUEUE < self.end)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
    /// The call queued a function that runs on the host and holds its stream meanwhile. CUPTI does not time it.
    HostFunction,
    /// The call queued a migration of unified memory. CUPTI does not time it.
    Prefetch,
}

impl CallKind {
    /// Whether CUPTI makes activity records of the work of such calls.
    pub fn launches_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Graph | Self::Memcpy | Self::Memset)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stream {
    /// The call names none, as when it waits for a CUDA event.
    #[default]
    Unknown,
    /// The call waited for every stream of its device.
    All,
    /// These bytes are a hash of the stream's handle. They only tell the process's streams apart.
    One([u8; 2]),
}

/// What a call launched or loaded, as far as its arguments tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Launched {
    /// The call's kind and bytes say all that is known.
    #[default]
    Unspecified,
    /// The count of blocks tells apart launches of one kernel that take different times.
    Kernel { name: NameId, blocks: u32 },
    /// `number` is that of an earlier `Event::Graph`.
    Graph { number: u32 },
    /// A batch of this many copies.
    Copies { count: u32 },
    /// The call loaded a cubin, PTX or a file, and not code that nvcc built into the program.
    CompiledCode,
}

impl Launched {
    /// Gives `NameId::UNKNOWN` for anything but a kernel.
    #[inline]
    pub fn kernel(self) -> NameId {
        if let Self::Kernel { name, .. } = self { name } else { NameId::UNKNOWN }
    }

    /// Gives zero for anything but a kernel.
    #[inline]
    pub fn blocks(self) -> u32 {
        if let Self::Kernel { blocks, .. } = self { blocks } else { 0 }
    }

    #[inline]
    pub fn graph(self) -> Option<u32> {
        if let Self::Graph { number } = self { Some(number) } else { None }
    }
}

/// Whether CUPTI made activity records of a call's work, and what that work says about the calls that have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Recorded {
    /// Activity records were off, so the call is only counted.
    #[default]
    No,
    /// Activity records were switched during the call, so only some of its work may have them.
    Partly,
    /// Every call was being recorded.
    Always,
    /// The call fell in a window that was drawn at random, so it stands for `one_in` calls.
    InWindow { one_in: u16 },
    /// The call was recorded for a reason of its own, such as a sampled request. It stands only for itself.
    OnDemand,
}

impl Recorded {
    /// Whether all of the call's work gets activity records.
    #[inline]
    pub fn is_whole(self) -> bool {
        !matches!(self, Self::No | Self::Partly)
    }

    /// How many calls this one stands for in an estimate of the whole run.
    #[inline]
    pub fn stands_for(self) -> u16 {
        if let Self::InWindow { one_in } = self { one_in } else { 1 }
    }
}

/// The runtime and the driver number their errors nearly alike, and name them differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
            // `cuda.h` says of these too that the process must be started again: a contained error, leaked tensor
            // memory, an MPS client that was terminated, and an error in an external device.
            226 | 721 | 810 | 911 => Some(Fault::Device),
            _ => None,
        }
    }
}

/// An error that fails the work around it, and not only the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    OutOfMemory,
    /// The context is dead. The call that reports this is seldom the one that launched the guilty kernel.
    Device,
}
