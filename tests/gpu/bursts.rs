//! Detaching CUPTI: first under a client that does nothing else, and then under cupti-otel.

use std::process::Command;
use std::sync::LazyLock;

use cupti_otel::internal::model::event::AttachmentState;
use cupti_otel::internal::model::summary::Summary;
use cupti_otel::internal::session::summary_file::{self, FOLDER_VARIABLE};

use crate::harness::{GPU, PROGRAMS, SCRATCH, built, command, each_cupti, nvcc, scratch, succeed, under_null_client};
use crate::support::receiver::Receiver;
use crate::support::telemetry::Metrics;

static SOAK: LazyLock<String> = LazyLock::new(|| nvcc("soak", &[&format!("{PROGRAMS}/soak.cu"), "-std=c++17"]));
const SOAK_PY: &str = "tests/gpu/programs/soak.py";
/// With this, CUPTI comes and goes as often as the program lets it.
const RESTLESS: (&str, &str) = ("CUPTI_OTEL_INTERNAL_RESTLESS", "bursts");

struct Outcome {
    stdout: String,
    summaries: Vec<Summary>,
    metrics: Metrics,
}

impl Outcome {
    fn of(variables: &[(&str, &str)], program: &[&str]) -> Self {
        let (receiver, folder) = (Receiver::start(), tempfile::tempdir_in(SCRATCH.path()).unwrap());
        let mut command = command(&[&[&*built("cupti-otel"), "run", "--"], program].concat());
        command.env("CUPTI_OTEL_ENDPOINT", receiver.url()).env(FOLDER_VARIABLE, folder.path());
        // CUPTI stays attached on a processor until these tests have passed there, so they must be exempt.
        command.env("CUPTI_OTEL_INTERNAL_ANY_PROCESSOR", "1");
        let output = succeed(command.envs(variables.iter().copied()));
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let summaries = summary_file::load_all(folder.path());
        let told: Vec<_> = summaries.iter().map(|summary| (summary.coverage, &summary.anomalies)).collect();
        println!("{variables:?} {program:?}: {stdout:?} {told:?}\n{stderr}");
        Self { stdout, summaries, metrics: Metrics::new(&receiver.metric_requests()) }
    }

    fn cycles(&self) -> u64 {
        self.summaries.iter().map(|summary| summary.coverage.detachments).sum()
    }

    fn launches(&self) -> u64 {
        self.summaries.iter().map(|summary| summary.coverage.launches()).sum()
    }
}

fn side_by_side<T: Sync, U: Send>(cases: &[T], run: impl Fn(&T) -> U + Sync) -> Vec<U> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| run(case))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Each is a shell command that checks its own results, with the libcupti to run it on.
fn soak_cases(name: &str) -> Vec<(Option<String>, String)> {
    let ranks = format!("python {SOAK_PY} nccl 15s {}", scratch(name));
    let on_each =
        [format!("{} 15 asking", *SOAK), format!("python {SOAK_PY} graphs 15s"), format!("python {SOAK_PY} jax 15s")];
    let on_one = [
        format!("{} 15 capturing", *SOAK),
        format!("python {SOAK_PY} compiled 10s"),
        format!("RANK=0 {ranks} & RANK=1 {ranks} && wait $!"),
    ];
    let on_each = each_cupti().flat_map(|library| on_each.clone().map(|program| (library.clone(), program)));
    on_each.chain(on_one.map(|program| (None, program))).collect()
}

#[test]
fn a_thousand_cycles_of_a_bare_client_change_no_result() {
    let (hooks, source) = (scratch("hooks.so"), format!("{PROGRAMS}/cycling_client.cpp"));
    succeed(Command::new("cc").args([
        "-O2",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "preload/hooks.c",
        "-o",
        &hooks,
    ]));
    let client = nvcc("cycling_client.so", &[&source, "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-cudart=none"]);
    let _alone = GPU.write();
    let run = |(library, program): &(Option<String>, String)| {
        let mut command = command(&["sh", "-c", program]);
        command.env("LD_PRELOAD", &hooks).env("CUDA_INJECTION64_PATH", &client);
        let output = succeed(command.env("SOAK_CUPTI", library.as_deref().unwrap_or("libcupti.so.13")));
        let stderr = String::from_utf8_lossy(&output.stderr);
        println!("{library:?} {program}: {stderr}");
        stderr.split_whitespace().filter_map(|word| word.strip_prefix("cycles=")?.parse::<u64>().ok()).sum::<u64>()
    };
    // Each program runs for a fixed time, in which a slow host makes fewer cycles.
    let mut in_all = 0;
    while in_all < 1000 {
        let cycles = side_by_side(&soak_cases(&format!("bare-ranks-{in_all}")), run);
        assert!(cycles.iter().all(|&cycles| cycles >= 5), "{cycles:?}");
        in_all += cycles.iter().sum::<u64>();
    }
}

#[test]
fn nor_do_our_own_cycles() {
    let cases = soak_cases("our-ranks");
    let _alone = GPU.write();
    let cycles = side_by_side(&cases, |(library, program)| {
        let mut variables = vec![RESTLESS];
        variables.extend(library.as_deref().map(|path| ("CUPTI_OTEL_CUPTI_PATH", path)));
        let outcome = Outcome::of(&variables, &["sh", "-c", program]);
        if program.starts_with(&*SOAK) {
            assert_eq!(outcome.stdout.trim(), outcome.launches().to_string(), "{library:?} {program}");
        }
        outcome.cycles()
    });
    assert!(cycles.iter().all(|&cycles| cycles >= 10), "{cycles:?}");
}

#[test]
fn counts_equal_the_null_clients_across_twenty_cycles() {
    let _shared = GPU.read();
    side_by_side(&["graphs", "jax", "cupy"], |&kind| {
        let program = ["python", SOAK_PY, kind, "200", "paced"];
        let (outcome, (_, [kernels, ..])) = std::thread::scope(|scope| {
            let counted = scope.spawn(|| under_null_client(&program));
            (Outcome::of(&[RESTLESS], &program), counted.join().unwrap())
        });
        assert_eq!(outcome.launches(), kernels as u64, "{kind}");
        assert!(outcome.cycles() >= 20, "{kind}: {} cycles", outcome.cycles());
    });
}

#[test]
fn the_budget_detaches_and_kernel_time_stays_within_five_percent_of_full() {
    let _alone = GPU.write();
    let program = ["python", SOAK_PY, "graphs", "1200"];
    let [auto, full] = ["auto", "full"].map(|mode| Outcome::of(&[("CUPTI_OTEL_MODE", mode)], &program));
    let [estimated, measured] = [&auto, &full].map(|outcome| outcome.metrics.total("gpu.kernel.time"));
    println!("{estimated} s of kernels under auto, and {measured} s under full");
    assert_eq!((auto.cycles() > 0, auto.launches()), (true, full.launches()));
    assert!((estimated / measured - 1.0).abs() < 0.05);
}

#[test]
fn ten_million_launches_after_a_graph_leak_nothing() {
    let program = nvcc("ten_million", &[&format!("{PROGRAMS}/ten_million.cu")]);
    let _alone = GPU.write();
    let grown_kib: i64 = Outcome::of(&[], &[&program]).stdout.trim().parse().unwrap();
    assert!(grown_kib < 8 << 10, "{grown_kib} KiB");
}

#[test]
fn nor_do_they_while_cupti_stays_attached() {
    let program = nvcc("launches_under_full", &[&format!("{PROGRAMS}/launches_after_graphs.cu")]);
    let _alone = GPU.write();
    // Spans that wait to be sent come and go by more than the leak would take.
    let outcome = Outcome::of(&[("CUPTI_OTEL_MODE", "full"), ("CUPTI_OTEL_TRACES", "false")], &[&program]);
    let leaks: Vec<bool> = outcome.stdout.lines().map(|bytes| bytes.parse::<f64>().unwrap() > 16.0).collect();
    assert_eq!((leaks, outcome.launches()), (vec![false; 2], 840_020));
}

#[test]
fn a_profiler_that_starts_between_bursts_gets_cupti() {
    let _shared = GPU.read();
    side_by_side(&["proton", "torch"], |profiler| {
        let program = format!("{PROGRAMS}/profiled.py");
        // With so small a budget CUPTI goes however slow the host is, and no burst comes before the profiler.
        let budget = [("CUPTI_OTEL_OVERHEAD_BUDGET", "0.1%")];
        let outcome = Outcome::of(&budget, &["python", &program, profiler, &scratch("detached-profile"), "1000"]);
        let state = outcome.summaries[0].coverage.attachment;
        assert_eq!((&*outcome.stdout, state, outcome.cycles() > 0), ("50\n", Some(AttachmentState::Profiler), true));
        let [launched, timed] =
            ["gpu.kernel.launches", "gpu.kernel.duration"].map(|it| outcome.metrics.by(it, "gpu.kernel.name"));
        assert_eq!(["before", "during", "after"].map(|kernel| launched[kernel]), [100_000.0, 50.0, 20.0]);
        assert!(timed["after"] >= 1.0);
    });
}

#[test]
fn a_process_checkpoints_itself_and_its_later_kernels_are_timed() {
    let program = nvcc("checkpointing", &[&format!("{PROGRAMS}/checkpointing.cu"), "-lcuda"]);
    let _shared = GPU.read();
    for library in each_cupti() {
        let variables: Vec<_> = library.iter().map(|path| ("CUPTI_OTEL_CUPTI_PATH", path.as_str())).collect();
        let metrics = Outcome::of(&variables, &[&program]).metrics;
        for name in ["gpu.kernel.launches", "gpu.kernel.duration"] {
            assert_eq!(metrics.by(name, "gpu.kernel.name")["add_one"], 3.0 * 25.0, "{name}");
        }
    }
}

#[test]
fn with_no_cupti_at_all_the_driver_lists_what_graphs_run() {
    let _shared = GPU.read();
    side_by_side(&["graphs", "jax"], |&kind| {
        let settings = [("CUPTI_OTEL_DETACH", "always"), ("CUPTI_OTEL_MODE", "full")];
        let outcomes = side_by_side(&settings, |setting| Outcome::of(&[*setting], &["python", SOAK_PY, kind, "20"]));
        for (metric, label) in [("gpu.kernel.launches", "gpu.kernel.name"), ("gpu.memcpy.io", "gpu.memcpy.direction")] {
            assert_eq!(outcomes[0].metrics.by(metric, label), outcomes[1].metrics.by(metric, label), "{kind}");
        }
    });
}
