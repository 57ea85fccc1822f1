//! A GPU's activity buffers with any bytes changed, through the decoder and the pipeline.

use std::rc::Rc;

use cupti_otel::internal::event::{Event, NameId, Process, Time};
use cupti_otel::internal::settings::Mode;

use super::{for_each_seed, mutate};
use crate::support::buffers::Capture;
use crate::support::collected::{Collecting, in_mode};

#[test]
fn any_record_is_decoded_with_possible_times_or_counted() {
    let captures = ["12.8", "13.0", "13.5"].map(|release| Capture::open(&format!("tour-{release}.buffers")));
    let buffers: Vec<_> = captures.iter().flat_map(|capture| &capture.buffers).collect();
    for_each_seed(200, |rng| {
        let buffer = *rng.choice(&buffers).unwrap();
        let first = rng.usize(..=buffer.offsets.len().saturating_sub(16));
        let damage = |&offset: &usize| {
            let mut record: Vec<u8> = buffer.bytes[offset..].iter().copied().take(rng.usize(..1000)).collect();
            mutate(&mut record, rng);
            record
        };
        let (records, mut events): (Vec<_>, _) =
            (buffer.offsets[first..].iter().take(16).map(damage).collect(), vec![]);
        Capture::decoder().decode(records.iter().map(Vec::as_slice), |address| NameId(address as u32), &mut events);

        let process = Process { start: Time::now(), seed: 1, resource: Vec::new(), parent: None };
        let counted = events.iter().filter(|event| !matches!(event, Event::Memory { .. })).count() as u64;
        let sink = Rc::<Collecting>::default();
        let mut pipeline = sink.pipeline(&process, &in_mode(Mode::Full));
        events.into_iter().for_each(|event| pipeline.process(event));
        // This also checks each span's times.
        assert_eq!(sink.finish(pipeline).summary.records.seen, counted);
    });
}
