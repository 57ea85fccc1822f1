//! A GPU's activity buffers with any bytes changed, through the decoder and the pipeline.

use super::cases::check_records;
use super::{for_each_seed, mutate};
use crate::support::buffers::Capture;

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
        let records: Vec<_> = buffer.offsets[first..].iter().take(16).map(damage).collect();
        check_records(records.iter().map(Vec::as_slice));
    });
}
