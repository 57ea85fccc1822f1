//! What a test writes to stderr through our log, which the test harness does not capture.

use std::process::Command;

const IN_CHILD: &str = "SUITE_RUNS_SCENARIO";

/// Runs `scenario` in a process of its own, by running the calling test again, and returns its lines of log.
pub fn warnings_of(scenario: impl FnOnce()) -> Vec<String> {
    if std::env::var_os(IN_CHILD).is_some() {
        scenario();
        std::process::exit(0);
    }
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().unwrap(), "--include-ignored", "--nocapture"]).env(IN_CHILD, "1");
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
    stderr.lines().filter_map(|line| line.strip_prefix("cupti-otel: ")).map(str::to_owned).collect()
}
