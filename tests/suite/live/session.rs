//! A session with CUPTI can end and start again, in one process.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use cupti_otel::internal::capture::faults::FaultReporter;
use cupti_otel::internal::capture::queue::EventQueue;
use cupti_otel::internal::cuda;
use cupti_otel::internal::cupti_source::callbacks::ENTRY_POINTS;
use cupti_otel::internal::cupti_source::ffi::locate;
use cupti_otel::internal::cupti_source::session::CuptiSession;
use cupti_otel::internal::host::{Environment, loader};
use cupti_otel::internal::model::event::Event;
use cupti_otel::internal::settings::Settings;

use crate::support::stand_in::{Cuda, clean_command, succeed};

const IS_CHILD: &str = "IS_SESSION_TEST_CHILD";

#[test]
fn it_ends_and_starts_again() {
    if std::env::var_os(IS_CHILD).is_some() {
        return start_and_end_three_times();
    }
    // The session is the process's one, and the loader must find the stand-in, so the test runs in a process of its own.
    for cuda in Cuda::RELEASES {
        let mut child = clean_command(std::env::current_exe().unwrap(), cuda);
        succeed(child.args(["--exact", "live::session::it_ends_and_starts_again", "--nocapture"]).env(IS_CHILD, "1"));
    }
}

fn start_and_end_three_times() {
    let library = loader::open("libcuda.so.1".as_ref()).unwrap();
    // SAFETY: these are the types that `stand_in.h` declares.
    let (new_kernel, launch, has_subscriber, records_kernels) = unsafe {
        (
            loader::symbol::<extern "C" fn(*const c_char, u64) -> *mut c_void>(&library, "stand_in_kernel").unwrap(),
            loader::symbol::<extern "C" fn(*mut c_void) -> c_int>(&library, "stand_in_launch").unwrap(),
            loader::symbol::<extern "C" fn() -> c_int>(&library, "stand_in_has_subscriber").unwrap(),
            loader::symbol::<extern "C" fn() -> c_int>(&library, "stand_in_records_kernels").unwrap(),
        )
    };
    let launch = |name: &CStr, times| (0..times).for_each(|_| assert_eq!(launch(new_kernel(name.as_ptr(), 1000)), 0));
    let (settings, environment) = (Settings::default().source, Environment::capture());
    let major = if std::env::var("LD_LIBRARY_PATH").unwrap().ends_with("V12_8") { 12 } else { 13 };
    let cupti = locate::load(&settings, major, &environment).unwrap();
    let session =
        CuptiSession::create(cupti, cuda::Cuda::load().ok(), &settings, &environment, FaultReporter::new(|_| ()), None)
            .unwrap();
    for round in 1..=3 {
        session.start(ENTRY_POINTS, true).unwrap();
        launch(c"traced", round);
        session.begin_ending();
        crate::support::wait_until("the session has ended", || session.try_finish_ending());
        assert_eq!((has_subscriber(), records_kernels()), (0, 0));
        launch(c"untraced", 5);

        let (mut events, mut records) = (Vec::new(), 0);
        EventQueue::get().collect(&mut events);
        while session.buffers.waiting() > 0 {
            session.buffers.read_next(|buffer| records += session.cupti.records(buffer).count());
        }
        let calls = events.iter().filter(|event| matches!(event, Event::Call(_))).count();
        assert_eq!((calls, records), (round, round));
    }
}
