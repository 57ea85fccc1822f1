//! What one process did, in a few totals. A traced process keeps it in a file, where `run` finds it at the end.

pub mod collectives;
pub mod findings;
pub mod memory;
pub mod outliers;
pub mod training;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::collectives::CollectiveTotal;
use self::findings::{DeviceTime, Finding};
use self::memory::MemorySummary;
use self::outliers::Outliers;
use self::training::TrainingSummary;
use crate::model::counts::RecordCounts;
use crate::model::event::{AttachmentState, Device, DeviceId, Direction, Overhead, Process, SourceState};
use crate::model::export::ExportStatus;
use crate::model::profile::digest::Digest;
use crate::model::resource::Value;
use crate::semconv;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub identity: Identity,
    pub state: SourceState,
    pub devices: Vec<DeviceSummary>,
    pub time: Vec<DeviceTime>,
    pub outliers: Outliers,
    pub training: TrainingSummary,
    pub memory: MemorySummary,
    pub collectives: Vec<CollectiveTotal>,
    /// Only the costliest findings are here.
    pub findings: Vec<Finding>,
    pub coverage: CoverageSummary,
    pub tokens: TokenTotals,
    /// The digest is empty without PC sampling.
    pub samples: Digest,
    /// Failed calls are counted by function and error.
    pub failed_calls: BTreeMap<String, u64>,
    pub anomalies: BTreeMap<Anomaly, u64>,
    pub records: RecordCounts,
    pub export: ExportStatus,
    /// This is false if the process was killed, called `_exit` or still runs.
    pub ended: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub rank: Option<i64>,
    pub pid: Option<i64>,
    pub service: Option<String>,
    pub host: Option<String>,
}

impl Identity {
    pub fn of(process: &Process) -> Self {
        let find = |key| process.resource.iter().find(|(known, _)| known == key).map(|(_, value)| value);
        let number = |key| if let Some(Value::Int(number)) = find(key) { Some(*number) } else { None };
        let text = |key| if let Some(Value::Text(text)) = find(key) { Some(text.clone()) } else { None };
        let (rank, pid) = (number(semconv::GPU_JOB_RANK), number(semconv::PROCESS_PID));
        Self { rank, pid, service: text(semconv::SERVICE_NAME), host: text(semconv::HOST_NAME) }
    }

    pub fn label(&self) -> String {
        match (self.rank, self.pid) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Some(pid)) => format!("process {pid}"),
            (None, None) => "a process".to_owned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceSummary {
    pub id: DeviceId,
    pub device: Option<Device>,
    pub busy_nanos: u64,
    /// This runs from the start of the device's first operation to the end of its last.
    pub active_nanos: u64,
    pub launches: u64,
    pub kernel_nanos: u64,
    /// Only the hottest kernels are here.
    pub kernels: Vec<KernelTotal>,
    /// This has the nanoseconds of all the kernels, by class.
    pub classes: BTreeMap<String, u64>,
    pub copies: Vec<CopyTotal>,
}

/// Kernel launches by how we know of them, and what tracing is estimated to have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CoverageSummary {
    pub measured: u64,
    /// These launches have exact counts and estimated times.
    pub counted: u64,
    /// Even the number of these launches is an estimate.
    pub estimated: u64,
    pub costs: Overhead,
    /// This is `None` if `detach` is off.
    #[serde(default)]
    pub attachment: Option<AttachmentState>,
    #[serde(default)]
    pub detachments: u64,
}

impl CoverageSummary {
    pub fn launches(&self) -> u64 {
        self.measured.saturating_add(self.counted).saturating_add(self.estimated)
    }
}

/// The tokens that a server's steps said that they ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenTotals {
    pub prefill: TokenTotal,
    pub decode: TokenTotal,
}

impl TokenTotals {
    pub fn is_empty(&self) -> bool {
        self.prefill.count == 0 && self.decode.count == 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenTotal {
    pub count: u64,
    /// This is their share of their steps' busy time.
    pub nanos: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelTotal {
    pub name: String,
    pub class: String,
    pub launches: u64,
    pub nanos: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyTotal {
    pub direction: Direction,
    pub count: u64,
    pub bytes: u64,
    pub nanos: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Anomaly {
    Untimed,
    MissingRecord,
    MissingCall,
    Stall,
    UnclosedRange,
    ExtraPop,
    UncountedReplay,
}

impl Anomaly {
    pub fn name(self) -> &'static str {
        match self {
            Self::Untimed => "untimed",
            Self::MissingRecord => "missing_record",
            Self::MissingCall => "missing_call",
            Self::Stall => "stall",
            Self::UnclosedRange => "unclosed_range",
            Self::ExtraPop => "extra_pop",
            Self::UncountedReplay => "uncounted_replay",
        }
    }
}
