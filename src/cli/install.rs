//! `cupti-otel install`: fills a folder from which programs are traced by variables alone, as in a pod.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::library::{self, LibraryError};
use super::run::NVTX_VARIABLE;
use super::{BAD_USAGE, FAILURE, fail, hooks, python};
use crate::api::c_abi::INJECTION_VARIABLE;
use crate::cupti_source::ffi::locate::SPARE_FOLDER;
use crate::host::Environment;
use crate::settings::{Detach, Resolution};

const COMMAND: &str = "cupti-otel";
const PYTHON_FOLDER: &str = "python";
/// `preload/environment.c` says what this library does for a pod.
const PRELOAD_NAME: &str = "libcupti_otel_preload.so";
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcupti_otel_preload.so"));
/// A pod mounts this file in `/etc`.
const PRELOAD_LIST: &str = "ld.so.preload";

#[derive(Debug, thiserror::Error)]
enum InstallError {
    #[error(transparent)]
    Library(#[from] LibraryError),
    #[error("{} cannot be read: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{} cannot be written: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error("{} holds files that are not cupti-otel's. Name another folder", .0.display())]
    Occupied(PathBuf),
}

pub fn install(folder: &Path) -> ExitCode {
    let folder = match std::path::absolute(folder) {
        Ok(folder) => folder,
        Err(error) => return fail(FAILURE, InstallError::Write(folder.to_owned(), error)),
    };
    if folder.to_str().is_none_or(|text| text.contains(|c: char| c == ':' || c.is_control())) {
        return fail(BAD_USAGE, format_args!("{folder:?} cannot be put on PYTHONPATH. Name a plainer folder"));
    }
    let has_hooks = wants_hooks();
    if let Err(error) = fill(&folder, has_hooks) {
        return fail(FAILURE, error);
    }
    let _ = io::stdout().write_all(exports(&folder, has_hooks).as_bytes());
    ExitCode::SUCCESS
}

/// The variables that switch tracing on, for a POSIX shell.
fn exports(folder: &Path, has_hooks: bool) -> String {
    let quoted = |name| format!("'{}'", folder.join(name).to_string_lossy().replace('\'', r"'\''"));
    let library = quoted(library::FILE_NAME);
    let modules = quoted(PYTHON_FOLDER);
    let path = python::PATH_VARIABLE;
    let mut exports = format!(
        "export {INJECTION_VARIABLE}={library}\n\
         export {NVTX_VARIABLE}={library}\n\
         export {path}={modules}\"${{{path}:+:${path}}}\"\n"
    );
    if has_hooks && hooks::can_preload(folder) {
        exports += &format!("export ASAN_OPTIONS={}\"${{ASAN_OPTIONS:+:$ASAN_OPTIONS}}\"\n", hooks::ASAN_OPTION);
        exports += &format!("export LD_PRELOAD=\"${{LD_PRELOAD:+$LD_PRELOAD:}}\"{}\n", quoted(hooks::FILE_NAME));
    }
    exports
}

fn fill(folder: &Path, has_hooks: bool) -> Result<(), InstallError> {
    let library = library::find()?;
    let command = std::env::current_exe().map_err(LibraryError::from)?;
    let modules = folder.join(PYTHON_FOLDER);
    let has_files = fs::read_dir(&modules).is_ok_and(|mut entries| entries.next().is_some());
    if has_files && !modules.join(python::METADATA_FOLDER).is_dir() {
        return Err(InstallError::Occupied(modules));
    }
    // First, so that an interrupted install is known for ours.
    make_folder(&modules.join(python::METADATA_FOLDER))?;
    for (name, text) in python::FILES {
        place(&modules.join(name), text.as_bytes(), 0o644)?;
    }
    copy(&command, &folder.join(COMMAND))?;
    copy(&library, &folder.join(library::FILE_NAME))?;
    let preload = folder.join(PRELOAD_NAME);
    place(&preload, PRELOAD, 0o755)?;
    let mut list = format!("{}\n", preload.display());
    if has_hooks {
        place(&folder.join(hooks::FILE_NAME), hooks::LIBRARY, 0o755)?;
        list += &format!("{}\n", folder.join(hooks::FILE_NAME).display());
    }
    place(&folder.join(PRELOAD_LIST), list.as_bytes(), 0o644)?;
    let spares = library.with_file_name(SPARE_FOLDER);
    for major in entries(&spares)? {
        for file in entries(&spares.join(&major))? {
            let name = major.join(file);
            copy(&spares.join(&name), &folder.join(SPARE_FOLDER).join(name))?;
        }
    }
    Ok(())
}

fn wants_hooks() -> bool {
    let resolution = Resolution::new(&Default::default(), &Environment::capture());
    resolution.is_ok_and(|resolution| resolution.settings.source.detach != Detach::Off)
}

/// The names in a folder, if it is one.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, InstallError> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name().into())).collect());
    names.map_err(|error| InstallError::Read(folder.to_owned(), error))
}

fn copy(from: &Path, to: &Path) -> Result<(), InstallError> {
    place(to, File::open(from).map_err(|error| InstallError::Read(from.to_owned(), error))?, 0o755)
}

/// The file appears in one step. Writing over a library would crash the processes that have it mapped.
fn place(path: &Path, mut content: impl io::Read, mode: u32) -> Result<(), InstallError> {
    let folder = path.parent().unwrap_or(path);
    make_folder(folder)?;
    let mut write = || {
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut content, draft.as_file_mut())?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        Ok(_ = draft.persist(path)?)
    };
    write().map_err(|error| InstallError::Write(path.to_owned(), error))
}

/// Any user can enter the folders that this makes, whatever the umask. One that exists, such as a volume, is left as it is.
fn make_folder(folder: &Path) -> Result<(), InstallError> {
    if folder.is_dir() {
        return Ok(());
    }
    folder.parent().filter(|parent| !parent.exists()).map_or(Ok(()), make_folder)?;
    match fs::create_dir(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        made => made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755))),
    }
    .map_err(|error| InstallError::Write(folder.to_owned(), error))
}
