//! Finds out which contexts a call has ended, for when CUPTI is not there to tell.

use super::hooks::{Hook, Words};
use crate::capture::functions;
use crate::cuda::{Cuda, Handle};

/// The contexts that a call may end.
pub struct EndingContexts {
    contexts: Vec<Handle>,
    /// The call releases this device's primary context, which usually only lowers a count.
    released_device: Option<u32>,
}

impl EndingContexts {
    /// `known` are the contexts that the program has used.
    ///
    /// # Safety
    /// `words` must be the arguments of this hook's call, which may end a context and has not been made yet.
    pub unsafe fn by_call(cuda: &Cuda, hook: &Hook, words: &Words, mut known: Vec<Handle>) -> Self {
        let (name, device) = (functions::plain_name(hook.name()), words[0] as u32);
        // SAFETY: the known contexts are alive, and the driver is about to be given the same handle.
        let contexts = unsafe {
            if name.starts_with("cuDevicePrimaryCtx") {
                known.retain(|&context| cuda.device_of_context(context) == Some(device));
                known
            } else if name == "cuGreenCtxDestroy" {
                cuda.context_of_green(words[0] as Handle).into_iter().collect()
            } else {
                vec![words[0] as Handle]
            }
        };
        Self { contexts, released_device: (name == "cuDevicePrimaryCtxRelease").then_some(device) }
    }

    /// Gives those that are gone, now that the call has returned `code`.
    pub fn ended(self, cuda: &Cuda, code: u32) -> Vec<Handle> {
        let lives_on = code != 0 || self.released_device.is_some_and(|device| cuda.has_primary_context(device));
        if lives_on { Vec::new() } else { self.contexts }
    }
}
