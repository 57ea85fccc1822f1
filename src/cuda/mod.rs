//! Our one binding of the CUDA driver, for the few things that we ask it ourselves.
//!
//! `Driver` names the GPUs, and works before CUDA has started. [`Cuda`] looks into graphs, streams and pools, and times
//! work with CUDA events. Every call is marked as our own, so that a source does not take it for the program's.
#![allow(unsafe_code)]

mod cuda_event_clock;
pub mod device;
pub mod event_timer;
pub mod graphs;
mod queries;

use std::cell::Cell;
use std::ffi::c_void;
use std::path::Path;

use self::graphs::{CopyNode, KernelNode, MemsetNode};
pub use self::queries::{CurrentContext, Idleness};
use crate::host::loader::{open, symbol};

/// A context, stream, event, graph, node or pool. We never look behind one, so it is a number, which threads can share.
pub type Handle = usize;

const LIBRARY: &str = "libcuda.so.1";
/// `CUDA_ERROR_NOT_READY` is an answer, and no failure.
pub const NOT_READY: u32 = 600;
/// `CU_STREAM_PER_THREAD` is what a null stream means in the functions for the per-thread default stream.
pub const PER_THREAD_STREAM: Handle = 2;

/// Whether the handle stands for a default stream of the current context, and not for a stream that was created.
pub fn is_default_stream(stream: Handle) -> bool {
    stream <= PER_THREAD_STREAM
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)* [optional] $($optional:ident($($optional_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Cuda {
            $($name: unsafe extern "C" fn($($argument),*) -> u32,)*
            $($optional: Option<unsafe extern "C" fn($($optional_argument),*) -> u32>,)*
        }

        impl Cuda {
            pub fn load() -> Result<Self, String> {
                let library = open(Path::new(LIBRARY))?;
                // SAFETY: the signatures are those of `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($name: symbol(&library, stringify!($name))?,)*
                        $($optional: symbol(&library, stringify!($optional)).ok(),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamIsCapturing(Handle, *mut u32);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuGraphGetNodes(Handle, *mut Handle, *mut usize);
    cuGraphNodeGetType(Handle, *mut u32);
    cuGraphChildGraphNodeGetGraph(Handle, *mut Handle);
    cuGraphKernelNodeGetParams_v2(Handle, *mut KernelNode);
    cuGraphMemcpyNodeGetParams(Handle, *mut CopyNode);
    cuGraphMemsetNodeGetParams(Handle, *mut MemsetNode);
    cuGraphExecGetFlags(Handle, *mut u64);
    cuPointerGetAttributes(u32, *const u32, *mut *mut c_void, u64);
    cuDeviceGetDefaultMemPool(*mut Handle, i32);
    cuDeviceGetGraphMemAttribute(i32, u32, *mut u64);
    cuMemPoolGetAttribute(Handle, u32, *mut u64);
    cuCtxGetDevice(*mut u32);
    cuDevicePrimaryCtxGetState(u32, *mut u32, *mut u32);
    // The drivers for CUDA 12.5 and later have all of these.
    [optional]
    cuCtxRecordEvent(Handle, Handle);
    cuCtxFromGreenCtx(*mut Handle, Handle);
    cuFuncGetName(*mut usize, Handle);
    cuKernelGetName(*mut usize, Handle);
}

thread_local! {
    static IS_OWN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether the driver call that this thread is making is ours, and not the program's.
pub fn is_own_call() -> bool {
    IS_OWN_CALL.get()
}

/// Marks the driver calls that `work` makes as our own.
#[inline]
pub fn as_own_calls<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_OWN_CALL.replace(true);
    let result = work();
    IS_OWN_CALL.set(before);
    result
}

/// Makes one driver call of our own. The error is the driver's code.
#[inline]
fn call(function: impl FnOnce() -> u32) -> Result<(), u32> {
    match as_own_calls(function) {
        0 => Ok(()),
        code => Err(code),
    }
}

/// Makes one driver call of our own that writes one answer.
#[inline]
fn query<T: Default>(function: impl FnOnce(*mut T) -> u32) -> Result<T, u32> {
    let mut answer = T::default();
    call(|| function(&mut answer)).map(|()| answer)
}
