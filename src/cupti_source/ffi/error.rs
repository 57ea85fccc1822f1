//! What can go wrong at the CUPTI boundary, and what the user can do about it.

use crate::cuda::device::DriverError;
use crate::model::event::SourceState;

/// A result code of CUPTI's other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CuptiError {
    #[error("CUPTI_ERROR_INVALID_PARAMETER")]
    InvalidParameter,
    #[error("CUPTI_ERROR_OUT_OF_MEMORY")]
    OutOfMemory,
    #[error("CUPTI_ERROR_MAX_LIMIT_REACHED")]
    MaxLimitReached,
    #[error("CUPTI_ERROR_NOT_COMPATIBLE")]
    NotCompatible,
    #[error("CUPTI_ERROR_NOT_INITIALIZED; the driver may be older than this libcupti")]
    NotInitialized,
    #[error("CUPTI_ERROR_INVALID_KIND")]
    InvalidKind,
    #[error("CUPTI_ERROR_HARDWARE_BUSY; another tool holds the GPU's counters")]
    HardwareBusy,
    #[error("CUPTI_ERROR_NOT_SUPPORTED")]
    NotSupported,
    #[error("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES; the driver restricts profiling to administrators")]
    InsufficientPrivileges,
    #[error("CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED")]
    MultipleSubscribers,
    #[error("CUPTI error {0}")]
    Other(u32),
}

impl CuptiError {
    pub fn check(code: u32) -> Result<(), Self> {
        Err(match code {
            0 => return Ok(()),
            1 => Self::InvalidParameter,
            8 => Self::OutOfMemory,
            12 => Self::MaxLimitReached,
            14 => Self::NotCompatible,
            15 => Self::NotInitialized,
            21 => Self::InvalidKind,
            26 => Self::HardwareBusy,
            27 => Self::NotSupported,
            35 => Self::InsufficientPrivileges,
            39 => Self::MultipleSubscribers,
            other => Self::Other(other),
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error(
        "libcupti was not found. Install it (pip install nvidia-cuda-cupti, or nvidia-cuda-cupti-cu12 for CUDA 12) \
         or set CUPTI_OTEL_CUPTI_PATH"
    )]
    NoCupti,
    #[error(
        "CUPTI would keep this process from being checkpointed, and we cannot do without it, since {0}. Start the \
         program with cupti-otel run and default settings, or set detach to off to give up checkpoints"
    )]
    NeedsCupti(&'static str),
    #[error("{path} cannot be used ({cause}). Set CUPTI_OTEL_CUPTI_PATH to a libcupti of CUDA 12 or 13")]
    UnusableCupti { path: String, cause: String },
    #[error("{0} is already using CUPTI, which serves one tool at a time. Run without it to get traces")]
    OtherTool(String),
    #[error("{call} failed ({error}). Set CUPTI_OTEL_LOG_LEVEL=debug to see which libcupti was used")]
    Call { call: &'static str, error: CuptiError },
    #[error("it was already started once in this process")]
    AlreadyStarted,
    #[error("a thread could not be started ({0}). Raise the limit on threads")]
    Thread(#[from] std::io::Error),
}

impl SourceError {
    pub fn state(&self) -> SourceState {
        match self {
            Self::Driver(_) => SourceState::NoDriver,
            Self::NoCupti | Self::UnusableCupti { .. } => SourceState::NoCupti,
            Self::OtherTool(_) => SourceState::OtherTool,
            Self::Call { .. } | Self::NeedsCupti(_) | Self::AlreadyStarted | Self::Thread(_) => SourceState::Failed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CuptiError;

    #[test]
    fn codes_become_typed_errors_and_unknown_ones_keep_their_number() {
        assert_eq!(CuptiError::check(0), Ok(()));
        assert_eq!(CuptiError::check(39), Err(CuptiError::MultipleSubscribers));
        assert_eq!(CuptiError::check(4711), Err(CuptiError::Other(4711)));
        assert_eq!(CuptiError::Other(4711).to_string(), "CUPTI error 4711");
    }
}
