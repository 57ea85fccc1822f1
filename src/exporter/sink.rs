//! What a request is sent into, and how that can end.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Traces,
    Metrics,
    Profiles,
}

pub trait Sink: Send + Sync + 'static {
    /// Names the destination in messages.
    fn name(&self) -> &str;

    fn max_in_flight(&self) -> usize;

    /// One attempt to deliver an encoded request.
    fn send(self: Arc<Self>, request: Bytes) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Called once, after the last request.
    fn finish(self: Arc<Self>) -> impl Future<Output = ()> + Send {
        async {}
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    /// For the user: what happened and, if we know it, the fix.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// Accepted but for this many spans or points.
    Partial(u64),
    /// Refused for good.
    Rejected,
    /// Refused because the server has no such service or path.
    Unsupported,
    /// The server asks us to try again, perhaps after a stated time.
    Busy(Option<Duration>),
    /// The connection was lost, or the time ran out.
    Interrupted,
    /// No connection could be made.
    Unreachable,
    /// The server speaks another protocol.
    Mismatched,
}

impl FailureKind {
    pub fn because(self, cause: impl Into<String>) -> Failure {
        Failure { kind: self, cause: cause.into() }
    }

    pub fn is_retryable(self) -> bool {
        !matches!(self, Self::Partial(_) | Self::Rejected | Self::Unsupported)
    }

    /// Whether it shows that a server is there.
    pub fn is_answer(self) -> bool {
        !matches!(self, Self::Interrupted | Self::Unreachable)
    }

    /// Whether it needs a person or a restart to mend, which an exiting program cannot wait for.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Unreachable | Self::Mismatched)
    }
}
