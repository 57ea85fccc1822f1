//! Declares the command line. Values stay text here: the settings table checks them, as it does variables and the file.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::doctor::Probe;
use super::profile::ProfileArgs;
use super::report::{self, ReportArgs};
use super::run::witness;
use crate::settings::Flags;

const EXAMPLES: &str = "\
Examples:
  cupti-otel demo
  cupti-otel doctor
  cupti-otel run --endpoint http://localhost:4318 -- python train.py
  cupti-otel run --record train.rec -- python train.py
  cupti-otel report train.rec --html train.html
  cupti-otel replay train.rec --endpoint grpc://collector:4317";

const RUN_EXAMPLE: &str = "\
Example:
  cupti-otel run --endpoint http://localhost:4318 -- python train.py

The exit status is COMMAND's; 127 if it is missing, 126 if it cannot be run, 2 for a wrong flag or setting.";

const DOCTOR_STATUS: &str = "The exit status is 0 if tracing would work, 1 if not, 2 for a wrong flag or setting.";

/// OpenTelemetry traces and metrics for any CUDA program
#[derive(Parser)]
#[command(name = "cupti-otel", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program and trace what it and its child processes do on the GPU
    #[command(override_usage = "cupti-otel run [OPTIONS] -- COMMAND...", after_help = RUN_EXAMPLE)]
    Run(RunArgs),
    /// Trace a small built-in program, or replay a recording of a real one where there is no GPU
    Demo(DemoArgs),
    /// Export a recording, on any machine
    Replay(ReplayArgs),
    /// Say where a recording's time went and what to try
    #[command(after_help = report::AFTER_HELP)]
    Report(ReportArgs),
    /// Sample a running process for a few seconds, and write a pprof profile
    Profile(ProfileArgs),
    /// Check that tracing would work here, and say how to fix what is in the way
    #[command(after_help = DOCTOR_STATUS)]
    Doctor(DoctorArgs),
    /// Copy the library, the command and the Python module to a folder, and print the variables that switch tracing on
    Install {
        /// Made if it is missing
        dir: PathBuf,
    },
    /// Take telemetry on a Unix socket and pass it on, as a pod's sidecar. After SIGTERM, keep trying until all is sent
    Relay(RelayArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(subcommand, hide = true, name = Probe::SUBCOMMAND)]
    DoctorProbe(Probe),
    #[command(hide = true, name = witness::SUBCOMMAND)]
    WatchSignals { program: Vec<OsString> },
}

#[derive(Args)]
struct TracingArgs {
    #[command(flatten)]
    settings: SettingArgs,
    /// Sample what each kernel waits for, and at which line
    #[arg(long)]
    pc_sampling: bool,
    /// Also write a recording, for `cupti-otel report` and `cupti-otel replay`
    #[arg(long, value_name = "PATH")]
    record: Option<PathBuf>,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    tracing: TracingArgs,
    /// Skip warm-up: a delay such as 30s, range:NAME:COUNT, profiler or resume [default: now]
    #[arg(long, value_name = "WHEN")]
    start: Option<OsString>,
    /// Patch none of Python's modules. GPU work is then not under the program's spans, and has no training or serving steps
    #[arg(long)]
    no_python_patches: bool,
    /// End with a summary on stderr [default: when stderr is a terminal]
    #[arg(long, overrides_with = "no_summary")]
    summary: bool,
    /// Print no summary
    #[arg(long)]
    no_summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct DemoArgs {
    #[command(flatten)]
    tracing: TracingArgs,
    /// End with a summary on stderr [default]
    #[arg(long, overrides_with = "no_summary")]
    summary: bool,
    /// Print no summary
    #[arg(long)]
    pub no_summary: bool,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// The path that was given to --record, or - for stdin. It may be gzipped
    pub recording: PathBuf,
    #[command(flatten)]
    settings: SettingArgs,
    /// Keep the recorded times instead of shifting them to the present
    #[arg(long)]
    pub original_times: bool,
}

#[derive(Args)]
pub struct RelayArgs {
    /// Where to listen. Programs send there with the endpoint http+unix://SOCKET
    pub socket: PathBuf,
    #[command(flatten)]
    settings: ExportArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    settings: SettingArgs,
    /// Print the checks as JSON
    #[arg(long)]
    pub json: bool,
    /// How long each test of the GPU may take before it counts as hung
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    pub time_limit: Duration,
}

#[derive(Args)]
struct SettingArgs {
    #[command(flatten)]
    export: ExportArgs,
    /// auto stays inside its budgets; full makes a span of every record [default: auto]
    #[arg(long)]
    mode: Option<OsString>,
}

#[derive(Args)]
struct ExportArgs {
    /// The OTLP collector [default: http://localhost:4318]
    #[arg(long, value_name = "URL")]
    endpoint: Option<OsString>,
    /// grpc, http/protobuf or http/json [default: grpc for port 4317, else http/protobuf]
    #[arg(long)]
    protocol: Option<OsString>,
    /// A YAML file of settings. Flags, CUPTI_OTEL_* and OTEL_* variables override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Command {
    pub fn flags(&self) -> Flags {
        match self {
            Self::Run(run) => {
                let mut flags = run.tracing.flags();
                if let Some(start) = &run.start {
                    flags.set("start", start);
                }
                if run.no_python_patches {
                    flags.set("python_patches", "false");
                }
                flags
            }
            Self::Demo(demo) => demo.tracing.flags(),
            Self::Replay(replay) => replay.settings.flags(),
            Self::Relay(relay) => relay.settings.flags(),
            Self::Doctor(doctor) => doctor.settings.flags(),
            Self::Report(report) => report.flags(),
            Self::Profile(_)
            | Self::DoctorProbe(_)
            | Self::WatchSignals { .. }
            | Self::Install { .. }
            | Self::Completions { .. } => Flags::default(),
        }
    }
}

impl SettingArgs {
    fn flags(&self) -> Flags {
        let mut flags = self.export.flags();
        if let Some(mode) = &self.mode {
            flags.set("mode", mode);
        }
        flags
    }
}

impl ExportArgs {
    fn flags(&self) -> Flags {
        let mut flags = Flags::default();
        flags.config.clone_from(&self.config);
        for (key, value) in [("endpoint", &self.endpoint), ("protocol", &self.protocol)] {
            if let Some(value) = value {
                flags.set(key, value);
            }
        }
        flags
    }
}

impl TracingArgs {
    fn flags(&self) -> Flags {
        let mut flags = self.settings.flags();
        if self.pc_sampling {
            flags.set("pc_sampling", "on");
        }
        if let Some(path) = &self.record {
            flags.set("record", path);
        }
        flags
    }
}

impl RunArgs {
    pub fn wants_summary(&self) -> bool {
        self.summary || !self.no_summary && io::stderr().is_terminal()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(line: &str) -> RunArgs {
        match Cli::parse_from(format!("cupti-otel run {line}").split(' ')).command {
            Command::Run(run) => run,
            _ => panic!("not run"),
        }
    }

    #[test]
    fn what_follows_the_program_is_the_programs() {
        for line in ["--mode full -- app --mode x -- -h", "--mode full app --mode x -- -h"] {
            assert_eq!(run(line).command, ["app", "--mode", "x", "--", "-h"]);
            assert_eq!(run(line).tracing.settings.mode.unwrap(), "full");
        }
    }

    #[test]
    fn the_last_summary_flag_wins() {
        assert!(run("--no-summary --summary -- app").wants_summary());
        assert!(!run("--summary --no-summary -- app").wants_summary());
    }
}
