//! Runs a program on the stand-in twice, traced and not, and checks what must hold for every traced run.
//!
//! Most tests ask for `full` mode, in which every span is sent. Users run `auto`, so a test that does not choose a mode
//! also runs in that one, with the driver's hooks and without. The counts and the owners of the kernels must be the same.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use cupti_otel::internal::model::summary::{Anomaly, Summary};
use cupti_otel::internal::session::summary_file::{self, FOLDER_VARIABLE};
use tempfile::TempDir;

use super::receiver::Receiver;
use super::stand_in::{Cuda, built, clean_command, hooks, library, succeed};
use super::telemetry::{Metrics, SpanExt, Spans, tally};
use super::wait_until;

pub const COMMAND: &str = env!("CARGO_BIN_EXE_cupti-otel");

/// The id, in hex, of the host program's span with this number.
pub fn span_id(number: u8) -> String {
    format!("{number:02x}").repeat(8)
}

/// For comparing with a tally.
pub fn counts<Value: Copy>(pairs: &[(&str, Value)]) -> BTreeMap<String, Value> {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value)).collect()
}

/// Sends a recording to a new receiver, with its own times.
pub fn replay(recording: &Path) -> (Spans, Metrics) {
    let (receiver, mut command) = (Receiver::start(), clean_command(COMMAND, Cuda::WithoutDriver));
    command.args(["replay", "--original-times", "--mode", "full", "--endpoint", &receiver.url()]);
    succeed(command.arg(recording));
    (Spans::new(receiver.spans()), Metrics::new(&receiver.metric_requests()))
}

#[derive(Clone)]
enum Loading {
    /// The library, by the driver's and NVTX's variables.
    Injected,
    /// `cupti-otel run` with these flags.
    Run(Vec<OsString>),
    /// The program starts tracing itself.
    Linked,
}

pub struct Program {
    words: Vec<OsString>,
    cuda: Cuda,
    loading: Loading,
    variables: Vec<(String, OsString)>,
    pub receiver: Receiver,
}

impl Program {
    /// A scenario of `tests/stand_in/host`.
    pub fn scenario(name: &str) -> Self {
        Self::new([built("host").into(), name.into()])
    }

    pub fn new(words: impl IntoIterator<Item = OsString>) -> Self {
        let (words, receiver) = (words.into_iter().collect(), Receiver::start());
        let program = Self { words, cuda: Cuda::V13_0, loading: Loading::Injected, variables: Vec::new(), receiver };
        // A busy machine must not make us drop spans at exit.
        program.set("shutdown_timeout", "40s")
    }

    pub fn on(self, cuda: Cuda) -> Self {
        Self { cuda, ..self }
    }

    pub fn under_run(self, flags: &[&str]) -> Self {
        Self { loading: Loading::Run(flags.iter().map(OsString::from).collect()), ..self }
    }

    pub fn not_injected(self) -> Self {
        Self { loading: Loading::Linked, ..self }
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.to_owned(), value.into()));
        self
    }

    pub fn set(self, key: &str, value: impl Into<OsString>) -> Self {
        self.env(&format!("CUPTI_OTEL_{}", key.to_uppercase()), value)
    }

    /// Runs under `auto` with the driver's hooks, and lets CUPTI be detached on any processor.
    pub fn hooked(self) -> Self {
        self.set("mode", "auto").env("LD_PRELOAD", hooks()).set("internal_any_processor", "1")
    }

    /// Traces a scenario on each release of CUPTI, all at once.
    pub fn on_each_release(scenario: &str) -> impl Iterator<Item = Outcome> {
        let runs = Cuda::RELEASES.map(|cuda| Self::scenario(scenario).on(cuda).start_in_both_modes());
        runs.into_iter().map(finish_both)
    }

    /// Runs the program to its end, and checks that nothing was said on stderr.
    #[track_caller]
    pub fn trace(self) -> Outcome {
        finish_both(self.start_in_both_modes())
    }

    /// Starts no other run if the test has chosen a mode, or if they would write the same recording.
    fn start_in_both_modes(self) -> (Running, Vec<Running>) {
        let has_variable =
            self.variables.iter().any(|(name, _)| ["CUPTI_OTEL_MODE", "CUPTI_OTEL_RECORD"].contains(&&**name));
        let has_flags = matches!(&self.loading, Loading::Run(flags) if !flags.is_empty());
        let twin = || {
            let (loading, variables) = (self.loading.clone(), self.variables.clone());
            Self { cuda: self.cuda, loading, variables, ..Self::new(self.words.clone()) }.set("mode", "auto")
        };
        let twins = match self.loading {
            _ if has_variable || has_flags => vec![],
            Loading::Injected => vec![twin().start(), twin().env("LD_PRELOAD", hooks()).start()],
            Loading::Run(_) | Loading::Linked => vec![twin().start()],
        };
        (self.start(), twins)
    }

    pub fn start(self) -> Running {
        let folder = tempfile::tempdir().unwrap();
        let spawn = |name: &str, words: &[OsString], prepare: &dyn Fn(&mut Command) -> &mut Command| {
            let file = |suffix| File::create(folder.path().join(name).with_extension(suffix)).unwrap();
            let mut command = clean_command(&words[0], self.cuda);
            command.args(&words[1..]).current_dir(&folder).stdout(file("out")).stderr(file("err"));
            command.env("CUPTI_OTEL_ENDPOINT", self.receiver.url()).env(FOLDER_VARIABLE, folder.path());
            command.env("CUPTI_OTEL_MODE", "full").envs(self.variables.iter().cloned());
            Process(prepare(&mut command).spawn().unwrap())
        };
        let untraced =
            spawn("untraced", &self.words, &|command| command.env("CUPTI_OTEL_ENABLED", "false").stdin(Stdio::null()));
        let words = match &self.loading {
            Loading::Run(flags) => [&[COMMAND.into(), "run".into()], &flags[..], &["--".into()], &self.words].concat(),
            _ => self.words.clone(),
        };
        let traced = spawn("traced", &words, &|command| {
            if matches!(self.loading, Loading::Injected) {
                command.env("CUDA_INJECTION64_PATH", library()).env("NVTX_INJECTION64_PATH", library());
            }
            command.stdin(Stdio::piped())
        });
        Running { traced, untraced, folder, receiver: self.receiver }
    }
}

#[track_caller]
fn finish_both((full, twins): (Running, Vec<Running>)) -> Outcome {
    let full = full.finish().silent();
    for auto in twins {
        auto.finish().silent().check_against_full_mode(&full);
    }
    full
}

/// The process is killed if a test fails while it runs.
struct Process(Child);

impl Process {
    fn wait(&mut self) -> ExitStatus {
        wait_until("the program has ended", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Running {
    traced: Process,
    untraced: Process,
    folder: TempDir,
    pub receiver: Receiver,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.traced.0.id()
    }

    pub fn summaries(&self) -> Vec<Summary> {
        summary_file::load_all(self.folder.path())
    }

    pub fn stderr(&self) -> String {
        self.read("traced.err")
    }

    /// A file in the program's working folder.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).unwrap()).into_owned()
    }

    /// Lets a program that waits for the test go on, and checks its run against the untraced one.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        drop(self.traced.0.stdin.take());
        let (status, untraced_status) = (self.traced.wait(), self.untraced.wait());
        let (stdout, stderr) = (self.read("traced.out"), self.read("traced.err"));
        assert_eq!(self.read("untraced.err"), "", "the program fails by itself");
        assert_eq!((status, &stdout), (untraced_status, &self.read("untraced.out")), "stderr: {stderr}");
        let (spans, metrics) = (Spans::new(self.receiver.spans()), Metrics::new(&self.receiver.metric_requests()));
        let outcome = Outcome { status, stdout, stderr, spans, metrics, summaries: self.summaries() };
        outcome.check_record_counts();
        outcome
    }
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub spans: Spans,
    pub metrics: Metrics,
    /// Empty under `run --summary`, which keeps them to itself.
    pub summaries: Vec<Summary>,
}

impl Outcome {
    #[track_caller]
    pub fn silent(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }

    /// Checks that stderr is one line of ours, which has this text.
    #[track_caller]
    pub fn said_once(self, text: &str) -> Self {
        let said = &self.stderr;
        assert!(said.lines().count() == 1 && said.starts_with("cupti-otel: ") && said.contains(text), "{said:?}");
        self
    }

    #[track_caller]
    pub fn summary(&self) -> &Summary {
        assert_eq!(self.summaries.len(), 1, "traced processes");
        &self.summaries[0]
    }

    pub fn anomalies(&self) -> Vec<(Anomaly, u64)> {
        self.summary().anomalies.clone().into_iter().filter(|&(_, count)| count > 0).collect()
    }

    /// The number of kernel spans of each name.
    pub fn kernels(&self) -> BTreeMap<String, usize> {
        tally(self.spans.of("kernel").iter().map(|span| span.name.clone()))
    }

    /// What the state metric last said.
    pub fn state(&self) -> String {
        let states = self.metrics.by("cupti_otel.status", "cupti_otel.state");
        states.into_iter().filter(|&(_, processes)| processes > 0.0).map(|(state, _)| state).collect()
    }

    #[track_caller]
    fn check_against_full_mode(&self, full: &Self) {
        for (metric, attribute) in [
            ("gpu.kernel.launches", "gpu.kernel.name"),
            ("gpu.kernel.launches", "hw.id"),
            ("gpu.memcpy.io", "gpu.memcpy.direction"),
            ("gpu.memory.allocated", "hw.id"),
        ] {
            let [auto, full] = [self, full].map(|outcome| outcome.metrics.by(metric, attribute));
            assert_eq!(auto, full, "{metric} by {attribute}, under auto and under full");
        }
        assert_eq!((self.state(), self.anomalies_in_all()), (full.state(), full.anomalies_in_all()), "auto and full");
        // Past its budgets `auto` sends only some of the spans. Owners may have random ids, so only their counts compare.
        if full.spans.all.len() < 100 {
            let [auto, full] = [self, full].map(|it| tally(it.spans.kernels_by_owner().values().map(usize::to_string)));
            assert_eq!(auto, full, "how many owners have each number of kernels, under auto and under full");
        }
    }

    /// Kernels that still run at the exit have no times, and their number differs from run to run, so they are left out.
    fn anomalies_in_all(&self) -> u64 {
        let all = self.summaries.iter().flat_map(|summary| &summary.anomalies);
        all.filter(|(anomaly, _)| **anomaly != Anomaly::Untimed).map(|(_, count)| count).sum()
    }

    #[track_caller]
    fn check_record_counts(&self) {
        if self.summaries.is_empty() || self.summaries.iter().any(|summary| !summary.ended) {
            return;
        }
        let counts = || self.summaries.iter().map(|summary| &summary.records);
        for records in counts() {
            assert_eq!(records.seen, records.exported + records.aggregated + records.dropped_total(), "{records:?}");
        }
        if !self.metrics.series.is_empty() {
            let seen: u64 = counts().map(|records| records.seen).sum();
            assert_eq!(self.metrics.total("cupti_otel.records"), seen as f64, "records in the metric");
        }
        // A range in parts counts with its last part. `auto` may keep one part and not another, and a range that starts
        // just as a pause does can have a first part and no last.
        let (received, exported) = (self.spans.records(), counts().map(|records| records.exported).sum::<u64>());
        let parts = self.spans.of("range").iter().filter(|range| range.attribute("gpu.range.part").is_some()).count();
        let most_missing = if counts().any(|records| records.aggregated > 0) { parts as u64 } else { 0 };
        assert!(
            exported <= received + most_missing && received <= exported + parts as u64,
            "{received} records received, {exported} exported"
        );
    }
}
