//! Takes native return addresses on the program's threads, and names them on ours.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian, ReadCache, elf};

use super::intern;
use crate::event::{Frame, HostFrame};
use crate::pipeline::kernel_name::KernelName;

const MOST_ADDRESSES: usize = 1 << 15;
/// In all libraries, at 16 bytes each. Past it, only exported functions have names.
const MOST_SYMBOLS: usize = 1 << 19;
const MOST_LIBRARIES: usize = 1024;
const LONGEST_SYMBOL: usize = 4096;
const LINK_MAP: c_int = 2;

unsafe extern "C" {
    fn _Unwind_Backtrace(step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

/// Fills `addresses` from the innermost, up to the first one in `stop_at`, and says how many there are.
pub fn walk(addresses: &mut [usize], stop_at: &Range<usize>) -> usize {
    struct Walk<'a>(&'a mut [usize], &'a Range<usize>, usize);
    unsafe extern "C" fn step(context: *mut c_void, walk: *mut c_void) -> c_int {
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own context, and the pointer that we gave it.
        let (address, Walk(addresses, stop_at, count)) = unsafe { (_Unwind_GetIP(context), &mut *walk.cast()) };
        let Some(slot) = addresses.get_mut(*count).filter(|_| address != 0 && !stop_at.contains(&address)) else {
            return END_OF_STACK;
        };
        (*slot, *count) = (address, *count + 1);
        0
    }
    let mut walk = Walk(addresses, stop_at, 0);
    // SAFETY: `walk` outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut walk).cast()) };
    walk.2
}

/// The loaded segment that holds `address`.
pub fn library_range(address: usize) -> Option<Range<usize>> {
    unsafe extern "C" fn look(library: *mut libc::dl_phdr_info, _: usize, range: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library with its headers, and the pointer that we gave it.
        let (library, range) = unsafe { (&*library, &mut *range.cast::<Range<usize>>()) };
        // SAFETY: as above.
        let headers = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = library.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start.saturating_add(header.p_memsz as usize)
        });
        segments.find(|segment| segment.contains(&range.start)).map(|found| *range = found).is_some().into()
    }
    let mut range = address..address;
    // SAFETY: `range` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(look), (&raw mut range).cast()) };
    (!range.is_empty()).then_some(range)
}

#[derive(Default)]
pub struct Symbols {
    named: HashMap<usize, HostFrame>,
    are_nvidias: HashMap<usize, bool>,
    tables: HashMap<PathBuf, SymbolTable>,
    symbol_count: usize,
}

/// A file's functions, with those that it does not export.
#[derive(Default)]
struct SymbolTable {
    /// Start, size, and the place of the name among the strings.
    functions: Vec<(u64, u32, u32)>,
    strings_at: u64,
}

/// The start of glibc's `link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    path: *const c_char,
}

impl Symbols {
    /// Whether it is in the driver or CUPTI, which lie between the program's call and our callback.
    pub fn is_nvidias(&mut self, address: usize) -> bool {
        if self.are_nvidias.len() >= MOST_ADDRESSES {
            self.are_nvidias.clear();
        }
        *self.are_nvidias.entry(address).or_insert_with(|| {
            let path = ask_loader(address - 1).unwrap_or_default().0;
            ["libcupti.", "libcuda."]
                .iter()
                .any(|name| path.file_name().unwrap_or_default().as_bytes().starts_with(name.as_bytes()))
        })
    }

    pub fn name(&mut self, address: usize) -> HostFrame {
        if let Some(named) = self.named.get(&address) {
            return *named;
        }
        if self.named.len() >= MOST_ADDRESSES {
            self.named.clear();
        }
        // A return address may be the first byte of the next function.
        let (path, bias, exported) = ask_loader(address - 1).unwrap_or_default();
        let library = std::fs::read_link(&path).ok().filter(|_| path.starts_with("/proc")).unwrap_or(path.clone());
        let library = library.file_name().unwrap_or_default().to_string_lossy();
        let symbol = exported.or_else(|| self.hidden(&path, address - 1 - bias).map(|(name, at)| (name, at + bias)));
        let (name, start) = symbol.map_or((format!("[{library}]"), bias), |(name, start)| (plain_name(&name), start));
        let frame = Frame { function: intern(name.as_bytes()), file: intern(library.as_bytes()), line: 0 };
        let frame = HostFrame { frame, pc: address as u64, offset: address.wrapping_sub(start) as u32 };
        *self.named.entry(address).or_insert(frame)
    }

    fn hidden(&mut self, path: &Path, address: usize) -> Option<(String, usize)> {
        if !self.tables.contains_key(path) && self.tables.len() < MOST_LIBRARIES {
            let table = SymbolTable::read(path, MOST_SYMBOLS - self.symbol_count).unwrap_or_default();
            self.symbol_count += table.functions.len();
            self.tables.insert(path.to_owned(), table);
        }
        let (table, address) = (self.tables.get(path)?, address as u64);
        let before = &table.functions[..table.functions.partition_point(|function| function.0 <= address)];
        let &(start, _, name) = before.last().filter(|(start, size, _)| address - start < u64::from(*size))?;
        let mut bytes = [0; LONGEST_SYMBOL + 1];
        File::open(path).ok()?.read_at(&mut bytes[..LONGEST_SYMBOL], table.strings_at + u64::from(name)).ok()?;
        Some((CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned(), start as usize))
    }
}

impl SymbolTable {
    fn read(path: &Path, most: usize) -> Option<Self> {
        let (file, endian) = (ReadCache::new(File::open(path).ok()?), LittleEndian);
        let sections = elf::FileHeader64::<LittleEndian>::parse(&file).ok()?.section_headers(endian, &file).ok()?;
        let table = sections.iter().find(|section| section.sh_type(endian) == elf::SHT_SYMTAB)?;
        if table.sh_size(endian) as usize / size_of::<elf::Sym64<LittleEndian>>() > most {
            return None;
        }
        let symbols: &[elf::Sym64<LittleEndian>] = table.data_as_array(endian, &file).ok()?;
        let functions = symbols.iter().filter(|symbol| symbol.st_type() == elf::STT_FUNC);
        let mut functions: Vec<_> =
            functions.map(|one| (one.st_value(endian), one.st_size(endian) as u32, one.st_name(endian))).collect();
        functions.sort_unstable();
        Some(Self { functions, strings_at: sections.get(table.sh_link(endian) as usize)?.sh_offset(endian) })
    }
}

/// The file, how far it was moved when it was loaded, and the exported function with its start.
#[expect(clippy::type_complexity)]
fn ask_loader(address: usize) -> Option<(PathBuf, usize, Option<(String, usize)>)> {
    // SAFETY: the loader fills both places, with pointers that are null or to its own strings.
    unsafe {
        let (mut info, mut map) = (std::mem::zeroed::<libc::Dl_info>(), std::ptr::null_mut());
        let is_known = libc::dladdr1(address as *const c_void, &mut info, &mut map, LINK_MAP) != 0;
        let map = map.cast::<LinkMap>().as_ref().filter(|map| is_known && !map.path.is_null())?;
        let path = Some(CStr::from_ptr(map.path).to_bytes()).filter(|path| !path.is_empty());
        let name = (!info.dli_sname.is_null()).then(|| CStr::from_ptr(info.dli_sname).to_string_lossy().into_owned());
        let path = OsStr::from_bytes(path.unwrap_or(b"/proc/self/exe")).into();
        Some((path, map.bias, name.map(|name| (name, info.dli_saddr.addr()))))
    }
}

/// With its namespaces, and without its return type, template arguments or parameters.
fn plain_name(symbol: &str) -> String {
    let (KernelName { full, short }, mut name, mut depth) = (KernelName::new(symbol), String::new(), 0_usize);
    for character in full.replace("(anonymous namespace)::", "").replace(") const", ")").chars() {
        match character {
            '<' | '(' | '[' | '{' => depth += 1,
            '>' | ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ if depth == 0 => name.push(character),
            _ => {}
        }
    }
    name.split_whitespace()
        .last()
        .filter(|name| !name.starts_with("_Z"))
        .map_or(short, |name| name.replace("::::", "::"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn native_names_keep_their_namespaces_only() {
        for (symbol, name) in [
            ("_ZN2at4_ops10add_Tensor4callERKNS_6TensorES4_RKN3c106ScalarE", "at::_ops::add_Tensor::call"),
            ("_Z3addIfLi2EEvPT_", "add"),
            ("_ZNK3foo3barEv", "foo::bar"),
            ("cudaLaunchKernel", "cudaLaunchKernel"),
        ] {
            assert_eq!(super::plain_name(symbol), name);
        }
    }
}
