//! Provides the library of hooks, `preload/hooks.c`, without which CUPTI cannot be detached.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::python::{OTHER_PLACES, own_folder_in};
use crate::driver_source::hooks::Hooks;
use crate::host::{Environment, loader};

pub const FILE_NAME: &str = "libcupti_otel_hooks.so";
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcupti_otel_hooks.so"));

/// A program that is linked to AddressSanitizer would otherwise refuse to start behind any preloaded library.
pub const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// Whether `LD_PRELOAD` can name this path.
pub fn can_preload(path: &Path) -> bool {
    !path.to_string_lossy().contains([' ', ':', '$'])
}

/// Has the command start with the hooks, behind whatever the user preloads.
pub fn preload(command: &mut Command, environment: &Environment) -> io::Result<()> {
    // If this process has them, as in a pod or under another `run`, so will its child.
    if Hooks::find().is_some() {
        return Ok(());
    }
    command.env("LD_PRELOAD", joined(environment.get_os("LD_PRELOAD"), Some(provide()?.as_os_str())));
    command.env("ASAN_OPTIONS", joined(Some(OsStr::new(ASAN_OPTION)), environment.get_os("ASAN_OPTIONS")));
    Ok(())
}

fn joined(first: Option<&OsStr>, second: Option<&OsStr>) -> OsString {
    let parts: Vec<&OsStr> = [first, second].into_iter().flatten().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}

/// Writes the library if need be. It stays, since a process may outlive `run` with the path in its environment.
pub fn provide() -> io::Result<PathBuf> {
    provide_in(&std::env::temp_dir())
        .or_else(|error| OTHER_PLACES.iter().find_map(|place| provide_in(Path::new(place)).ok()).ok_or(error))
}

fn provide_in(place: &Path) -> io::Result<PathBuf> {
    let version = foldhash::quality::FixedState::default().hash_one(LIBRARY);
    let folder = std::path::absolute(own_folder_in(place)?)?.join(format!("hooks-{version:016x}"));
    let path = folder.join(FILE_NAME);
    if !can_preload(&path) {
        return Err(io::Error::other(format!("LD_PRELOAD cannot name {}", path.display())));
    }
    if !path.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        // The file appears in one step, since other runs may be loading it.
        let draft = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
        fs::write(&draft, LIBRARY)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        draft.persist(&path)?;
    }
    // The folder may be mounted `noexec`, and the loader would then complain in every process.
    loader::open(&path).map_err(io::Error::other)?;
    Ok(path)
}
