//! Tells code that a compiler has just made from code that came with the program.
//!
//! Numba and `cuda.core` load what they compile with `cuLibraryLoadData`. The CUDA runtime calls that too, when it loads
//! a kernel lazily, but only a compile explains why the host was busy before the load. The runtime passes a fat binary,
//! and a compiler passes a cubin or PTX. cuBLAS passes cubins too, and `pipeline/outliers/loads.rs` sets those apart.

use crate::model::event::Launched;

/// A fat binary begins with the second of these, and nvcc wraps it in a struct that begins with the first, which is
/// `FATBINC_MAGIC` in `fatbinary_section.h`. Both can be read in the `.fatbin.c` file that `nvcc --keep` leaves.
const FAT_BINARY_MAGICS: [u32; 2] = [0x4662_43b1, 0xba55_ed50];

/// # Safety
/// `words` must be null, or the arguments of a call that has loaded a module or a library. The second is then the code
/// or a file's name.
#[cold]
pub unsafe fn of_load(words: *const u64) -> Launched {
    // SAFETY: this is the caller's promise.
    let code = if words.is_null() { 0 } else { unsafe { *words.add(1) } } as *const u8;
    // SAFETY: no magic has a zero byte, so a comparison ends at the end of a short name.
    let begins_with = |magic: &u32| (0..).zip(magic.to_le_bytes()).all(|(at, byte)| unsafe { *code.add(at) } == byte);
    if code.is_null() || FAT_BINARY_MAGICS.iter().any(begins_with) {
        Launched::Unspecified
    } else {
        Launched::CompiledCode
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cubin_ptx_or_a_file_is_compiled_code_and_a_fat_binary_is_not() {
        // SAFETY: each is readable up to its first zero, or for four bytes.
        let is_compiled =
            |code: &[u8]| unsafe { of_load([0, code.as_ptr() as u64].as_ptr()) } == Launched::CompiledCode;
        assert_eq!([&b"\x7fELF"[..], b".version 8.0\0", b"P\0"].map(is_compiled), [true; 3]);
        assert_eq!([&b"\xb1CbF"[..], b"P\xedU\xba"].map(is_compiled), [false; 2]);
    }
}
