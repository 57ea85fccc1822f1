//! Questions to the driver about the program's contexts, streams and memory. None of them changes its work.

use std::ffi::c_char;
use std::time::Instant;

use super::{Cuda, Handle, NOT_READY, call, query};
use crate::host::sync::wait_until;
use crate::model::event::DeviceId;

// These constants have the same names in `cuda.h`, after `CU_` or `CUDA_`.
const EVENT_DISABLE_TIMING: u32 = 2;
const STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
const STREAM_CAPTURE_STATUS_ACTIVE: u32 = 1;
const POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: u32 = 9;
const MEMORYTYPE_DEVICE: u32 = 2;
const MEMPOOL_ATTR_RESERVED_MEM_CURRENT: u32 = 5;
const GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT: u32 = 2;

/// The variants are in order, so that the largest over several contexts holds for them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Idleness {
    Idle,
    /// The driver cannot tell.
    Unknown,
    Busy,
}

/// A pointer to `cuCtxGetCurrent`, which the hooks' fast path keeps beside its own data to save a cache miss. No hook
/// or callback of ours sees that function, so a call of it is not marked as our own.
#[derive(Clone, Copy)]
pub struct CurrentContext(unsafe extern "C" fn(*mut Handle) -> u32);

impl CurrentContext {
    pub fn new(cuda: &Cuda) -> Self {
        Self(cuda.cuCtxGetCurrent)
    }

    /// Gives zero if the thread has none.
    #[inline(always)]
    pub fn ask(self) -> Handle {
        let mut context = 0;
        // SAFETY: the call writes one handle.
        unsafe { self.0(&mut context) };
        context
    }
}

impl Cuda {
    pub fn current_context(&self) -> Option<Handle> {
        // SAFETY: the call writes one handle.
        query(|context| unsafe { (self.cuCtxGetCurrent)(context) }).ok().filter(|&context| context != 0)
    }

    /// Lets the calling thread, which must be ours, make queries that would otherwise invalidate another thread's capture.
    pub fn relax_capture_mode(&self) -> bool {
        let mut mode = STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one integer.
        call(|| unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut mode) }).is_ok()
    }

    /// Whether this driver can tell that a context is idle.
    pub fn can_wait_until_idle(&self) -> bool {
        self.cuCtxRecordEvent.is_some()
    }

    /// Whether this driver can tell all that we need while CUPTI is detached, and when it is safe to detach it.
    pub fn can_replace_cupti(&self) -> bool {
        self.can_wait_until_idle() && self.cuFuncGetName.is_some() && self.cuKernelGetName.is_some()
    }

    /// Gives the symbol of a `CUkernel` or a `CUfunction`, either of which can be launched, or else null.
    ///
    /// # Safety
    /// The handle must be null or alive.
    #[inline]
    pub unsafe fn kernel_name(&self, kernel: Handle) -> *const c_char {
        let mut functions = [self.cuKernelGetName, self.cuFuncGetName].into_iter().flatten();
        // SAFETY: each call writes one address, and refuses a handle of the other kind.
        functions.find_map(|get_name| query(|name| unsafe { get_name(name, kernel) }).ok()).unwrap_or(0)
            as *const c_char
    }

    /// # Safety
    /// The context must be alive.
    pub unsafe fn device_of_context(&self, context: Handle) -> Option<u32> {
        // SAFETY: the context is alive, and the call writes one integer.
        unsafe { self.in_context(context, || query(|device| (self.cuCtxGetDevice)(device)).ok())? }
    }

    /// Whether the device's primary context is active. A release ends it only if that was the last reference.
    pub fn has_primary_context(&self, device: u32) -> bool {
        // SAFETY: the call writes two integers.
        query(|is_active| unsafe { (self.cuDevicePrimaryCtxGetState)(device, &mut 0, is_active) }) == Ok(1)
    }

    /// Gives the ordinary context that stands for a green one.
    ///
    /// # Safety
    /// The handle must be one that the program passes to the driver as a green context.
    pub unsafe fn context_of_green(&self, green: Handle) -> Option<Handle> {
        let convert = self.cuCtxFromGreenCtx?;
        // SAFETY: the call writes one handle.
        query(|context| unsafe { convert(context, green) }).ok()
    }

    /// Does `work` with this context current. Gives `None`, with the work not done, if it cannot be made so.
    ///
    /// # Safety
    /// The context must be alive.
    pub unsafe fn in_context<T>(&self, context: Handle, work: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: the context is alive, and the second call writes one handle.
        unsafe {
            call(|| (self.cuCtxPushCurrent_v2)(context)).ok()?;
            let result = work();
            _ = query(|popped| (self.cuCtxPopCurrent_v2)(popped));
            Some(result)
        }
    }

    /// Waits for the work that is queued in the context, up to the deadline.
    ///
    /// # Safety
    /// The context must be alive, and none of its streams may be capturing.
    pub unsafe fn wait_until_idle(&self, context: Handle, deadline: Instant) -> Idleness {
        let Some(record) = self.cuCtxRecordEvent else { return Idleness::Unknown };
        // SAFETY: the context is alive, and the event is ours from its creation to its destruction.
        unsafe {
            if call(|| (self.cuCtxPushCurrent_v2)(context)).is_err() {
                return Idleness::Unknown;
            }
            let is_idle = query(|event| (self.cuEventCreate)(event, EVENT_DISABLE_TIMING)).and_then(|event| {
                let is_done = || call(|| (self.cuEventQuery)(event)) != Err(NOT_READY);
                let timeout = deadline.saturating_duration_since(Instant::now());
                let is_idle = call(|| record(context, event)).map(|()| wait_until(timeout, is_done));
                _ = call(|| (self.cuEventDestroy_v2)(event));
                is_idle
            });
            _ = query(|popped| (self.cuCtxPopCurrent_v2)(popped));
            is_idle.map_or(Idleness::Unknown, |is_idle| if is_idle { Idleness::Idle } else { Idleness::Busy })
        }
    }

    /// # Safety
    /// The stream must be alive.
    pub unsafe fn context_of_stream(&self, stream: Handle) -> Option<Handle> {
        // SAFETY: this is the caller's promise.
        query(|context| unsafe { (self.cuStreamGetCtx)(stream, context) }).ok()
    }

    /// Gives false only if the driver says that the stream has no capture that could still succeed.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn may_be_capturing(&self, stream: Handle) -> bool {
        // SAFETY: this is the caller's promise.
        let status = query(|status| unsafe { (self.cuStreamIsCapturing)(stream, status) });
        !status.is_ok_and(|status| status != STREAM_CAPTURE_STATUS_ACTIVE)
    }

    /// Gives the device whose memory holds this address, or `Ok(None)` for the host's memory.
    pub fn device_of_address(&self, address: u64) -> Result<Option<DeviceId>, u32> {
        let attributes = [POINTER_ATTRIBUTE_MEMORY_TYPE, POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let (mut memory, mut device) = (0_u32, 0_u32);
        let mut answers = [(&raw mut memory).cast(), (&raw mut device).cast()];
        // SAFETY: each attribute is one integer. The driver takes any address, and pageable memory is no error.
        call(|| unsafe { (self.cuPointerGetAttributes)(2, attributes.as_ptr(), answers.as_mut_ptr(), address) })?;
        Ok((memory == MEMORYTYPE_DEVICE).then(|| DeviceId::from_ordinal(device)))
    }

    /// The memory that a pool has taken from its device, whether or not the program is using it.
    ///
    /// # Safety
    /// The pool must be alive, and the calling thread's capture mode must be relaxed.
    pub unsafe fn pool_bytes(&self, pool: Handle) -> Option<u64> {
        // SAFETY: the attribute is one 64-bit integer.
        query(|bytes| unsafe { (self.cuMemPoolGetAttribute)(pool, MEMPOOL_ATTR_RESERVED_MEM_CURRENT, bytes) }).ok()
    }

    /// The memory that the device's default pool and the allocation nodes of graphs have taken from it.
    ///
    /// # Safety
    /// The calling thread's capture mode must be relaxed.
    pub unsafe fn default_pools_bytes(&self, device: DeviceId) -> Option<u64> {
        let device = device.0.into();
        // SAFETY: each call writes one word, and a default pool lives as long as the process.
        unsafe {
            let pool = query(|pool| (self.cuDeviceGetDefaultMemPool)(pool, device)).ok()?;
            let for_graphs =
                query(|bytes| (self.cuDeviceGetGraphMemAttribute)(device, GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, bytes));
            Some(self.pool_bytes(pool)? + for_graphs.ok()?)
        }
    }
}
