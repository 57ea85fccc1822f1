//! `cupti-otel completions`.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use super::{FAILURE, fail};

pub fn completions(shell: Shell) -> ExitCode {
    // clap_complete would offer hidden subcommands too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("cupti-otel").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "cupti-otel", &mut script);
    // For bash, version 4.6 spells a hyphenated name in two ways, and then completes no flags.
    let script = String::from_utf8_lossy(&script).replace("cupti__subcmd__otel", "cupti__otel");
    match io::stdout().write_all(script.as_bytes()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(FAILURE, format_args!("the script cannot be written: {error}")),
    }
}
