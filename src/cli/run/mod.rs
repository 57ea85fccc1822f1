//! `cupti-otel run` starts a program with the variables that make CUDA load our library, and stays to say how it went.

mod child;
mod folder;
mod ncu;
pub mod signals;
pub mod witness;

use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use tempfile::TempDir;

use self::child::{Child, Ended};
use self::folder::SummaryFolder;
use super::args::RunArgs;
use super::{BAD_USAGE, FAILURE, fail, hooks, library, python, show};
use crate::api::c_abi::{INJECTION_VARIABLE, is_our_library};
use crate::cupti_source::other_tools::{profiler_in, profiler_started_by};
use crate::host::{Environment, log};
use crate::recording::{Job, RecordingError, Reservation};
use crate::report::summary;
use crate::session::summary_file::{self, FOLDER_VARIABLE};
use crate::settings::{Detach, Flags, Settings};

pub const NVTX_VARIABLE: &str = "NVTX_INJECTION64_PATH";

pub fn run(args: &RunArgs, settings: &Settings, flags: &Flags, environment: &Environment) -> ExitCode {
    let Some((program, arguments)) = args.command.split_first() else { return fail(BAD_USAGE, "no command to run") };
    let mut command = Command::new(program);
    command.args(arguments).envs(flags.variables(environment));
    let tool = tool_in_the_way(args, environment);
    if let Some(tool) = &tool {
        log::warn(format_args!("running untraced, to stay out of the way of {tool}"));
    }
    // Even untraced, a program that imports `cupti_otel` must find it.
    match python::provide(environment.get_os(python::PATH_VARIABLE)) {
        Ok(path) => _ = command.env(python::PATH_VARIABLE, path),
        Err(error) => log::warn(format_args!("GPU work will not be under Python's spans: {error}. Set TMPDIR")),
    }
    let ended = if settings.enabled && tool.is_none() {
        run_traced(command, args, settings, environment)
    } else {
        start(command).map(Child::wait)
    };
    // Passing on a death by signal does not return, so everything that needs cleaning up has been dropped by now.
    ended.map_or_else(|status| status, Ended::pass_on)
}

fn tool_in_the_way(args: &RunArgs, environment: &Environment) -> Option<String> {
    if let Some(tool) = profiler_in(environment).or_else(|| profiler_started_by(&args.command)) {
        return Some(tool.to_owned());
    }
    other_tool_in(INJECTION_VARIABLE, environment).map(|path| format!("another tool, {}", path.display()))
}

fn start(command: Command) -> Result<Child, ExitCode> {
    Child::start(command).map_err(|error| fail(error.exit_status(), error))
}

/// An error is the status of a failure that has been reported.
fn run_traced(
    mut command: Command,
    args: &RunArgs,
    settings: &Settings,
    environment: &Environment,
) -> Result<Ended, ExitCode> {
    let library = library::find().map_err(|error| fail(FAILURE, error))?;
    inject(&mut command, library.as_os_str(), environment);
    if settings.source.detach != Detach::Off
        && let Err(error) = hooks::preload(&mut command, environment)
    {
        log::warn(format_args!("CUPTI will stay attached, whatever that costs: {error}. Set TMPDIR"));
    }
    let_ncu_start(&mut command, environment);
    let recording = reserve(settings, environment).map_err(|error| fail(BAD_USAGE, error))?;
    let folder = make_folder(args.wants_summary(), recording.as_ref().map(|(path, _)| *path));
    if let Some(folder) = &folder {
        command.env(FOLDER_VARIABLE, folder_list(folder, environment));
    }

    let child = start(command)?;
    if let Some((_, reservation)) = &recording {
        reservation.begin().unwrap_or_else(log::warn);
    }
    let ended = child.wait();

    if let Some((path, reservation)) = recording {
        finish_recording(path, reservation, folder.as_ref(), &ended).unwrap_or_else(log::warn);
    }
    if let Some(folder) = folder.as_ref().map(SummaryFolder::path)
        && args.wants_summary()
    {
        show(&summary::render_with_unsaved(&summary_file::load_all(folder), &summary_file::load_failures(folder)));
    }
    Ok(ended)
}

fn let_ncu_start(command: &mut Command, environment: &Environment) {
    let Some(search_path) = environment.get_os("PATH") else { return };
    match ncu::wrap(search_path, other_tool_in(NVTX_VARIABLE, environment).is_none()) {
        Ok(Some(path)) => _ = command.env("PATH", path),
        Ok(None) => {}
        Err(error) => log::warn(format_args!("if the program starts ncu, that will fail: {error}. Set TMPDIR")),
    }
}

fn reserve<'a>(
    settings: &'a Settings,
    environment: &Environment,
) -> Result<Option<(&'a Path, Reservation)>, RecordingError> {
    let Some(path) = settings.record.as_deref() else { return Ok(None) };
    match Reservation::new(path, Job::of(environment)) {
        Ok(reservation) => Ok(Some((path, reservation))),
        // The user has changed since an outer `run`, which will add our processes to the file.
        Err(_) if summary_file::folders(environment).iter().any(|it| summary_file::is_offered(it, path)) => Ok(None),
        Err(error) => Err(error),
    }
}

fn finish_recording(
    path: &Path,
    reservation: Reservation,
    folder: Option<&SummaryFolder>,
    ended: &Ended,
) -> Result<(), RecordingError> {
    if let Some(folder) = folder {
        for frames in summary_file::spare_recordings(folder.path(), path) {
            reservation.append(frames)?;
        }
    }
    if reservation.finish(ended.status().success())? {
        log::warn(format_args!("nothing was recorded, so {} is still the earlier recording", path.display()));
    }
    Ok(())
}

fn make_folder(wants_summary: bool, recording: Option<&Path>) -> Option<SummaryFolder> {
    if !wants_summary && recording.is_none() {
        return None;
    }
    match SummaryFolder::new() {
        Ok(folder) => {
            if let Some(recording) = recording {
                // Without the offer, a process that cannot open the recording says so itself.
                _ = summary_file::offer_to_record(folder.path(), recording);
            }
            Some(folder)
        }
        Err(error) => {
            if wants_summary {
                log::warn(format_args!("there will be no summary: {error}. Set TMPDIR"));
            }
            None
        }
    }
}

/// Adds our folder to those of outer `run`s.
fn folder_list(folder: &SummaryFolder, environment: &Environment) -> OsString {
    let mut list = folder.path().as_os_str().to_owned();
    if let Some(outer) = environment.get_os(FOLDER_VARIABLE) {
        list.extend([OsStr::new(":"), outer]);
    }
    list
}

/// Gives the library that this injection variable names, unless it is ours.
pub fn other_tool_in<'a>(variable: &str, environment: &'a Environment) -> Option<&'a OsStr> {
    environment.get_os(variable).filter(|path| !is_our_library(path))
}

pub fn inject(command: &mut Command, library: &OsStr, environment: &Environment) {
    command.env(INJECTION_VARIABLE, library);
    if other_tool_in(NVTX_VARIABLE, environment).is_none() {
        command.env(NVTX_VARIABLE, library);
    }
}

pub fn private_folder() -> io::Result<TempDir> {
    tempfile::Builder::new().prefix("cupti-otel-").permissions(Permissions::from_mode(0o700)).tempdir()
}
