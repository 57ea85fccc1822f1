//! `cupti-otel report` on recordings from a GPU, some of them altered.

mod slow_requests;
pub mod training;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use cupti_otel::internal::model::event::{Call, CallKind, Event, Op, Process, Recorded, Work};
use cupti_otel::internal::model::resource;
use cupti_otel::internal::model::summary::findings::{DeviceTime, Kind};
use cupti_otel::internal::model::units::percent;
use cupti_otel::internal::recording::{Recorder, Recording};
use cupti_otel::internal::report::Report;
use cupti_otel::internal::report::guards::Limits;
use cupti_otel::internal::report::summary::render;
use cupti_otel::internal::settings::Mode;
use prost::Message;
use serde_json::Value;
use tempfile::TempDir;

use crate::pipeline::program::span;
use crate::real_data::{GPT2, TOUR};
use crate::support::collected::{in_mode, replayed};
use crate::support::planted::PLANTED;
use crate::support::telemetry::{hex, labels};

pub const SLOW: &str = "tests/data/slow.rec";
pub const MENDED: &str = "tests/data/mended.rec";
const RANKS: &str = "tests/data/ranks.rec";

/// The exit status, and stdout followed by stderr.
pub fn report(arguments: &[&str]) -> (i32, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_cupti-otel")).env_clear().arg("report").args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub fn json(arguments: &[&str]) -> Value {
    let (status, printed) = report(&[arguments, &["--json"]].concat());
    assert_eq!(status, 0, "{printed}");
    serde_json::Deserializer::from_str(&printed).into_iter().next().unwrap().unwrap()
}

/// Checks that the text has each part, however it is spaced.
#[track_caller]
pub fn assert_shows(summary: &str, parts: &[&str]) {
    let words = summary.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(words.contains(part), "{part:?} is not in:\n{summary}");
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn sites(document: &Value) -> BTreeSet<(&str, &str)> {
    items(&document["findings"])
        .iter()
        .map(|it| (it["kind"].as_str().unwrap(), it["range"].as_str().unwrap_or("-")))
        .collect()
}

/// Appends the source's first process to `path`, with each event changed first.
pub fn alter(source: &str, path: &Path, mut change: impl FnMut(&mut Event)) -> String {
    let (mut recording, mut recorder) = (Recording::open(Path::new(source)).unwrap(), None);
    let take = |mut event| {
        change(&mut event);
        match &event {
            Event::Process(process) => recorder = Some(Recorder::append(path, process).unwrap()),
            other => recorder.as_mut().unwrap().record(other).unwrap(),
        }
    };
    recording.events(&recording.processes[0].clone(), take, |_| ()).unwrap();
    path.to_str().unwrap().to_owned()
}

fn become_rank(process: &mut Process, rank: i64) {
    process.seed = rank as u64;
    process.resource.push(("gpu.job.rank".into(), resource::Value::Int(rank)));
}

/// Scales the time of the kernels that have `part` in their names, and gives them another name.
fn scale(part: &str, renamed: Option<&str>, factor: f64) -> impl FnMut(&mut Event) {
    let mut chosen = Vec::new();
    move |event| match event {
        Event::Name { id, text } if text.contains(part) => {
            chosen.push(*id);
            *text = renamed.unwrap_or(text).into();
        }
        Event::Op(Op { start, end, work: Work::Kernel { name, .. }, .. }) if chosen.contains(name) => {
            end.0 = start.0 + ((end.0 - start.0) as f64 * factor) as i64;
        }
        _ => {}
    }
}

#[test]
fn every_planted_problem_is_found_where_it_is_and_none_in_the_twin() {
    // The example does not train. `training` has the kinds that need a training loop.
    let kinds =
        Kind::ALL.into_iter().filter(|kind| !matches!(kind, Kind::DataLoader | Kind::SlowLayer | Kind::MemoryGrowth));
    assert_eq!(BTreeSet::from(PLANTED.map(|(kind, _)| kind)), kinds.map(Kind::name).collect());
    assert_eq!(sites(&json(&[SLOW])), BTreeSet::from(PLANTED));
    assert_eq!(sites(&json(&[MENDED])), BTreeSet::new());
    assert!(report(&[MENDED]).1.contains("No findings."));
}

#[test]
fn the_report_the_summary_the_trace_and_the_metrics_agree() {
    let (document, live) = (json(&[SLOW]), replayed(SLOW, &in_mode(Mode::Full)));
    for (total, metric) in [
        ("launches", "gpu.kernel.launches"),
        ("kernel_seconds", "gpu.kernel.time"),
        ("busy_seconds", "gpu.busy.time"),
        ("copied_bytes", "gpu.memcpy.io"),
    ] {
        assert!((document["totals"][total].as_f64().unwrap() - live.metrics.total(metric)).abs() < 1e-9, "{total}");
    }
    let time = |part: &str| document["time"][part].as_f64().unwrap();
    assert!(
        (["compute", "communication", "copies", "idle", "unobserved"].map(time).iter().sum::<f64>() - time("wall"))
            .abs()
            < 1e-9
    );

    let counts = items(&document["findings"])
        .iter()
        .map(|it| (it["kind"].as_str().unwrap().to_owned(), it["count"].as_f64().unwrap()));
    let counts: BTreeMap<String, f64> = counts.collect();
    let events = live.spans.all.iter().flat_map(|span| &span.events);
    let mut on_trace: Vec<String> = events.filter_map(|it| labels(&it.attributes).remove("gpu.finding.kind")).collect();
    on_trace.sort();
    assert_eq!(on_trace, counts.keys().cloned().collect::<Vec<_>>());
    let mut counted = live.metrics.by("gpu.findings", "gpu.finding.kind");
    counted.retain(|_, count| *count > 0.0);
    assert_eq!(counted, counts);

    let top = |text: &str| text.lines().skip(1).take(18).collect::<Vec<_>>().join("\n");
    // Under `full` a long range takes several traces, so its outlier has another trace id than the report gives.
    let summary = top(&render(&[replayed(SLOW, &in_mode(Mode::Auto)).summary]));
    assert_eq!(summary, top(&report(&[SLOW]).1));
    assert!(summary.contains("in augment and partly waiting for load_batch.\n"), "{summary}");
}

#[test]
fn the_json_says_how_many_launches_have_estimated_times() {
    let (folder, mut unrecorded, mut seen) = (TempDir::new().unwrap(), Vec::new(), 0);
    let partly = alter(MENDED, &folder.path().join("partly.rec"), |event| match event {
        Event::Call(call) if call.kind == CallKind::Kernel && call.ran_work() => {
            seen += 1;
            if (100..110).contains(&seen) {
                call.recorded = Recorded::No;
                unrecorded.push(call.correlation);
            }
        }
        Event::Op(op) if unrecorded.contains(&op.correlation) => *event = Event::ContextDestroyed { context: 99 },
        _ => {}
    });
    let all = json(&[MENDED])["totals"]["launches"].as_u64().unwrap();
    let coverage = |counted| serde_json::json!({"measured": all - counted, "counted": counted, "estimated": 0});
    assert_eq!([MENDED, &partly].map(|path| json(&[path])["coverage"].clone()), [0, 10].map(coverage));
}

#[test]
fn a_guard_that_fails_makes_the_status_1() {
    for guard in [
        ["--max-kernel", "50ms"],
        ["--max-gap", "20ms"],
        ["--max-idle", "10%"],
        ["--fail-on", "late_load,idle_gap"],
        ["--fail-on", "any"],
    ] {
        let (status, printed) = report(&[&[SLOW], &guard[..]].concat());
        assert!(status == 1 && printed.contains(&format!("FAILED  {}", guard[0])), "{printed}");
        assert_eq!(report(&[&[MENDED], &guard[..]].concat()).0, 0, "{guard:?}");
    }
}

#[test]
fn a_guard_fails_when_nothing_was_timed() {
    let folder = TempDir::new().unwrap();
    let untimed = alter(MENDED, &folder.path().join("untimed.rec"), |event| match event {
        Event::Call(Call { recorded, .. }) => *recorded = Recorded::No,
        Event::Op(_) => *event = Event::BackwardEnd { thread: Default::default() },
        _ => {}
    });
    let (status, printed) = report(&[&untimed, "--max-gap", "1s"]);
    assert!(status == 1 && printed.contains("no GPU work was timed"), "{printed}");
}

#[test]
fn a_guard_does_not_pass_for_want_of_a_whole_recording_or_of_a_search() {
    let folder = TempDir::new().unwrap();
    let [cut, config] = ["cut.rec", "settings.yaml"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&cut, &fs::read(SLOW).unwrap()[..100_000]).unwrap();
    fs::write(&config, "findings: false\n").unwrap();
    for (arguments, status, said) in [
        (&[&cut, "--fail-on", "late_load"][..], 1, "--fail-on: part of the recording is missing"),
        (&[SLOW, "--baseline", &cut, "--max-slowdown", "50%"], 1, "--max-slowdown: part of the baseline is missing"),
        (&[SLOW, "--baseline", &cut], 0, "The baseline is cut off"),
        (&[SLOW, "--config", &config, "--fail-on", "any"], 2, "the `findings` setting is false"),
        (&[SLOW, "--config", &config], 0, "The search for findings is off"),
    ] {
        let (found, printed) = report(arguments);
        assert!(found == status && printed.contains(said), "{arguments:?}: {found}, {printed}");
    }
}

#[test]
fn the_json_has_the_times_that_the_headline_rests_on() {
    for recording in [SLOW, RANKS, "tests/data/stalls.rec"] {
        let document = json(&[recording]);
        let nanos = |part: &str| (document["time"]["at_work"][part].as_f64().unwrap() * 1e9) as u64;
        let idle = format!("idle {} of", percent(nanos("idle"), nanos("observed")));
        assert_shows(document["headline"].as_str().unwrap(), &[&idle]);
    }
}

#[test]
fn a_long_gap_that_is_no_finding_is_accounted_for() {
    let remark = |recording| report(&[recording]).1.contains("is no finding: it was in the warm-up");
    assert_eq!(["tests/data/stalls.rec", SLOW, MENDED].map(remark), [true, false, false]);
}

#[test]
fn a_finding_under_the_applications_span_names_it() {
    let folder = TempDir::new().unwrap();
    let path = alter(SLOW, &folder.path().join("traced.rec"), |event| match event {
        Event::Call(call) => call.parent = Some(span(7)),
        Event::RangeStart(range) => range.parent = Some(span(7)),
        _ => {}
    });
    let (span_id, trace_id) = (hex(&span(7).span_id), hex(&span(7).trace_id));
    let worst = &json(&[&path])["findings"][0]["worst"];
    assert_eq!((worst["span_id"].as_str(), worst["trace_id"].as_str()), (Some(&*span_id), Some(&*trace_id)));
    assert!(report(&[&path]).1.contains(&format!("span {span_id} of trace {trace_id}")));
}

#[test]
fn thresholds_come_from_the_settings_file() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("settings.yaml");
    fs::write(&config, "long_kernel: 5ms\n").unwrap();
    let document = json(&[MENDED, "--config", config.to_str().unwrap()]);
    assert_eq!(sites(&document), BTreeSet::from([("long_kernel", "step > similarity")]));
}

#[test]
fn a_baseline_shows_which_kernels_changed() {
    let folder = TempDir::new().unwrap();
    let (mut slower, mut faster) = (scale("SoftMaxForward", None, 1.5), scale("SoftMaxBackward", None, 0.5));
    let changed = alter(GPT2, &folder.path().join("changed.rec"), |event| (slower(event), faster(event)).0);
    let document = json(&[&changed, "--baseline", GPT2]);
    let changes = items(&document["baseline"]).iter().filter(|it| it["change"] != "same");
    let changes: BTreeSet<_> = changes
        .map(|it| (it["name"].as_str().unwrap().split('<').next().unwrap(), it["change"].as_str().unwrap()))
        .collect();
    assert!(
        changes.contains(&("cunn_SoftMaxForward", "slower")) && changes.contains(&("cunn_SoftMaxBackward", "faster"))
    );
    assert!(changes.iter().all(|(name, _)| name.contains("SoftMax")), "{changes:?}");
    let (status, printed) = report(&[&changed, "--baseline", GPT2, "--max-slowdown", "40%"]);
    assert!(status == 1 && printed.contains("+50% slower") && printed.contains("-50% faster"), "{printed}");
    assert_eq!(report(&[&changed, "--baseline", GPT2, "--max-slowdown", "60%"]).0, 0);
    // The slow example's worst kernels are not in its twin at all.
    let (status, printed) = report(&[SLOW, "--baseline", MENDED, "--max-slowdown", "50%"]);
    assert!(status == 1 && printed.contains("the sum of all kernels is"), "{printed}");
    // This kernel's total rose, though each launch was faster.
    assert_shows(&printed, &["each launch", "-58% faster", "24 → 3,072 157 µs → 8.53 ms reduce_kernel<sum_functor>"]);
}

#[test]
fn the_rank_with_more_work_is_the_straggler() {
    let (document, (_, printed)) = (json(&[RANKS]), report(&[RANKS]));
    assert_eq!(document["straggler"]["rank"], 1);
    // Gloo's own threads make the copies, while the range is on the main thread.
    assert_eq!(document["findings"][0]["range"], "all_reduce");
    assert!(document["findings"][0]["advice"].as_str().unwrap().contains("its slowest rank"));
    assert!(
        (0..3).all(|rank| printed.lines().any(|line| line.contains('%') && line.ends_with(&format!("rank {rank}")))),
        "{printed}"
    );
}

#[test]
fn with_collectives_the_straggler_is_the_rank_that_waits_least_in_them() {
    let straggler = |factors: [f64; 3]| {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("job.rec");
        for (rank, factor) in (0..).zip(factors) {
            let mut collectives = scale("bf16_128x128_tn", Some("ncclDevKernel_AllReduce_Sum_f32_RING_LL"), factor);
            alter(GPT2, &path, |event| match event {
                Event::Process(process) => become_rank(process, rank),
                other => collectives(other),
            });
        }
        let document = json(&[path.to_str().unwrap()]);
        assert!(document["time"]["communication"].as_f64().unwrap() > 0.1);
        document["straggler"]["rank"].as_i64()
    };
    assert_eq!([straggler([1.0, 0.9, 0.1]), straggler([1.0, 0.9, 0.95])], [Some(2), None]);
}

#[test]
fn bad_input_is_named_and_no_recording_is_overwritten() {
    let folder = TempDir::new().unwrap();
    let copy = alter(TOUR, &folder.path().join("tour.rec"), |_| ());
    let before = fs::read(&copy).unwrap();
    for (arguments, status, cause) in [
        (&["missing.rec"][..], 1, "missing.rec cannot be read"),
        (&["Cargo.toml"], 1, "is not a cupti-otel recording"),
        (&[TOUR, "--baseline", "missing.rec"], 1, "missing.rec cannot be read"),
        (&[TOUR, "--max-idle", "0.2"], 2, "such as 20%"),
        (&[TOUR, "--max-slowdown", "5%"], 2, "--baseline"),
        (&[TOUR, "--fail-on", "idle"], 2, "idle_gap"),
        (&[TOUR, "--html", "missing/page.html"], 1, "missing/page.html cannot be written"),
        (&[&copy, "--html", &copy], 1, "is a recording"),
        (&[TOUR, "--perfetto", &copy], 1, "is a recording"),
    ] {
        let (found, printed) = report(arguments);
        assert!(found == status && printed.contains(cause), "{arguments:?}: {found}, {printed}");
    }
    assert_eq!(fs::read(&copy).unwrap(), before);

    fs::write(&copy, &fs::read(SLOW).unwrap()[..60_000]).unwrap();
    assert!(json(&[&copy])["warnings"].to_string().contains("is cut off"));
}

/// Runs a shell line in `folder`, where `$0` is the command and `$1` a recording.
fn shell(folder: &TempDir, line: &str) -> (i32, String) {
    let mut shell = Command::new("sh");
    shell.env_clear().env("PATH", "/usr/bin:/bin").current_dir(folder);
    let output = shell
        .args(["-c", line, env!("CARGO_BIN_EXE_cupti-otel")])
        .arg(fs::canonicalize(RANKS).unwrap())
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_recording_reads_the_same_gzipped_piped_or_joined_to_itself() {
    let folder = TempDir::new().unwrap();
    let plain = shell(&folder, r#"gzip -c "$1" > r.gz; "$0" report "$1" --json"#);
    assert!(plain.0 == 0 && plain.1.contains("all_reduce"));
    for line in [
        r#""$0" report r.gz --json"#,
        r#""$0" report - --json < "$1""#,
        r#"cat r.gz | "$0" report - --json"#,
        r#"cat "$1" | "$0" report /dev/stdin --json"#,
        r#"cat "$1" "$1" > twice.rec; "$0" report twice.rec --json"#,
        r#"cat r.gz r.gz | "$0" report - --json"#,
    ] {
        assert_eq!(shell(&folder, line), plain, "{line}");
    }
    for (line, status, said) in [
        (r#"head -c -4 r.gz | "$0" report - --max-gap 1h"#, 1, "The recording is cut off"),
        (r#"head -c 20 r.gz | "$0" report -"#, 1, "stdin cannot be read"),
        (r#"yes | "$0" report -"#, 1, "stdin is not a cupti-otel recording"),
        (r#"true | "$0" report -"#, 1, "stdin is empty"),
        (r#""$0" report - --baseline - < "$1""#, 2, "cannot both come from stdin"),
    ] {
        let (found, printed) = shell(&folder, line);
        assert!(found == status && printed.contains(said), "{line}: {found}, {printed}");
    }
}

#[test]
fn no_output_overwrites_another_or_an_input_however_it_is_spelt() {
    let folder = TempDir::new().unwrap();
    shell(&folder, r#"gzip -c "$1" > r.gz; echo 'mode: full' > s.yaml; ln s.yaml hard; ln -s o soft; ln -s . here"#);
    for (flags, status, said) in [
        ("--html ./o --perfetto o", 2, "--html and --perfetto are the same file"),
        ("--html here/o --perfetto soft", 2, "--html and --perfetto are the same file"),
        ("--config s.yaml --html hard", 2, "the settings file and --html are the same file"),
        ("--html out > out", 2, "stdout and --html are the same file"),
        ("--html o --perfetto here/r.gz", 1, "is a recording"),
    ] {
        let (found, printed) = shell(&folder, &format!(r#""$0" report r.gz {flags}"#));
        assert!(found == status && printed.contains(said), "{flags}: {found}, {printed}");
    }
    assert_eq!(
        shell(&folder, r#"test ! -e o && zcat r.gz | cmp - "$1" && cat s.yaml"#),
        (0, "mode: full\n".to_owned())
    );
}

#[test]
fn a_start_condition_is_said_to_have_no_effect() {
    let folder = TempDir::new().unwrap();
    let is_said = |start| {
        shell(&folder, &format!(r#"CUPTI_OTEL_START={start} "$0" report "$1""#))
            .1
            .contains("applies only while recording")
    };
    assert_eq!(["30s", "now"].map(is_said), [true, false]);
}

#[test]
fn a_job_is_counted_in_ranks_and_its_idle_launcher_is_left_out() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("job.rec");
    let add = |change: &dyn Fn(&mut Process), works: bool| {
        let recording = alter(TOUR, &path, |event| match event {
            Event::Process(process) => change(process),
            Event::Call(_) | Event::Op(_) if !works => *event = Event::ContextDestroyed { context: 99 },
            _ => {}
        });
        report(&[&recording]).1.lines().next().unwrap().to_owned()
    };
    add(&|launcher| launcher.seed = 100, false);
    add(&|process| become_rank(process, 0), true);
    assert_eq!(add(&|process| become_rank(process, 1), true), "cupti-otel report of 2 ranks");
    assert_eq!(add(&|other| other.seed = 101, true), "cupti-otel report of 2 ranks and 1 other process");
}

#[test]
fn time_that_was_not_observed_is_never_shown_as_idle_or_as_all_of_the_time() {
    let mut summary = replayed(MENDED, &in_mode(Mode::Full)).summary;
    assert!(!render(std::slice::from_ref(&summary)).contains("at least"));
    summary.time =
        vec![DeviceTime { compute: 9_000_000, idle: 1_000_000, unobserved: 90_000_000, ..DeviceTime::default() }];
    let shown = render(&[summary]);
    for part in ["idle 10% of the 10.0 ms that was observed", "was busy at least ", "unobserved"] {
        assert!(shown.contains(part), "{part}: {shown}");
    }
}

#[test]
fn the_headline_and_the_guard_go_by_the_estimates_when_they_leave_far_more_idle_time_than_was_observed() {
    let mut summary = replayed(MENDED, &in_mode(Mode::Full)).summary;
    summary.coverage.counted = 100;
    summary.time =
        vec![DeviceTime { compute: 9_000_000, idle: 1_000_000, unobserved: 90_000_000, ..DeviceTime::default() }];
    let mut with_busy = |nanos| {
        summary.devices[0].busy_nanos = nanos;
        let ((flaws, timeline), thresholds) = (Default::default(), in_mode(Mode::Full).pipeline.findings);
        let report = Report { summaries: vec![summary.clone()], flaws, thresholds, timeline };
        let guard = Limits { idle: Some(0.2), ..Limits::default() }.check(&report, None).remove(0);
        format!("{} passed: {}", render(&report.summaries), guard.passed)
    };
    assert_shows(&with_busy(40_000_000), &["idle up to 60% of the time, going by the estimated work", "passed: false"]);
    assert_shows(&with_busy(85_000_000), &["idle 10% of the 10.0 ms that was observed", "passed: true"]);
}

#[test]
fn kernels_that_launch_kernels_are_not_reported_as_an_idle_gpu() {
    let printed = report(&["tests/data/device-launch.rec", "--max-idle", "5%"]).1;
    for part in ["that was observed", "was busy at least ", "passed  --max-idle", "of the observed time"] {
        assert!(printed.contains(part), "{part}: {printed}");
    }
}

#[test]
fn slices_of_one_gpu_are_told_apart() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("slices.rec");
    for rank in 0..2 {
        alter(TOUR, &path, |event| match event {
            Event::Process(process) => become_rank(process, rank),
            Event::Device(device) => device.mig_uuid = Some(format!("MIG-{rank}")),
            _ => {}
        });
    }
    let path = path.to_str().unwrap();
    let printed = report(&[path]).1;
    assert!(printed.contains(", MIG-0) was busy") && printed.contains(", MIG-1) was busy"), "{printed}");
    assert_eq!(json(&[path])["processes"][1]["devices"][0]["mig_uuid"], "MIG-1");
}

#[test]
fn frames_that_are_lost_from_a_recording_are_not_idle_time() {
    let folder = TempDir::new().unwrap();
    let (path, mut bytes) = (folder.path().join("damaged.rec"), fs::read(SLOW).unwrap());
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    let (whole, damaged) = (json(&[SLOW]), json(&[path.to_str().unwrap()]));
    assert!(
        damaged["time"]["unobserved"].as_f64() > Some(0.1) && damaged["warnings"].to_string().contains("lacks 1 of")
    );
    assert!(damaged["time"]["longest_gap"].as_f64() <= whole["time"]["longest_gap"].as_f64());
}

#[test]
fn names_cannot_steer_the_terminal() {
    let folder = TempDir::new().unwrap();
    let hostile = alter(SLOW, &folder.path().join("hostile.rec"), |event| match event {
        Event::Name { text, .. } => *text = "\x1b[2J\u{9b}0m\u{202e}".into(),
        Event::RangeStart(range) => range.name = "\x1b]0;title\x07".into(),
        _ => {}
    });
    for form in [&["--baseline", MENDED][..], &["--json"]] {
        let (status, printed) = report(&[&[hostile.as_str()], form].concat());
        assert!(
            status == 0 && printed.contains("[2J") && !printed.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']),
            "{printed}"
        );
    }
}

/// Of `perfetto_trace.proto`.
#[derive(Message)]
struct Trace {
    #[prost(message, repeated, tag = "1")]
    packets: Vec<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, tag = "8")]
    timestamp: u64,
    #[prost(message, optional, tag = "11")]
    event: Option<TrackEvent>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(uint32, tag = "9")]
    kind: u32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(fixed64, repeated, tag = "47")]
    flows: Vec<u64>,
}

#[test]
fn perfetto_gets_every_slice_in_order_and_a_flow_from_each_launch() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("tour.pftrace");
    let findings = items(&json(&[TOUR, "--perfetto", path.to_str().unwrap()])["findings"]).len();
    let (mut latest, mut flows, mut slices) = (BTreeMap::new(), BTreeMap::<u64, usize>::new(), 0);
    for packet in Trace::decode(&*fs::read(path).unwrap()).unwrap().packets {
        let Some(event) = packet.event else { continue };
        let (time, kind) = latest.insert(event.track, (packet.timestamp, event.kind)).unwrap_or((0, 2));
        assert!(time <= packet.timestamp && kind + event.kind == 3, "begins and ends take turns");
        event.flows.iter().for_each(|&flow| *flows.entry(flow).or_default() += 1);
        slices += usize::from(event.kind == 1);
    }
    let live = replayed(TOUR, &in_mode(Mode::Full));
    let ops = ["kernel", "memcpy", "memset"].map(|kind| live.spans.of(kind).len()).iter().sum::<usize>();
    assert_eq!(slices, live.summary.records.seen as usize + findings);
    assert_eq!(flows.values().map(|ends| ends - 1).sum::<usize>(), ops);
}
