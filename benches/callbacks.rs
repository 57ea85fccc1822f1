//! Our own cost for each kernel launch under `auto`, with none of CUPTI's: the library in a real process, called by the
//! tests' stand-in. Arguments that end in `.so` are other builds of the library, which take turns with this one.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

#[allow(dead_code)]
#[path = "../tests/suite/support"]
mod support {
    pub mod port;
    pub mod receiver;
    pub mod stand_in;
    mod wire;
}

use std::env;
use std::path::{Path, PathBuf};

use self::support::receiver::Receiver;
use self::support::stand_in::{self, Cuda};

const ROUNDS: usize = 7;

/// Nanoseconds for each launch, on the launching thread and on the others.
fn run(program: &Path, [pace, source]: [&str; 2], library: Option<&Path>) -> [f64; 2] {
    let receiver = Receiver::start();
    let mut command = stand_in::clean_command(program, Cuda::V13_0);
    command.args([pace, source]).env("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url());
    command.envs(library.filter(|_| source == "hooks").map(|_| ("LD_PRELOAD", stand_in::hooks())));
    // So small that nearly every launch is only counted, as in the programs where this cost matters.
    command.env("CUPTI_OTEL_OVERHEAD_BUDGET", "0.1%").envs(library.map(|library| ("CUDA_INJECTION64_PATH", library)));
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(receiver.metric_requests().is_empty(), library.is_none(), "only a traced program exports");
    let figures = String::from_utf8(output.stdout).unwrap();
    figures.split_whitespace().map(|figure| figure.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

fn median_and_range(mut figures: Vec<f64>) -> String {
    figures.sort_by(f64::total_cmp);
    format!("{:.0} ({:.0} to {:.0})", figures[figures.len() / 2], figures[0], figures[figures.len() - 1])
}

fn main() {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("callbacks");
    let inputs = [stand_in::source("benches/callbacks.c"), Cuda::V13_0.folder().join("libcuda.so.1")];
    stand_in::succeed(stand_in::cc().args(["-O2", "-o"]).arg(&program).args(inputs));
    let mut libraries = vec![stand_in::library()];
    libraries.extend(env::args().filter(|argument| argument.ends_with(".so")).map(PathBuf::from));

    println!("Nanoseconds added to each launch: the median and range of {ROUNDS} runs");
    println!("{:15}  {:>22}  {:>22}  library", "caches, source", "launching thread", "our threads");
    for case in [["warm", "callbacks"], ["cold", "callbacks"], ["warm", "hooks"], ["cold", "hooks"]] {
        let mut added = vec![[const { Vec::new() }; 2]; libraries.len()];
        for _ in 0..ROUNDS {
            let untraced = run(&program, case, None);
            for (library, added) in libraries.iter().zip(&mut added) {
                let traced = run(&program, case, Some(library));
                (0..2).for_each(|column| added[column].push(traced[column] - untraced[column]));
            }
        }
        for (library, [launching, ours]) in libraries.iter().zip(added.into_iter().map(|it| it.map(median_and_range))) {
            println!("{:15}  {launching:>22}  {ours:>22}  {}", case.join(", "), library.display());
        }
    }
}
