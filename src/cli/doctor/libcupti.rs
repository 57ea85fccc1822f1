//! Which libcupti a program would get, and why. A Python program may get another than a native one.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::children::{Children, Mishap};
use super::finding::Finding;
use super::probe::{LibcuptiFacts, Probe};
use crate::api::c_abi::INJECTION_VARIABLE;
use crate::cupti_source::ffi::error::SourceError;
use crate::cupti_source::ffi::locate::{self, Reason};
use crate::cupti_source::quirks::Release;

const NAME_ANOTHER: &str = "Set CUPTI_OTEL_CUPTI_PATH to a libcupti of CUDA 12 or 13 that suits the driver";

/// A copy that is there, and what came of loading it.
#[derive(Clone)]
struct Seen {
    path: PathBuf,
    reason: Reason,
    version: Result<u32, Mishap>,
}

/// Also gives the copies that programs would use.
pub fn check(children: &Children, cuda_major: u32, setting: Option<&Path>) -> (Finding, Vec<PathBuf>) {
    let search = |mapped: &[PathBuf], program| locate::candidates(mapped, program, cuda_major, children.environment);
    let native =
        load_each(children, setting.map_or_else(|| search(&[], None), |path| locate::candidates_at(path, cuda_major)));
    let python = if setting.is_none() { python_on_path(children) } else { None };
    // A program that has imported a compiled package has files mapped from these folders.
    let in_python =
        python.as_deref().map(|python| load_each(children, search(&import_path(children, python), Some(python))));
    let in_python = in_python.unwrap_or_default();

    let for_native = pick(&native);
    let for_python = pick(&in_python).filter(|copy| for_native.is_none_or(|native| !native.is_same_file(copy)));
    let python_line =
        python.zip(for_python).map(|(python, copy)| format!("{} gets {}", python.display(), copy.describe()));
    let picked: Vec<&Seen> = for_native.into_iter().chain(for_python).collect();
    let finding = match (for_native, native.first().or(in_python.first())) {
        _ if picked.iter().any(|copy| copy.version.is_err()) => {
            Finding::failed("loading libcupti would bring a program down", NAME_ANOTHER)
                .with(for_native.map(Seen::describe))
        }
        (Some(copy), _) => Finding::ok(copy.describe()),
        _ if for_python.is_some() => Finding::warning(
            "only Python programs would find a libcupti",
            "To trace other programs too, set CUPTI_OTEL_CUPTI_PATH to that file",
        ),
        (None, Some(unusable)) => return (unusable_copies(unusable, &native, &in_python), Vec::new()),
        (None, None) => Finding::from_error(SourceError::NoCupti, NAME_ANOTHER),
    };
    let finding = finding.with(python_line).with(others(&picked, &native, &in_python));
    (finding, picked.iter().map(|copy| copy.path.clone()).collect())
}

fn unusable_copies(first: &Seen, native: &[Seen], in_python: &[Seen]) -> Finding {
    Finding::failed(first.describe(), NAME_ANOTHER).with(others(&[first], native, in_python))
}

/// As `locate::load` would: it passes over a copy that refuses, and never gets past one that crashes.
fn pick(copies: &[Seen]) -> Option<&Seen> {
    copies.iter().find(|copy| !matches!(copy.version, Err(Mishap::Refused(_))))
}

fn others<'a>(shown: &[&'a Seen], native: &'a [Seen], in_python: &'a [Seen]) -> Vec<String> {
    let mut all = shown.to_vec();
    for copy in native.iter().chain(in_python) {
        if !all.iter().any(|known| known.is_same_file(copy)) {
            all.push(copy);
        }
    }
    all.iter().skip(shown.len()).map(|copy| format!("also seen: {}", copy.describe())).collect()
}

fn load_each(children: &Children, candidates: Vec<(PathBuf, Reason)>) -> Vec<Seen> {
    let mut copies: Vec<Seen> = Vec::new();
    for (path, reason) in candidates {
        if copies.iter().any(|known| known.path == path) {
            continue;
        }
        match children.ask(&Probe::Libcupti { path: path.clone() }) {
            Ok(LibcuptiFacts { path, version }) => {
                copies.push(Seen { path: path.into(), reason, version: Ok(version) })
            }
            // A name that was only a guess. Of the names in a chosen folder, one is enough to report.
            Err(Mishap::Refused(_)) if !path.exists() && (reason != Reason::Setting || !copies.is_empty()) => {}
            Err(mishap) => copies.push(Seen { path, reason, version: Err(mishap) }),
        }
    }
    if copies.iter().any(|copy| copy.version.is_ok()) {
        copies.retain(|copy| copy.reason != Reason::Setting || copy.path.exists());
    }
    copies
}

pub fn python_on_path(children: &Children) -> Option<PathBuf> {
    let folders: Vec<PathBuf> = std::env::split_paths(children.environment.get_os("PATH")?).collect();
    let mut paths = ["python", "python3"].iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    paths.find(|path| path.is_file())
}

/// Only Python knows it, behind a pyenv shim or with packages in the user's home.
fn import_path(children: &Children, python: &Path) -> Vec<PathBuf> {
    let mut command = Command::new(python);
    command.args(["-c", r"import sys; print('\n'.join(sys.path))"]).env_remove(INJECTION_VARIABLE);
    children.run(&mut command).stdout.lines().map(PathBuf::from).collect()
}

impl Seen {
    fn is_same_file(&self, other: &Self) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        real(&self.path) == real(&other.path)
    }

    fn describe(&self) -> String {
        let why = match self.reason {
            Reason::Setting => "named by cupti_path",
            Reason::Mapped => "already loaded",
            Reason::Wheel => "in the Python environment",
            Reason::BesideRuntime => "beside the CUDA runtime",
            Reason::Loader => "on the library path",
            Reason::Toolkit => "in a CUDA toolkit",
            Reason::Spare => "beside cupti-otel's library",
        };
        let path = self.path.display();
        match &self.version {
            Ok(version) if Release(*version).cuda_version().is_some() => {
                format!("{path} (CUPTI {}, {why})", Release(*version / 100 * 100))
            }
            // Before 13.0 the number only counts changes to the API.
            Ok(version) => format!("{path} (CUPTI 12, API version {version}, {why})"),
            Err(Mishap::Refused(cause)) => format!("{path} ({why}) cannot be used: {cause}"),
            Err(mishap) => format!("{path} ({why}): a process that loads it {mishap}"),
        }
    }
}
