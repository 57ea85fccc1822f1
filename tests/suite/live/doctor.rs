//! `doctor`, with each check passing and failing.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::certificates::{Certificates, Clients};
use crate::support::port::Port;
use crate::support::receiver::{Options, Receiver, Reply, Signal};
use crate::support::stand_in::{Cuda, built, cc, clean_command, library, succeed};
use crate::support::traced::COMMAND;

struct Doctor {
    command: Command,
    receiver: Receiver,
    /// Its working directory, with `bin` as the whole `PATH`.
    folder: TempDir,
}

impl Doctor {
    fn new() -> Self {
        Self::on(Cuda::V13_5, Options::default())
    }

    fn on(cuda: Cuda, options: Options) -> Self {
        let (receiver, folder) = (Receiver::start_with(options), tempfile::tempdir().unwrap());
        let mut command = clean_command(COMMAND, cuda);
        command.arg("doctor").current_dir(&folder).env("PATH", folder.path().join("bin"));
        command.env("CUPTI_OTEL_ENDPOINT", receiver.url());
        Self { command, receiver, folder }
    }

    fn env(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.command.env(name, value);
        self
    }

    fn args(&mut self, args: &[&str]) -> &mut Self {
        self.command.args(args);
        self
    }

    /// A path in its folder, whose parents exist.
    fn place(&self, path: &str) -> PathBuf {
        let path = self.folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn add_python_with(&self, libcupti: &Path) -> PathBuf {
        symlink("/bin/true", self.place("bin/python")).unwrap();
        let wheel = self.place("lib/python3.12/site-packages/nvidia/cu13/lib/libcupti.so.13");
        symlink(libcupti, &wheel).unwrap();
        wheel
    }

    #[track_caller]
    fn text(&mut self, status: i32) -> String {
        let output = self.command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!((output.status.code(), stderr.as_str()), (Some(status), ""), "{stdout}");
        stdout
    }

    /// Also checks what holds for every report.
    #[track_caller]
    fn report(&mut self, status: i32) -> Report {
        let report: Value = serde_json::from_str(&self.args(&["--json"]).text(status)).unwrap();
        assert_eq!(report["ok"], status == 0);
        for check in report["checks"].as_array().unwrap() {
            assert_eq!(
                check["fix"].is_string(),
                check["status"] == "failed" || check["status"] == "warning",
                "{check}"
            );
        }
        Report(report)
    }
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn has(&self, name: &str, status: &str, text: &str) -> &Self {
        let check = self.0["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        assert!(check["status"] == status && check.to_string().contains(text), "{check:#}");
        self
    }
}

#[test]
fn a_healthy_machine_passes_on_each_release() {
    for (cuda, driver, cupti) in [(Cuda::V12_8, "12.8", "CUPTI 12"), (Cuda::V13_5, "13.0", "CUPTI 13.5")] {
        let mut doctor = Doctor::on(cuda, Options::default());
        doctor
            .report(0)
            .has("driver", "ok", &format!("CUDA up to {driver}"))
            .has("gpus", "ok", "1: Stand-in 1 (GPU-a1a1a1a1-")
            .has("libcupti", "ok", cupti)
            .has("libcupti", "ok", "on the library path")
            .has("injection", "ok", "run injects")
            .has("other_tools", "ok", "")
            .has("nvml", "ok", "")
            .has("detaching", "ok", if cfg!(target_arch = "x86_64") { "is detached" } else { "this processor" })
            .has("settings", "ok", "from CUPTI_OTEL_ENDPOINT")
            .has("collector", "ok", "/v1/metrics by http/protobuf: accepted")
            .has("test_kernel", "ok", "traced vector_add");
        assert_eq!([Signal::Traces, Signal::Metrics].map(|signal| doctor.receiver.attempts(signal).len()), [1, 1]);
        assert!(doctor.receiver.spans().is_empty());
    }
}

#[test]
fn the_json_keeps_its_shape() {
    let Report(report) = Doctor::new().args(&["--mode", "full"]).report(0);
    let keys = |value: &Value| {
        let mut keys: Vec<_> = value.as_object().unwrap().keys().cloned().collect();
        keys.sort();
        keys.join(" ")
    };
    assert_eq!((keys(&report).as_str(), &report["format"]), ("checks format ok settings", &json!(1)));
    assert_eq!(keys(&report["checks"][0]), "details fix message name status");
    let names: Vec<_> =
        report["checks"].as_array().unwrap().iter().map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(
        names.join(" "),
        "driver gpus libcupti injection counters other_tools settings collector test_kernel nvml integrations detaching"
    );
    assert_eq!(report["settings"][0], json!({"key": "enabled", "signal": null, "value": "true", "origin": null}));
    assert_eq!(report["settings"][1], json!({"key": "mode", "signal": null, "value": "full", "origin": "--mode"}));
}

#[test]
fn without_a_driver_the_checks_that_need_one_say_so() {
    let report = Doctor::on(Cuda::WithoutDriver, Options::default()).report(1);
    report.has("driver", "failed", "ask the runtime for a GPU").has("collector", "ok", "");
    for name in ["gpus", "libcupti", "counters", "test_kernel", "nvml"] {
        report.has(name, "skipped", "the driver check failed");
    }
}

#[test]
fn hidden_gpus_are_blamed_on_the_variable() {
    for value in ["", "-1"] {
        let report = Doctor::new().env("CUDA_VISIBLE_DEVICES", value).report(1);
        report.has("gpus", "failed", "CUDA_VISIBLE_DEVICES").has("test_kernel", "skipped", "gpus");
    }
}

#[test]
fn a_chosen_libcupti_is_used_or_refused() {
    let chosen = |cuda: Cuda, status| Doctor::new().env("CUPTI_OTEL_CUPTI_PATH", cuda.folder()).report(status);
    chosen(Cuda::V13_5, 0).has("libcupti", "ok", "named by cupti_path");
    chosen(Cuda::WithoutCupti, 1).has("libcupti", "failed", "cannot be used").has("test_kernel", "skipped", "libcupti");
}

#[test]
fn a_libcupti_that_crashes_takes_only_a_child_down() {
    let mut doctor = Doctor::new();
    let (source, libcupti) = (doctor.place("crash.c"), doctor.place("libcupti.so.13"));
    fs::write(&source, "__attribute__((constructor)) static void crash(void) { __builtin_abort(); }").unwrap();
    succeed(cc().args(["-shared", "-fPIC", "-o"]).args([&libcupti, &source]));
    doctor.env("CUPTI_OTEL_CUPTI_PATH", libcupti).report(1).has("libcupti", "failed", "crashed with SIGABRT");
}

#[test]
fn the_copy_that_python_would_get_is_shown_and_tried() {
    let mut doctor = Doctor::on(Cuda::WithoutCupti, Options::default());
    let wheel = doctor.add_python_with(&Cuda::V13_0.folder().join("libcuda.so.1"));
    let Report(report) = doctor.report(0);
    let gets = format!("bin/python gets {} (CUPTI 13.0, in the Python environment)", wheel.display());
    assert!(report["checks"][2].to_string().contains(&gets), "{report:#}");
    Report(report).has("test_kernel", "ok", "");
}

#[test]
fn copies_that_are_passed_over_are_listed() {
    let mut doctor = Doctor::new();
    let (toolkit, broken) = (doctor.place("cuda"), doctor.place("cuda/lib64/libcupti.so.13"));
    fs::write(&broken, "").unwrap();
    doctor.env("CUDA_HOME", toolkit).report(0).has("libcupti", "ok", &format!("also seen: {}", broken.display()));
}

#[test]
fn the_injection_variable_must_name_a_library_of_ours() {
    let named = |path: &Path, status| Doctor::new().env("CUDA_INJECTION64_PATH", path).report(status);
    named(&library(), 0).has("injection", "ok", "without run too");
    let folder = tempfile::tempdir().unwrap();
    let impostor = folder.path().join("libcupti_otel.so");
    named(&impostor, 1).has("injection", "failed", "does not exist");
    fs::copy(built("thread_context.so"), &impostor).unwrap();
    named(&impostor, 1).has("injection", "failed", "InitializeInjection");
    named(&built("thread_context.so"), 1).has("injection", "failed", "another tool").has("test_kernel", "skipped", "");
}

#[test]
fn an_nvml_that_is_missing_or_does_not_start_is_only_a_warning() {
    Doctor::new().env("STAND_IN_NVML", "no_driver").report(0).has("nvml", "warning", "nvmlInit_v2 gave error 9");
    let mut doctor = Doctor::on(Cuda::WithoutCupti, Options::default());
    doctor.add_python_with(&Cuda::V13_0.folder().join("libcuda.so.1"));
    doctor.report(0).has("nvml", "warning", "libnvidia-ml.so.1").has("nvml", "warning", "NVIDIA_DRIVER_CAPABILITIES");
}

#[test]
fn other_tools_are_named() {
    Doctor::new().env("NSYS_PROFILING_SESSION_ID", "1").report(1).has("other_tools", "failed", "Nsight Systems");
    Doctor::new().env("NVTX_INJECTION64_PATH", "libother.so").report(0).has("other_tools", "warning", "libother.so");
    Doctor::new().env("STAND_IN_OTHER_TOOL", "Rival").report(1).has("test_kernel", "failed", "Rival is already using");
}

#[test]
fn a_wrong_setting_fails_alone() {
    let report = Doctor::new().env("CUPTI_OTEL_MODE", "fulll").report(2);
    report.has("settings", "failed", "CUPTI_OTEL_MODE").has("collector", "skipped", "settings");
    report.has("test_kernel", "ok", "");
    Doctor::new().env("OTEL_SDK_DISABLED", "true").report(1).has("settings", "failed", "OTEL_SDK_DISABLED");
}

#[test]
fn a_setting_that_is_not_used_is_a_warning() {
    let report = Doctor::new().env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=opensesame").report(0);
    report.has("settings", "warning", "OTEL_EXPORTER_OTLP_HEADERS");
}

#[test]
fn the_test_kernel_ignores_a_late_start_and_leaves_a_recording_alone() {
    let mut doctor = Doctor::new();
    let recording = doctor.place("run.rec");
    fs::write(doctor.place("settings.yaml"), format!("start: resume\nrecord: {}\n", recording.display())).unwrap();
    let report = doctor.env("CUPTI_OTEL_CONFIG", "settings.yaml").report(0);
    report.has("settings", "ok", "settings.yaml, line 2").has("test_kernel", "ok", "");
    assert!(!recording.exists());
}

#[test]
fn the_collector_is_tried_by_every_protocol() {
    for protocol in ["grpc", "http/json"] {
        Doctor::new().args(&["--protocol", protocol]).report(0).has(
            "collector",
            "ok",
            &format!("{protocol}: accepted"),
        );
    }
}

#[test]
fn mistakes_about_the_collector_show() {
    let port = Port::reserve();
    Doctor::new().args(&["--endpoint", &port.url()]).report(1).has("collector", "failed", "refused");
    let only_grpc = Options { only: Some(http::Version::HTTP_2), ..Options::default() };
    Doctor::on(Cuda::V13_0, only_grpc).report(1).has("collector", "failed", "Set the protocol to grpc");
    let private = Options { tls: Some(Certificates::generate().server_config(Clients::Anyone)), ..Options::default() };
    let authority = Certificates::generate();
    Doctor::on(Cuda::V13_0, private)
        .env("CUPTI_OTEL_CERTIFICATE", authority.client_files(Clients::Anyone).certificate.unwrap())
        .report(1)
        .has("collector", "failed", "unknown CA");
}

#[test]
fn a_collector_without_metrics_is_only_a_warning() {
    let mut doctor = Doctor::new();
    doctor.receiver.always(Signal::Metrics, Reply::fail(404, tonic::Code::Unimplemented));
    doctor.report(0).has("collector", "warning", "OTEL_METRICS_EXPORTER=none");
}

#[test]
fn secrets_stay_hidden_and_foreign_text_stays_text() {
    for flags in [&[][..], &["--json"]] {
        let mut doctor = Doctor::new();
        let (grpc, message) = (tonic::Code::Unauthenticated, "bad key opensesame");
        doctor.receiver.always(Signal::Traces, Reply::Fail { http: 401, grpc, message, retry_after: None });
        doctor.env("CUPTI_OTEL_HEADERS", "x-key=opensesame").env("NVTX_INJECTION64_PATH", "\x1b[2Jwipe");
        let text = doctor.args(flags).text(1);
        assert!(text.contains("401") && text.contains(r"\u{1b}[2Jwipe"), "{text}");
        assert!(!text.contains("opensesame") && !text.contains('\x1b'), "{text}");
        assert_eq!(doctor.receiver.attempts(Signal::Traces)[0].headers["x-key"], "opensesame");
    }
}

#[test]
fn a_test_kernel_that_cannot_be_traced_says_how_it_failed() {
    let fails = |name, value| Doctor::new().env(name, value).args(&["--time-limit", "10s"]).report(1);
    fails("STAND_IN_FAIL", "cuptiActivityEnable").has("test_kernel", "failed", "cuptiActivityEnable failed");
    fails("STAND_IN_TRACED_LOAD", "crash").has("test_kernel", "failed", "crashed with SIGABRT; untraced, it works");
    fails("STAND_IN_TRACED_LOAD", "hang").has("test_kernel", "failed", "hung, and was ended after 10s");
}

#[test]
fn the_text_gives_the_fix_and_a_verdict() {
    let text = Doctor::new().env("CUDA_VISIBLE_DEVICES", "-1").text(1);
    let expected = "\
FAILED   gpus         no GPU is visible with CUDA_VISIBLE_DEVICES=\"-1\"
                      Fix: Unset it, or name a GPU that nvidia-smi -L lists\n";
    assert!(text.contains(expected) && text.ends_with("\nTracing would not work: 1 check failed.\n"), "{text}");
}

#[test]
fn a_closed_pipe_leaves_the_status() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut doctor = Doctor::new();
    doctor.command.stdout(writer);
    assert_eq!(doctor.text(0), "");
}
