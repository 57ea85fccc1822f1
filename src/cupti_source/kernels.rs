//! Names the kernel of a launch without reading its name, which can be a thousand cold bytes.

use std::ffi::c_char;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::inbox::NAMES;
use crate::event::NameId;

const SLOTS: usize = 1 << 11;

pub struct Kernels {
    /// Each holds the rest of an address's hash above its name's id.
    by_address: Box<[AtomicU64; SLOTS]>,
}

impl Default for Kernels {
    fn default() -> Self {
        Self { by_address: Box::new([const { AtomicU64::new(0) }; SLOTS]) }
    }
}

impl Kernels {
    /// # Safety
    /// `symbol` must be null or a C string that stays as it is until code is next unloaded.
    #[inline(always)]
    pub unsafe fn name(&self, symbol: *const c_char) -> NameId {
        // SAFETY: the caller's promise.
        self.remembered(symbol).unwrap_or_else(|| unsafe { self.learn(symbol) })
    }

    #[inline(always)]
    pub fn remembered(&self, symbol: *const c_char) -> Option<NameId> {
        let (slot, tag) = self.place(symbol);
        let name = slot.load(Relaxed) ^ tag;
        (name < NameId::LIMIT.into()).then_some(NameId(name as u32))
    }

    #[cold]
    unsafe fn learn(&self, symbol: *const c_char) -> NameId {
        // SAFETY: the caller's promise.
        let (name, (slot, tag)) = (unsafe { NAMES.intern_c(symbol) }, self.place(symbol));
        slot.store(tag | u64::from(name.0), Relaxed);
        name
    }

    #[inline(always)]
    fn place(&self, symbol: *const c_char) -> (&AtomicU64, u64) {
        let hash = (symbol.addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (&self.by_address[(hash >> (64 - SLOTS.ilog2())) as usize], hash << NameId::LIMIT.ilog2())
    }

    /// The address of an unloaded kernel's name is used again.
    pub fn forget_addresses(&self) {
        self.by_address.iter().for_each(|slot| slot.store(0, Relaxed));
    }
}
