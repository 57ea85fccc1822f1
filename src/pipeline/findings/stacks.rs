//! Says which code a finding is in, when launching stacks were sampled.

use crate::event::{HostFrame, ThreadId};
use crate::pipeline::directory::Directory;
use crate::pipeline::kernel_name::KernelName;
use crate::profile::Caller;

const MOST_FRAMES: usize = 3;

/// Innermost first. A sampled stack does not say which launch it was, so only what all of them share is certain.
pub fn shared_frames(callers: &[Caller], thread: Option<ThreadId>, directory: &Directory) -> Vec<String> {
    let stacks = callers.iter().filter(|caller| Some(caller.thread) == thread).map(|caller| caller.frames.as_slice());
    let shared = stacks
        .reduce(|shared, stack| &shared[..shared.iter().zip(stack).take_while(|(one, other)| one == other).count()]);
    let shared = shared.unwrap_or_default();
    // The program's own Python says more than its packages, and those more than the native code below them.
    let depth = |it: &HostFrame| match directory.text(it.frame.file) {
        _ if it.pc != 0 => 2,
        file => u8::from(file.contains("-packages/") || file.contains("/lib/python")),
    };
    let best = shared.iter().map(depth).min();
    shared
        .iter()
        .rev()
        .filter(|it| Some(depth(it)) == best)
        .take(MOST_FRAMES)
        .map(|it| describe(it, directory))
        .collect()
}

fn describe(HostFrame { frame, .. }: &HostFrame, directory: &Directory) -> String {
    let file = directory.text(frame.file).rsplit('/').next().unwrap_or_default();
    let line = if frame.line > 0 { format!(":{}", frame.line) } else { String::new() };
    format!("{} ({file}{line})", KernelName::new(directory.text(frame.function)).short)
}
