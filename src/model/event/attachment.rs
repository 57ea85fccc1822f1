//! Whether CUPTI is attached, and why.

use serde::{Deserialize, Serialize};

use super::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AttachmentState {
    /// CUPTI is attached, and goes when that costs more than the budget.
    #[default]
    Attached,
    Detached,
    /// CUPTI was to go, but a call, a capture or the GPU's work did not end in time. This is tried again.
    Busy,
    /// This and all that follow keep CUPTI attached for good.
    Settings,
    PcSampling,
    NoHooks,
    UnhookedCalls,
    Profiler,
    SeveralContexts,
    MemoryCap,
    Unsupported,
    RecordsSwitched,
}

impl AttachmentState {
    pub fn is_final(self) -> bool {
        self >= Self::Settings
    }

    /// Says why CUPTI stays attached although detaching was asked for.
    pub fn obstacle(self) -> Option<&'static str> {
        Some(match self {
            Self::Attached | Self::Detached => return None,
            Self::Busy => "the program never left the driver and the GPU idle for a moment",
            Self::Settings => "`mode` or `api_calls` asks for every call",
            Self::PcSampling => "PC sampling needs it",
            Self::NoHooks => "the driver's hooks were not preloaded",
            Self::UnhookedCalls => "some driver calls do not pass the hooks",
            Self::Profiler => "a profiler in the program has used it",
            Self::SeveralContexts => "the program has several contexts or GPUs",
            Self::MemoryCap => "its bursts have used all the memory that they may",
            Self::RecordsSwitched => {
                "its records had been switched off, for a pause or because it could not go in time"
            }
            Self::Unsupported => "doing without it is not known to be safe with this driver, libcupti or processor",
        })
    }
}

/// CUPTI was attached or detached, an attempt at that was given up, or a reason to stay attached was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttachmentChange {
    /// We held the program's driver calls between these two times.
    pub start: Time,
    pub end: Time,
    pub state: AttachmentState,
}

impl AttachmentChange {
    pub fn stall_nanos(&self) -> u64 {
        self.end.nanos_since(self.start)
    }
}
