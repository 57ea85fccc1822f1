//! Tells whether the program may checkpoint itself, which the driver refuses in a process that has ever had CUPTI.

use std::fs::File;

use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol};

/// Whether the executable is linked to the driver's function that begins a checkpoint.
///
/// A library that links to it, or a look-up by name, says nothing, since bindings take every function of the driver's.
pub fn is_linked() -> bool {
    let Ok(file) = File::open("/proc/self/exe").map(ReadCache::new) else { return false };
    ElfFile64::<Endianness, _>::parse(&file).is_ok_and(|program| {
        program.dynamic_symbols().any(|symbol| symbol.is_undefined() && symbol.name() == Ok("cuCheckpointProcessLock"))
    })
}
