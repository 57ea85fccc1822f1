//! Whether the collector takes a request of each signal, sent as a traced program would send it.

use super::finding::Finding;
use crate::exporter::{self, Failure, FailureKind, Probed, Signal};
use crate::settings::{Protocol, Settings};

pub fn check(settings: &Settings) -> Finding {
    match exporter::probe(&settings.export) {
        Ok(probed) if probed.is_empty() && settings.record.is_some() => {
            Finding::ok("none is needed: both signals are off, and a recording is written")
        }
        Ok(probed) => judge(&probed),
        Err(error) => Finding::failed(error, "Raise the limits on threads and open files"),
    }
}

fn judge(probed: &[Probed]) -> Finding {
    let takes_traces = probed.iter().any(|probed| probed.signal == Signal::Traces && probed.result.is_ok());
    let mut findings: Vec<Finding> = probed.iter().map(|probed| judge_one(probed, takes_traces)).collect();
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.status));
    let mut findings = findings.into_iter();
    match findings.next() {
        Some(worst) => worst.with(findings.map(|other| other.message)),
        None => Finding::warning(
            "traces and metrics are both switched off, so nothing would be sent",
            "Set CUPTI_OTEL_TRACES=true or CUPTI_OTEL_METRICS=true",
        ),
    }
}

fn judge_one(probed: &Probed, takes_traces: bool) -> Finding {
    let signal = match probed.signal {
        Signal::Traces => "traces",
        Signal::Metrics => "metrics",
        Signal::Profiles => "profiles",
    };
    let protocol = match probed.protocol {
        Protocol::Grpc => "grpc",
        Protocol::HttpProtobuf => "http/protobuf",
        Protocol::HttpJson => "http/json",
    };
    let route = format!("{signal} to {} by {protocol}", probed.endpoint);
    let Err(Failure { kind, cause }) = &probed.result else { return Finding::ok(format_args!("{route}: accepted")) };
    let message = format!("{route}: {cause}");
    match kind {
        _ if probed.is_default && !kind.is_answer() => Finding::warning(
            format_args!("{route}: nothing listens at this default"),
            "To export, start a collector there, or name one with --endpoint or OTEL_EXPORTER_OTLP_ENDPOINT",
        ),
        // As Jaeger and Tempo always answer.
        FailureKind::Unsupported if takes_traces => Finding::warning(
            message,
            "It takes only traces. Set OTEL_METRICS_EXPORTER=none or OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
        ),
        FailureKind::Unreachable | FailureKind::Mismatched | FailureKind::Interrupted => Finding::from_error(
            message,
            "Check the endpoint, and that the collector is up and can be reached from here",
        ),
        FailureKind::Busy(_) => Finding::failed(message, "The collector is overloaded or starting: see its log"),
        FailureKind::Unsupported => Finding::failed(message, "Check the endpoint's port and path, and the protocol"),
        FailureKind::Rejected | FailureKind::Partial(_) => {
            Finding::failed(message, "Check the endpoint, the protocol and the credentials in CUPTI_OTEL_HEADERS")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status;
    use super::*;

    #[test]
    fn only_the_default_endpoint_may_have_nobody_listening() {
        let status = |is_default, kind: FailureKind| {
            let (endpoint, result) = (String::new(), Err(kind.because("no")));
            judge(&[Probed { signal: Signal::Traces, endpoint, protocol: Protocol::Grpc, is_default, result }]).status
        };
        assert_eq!(status(true, FailureKind::Unreachable), Status::Warning);
        assert_eq!(status(true, FailureKind::Rejected), Status::Failed);
        assert_eq!(status(false, FailureKind::Unreachable), Status::Failed);
    }
}
