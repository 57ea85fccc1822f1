//! Gives the program's Python processes the `cupti_otel` module, and has them import it as they start.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub const PATH_VARIABLE: &str = "PYTHONPATH";

/// Pairs each file's place on Python's path with its text.
macro_rules! embed {
    ($($source:literal: $($file:literal),+;)+) => {
        &[$($(($file, include_str!(concat!("../../", $source, $file)))),+),+]
    };
}

const FILES: &[(&str, &str)] = embed! {
    "python/site/":
        "sitecustomize.py",
        "cupti_otel_startup-0.dist-info/METADATA",
        "cupti_otel_startup-0.dist-info/entry_points.txt";
    "python/":
        "cupti_otel/__init__.py",
        "cupti_otel/_abi.py",
        "cupti_otel/_builtin_types.py",
        "cupti_otel/_hooks.py",
        "cupti_otel/_imports.py",
        "cupti_otel/_log.py",
        "cupti_otel/_opentelemetry.py",
        "cupti_otel/_slot.py",
        "cupti_otel/_spans.py",
        "cupti_otel/_step.py",
        "cupti_otel/_switches.py",
        "cupti_otel/_torch.py",
        "cupti_otel/_uvloop.py";
};

/// Writes the files under `scratch`, and returns the search path that has them first.
pub fn provide(scratch: &Path, inherited: Option<&OsStr>) -> io::Result<OsString> {
    let folder = scratch.join("python");
    let mut path = std::env::join_paths([&folder]).map_err(io::Error::other)?;
    // An empty entry would put the working directory on the path.
    if let Some(inherited) = inherited.filter(|inherited| !inherited.is_empty()) {
        path.extend([OsStr::new(":"), inherited]);
    }
    write_files(&folder)?;
    // The program may change user. Others may pass through the scratch folder, but not list it.
    fs::set_permissions(scratch, Permissions::from_mode(0o711))?;
    Ok(path)
}

/// Every user can read the files and only this one can change them, whatever the umask.
fn write_files(folder: &Path) -> io::Result<()> {
    // Python would make its caches by the umask.
    for name in ["", "__pycache__", "cupti_otel", "cupti_otel/__pycache__", "cupti_otel_startup-0.dist-info"] {
        fs::create_dir_all(folder.join(name))?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))?;
    }
    for (name, text) in FILES {
        fs::write(folder.join(name), text)?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o644))?;
    }
    Ok(())
}
