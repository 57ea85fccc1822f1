//! Flushing and exit: never longer than needed, and every record counted once.

use std::time::{Duration, Instant};

use cupti_otel::internal::model::counts::DropReason;
use cupti_otel::internal::settings::Protocol;
use tonic::Code;

use super::{assert_counts, assert_error_has, flush, metrics, promptly};
use crate::support::export::{PROTOCOLS, settings, settings_with, start};
use crate::support::port::Port;
use crate::support::receiver::{Receiver, Reply, Signal};
use crate::support::samples::batch;
use crate::support::{HANG, wait_until};

fn soon() -> Instant {
    Instant::now() + Duration::from_millis(50)
}

fn come_back_in_an_hour() -> Reply {
    Reply::Fail { http: 503, grpc: Code::Unavailable, message: "", retry_after: Some(Duration::from_secs(3600)) }
}

#[test]
fn a_short_program_loses_nothing() {
    for protocol in PROTOCOLS {
        let receiver = Receiver::start();
        let (exporter, counter) = start(&settings(&receiver.url(), protocol));
        (0..10).for_each(|_| exporter.send_spans(batch(2)));
        promptly(|deadline| exporter.close_spans(deadline));
        assert_counts(&counter, 20, &[]);
        exporter.send_metrics(metrics(1));
        promptly(|deadline| exporter.shutdown(deadline));
        assert_eq!((receiver.spans().len(), receiver.metric_requests().len()), (20, 1));
    }
}

#[test]
fn nobody_at_the_default_endpoint_does_not_delay_exit() {
    let nobody = Port::reserve();
    let (exporter, counter) = start(&settings_with(&nobody.url(), Protocol::Grpc, |to| to.is_default = true));
    (0..10).for_each(|_| exporter.send_spans(batch(1)));
    promptly(|deadline| exporter.close_spans(deadline));
    exporter.send_metrics(metrics(1));
    promptly(|deadline| exporter.shutdown(deadline));
    assert_counts(&counter, 0, &[(DropReason::NoCollector, 10)]);
}

#[test]
fn an_endpoint_that_was_set_is_tried_until_the_deadline() {
    let mut receiver = Receiver::start();
    receiver.stop();
    let (exporter, counter) = start(&settings(&receiver.url(), Protocol::Grpc));
    exporter.send_spans(batch(3));
    exporter.send_metrics(metrics(1));
    std::thread::scope(|scope| {
        scope.spawn(|| promptly(|deadline| exporter.shutdown(deadline)));
        wait_until("it has been refused", || exporter.status().last_error.is_some());
        std::thread::sleep(Duration::from_millis(500));
        receiver.restart();
    });
    assert_counts(&counter, 3, &[]);
    assert_eq!(receiver.metric_requests().len(), 1);
}

#[test]
fn a_stalled_collector_gets_until_the_deadline() {
    let receiver = Receiver::start();
    receiver.always(Signal::Traces, Reply::Stall);
    receiver.always(Signal::Metrics, Reply::Stall);
    let (exporter, counter) = start(&settings(&receiver.url(), Protocol::Grpc));
    (0..6).for_each(|_| exporter.send_spans(batch(1)));
    exporter.send_metrics(metrics(1));
    promptly(|_| {
        assert!(!exporter.flush(soon()));
        assert_counts(&counter, 0, &[]);
        exporter.close_spans(soon());
        assert_counts(&counter, 0, &[(DropReason::Shutdown, 6)]);
        exporter.shutdown(soon());
    });
    assert_error_has(&exporter, "6 spans were still undelivered");

    exporter.send_spans(batch(1));
    assert_eq!(exporter.queued_span_bytes(), 0);
    drop(exporter);
    assert_counts(&counter, 0, &[(DropReason::Shutdown, 7)]);
}

#[test]
fn an_exporter_that_is_dropped_gives_up_and_counts_what_it_held() {
    let nobody = Port::reserve();
    let (exporter, counter) = start(&settings(&nobody.url(), Protocol::Grpc));
    exporter.send_spans(batch(3));
    wait_until("it has been refused", || exporter.status().last_error.is_some());
    drop(exporter);
    assert_counts(&counter, 0, &[(DropReason::Shutdown, 3)]);
}

#[test]
fn flushing_neither_cuts_a_requested_pause_short_nor_waits_for_one_that_outlasts_it() {
    for protocol in [Protocol::Grpc, Protocol::HttpProtobuf] {
        let receiver = Receiver::start();
        receiver.script(Signal::Traces, [come_back_in_an_hour()]);
        let (exporter, counter) = start(&settings(&receiver.url(), protocol));
        exporter.send_spans(batch(1));
        // The reply to this first request comes during some later flush.
        wait_until("it has failed", || !exporter.flush(Instant::now()) && exporter.status().last_error.is_some());
        let deadline = Instant::now() + HANG / 2;
        assert!((0..100).all(|_| !exporter.flush(deadline)));
        exporter.shutdown(deadline);
        assert!(Instant::now() < deadline);
        assert_eq!(receiver.attempts(Signal::Traces).len(), 1);
        assert_counts(&counter, 0, &[(DropReason::Shutdown, 1)]);
    }
}

#[test]
fn it_starts_and_ends_inside_the_hosts_own_runtime() {
    let receiver = Receiver::start();
    let counter = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let (exporter, counter) = start(&settings(&receiver.url(), Protocol::Grpc));
        exporter.send_spans(batch(1));
        flush(&exporter);
        promptly(|deadline| exporter.shutdown(deadline));
        counter
    });
    assert_counts(&counter, 1, &[]);
}
