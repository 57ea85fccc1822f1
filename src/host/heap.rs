//! Returns to the system the memory that a thread of ours has freed, and that `malloc` would keep resident.
//!
//! `malloc_trim` would do that for the program's own heaps too, and hold up its allocations meanwhile.
#![allow(unsafe_code)]

use super::os::page_bytes;

/// This is below the size from which `malloc` maps a block by itself, so each block comes from the heap.
const BLOCK_BYTES: usize = 96 << 10;

/// Discards the pages of about this many free bytes in the calling thread's heap.
///
/// Only a block's owner may discard its pages. So the free memory is allocated first, and freed again afterwards.
pub fn release_free_pages(bytes: usize) {
    let mut blocks = vec![Vec::<u8>::new(); bytes / BLOCK_BYTES];
    for block in &mut blocks {
        if block.try_reserve_exact(BLOCK_BYTES).is_err() {
            return;
        }
        let (start, page) = (block.as_mut_ptr(), page_bytes());
        let skipped = start.align_offset(page).min(BLOCK_BYTES);
        // SAFETY: these whole pages are inside the block, whose content nobody reads.
        unsafe { libc::madvise(start.add(skipped).cast(), (BLOCK_BYTES - skipped) / page * page, libc::MADV_DONTNEED) };
    }
}
