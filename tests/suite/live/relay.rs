//! `relay`, between traced programs and a collector that may be down.

use std::fs::{self, File};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::support::receiver::{Receiver, Reply, Signal};
use crate::support::stand_in::{Cuda, built, clean_command, library, succeed};
use crate::support::telemetry::{Metrics, Spans};
use crate::support::traced::COMMAND;
use crate::support::wait_until;

const SOCKET: &str = "relay.sock";

struct Relay {
    process: Child,
    folder: TempDir,
}

impl Relay {
    /// It finds the socket of a relay that was killed, as a restarted sidecar does.
    fn to(receiver: &Receiver) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join(SOCKET);
        drop(UnixListener::bind(&socket).unwrap());
        let mut command = clean_command(COMMAND, Cuda::WithoutDriver);
        command.arg("relay").arg(&socket).args(["--protocol", "grpc", "--endpoint", &receiver.url()]);
        let process = command.stderr(File::create(folder.path().join("log")).unwrap()).spawn().unwrap();
        wait_until("the relay listens", || UnixStream::connect(&socket).is_ok());
        Self { process, folder }
    }

    /// Traces three launches through the relay, and returns what the program said.
    fn trace(&self, variables: &[(&str, &str)]) -> String {
        let mut command = clean_command(built("host"), Cuda::V13_0);
        command.arg("three_kernels").env("CUDA_INJECTION64_PATH", library()).envs(variables.iter().copied());
        command.env("CUPTI_OTEL_ENDPOINT", format!("http+unix://{}", self.folder.path().join(SOCKET).display()));
        let output = command.env("CUPTI_OTEL_SHUTDOWN_TIMEOUT", "60s").env("CUPTI_OTEL_MODE", "full").output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    }

    fn signal(&self, name: &str) {
        succeed(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.process.id())]));
    }

    fn last_line(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap().lines().last().unwrap_or_default().to_owned()
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_until("the relay has ended", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap().code()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn launches(receiver: &Receiver) -> (usize, f64) {
    let in_metrics = Metrics::new(&receiver.metric_requests()).total("gpu.kernel.launches");
    (Spans::new(receiver.spans()).of("kernel").len(), in_metrics)
}

#[test]
fn after_sigterm_it_waits_for_a_collector_that_is_down_and_says_what_is_at_stake() {
    let mut receiver = Receiver::start();
    receiver.stop();
    let mut relay = Relay::to(&receiver);
    assert_eq!(relay.trace(&[]), "");
    assert_eq!(relay.trace(&[("CUPTI_OTEL_COMPRESSION", "gzip")]), "");
    relay.signal("TERM");
    wait_until("it has said what it holds", || relay.last_line().contains("If this is the last line"));
    let warning = relay.last_line();

    receiver.restart();
    assert_eq!((relay.exit_code(), relay.last_line().as_str()), (Some(0), "cupti-otel: the collector took everything"));
    assert_eq!(launches(&receiver), (6, 6.0));
    let (spans, requests) = (receiver.spans().len(), receiver.metric_requests().len());
    assert!(warning.contains(&format!("we lost {spans} spans, {requests} metric requests")), "{warning}");
}

#[test]
fn what_is_refused_or_interrupted_is_counted_in_the_last_line() {
    let receiver = Receiver::start();
    receiver.always(Signal::Traces, Reply::fail(400, tonic::Code::InvalidArgument));
    receiver.always(Signal::Metrics, Reply::fail(503, tonic::Code::Unavailable));
    let mut relay = Relay::to(&receiver);
    relay.trace(&[("CUPTI_OTEL_METRIC_INTERVAL", "1h")]);
    relay.signal("TERM");
    wait_until("it is trying to stop", || relay.last_line().contains("still trying"));
    relay.signal("INT");
    assert_eq!(relay.exit_code(), Some(1));
    let pattern = regex::Regex::new(r"did not take \d+ spans, \d metric requests?\.$").unwrap();
    assert!(pattern.is_match(&relay.last_line()), "{}", relay.last_line());
}

#[test]
fn the_applications_own_variables_do_not_apply_to_the_socket_and_a_wrong_protocol_of_ours_is_named() {
    let receiver = Receiver::start();
    let relay = Relay::to(&receiver);
    assert_eq!(relay.trace(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), ("OTEL_EXPORTER_OTLP_HEADERS", "key=1")]), "");
    wait_until("all has come", || launches(&receiver) == (3, 3.0));
    let said = relay.trace(&[("CUPTI_OTEL_PROTOCOL", "http/json")]);
    assert!(
        said.contains("cannot export to http+unix:///") && said.contains("only the protocol http/protobuf"),
        "{said}"
    );
}

#[test]
fn it_takes_no_socket_that_is_in_use_and_no_other_file_and_needs_an_endpoint() {
    let receiver = Receiver::start();
    let relay = Relay::to(&receiver);
    for (name, endpoint, words) in [
        (SOCKET, receiver.url(), "Address already in use"),
        ("log", receiver.url(), "Address already in use"),
        ("free.sock", String::new(), "nowhere to send"),
        ("free.sock", "http+unix://relative".to_owned(), "must begin with /"),
    ] {
        let mut command = clean_command(COMMAND, Cuda::WithoutDriver);
        let output = command.arg("relay").arg(relay.folder.path().join(name)).env("CUPTI_OTEL_ENDPOINT", endpoint);
        let output = output.output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
    assert_eq!(relay.trace(&[]), "");
}

#[test]
fn it_offers_no_mode_since_it_passes_on_whatever_it_gets() {
    let output = clean_command(COMMAND, Cuda::WithoutDriver).args(["relay", "--help"]).output().unwrap();
    let help = String::from_utf8(output.stdout).unwrap();
    assert!(help.contains("--endpoint") && !help.contains("--mode"), "{help}");
}
