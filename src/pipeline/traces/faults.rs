//! When the GPU faults or stops making progress, the kernel at fault has no record. This module keeps the names of the
//! latest kernels, so that the trace can say which it may be.

use opentelemetry_proto::tonic::trace::v1::Span;

use super::blocks::operation;
use super::writer::{failed, span};
use crate::model::event::{CallKind, CudaError, NameId, Work};
use crate::pipeline::directory::Directory;
use crate::pipeline::item::Launch;
use crate::semconv;

const LISTED: usize = 8;

/// A failure is a group's fault, with what the process had launched before it.
pub struct Failure {
    pub error: CudaError,
    pub last_kernels: Option<String>,
}

/// These are the process's latest kernels. A device fault is reported by a later call, often under another span.
#[derive(Default)]
pub struct LastKernels {
    ring: [NameId; LISTED],
    count: usize,
}

impl LastKernels {
    #[inline]
    pub fn add(&mut self, launch: &Launch) {
        let folded = launch.folded_launches();
        let latest_folded = folded[folded.len().saturating_sub(LISTED)..].iter().map(|&(kernel, _)| kernel);
        for name in latest_folded.chain(kernels(launch)) {
            self.ring[self.count % LISTED] = name;
            self.count += 1;
        }
    }

    #[inline]
    pub fn failure(&self, launch: &Launch, directory: &mut Directory) -> Option<Failure> {
        let error = launch.call.as_ref()?.error.filter(|error| error.fault().is_some())?;
        Some(Failure { error, last_kernels: list(self.earliest_first().rev(), directory) })
    }

    fn earliest_first(&self) -> impl DoubleEndedIterator<Item = NameId> {
        (self.count.saturating_sub(LISTED)..self.count).map(|at| self.ring[at % LISTED])
    }
}

/// Gives a launch's kernels by its records, or else by its call.
#[inline]
fn kernels(launch: &Launch) -> impl Iterator<Item = NameId> {
    let recorded =
        launch.ops.iter().filter_map(|op| if let Work::Kernel { name, .. } = op.work { Some(name) } else { None });
    recorded.chain(launch.unrecorded().filter(|call| call.kind == CallKind::Kernel).map(|call| call.launched.kernel()))
}

fn list(names: impl Iterator<Item = NameId>, directory: &mut Directory) -> Option<String> {
    names.map(|name| directory.kernel_name(name).to_owned()).reduce(|list, name| list + "; " + &name)
}

/// Makes the span for launches, earliest first, that CUPTI has long given no record of. Also gives the names on it.
///
/// CUPTI withholds a whole buffer while one of its kernels runs, so which of them hangs cannot be known. With no
/// launches, activity records were off, and the last kernels are the likeliest.
pub fn stall(unfinished: &[&Launch], last: &LastKernels, directory: &mut Directory) -> (Span, String) {
    let calls = unfinished.iter().filter_map(|launch| launch.call.as_ref());
    let names = calls.map(|call| if call.kind == CallKind::Kernel { call.launched.kernel() } else { call.function });
    let mut distinct = Vec::new();
    let likeliest = if unfinished.is_empty() { Some(last.earliest_first()) } else { None };
    for name in names.chain(likeliest.into_iter().flatten()) {
        if distinct.len() < 2 * LISTED && !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    let names = list(distinct.into_iter(), directory).unwrap_or_default();
    let attributes =
        operation("stall").text(semconv::UNFINISHED_KERNELS, &names).count(semconv::CALLS, unfinished.len() as u64);
    (failed(span(semconv::STALL_SPAN, attributes), "unfinished".to_owned()), names)
}
