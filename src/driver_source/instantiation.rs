//! Instantiates a graph on a thread of our own, since some releases of CUPTI leak on the thread that does it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::hooks::{Hook, Words};
use crate::cuda::{self, Cuda, Handle};
use crate::host::os;

/// This is `CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD`.
const UPLOAD: u64 = 2;
/// How long to wait for the helper thread to start. It cannot while the calling thread holds the dynamic loader's
/// lock, as that does in a library's constructor.
const START_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes the program's call on another thread, in the same context, and waits for it. Gives `None` if it was not made.
///
/// # Safety
/// `words` must be the arguments with which the program called this hook, which must instantiate a graph.
pub unsafe fn on_helper_thread(cuda: &'static Cuda, hook: &'static Hook, words: &Words) -> Option<u32> {
    // SAFETY: this is the caller's promise.
    if unsafe { uploads_to_default_stream(hook, words) } {
        return None;
    }
    let (context, words) = (cuda.current_context()?, *words);
    // Whoever sets this makes the call.
    let is_claimed = Arc::new(AtomicBool::new(false));
    let (claim, (sender, result)) = (Arc::clone(&is_claimed), mpsc::channel());
    let instantiate = move || {
        cuda.relax_capture_mode();
        if !claim.swap(true, SeqCst) {
            // SAFETY: the program's thread keeps its context and the arguments alive, since it waits for this one.
            _ = sender.send(unsafe { cuda.in_context(context, || cuda::as_own_calls(|| hook.call_driver(&words))) });
        }
    };
    os::spawn("cupti-otel-graph", instantiate).ok()?;
    match result.recv_timeout(START_TIMEOUT) {
        Ok(code) => code,
        Err(_) if is_claimed.swap(true, SeqCst) => result.recv().ok()?,
        Err(_) => None,
    }
}

/// Another thread may have another default stream.
unsafe fn uploads_to_default_stream(hook: &Hook, words: &Words) -> bool {
    let parameters = hook.name().contains("WithParams").then_some(words[2] as *const [u64; 2]);
    // SAFETY: a `CUDA_GRAPH_INSTANTIATE_PARAMS` begins with the flags and the stream, and the driver would read it too.
    let parameters = parameters.and_then(|parameters| unsafe { parameters.as_ref() });
    parameters.is_some_and(|&[flags, stream]| flags & UPLOAD != 0 && cuda::is_default_stream(stream as Handle))
}
