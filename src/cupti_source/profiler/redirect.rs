//! Makes the process's calls of a few libcupti functions reach ours instead. No code is changed, only addresses.
//!
//! `LD_PRELOAD` would miss JAX, which uses `dlsym`, and would load us into every child process. So we change the
//! value in libcupti's symbol table, which every later lookup reads, and the slots that were already bound.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym};

use crate::cupti_source::foreign_context::walk;

const RTLD_DL_SYMENT: c_int = 1;
const DT_NEEDED: usize = 1;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;

#[derive(Clone, Copy)]
pub struct Redirection {
    pub name: &'static str,
    pub real: usize,
    pub ours: usize,
}

/// Pairs functions of libcupti with ours, and makes the compiler check that their types agree.
macro_rules! redirections {
    ($functions:ident: $($name:ident => $ours:ident),* $(,)?) => {
        vec![$({
            let [real, ours] = [$functions.$name, $ours].map(|function| function as usize);
            super::redirect::Redirection { name: stringify!($name), real, ours }
        }),*]
    };
}
pub(super) use redirections;

pub fn apply(redirections: &[Redirection]) -> io::Result<()> {
    let modules = Module::all();
    let first = redirections.first().map_or(0, |first| first.real);
    let cupti = modules.iter().find(|module| module.protection(first).is_some()).ok_or(io::ErrorKind::NotFound)?;
    // All or none, as far as can be known beforehand.
    let symbols: Option<Vec<_>> = redirections.iter().map(symbol_of).collect();
    for (symbol, Redirection { real, ours, .. }) in
        symbols.ok_or(io::ErrorKind::NotFound)?.into_iter().zip(redirections)
    {
        // SAFETY: the entry lies in libcupti, which stays loaded. Its value is relative to the library's address.
        unsafe {
            let value = (&raw mut (*symbol).st_value).cast::<usize>();
            cupti.write(value, value.read().wrapping_add(ours.wrapping_sub(*real)))?;
        }
    }
    // SAFETY: libcupti stays loaded.
    let Some(soname) = (unsafe { cupti.strings(DT_SONAME) }).next() else { return Ok(()) };
    for module in &modules {
        let path = if module.name.is_empty() { ptr::null() } else { module.name.as_ptr() };
        // SAFETY: `RTLD_NOLOAD` runs no code. It waits for a load in progress, and keeps the module while we read it.
        unsafe {
            let Some(handle) = libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut() else { continue };
            let needs_cupti = module.strings(DT_NEEDED).any(|needed| needed == soname);
            let rebound = if needs_cupti { module.rebind(redirections) } else { Ok(()) };
            libc::dlclose(handle);
            rebound?;
        }
    }
    Ok(())
}

/// Whether the executable itself has this function bound, by a call or by being linked to bind at once.
pub fn program_has_bound(function: usize) -> bool {
    // SAFETY: the first module is the executable, which stays loaded, and each slot is an aligned word of it.
    Module::all().first().is_some_and(|program| unsafe { program.slots().any(|place| place.read() == function) })
}

fn symbol_of(redirection: &Redirection) -> Option<*mut Elf64_Sym> {
    // SAFETY: the loader fills in both places, with pointers into libcupti.
    unsafe {
        let (mut info, mut symbol) = (mem::zeroed::<libc::Dl_info>(), ptr::null_mut());
        libc::dladdr1(redirection.real as *const c_void, &mut info, &mut symbol, RTLD_DL_SYMENT);
        let name = CStr::from_ptr(info.dli_sname.as_ref()?);
        (name.to_bytes() == redirection.name.as_bytes() && !symbol.is_null()).then_some(symbol.cast())
    }
}

struct Module {
    name: CString,
    base: usize,
    headers: Vec<Elf64_Phdr>,
}

impl Module {
    fn all() -> Vec<Self> {
        unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, modules: *mut c_void) -> c_int {
            // SAFETY: the loader's own record, and the list that `all` passed.
            unsafe {
                let info = &*info;
                let name = info.dlpi_name.as_ref().map(|name| CStr::from_ptr(name).to_owned()).unwrap_or_default();
                let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).to_vec();
                (*modules.cast::<Vec<Module>>()).push(Module { name, base: info.dlpi_addr as usize, headers });
            }
            0
        }
        let mut modules = Vec::new();
        // SAFETY: `list` expects this list.
        unsafe { walk(list, &mut modules) };
        modules
    }

    /// How the loader left the page at this address, if it is this module's.
    fn protection(&self, address: usize) -> Option<c_int> {
        let segment = |kind| {
            let holds = |header: &&Elf64_Phdr| {
                address.wrapping_sub(self.base + header.p_vaddr as usize) < header.p_memsz as usize
            };
            self.headers.iter().filter(|header| header.p_type == kind).find(holds)
        };
        // The loader protects whole pages only.
        let is_sealed = |relro: &Elf64_Phdr| address < page_of(self.base + (relro.p_vaddr + relro.p_memsz) as usize);
        let flags = segment(libc::PT_LOAD)?.p_flags;
        let rights = [(libc::PF_R, libc::PROT_READ), (libc::PF_W, libc::PROT_WRITE), (libc::PF_X, libc::PROT_EXEC)];
        let loaded = rights.iter().filter(|right| flags & right.0 != 0).map(|right| right.1).sum();
        Some(if segment(libc::PT_GNU_RELRO).is_some_and(is_sealed) { libc::PROT_READ } else { loaded })
    }

    /// # Safety
    /// The module must be loaded, and `place` an aligned word of it.
    unsafe fn write(&self, place: *mut usize, value: usize) -> io::Result<()> {
        let protection = self.protection(place.addr()).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the page only gains a right and loses it again. Other threads see the old word or the new.
        unsafe {
            let protect = |rights| match libc::mprotect(page_of(place.addr()) as *mut c_void, 1, rights) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            };
            protect(protection | libc::PROT_WRITE)?;
            AtomicUsize::from_ptr(place).store(value, Ordering::Release);
            protect(protection)
        }
    }

    /// The values of the dynamic section's entries with this tag. The module must be loaded.
    unsafe fn dynamic(&self, tag: usize) -> impl Iterator<Item = usize> {
        let section = self.headers.iter().filter(|header| header.p_type == libc::PT_DYNAMIC).flat_map(|header| {
            // SAFETY: the segment is mapped, and is pairs of words.
            unsafe {
                slice::from_raw_parts(
                    (self.base + header.p_vaddr as usize) as *const [usize; 2],
                    header.p_memsz as usize / 16,
                )
            }
        });
        section.take_while(|entry| entry[0] != 0).filter(move |entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc makes these absolute in place, except where the section is read-only.
    unsafe fn address(&self, tag: usize) -> Option<usize> {
        // SAFETY: passed on.
        unsafe { self.dynamic(tag) }.next().map(|value| if value < self.base { self.base + value } else { value })
    }

    unsafe fn strings(&self, tag: usize) -> impl Iterator<Item = &CStr> {
        // SAFETY: the entries with this tag are offsets into the module's string table.
        unsafe {
            self.dynamic(tag).filter_map(|offset| Some(CStr::from_ptr((self.address(DT_STRTAB)? + offset) as *const _)))
        }
    }

    /// The words that the loader binds to symbols. The module must be loaded.
    unsafe fn slots(&self) -> impl Iterator<Item = *mut usize> {
        // SAFETY: the tables are the loader's own, of three words an entry.
        let table = move |(table, bytes, relative): (usize, usize, Option<usize>)| unsafe {
            let number = |tag| self.dynamic(tag).next().unwrap_or(0);
            let entries = slice::from_raw_parts(self.address(table)? as *const [usize; 3], number(bytes) / 24);
            entries.get(relative.map_or(0, number)..)
        };
        let tables = [(DT_JMPREL, DT_PLTRELSZ, None), (DT_RELA, DT_RELASZ, Some(DT_RELACOUNT))];
        let places =
            tables.into_iter().filter_map(table).flatten().map(|[offset, ..]| (self.base + offset) as *mut usize);
        places.filter(|place| place.is_aligned() && self.protection(place.addr()).is_some())
    }

    /// Changes each slot that holds one of the real functions' addresses. The module must be loaded.
    unsafe fn rebind(&self, redirections: &[Redirection]) -> io::Result<()> {
        // SAFETY: each slot is an aligned word of the module.
        unsafe {
            for place in self.slots() {
                if let Some(redirection) = redirections.iter().find(|redirection| redirection.real == place.read()) {
                    self.write(place, redirection.ours)?;
                }
            }
        }
        Ok(())
    }
}

fn page_of(address: usize) -> usize {
    // SAFETY: takes a plain integer.
    address & !(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize - 1)
}
