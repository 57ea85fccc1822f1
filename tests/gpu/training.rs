//! With default settings, a training script with no annotations has its faults named, and trains as it does untraced.

use std::fs;

use serde_json::Value;

use crate::harness::{GPU, PROGRAMS, Run, built, command, scratch, succeed};
use crate::support::telemetry::SpanExt;

const GRAPH_NETWORK: &str = "tests/gpu/programs/graph_network.py";
const NEURAL_OPERATOR: &str = "tests/gpu/programs/neural_operator.py";
const RECOMMENDER: &str = "tests/gpu/programs/recommender.py";

/// Gives the run, and the JSON report of its recording.
fn trace(script: &str, way: &str) -> (Run, Value) {
    let recording = scratch(&format!("{}-{way}.rec", script.replace('/', "-")));
    let settings = [("CUPTI_OTEL_MODE", "auto"), ("CUPTI_OTEL_RECORD", &recording)];
    let run = Run::of(&[], &settings, &["python", script, way]);
    assert!(run.output.status.success());
    let report = succeed(&mut command(&[&built("cupti-otel"), "report", "--json", &recording]));
    (run, serde_json::from_slice(&report.stdout).unwrap())
}

/// Gives the numbers of the script's lines that end in this comment.
fn planted_lines(script: &str, comment: &str) -> Vec<usize> {
    let source = fs::read_to_string(script).unwrap();
    source.lines().zip(1..).filter(|(line, _)| line.ends_with(comment)).map(|(_, number)| number).collect()
}

fn is_at(script: &str, code: &Value, line: usize) -> bool {
    code["line"] == line && code["file"].as_str().is_some_and(|file| file.ends_with(script))
}

fn list<'a>(report: &'a Value, key: &str) -> &'a [Value] {
    report[key].as_array().unwrap()
}

#[track_caller]
fn check_planted_faults(script: &str, slow_layer: &str) -> Run {
    let _alone = GPU.write();
    let (run, report) = trace(script, "planted");
    let steps = &list(&report, "steps")[0];
    assert_eq!((steps["name"].as_str(), steps["count"].as_u64()), (Some("train step"), Some(64)));
    let of_kind = |kind: &'static str| list(&report, "findings").iter().filter(move |finding| finding["kind"] == kind);
    assert_eq!(of_kind("data_loader").count(), 1);
    assert_eq!(of_kind("slow_layer").map(|finding| &finding["subject"]).collect::<Vec<_>>(), [slow_layer]);

    let syncs: Vec<_> = of_kind("sync_in_loop").chain(of_kind("readback_in_loop")).collect();
    let is_named = |line| syncs.iter().any(|finding| is_at(script, &finding["code"], line));
    assert_eq!(planted_lines(script, "# sync").into_iter().map(is_named).collect::<Vec<_>>(), [true, true]);

    let leaked: f64 = run.stdout().trim().parse().unwrap();
    let growth = report["memory"]["growth_bytes_per_step"].as_f64().unwrap();
    assert!((growth / leaked - 1.0).abs() < 0.05, "{growth} against {leaked}");
    assert!(of_kind("memory_growth").any(|finding| is_at(
        script,
        &finding["kept_by"],
        planted_lines(script, "# leak")[0]
    )));

    assert_eq!(list(&report, "slowest").iter().filter(|slow| slow["cause"] == "checkpoint").count(), 1);
    run
}

#[test]
fn a_recommenders_planted_faults_are_named() {
    check_planted_faults(RECOMMENDER, "crosses.1");
}

#[test]
fn a_neural_operators_planted_faults_are_named() {
    check_planted_faults(NEURAL_OPERATOR, "layers.2");
}

#[test]
fn a_graph_networks_planted_faults_are_named() {
    let run = check_planted_faults(GRAPH_NETWORK, "hops.fourth");
    // `unique` and the embedding's backward pass call CUB, which opens ranges.
    let (cubs, roots): (Vec<_>, Vec<_>) = run
        .spans
        .all
        .iter()
        .filter(|span| span.name.starts_with("cub::"))
        .partition(|it| !it.parent_span_id.is_empty());
    assert!(!cubs.is_empty() && roots.is_empty(), "{} of CUB's ranges are roots", roots.len());
}

#[test]
fn a_clean_graph_network_has_two_findings_at_most_and_the_idle_time_of_torch_profiler() {
    check_clean(GRAPH_NETWORK);
}

#[test]
fn a_clean_recommender_does_too() {
    check_clean(RECOMMENDER);
}

#[test]
fn so_does_a_clean_neural_operator() {
    check_clean(NEURAL_OPERATOR);
}

#[track_caller]
fn check_clean(script: &str) {
    let _alone = GPU.write();
    let (_, report) = trace(script, "clean");
    let profiled = succeed(&mut command(&["python", script, "profiled"]));
    let theirs: f64 = String::from_utf8_lossy(&profiled.stdout).trim().parse().unwrap();
    let [idle, observed] = ["idle", "observed"].map(|key| report["time"]["at_work"][key].as_f64().unwrap());
    println!("The idle share is {} by us, and {theirs} by torch.profiler.", idle / observed);
    assert!(list(&report, "findings").len() <= 2);
    assert_eq!(list(&report, "steps")[0]["count"], 120);
    assert!((idle / observed - theirs).abs() <= 0.03);
}

#[test]
fn captured_scaled_and_compiled_training_gives_the_same_bits() {
    let _shared = GPU.read();
    let script = format!("{PROGRAMS}/training_ways.py");
    let ways = ["scaled", "recomputed", "reentrant", "graphed-model", "graphed-step", "compiled"];
    let program = [&["python", &script][..], &ways].concat();
    let (run, untraced) = std::thread::scope(|scope| {
        let untraced = scope.spawn(|| succeed(&mut command(&program)));
        (Run::in_mode("full", &program), untraced.join().unwrap())
    });
    assert_eq!(run.stdout(), String::from_utf8_lossy(&untraced.stdout));
    assert_eq!(run.spans.named("train step").len(), 9 * ways.len());
    let layers: Vec<_> = run.spans.of("layer").iter().filter_map(|span| span.attribute("gpu.layer.name")).collect();
    assert!(["1", "Sequential"].iter().all(|name| layers.iter().any(|layer| layer == name)), "{layers:?}");
}
