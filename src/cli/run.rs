//! `cupti-otel run`.

use std::process::{Command, ExitCode};

use super::args::RunArgs;
use super::{BAD_USAGE, child, fail};
use crate::guest::Environment;
use crate::settings::Flags;

pub fn run(args: &RunArgs, flags: &Flags, environment: &Environment) -> ExitCode {
    let Some((program, arguments)) = args.command.split_first() else { return fail(BAD_USAGE, "no command to run") };
    let mut command = Command::new(program);
    command.args(arguments).envs(flags.variables(environment));
    match child::supervise(command) {
        Ok(ended) => ended.pass_on(),
        Err(error) => fail(error.exit_status(), error),
    }
}
