//! The `cupti-otel` command.

pub mod args;
pub mod child;
mod run;
mod signals;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use self::args::{Cli, Command};
use crate::guest::{Environment, log};
use crate::settings::Resolution;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => return show_usage(&error),
    };
    let (flags, environment) = (command.flags(), Environment::capture());
    let Resolution { settings, warnings, .. } = match Resolution::new(&flags, &environment) {
        Ok(resolution) => resolution,
        Err(error) => return fail(BAD_USAGE, error),
    };
    log::set_level(settings.log_level);
    warnings.iter().for_each(log::warn);
    match command {
        Command::Run(args) => run::run(&args, &flags, &environment),
        Command::Demo(_) | Command::Replay(_) => fail(FAILURE, "this command is not built yet"),
    }
}

/// Says why the command stops, whatever the log level. If stderr is closed, the status still tells.
fn fail(status: u8, message: impl Display) -> ExitCode {
    let _ = writeln!(io::stderr(), "cupti-otel: {}", log::printable(&message.to_string()));
    ExitCode::from(status)
}

/// Prints the help or the version that was asked for, or what is wrong with the command line.
fn show_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    for line in error.to_string().lines() {
        let _ = writeln!(io::stderr(), "{}", log::printable(line));
    }
    ExitCode::from(BAD_USAGE)
}
