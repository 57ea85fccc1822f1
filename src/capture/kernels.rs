//! Names the kernel of a launch by the address of its name, since reading the name can take a thousand cold bytes.

use std::ffi::c_char;

use super::memo::Memo;
use super::queue::NAMES;
use crate::cuda::Handle;
use crate::model::event::NameId;

#[derive(Default)]
pub struct Kernels {
    by_address: Box<Memo<2048>>,
}

impl Kernels {
    /// # Safety
    /// `symbol` must be null or a C string that stays as it is until `forget_addresses` is next called.
    #[inline(always)]
    pub unsafe fn name(&self, symbol: *const c_char) -> NameId {
        // SAFETY: this is the caller's promise.
        self.remembered(symbol).unwrap_or_else(|| unsafe { self.learn(symbol) })
    }

    #[inline(always)]
    pub fn remembered(&self, symbol: *const c_char) -> Option<NameId> {
        self.by_address.get(symbol.addr() as u64).map(NameId)
    }

    /// Lets `remembered` take the kernel's handle in place of its symbol, which spares asking the driver for that.
    ///
    /// # Safety
    /// As for `name`.
    pub unsafe fn remember_handle(&self, kernel: Handle, symbol: *const c_char) {
        if !symbol.is_null() {
            // SAFETY: this is the caller's promise.
            self.by_address.set(kernel as u64, unsafe { self.name(symbol) }.0);
        }
    }

    #[cold]
    unsafe fn learn(&self, symbol: *const c_char) -> NameId {
        // SAFETY: this is the caller's promise.
        let name = unsafe { NAMES.intern_c(symbol) };
        self.by_address.set(symbol.addr() as u64, name.0);
        name
    }

    /// Must be called when code is unloaded, since the address of an unloaded kernel's name is used again.
    pub fn forget_addresses(&self) {
        self.by_address.clear();
    }
}
