//! How long a program's exit waits for us with the default `shutdown_timeout`, whatever has failed. It runs the tests'
//! programs on the stand-in, and exits with 1 if any wait is over the limit.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

#[allow(dead_code)]
#[path = "../tests/suite/support"]
mod support {
    pub mod port;
    pub mod receiver;
    pub mod stand_in;
    mod wire;
}

use std::io::{BufRead, BufReader};
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use self::support::receiver::{Receiver, Reply, Signal};
use self::support::stand_in::{self, Cuda};

const ROUNDS: usize = 3;
const LIMIT: Duration = Duration::from_secs(2);
/// Each with its `pc_sampling`.
const SCENARIOS: [(&str, &str); 6] = [
    ("three_kernels", "off"),
    ("many_launches", "on"),
    ("exit_with_kernel_running", "on"),
    ("exit_while_launching", "on"),
    ("exit_with_flush_stuck", "on"),
    ("exit_with_sampler_stuck", "on"),
];

/// From the end of `main` to the end of the process. With no `reply`, the collector is down.
fn wait((scenario, sampling): (&str, &str), reply: Option<&Reply>) -> Duration {
    let mut receiver = Receiver::start();
    match reply {
        Some(reply) => [Signal::Traces, Signal::Metrics].into_iter().for_each(|it| receiver.always(it, reply.clone())),
        None => receiver.stop(),
    }
    let mut command = stand_in::clean_command(stand_in::built("host"), Cuda::V13_0);
    command.arg(scenario).env("CUDA_INJECTION64_PATH", stand_in::library());
    command.env("CUPTI_OTEL_ENDPOINT", receiver.url()).env("CUPTI_OTEL_PC_SAMPLING", sampling);
    let mut child =
        command.env("CUPTI_OTEL_MODE", "full").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let main_ended = lines.any(|line| line.unwrap() == "done").then(Instant::now);
    assert!(child.wait().unwrap().success(), "{scenario} failed");
    let waited = main_ended.unwrap().elapsed();
    assert!(reply.is_none() || !receiver.attempts(Signal::Traces).is_empty(), "{scenario} was not traced");
    waited
}

fn main() -> ExitCode {
    let collectors = [
        ("working", Some(Reply::Accept)),
        ("down", None),
        ("busy", Some(Reply::fail(503, tonic::Code::Unavailable))),
        ("stalled", Some(Reply::Stall)),
        ("dripping", Some(Reply::Drip)),
    ];
    println!("Milliseconds that exit waits, by the state of the collector: the longest of {ROUNDS} runs");
    println!("{:26}{}", "", collectors.each_ref().map(|(state, _)| format!("{state:>10}")).concat());
    let mut is_met = true;
    for scenario in SCENARIOS {
        let longest = |reply: Option<&Reply>| (0..ROUNDS).map(|_| wait(scenario, reply)).max().unwrap();
        let waits = collectors.each_ref().map(|(_, reply)| longest(reply.as_ref()));
        println!("{:26}{}", scenario.0, waits.map(|wait| format!("{:10}", wait.as_millis())).concat());
        is_met &= waits.iter().all(|&wait| wait <= LIMIT);
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
