//! PC sampling. One process at a time can sample a GPU, so each test has it to itself.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, PoisonError, RwLockWriteGuard};
use std::thread::sleep;
use std::time::Duration;

use crate::harness::{GPU, PROGRAMS, built, command, nvcc, other_cuptis, scratch, succeed};
use crate::support::pprof::{folded, shows_above};
use crate::support::receiver::Receiver;
use crate::support::telemetry::Metrics;

static STALLS: LazyLock<String> = LazyLock::new(|| nvcc("stalls", &[&format!("{PROGRAMS}/stalls.cu"), "-lineinfo"]));
const PYTHON: &str = "tests/gpu/programs/sampling.py";

fn alone() -> RwLockWriteGuard<'static, ()> {
    GPU.write().unwrap_or_else(PoisonError::into_inner)
}

fn under_run(receiver: &Receiver, mode: &str, program: &[&str]) -> Command {
    let mut run =
        command(&[&built("cupti-otel"), "run", "--summary", "--mode", mode, "--endpoint", &receiver.url(), "--"]);
    run.args(program).env("CUPTI_OTEL_PC_SAMPLING", "on").env("CUPTI_OTEL_LOG_LEVEL", "debug");
    run.env("CUPTI_OTEL_TRACES", "false");
    run
}

fn sample(mode: &str, program: &[&str], options: &[(&str, &str)]) -> (String, Metrics) {
    let receiver = Receiver::start();
    let output = succeed(under_run(&receiver, mode, program).envs(options.iter().copied()));
    println!("{}", String::from_utf8_lossy(&output.stderr));
    (String::from_utf8_lossy(&output.stdout).into_owned(), Metrics::new(&receiver.metric_requests()))
}

/// Percent of the kernel's samples for each value of the label, largest first.
fn shares(metrics: &Metrics, metric: &str, kernel: &str, label: &str) -> Vec<(String, f64)> {
    let mut sums = BTreeMap::<String, f64>::new();
    for ((name, _, labels), samples) in &metrics.series {
        if name == metric && labels["gpu.kernel.name"].contains(kernel) {
            *sums.entry(labels.get(label).cloned().unwrap_or_default()).or_default() += samples;
        }
    }
    assert!(!sums.is_empty(), "{kernel} has no samples");
    ranked(sums)
}

fn ranked(sums: BTreeMap<String, f64>) -> Vec<(String, f64)> {
    let all: f64 = sums.values().sum();
    let mut shares: Vec<_> = sums.into_iter().map(|(key, sum)| (key, 100.0 * sum / all)).collect();
    shares.sort_by(|one, other| other.1.total_cmp(&one.1));
    shares
}

fn top_reason(metrics: &Metrics, kernel: &str) -> String {
    shares(metrics, "gpu.pc.samples", kernel, "gpu.stall.reason").remove(0).0
}

#[track_caller]
fn assert_top_line(metrics: &Metrics, kernel: &str, comment: &str) {
    let [file, line] = ["code.file.path", "code.line.number"]
        .map(|label| shares(metrics, "gpu.pc.line.samples", kernel, label).remove(0).0);
    let source = fs::read_to_string(&file).unwrap();
    assert!(source.lines().nth(line.parse::<usize>().unwrap() - 1).unwrap().ends_with(comment), "{file}:{line}");
}

fn attributed_percent(metrics: &Metrics) -> f64 {
    let percent = 100.0 * metrics.total("gpu.pc.samples") / metrics.total("cupti_otel.pc.samples");
    println!("{percent:.2}% attributed of {:?}", metrics.by("cupti_otel.pc.samples", "cupti_otel.pc.outcome"));
    percent
}

#[test]
fn known_stalls_are_on_top_at_their_lines_and_agree_with_nsight_compute() {
    let _alone = alone();
    let metrics = sample("full", &[&STALLS], &[]).1;
    assert_eq!([top_reason(&metrics, "chase"), top_reason(&metrics, "meet")], ["long_scoreboard", "barrier"]);
    assert_top_line(&metrics, "chase", "LOAD");
    assert_top_line(&metrics, "nested", "INLINED");
    assert_eq!(metrics.total("gpu.kernel.launches"), 3.0);

    let ncu = ["ncu", "--clock-control", "none", "--page", "raw", "--metrics", "group:smsp__pcsamp_warp_stall_reasons"];
    let report = String::from_utf8(succeed(command(&ncu).arg(&*STALLS)).stdout).unwrap();
    let kernels: Vec<&str> = report.split(", Context ").skip(1).collect();
    assert_eq!(kernels.len(), 3, "{report}");
    for (kernel, table) in ["chase", "meet", "nested"].into_iter().zip(kernels) {
        let row = |line: &str| {
            let words: Vec<_> =
                line.trim().strip_prefix("smsp__pcsamp_warps_issue_stalled_")?.split_whitespace().collect();
            Some((words[0].to_owned(), words.last()?.replace(',', "").parse().ok()?))
        };
        let theirs = ranked(table.lines().filter_map(row).collect());
        let ours = BTreeMap::from_iter(shares(&metrics, "gpu.pc.samples", kernel, "gpu.stall.reason"));
        for (reason, theirs) in &theirs[..3] {
            let ours = ours.get(reason).unwrap_or(&0.0);
            println!("{kernel} {reason}: {ours:.1}%, and {theirs:.1}% by Nsight Compute");
            assert!((ours - theirs).abs() < 5.0);
        }
    }
}

#[test]
fn graphs_are_sampled_streams_stay_concurrent_and_a_reset_is_survived() {
    let _alone = alone();
    for library in other_cuptis().iter().map(String::as_str).chain([""]) {
        let (stdout, metrics) = sample("full", &[&STALLS, "hazards"], &[("CUPTI_OTEL_CUPTI_PATH", library)]);
        assert_eq!(stdout, "concurrent\n");
        assert_eq!([top_reason(&metrics, "meet"), top_reason(&metrics, "chase")], ["barrier", "long_scoreboard"]);
        assert!(attributed_percent(&metrics) > 90.0);
    }
}

#[test]
fn a_triton_kernel_resolves_to_its_python_line() {
    let _alone = alone();
    assert_top_line(&sample("auto", &["python", PYTHON, "gather"], &[]).1, "gather", "LOAD");
}

fn late_kernels_are_named(mode: &str) {
    let _alone = alone();
    let seconds = std::env::var("CUPTI_OTEL_TEST_LATE_SECONDS").unwrap_or("60".to_owned());
    let metrics = sample(mode, &["python", PYTHON, "late", &seconds], &[]).1;
    assert!(attributed_percent(&metrics) > 90.0);
    println!("the late kernel waits for {}", top_reason(&metrics, "lgamma"));
    assert!(metrics.total("gpu.kernel.time") > 0.0);
}

#[test]
fn late_kernels_are_named_under_auto() {
    late_kernels_are_named("auto");
}

#[test]
fn late_kernels_are_named_under_full() {
    late_kernels_are_named("full");
}

#[test]
fn after_ten_profiles_of_four_threads_the_overhead_is_back_inside_the_budget() {
    let [_, after] = overheads_around_ten_profiles("256");
    assert!(after <= 0.02);
}

/// With so small a batch the GPU waits for every launch, and counting them alone costs more than the budget.
#[test]
fn after_ten_profiles_of_four_launch_bound_threads_the_overhead_is_as_before() {
    let [before, after] = overheads_around_ten_profiles("8");
    assert!(after <= before + 0.01);
}

/// Checks that each profile has Python above its kernels, and that tracing goes on.
fn overheads_around_ten_profiles(batch: &str) -> [f64; 2] {
    let (_alone, receiver, output) = (alone(), Receiver::start(), scratch("gpu.pb.gz"));
    let mut server = under_run(&receiver, "auto", &["python", PYTHON, "serve", batch]);
    server.env("CUPTI_OTEL_PC_SAMPLING", "armed").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let (mut stdin, mut lines) = (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
    let pid = lines.next().unwrap().unwrap();
    let mut seconds_a_request = |over: u64| {
        [over / 2, over].map(|wait| {
            sleep(Duration::from_secs(wait));
            stdin.write_all(b"\n").unwrap();
            lines.next().unwrap().unwrap().parse::<f64>().unwrap()
        })[1]
    };
    let overhead = || Metrics::new(&receiver.metric_requests()).by("cupti_otel.overhead", "cupti_otel.cost")["tracing"];
    // Until sampling has stopped lingering after the first launches.
    sleep(Duration::from_secs(3));
    let (before, overhead_before) = (seconds_a_request(3), overhead());
    for _ in 0..10 {
        // So that sampling is switched off and on again for each.
        sleep(Duration::from_millis(300));
        let asked = [&built("cupti-otel"), "profile", "--pid", &pid, "--duration", "300ms", "--output", &output];
        let printed = succeed(&mut command(&asked)).stdout;
        let stacks = folded(&fs::read(&output).unwrap());
        let joined = stacks.iter().filter(|(stack, _)| stack.contains("answer_request:") && stack.contains("at::"));
        let (joined, all) = (joined.map(|(_, samples)| samples).sum::<i64>(), stacks.values().sum::<i64>());
        println!("{joined} of {all} samples are under the Python function");
        assert!(joined > all / 2, "{}", String::from_utf8_lossy(&printed));
        let kernels = Metrics::new(&receiver.metric_requests()).by("gpu.kernel.launches", "gpu.kernel.name");
        let is_shown = |kernel: &String| shows_above(output.as_ref(), "answer_request", kernel);
        assert!(kernels.keys().any(is_shown), "pprof shows none of {kernels:?} under the Python function");
    }
    let measured =
        || Metrics::new(&receiver.metric_requests()).by("cupti_otel.launches", "cupti_otel.basis")["measured"];
    let (measured_before, after) = (measured(), seconds_a_request(3));
    let metrics = Metrics::new(&receiver.metric_requests());
    let overheads = [overhead_before, overhead()];
    println!("a request took {before:.6} s before and {after:.6} s after, at estimated overheads of {overheads:.4?}");
    assert!(measured() > measured_before && attributed_percent(&metrics) > 90.0);
    assert_eq!(metrics.by("cupti_otel.pc.status", "cupti_otel.pc.state")["armed"], 1.0);
    drop(stdin);
    assert!(server.wait().unwrap().success());
    overheads
}
