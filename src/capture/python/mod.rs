//! Reads a thread's Python frames, without the interpreter's lock.
//!
//! PyTorch has let go of that lock when it launches, and taking it back could deadlock. A thread's own frames cannot
//! change while it is here, with one exception: `Py_FinalizeEx` frees the state of daemon threads that are still running,
//! and later the objects that their frames name. No check before a read can rule that out, since the exit may begin
//! just after the check.
//!
//! So we never follow one of the interpreter's pointers ourselves. `process_vm_readv` copies each object, which cannot
//! fault, and the copy is used only if `Py_IsInitialized` is still true afterwards. `Py_FinalizeEx` makes that false
//! before it frees anything of another thread's, so a copy that passes was made of live memory.
//!
//! The same copies make it harmless to read another thread's frames. If that thread runs meanwhile, a pointer may be
//! stale, so every code object and string is checked for its type before it is believed.

mod layout;
mod lines;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{Ordering, fence};

use self::layout::{BYTES_HEADER, LENGTH, Layout, OWNED_BY_C_STACK, Position, STR_STATE, TYPE};
use self::lines::CODE_UNIT;
use crate::model::event::Frame;

const WORD: usize = size_of::<usize>();
const MAX_CHARACTERS: usize = 512;
/// The start of a longer line table is copied, and instructions past that have no line.
const MAX_LINE_TABLE_BYTES: usize = 256 << 10;
/// The interpreter puts at most one frame of its own under each of the program's, so this many steps a frame suffice.
const MAX_STEPS_A_FRAME: usize = 2;

pub struct Python {
    layout: Layout,
    is_initialized: unsafe extern "C" fn() -> c_int,
    thread_state: unsafe extern "C" fn() -> usize,
    code_type: usize,
    str_type: usize,
    process: libc::pid_t,
}

/// Says why the process's Python frames cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("the process has no CPython")]
    NoPython,
    #[error("they need CPython 3.10 to 3.14 and not a free-threaded build. This is {0}")]
    Release(String),
    #[error("process_vm_readv fails ({0}). Allow that call in the seccomp profile")]
    Refused(io::Error),
}

/// The address of a thread's `PyThreadState`.
#[derive(Clone, Copy, PartialEq)]
pub struct ThreadState(usize);

#[derive(Default)]
pub struct Search {
    /// This has the frame's file and line.
    pub found: Option<(String, u32)>,
    /// The search's cost goes by how many frames it read.
    pub frames: u32,
}

/// The interpreter has begun to exit, or there was no memory for a copy.
struct Unreadable;

/// A copy of the start of one of the interpreter's structs.
struct Fields([u8; 144]);

impl Fields {
    const EMPTY: Self = Self([0; _]);

    fn word(&self, offset: usize) -> usize {
        self.0[offset..].first_chunk().map_or(0, |bytes| usize::from_ne_bytes(*bytes))
    }

    fn int(&self, offset: usize) -> i32 {
        self.0[offset..].first_chunk().map_or(0, |bytes| i32::from_ne_bytes(*bytes))
    }
}

impl Python {
    pub fn find() -> Result<Self, Unusable> {
        // SAFETY: the types are those of CPython's stable functions and objects, and the version is a C string.
        let python = unsafe {
            let version = CStr::from_ptr(symbol::<unsafe extern "C" fn() -> *const c_char>(c"Py_GetVersion")?());
            let version = version.to_string_lossy();
            let unsupported = || Unusable::Release(version.split(" (").next().unwrap_or_default().to_owned());
            Self {
                layout: Layout::of(&version).ok_or_else(unsupported)?,
                is_initialized: symbol(c"Py_IsInitialized")?,
                thread_state: symbol(c"PyGILState_GetThisThreadState")?,
                code_type: symbol(c"PyCode_Type")?,
                str_type: symbol(c"PyUnicode_Type")?,
                process: std::process::id() as libc::pid_t,
            }
        };
        copy_from(python.process, [(python.code_type, &mut [0])]).map_err(Unusable::Refused)?;
        Ok(python)
    }

    /// Whether the process has an interpreter, whether or not its stacks can be read.
    pub fn is_present() -> bool {
        // SAFETY: the address is not used.
        unsafe { symbol::<usize>(c"Py_GetVersion") }.is_ok()
    }

    /// Gives an address in the interpreter's own machine code.
    pub fn machine_code(&self) -> usize {
        self.thread_state as usize
    }

    /// Gives `None` on a thread that runs no Python.
    pub fn this_thread(&self) -> Option<ThreadState> {
        self.check_alive().ok()?;
        // SAFETY: this reads only the runtime's static state and a thread-local, at any time and without the lock.
        let address = unsafe { (self.thread_state)() };
        (address != 0).then_some(ThreadState(address))
    }

    /// Gives up to `limit` of the calling thread's frames, innermost first, or none if the interpreter is exiting.
    pub fn walk(&self, limit: usize, mut intern: impl FnMut(&str, &str, u32) -> Frame) -> Vec<Frame> {
        let Some(thread) = self.this_thread() else { return Vec::new() };
        let mut frames = Vec::new();
        let outcome = self.visit(thread, limit, |code, offset| {
            let (function, file, line) = self.describe(code, offset)?;
            frames.push(intern(&function, &file, line));
            Ok(ControlFlow::Continue(()))
        });
        if outcome.is_ok() { frames } else { Vec::new() }
    }

    /// Looks through at most `limit` of a thread's frames for the innermost whose file is wanted.
    pub fn search(&self, thread: ThreadState, limit: usize, is_wanted: impl Fn(&str) -> bool) -> Search {
        let mut search = Search::default();
        // Frames that follow each other are often of one file, whose name then need not be copied again.
        let mut unwanted_file = 0;
        _ = self.visit(thread, limit, |code, offset| {
            search.frames += 1;
            let file_at = code.word(self.layout.code.file);
            if std::mem::replace(&mut unwanted_file, file_at) != file_at && is_wanted(&self.text(file_at)?) {
                let (_, file, line) = self.describe(code, offset)?;
                search.found = (line > 0).then_some((file, line));
                return Ok(ControlFlow::Break(()));
            }
            Ok(ControlFlow::Continue(()))
        });
        search
    }

    /// Shows `look` each frame's code object and the offset of its running instruction, innermost first.
    fn visit(
        &self,
        thread: ThreadState,
        limit: usize,
        mut look: impl FnMut(&Fields, usize) -> Result<ControlFlow<()>, Unreadable>,
    ) -> Result<(), Unreadable> {
        let Layout { frame: layout, code: code_layout, .. } = self.layout;
        let mut next = self.innermost_frame(thread)?;
        let mut visited = 0;
        for _ in 0..MAX_STEPS_A_FRAME * limit {
            if next == 0 || visited == limit {
                break;
            }
            let frame = self.fields(next, layout.bytes)?;
            next = frame.word(layout.previous);
            // From 3.14 the low bits are tags.
            let code_address = frame.word(layout.code) & !3;
            if code_address == 0 || layout.owner.is_some_and(|owner| frame.0[owner] == OWNED_BY_C_STACK) {
                continue;
            }
            let code = self.fields(code_address, code_layout.line_table + WORD)?;
            // From 3.13 the interpreter's own frames have `None` for their code.
            if code.word(TYPE) != self.code_type {
                continue;
            }
            // A frame that has not started yet is just before its first instruction.
            let offset = match layout.position {
                Position::Index { field } => frame.int(field).max(0) as usize * CODE_UNIT,
                Position::Pointer { field, instructions } => {
                    frame.word(field).saturating_sub(code_address + instructions)
                }
            };
            visited += 1;
            if look(&code, offset)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the frame's address, which is null while the thread runs no Python.
    fn innermost_frame(&self, ThreadState(mut address): ThreadState) -> Result<usize, Unreadable> {
        for offset in self.layout.path_to_frame {
            if address != 0 {
                address = self.fields(address.wrapping_add(*offset), WORD)?.word(0);
            }
        }
        Ok(address)
    }

    /// Copies a code object's name, file and line table in two system calls: the headers, and then the contents.
    fn describe(&self, code: &Fields, offset: usize) -> Result<(String, String, u32), Unreadable> {
        let layout = self.layout.code;
        let [name_at, file_at, table_at] = [layout.name, layout.file, layout.line_table].map(|field| code.word(field));
        let [mut name, mut file, mut table] = [Fields::EMPTY; 3];
        self.copy([
            (name_at, &mut name.0[..=STR_STATE]),
            (file_at, &mut file.0[..=STR_STATE]),
            (table_at, &mut table.0[..BYTES_HEADER]),
        ])?;
        let mut name = self.room_for_text(&name)?;
        let mut file = self.room_for_text(&file)?;
        let mut table = zeroed(table.word(LENGTH).min(MAX_LINE_TABLE_BYTES))?;
        self.copy([
            (name_at + name.start, &mut name.bytes),
            (file_at + file.start, &mut file.bytes),
            (table_at + BYTES_HEADER, &mut table),
        ])?;
        let line = layout.line_format.line_at(&table, code.int(layout.first_line), offset).unwrap_or(0);
        Ok((name.decode(), file.decode(), line))
    }

    fn text(&self, address: usize) -> Result<String, Unreadable> {
        let mut text = self.room_for_text(&self.fields(address, STR_STATE + 1)?)?;
        self.copy([(address + text.start, &mut text.bytes)])?;
        Ok(text.decode())
    }

    /// Anything but a compact `str` is left empty, since its characters are elsewhere, or it is no text at all.
    fn room_for_text(&self, header: &Fields) -> Result<Text, Unreadable> {
        let state = header.0[STR_STATE];
        let [is_compact, is_ascii] = [0x20, 0x40].map(|flag| state & flag != 0);
        let width = usize::from(state >> 2 & 7).clamp(1, 4);
        let is_readable = is_compact && header.word(TYPE) == self.str_type;
        let length = if is_readable { header.word(LENGTH).min(MAX_CHARACTERS) } else { 0 };
        let start = if is_ascii { self.layout.ascii_header } else { self.layout.compact_header };
        Ok(Text { start, width, bytes: zeroed(length * width)? })
    }

    fn fields(&self, address: usize, bytes: usize) -> Result<Fields, Unreadable> {
        let mut fields = Fields::EMPTY;
        self.copy([(address, &mut fields.0[..bytes])])?;
        Ok(fields)
    }

    fn copy<const N: usize>(&self, parts: [(usize, &mut [u8]); N]) -> Result<(), Unreadable> {
        copy_from(self.process, parts).map_err(|_| Unreadable)?;
        // The check must not be answered before the copy is complete.
        fence(Ordering::Acquire);
        self.check_alive()
    }

    fn check_alive(&self) -> Result<(), Unreadable> {
        // SAFETY: this reads one flag of the runtime's static state, at any time and without the lock.
        if unsafe { (self.is_initialized)() } == 0 { Err(Unreadable) } else { Ok(()) }
    }
}

/// The characters of a `str`, as the interpreter stores them.
struct Text {
    /// They start this far into the object.
    start: usize,
    /// Each takes this many bytes: 1, 2 or 4.
    width: usize,
    bytes: Vec<u8>,
}

impl Text {
    fn decode(&self) -> String {
        let character = |unit: &[u8]| {
            let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
            char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        self.bytes.chunks_exact(self.width).map(character).collect()
    }
}

fn zeroed(length: usize) -> Result<Vec<u8>, Unreadable> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).map_err(|_| Unreadable)?;
    bytes.resize(length, 0);
    Ok(bytes)
}

/// Fills each buffer from its address. The kernel checks the addresses, so a bad one is an error and not a fault.
fn copy_from<const N: usize>(process: libc::pid_t, parts: [(usize, &mut [u8]); N]) -> io::Result<()> {
    let from = parts.each_ref().map(|(address, to)| libc::iovec { iov_base: *address as _, iov_len: to.len() });
    let to = parts.map(|(_, to)| libc::iovec { iov_base: to.as_mut_ptr().cast(), iov_len: to.len() });
    // SAFETY: the kernel writes only to the buffers, which are borrowed for this call.
    let copied = unsafe { libc::process_vm_readv(process, to.as_ptr(), N as _, from.as_ptr(), N as _, 0) };
    match usize::try_from(copied) {
        Ok(copied) if copied == to.iter().map(|part| part.iov_len).sum::<usize>() => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// # Safety
/// `T` must be the symbol's type, or `usize` for its address.
unsafe fn symbol<T: Copy>(name: &CStr) -> Result<T, Unusable> {
    // SAFETY: both kinds of `T` are one word.
    unsafe {
        let address: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address)).ok_or(Unusable::NoPython)
    }
}
