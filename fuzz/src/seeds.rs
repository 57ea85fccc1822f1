//! Starts each target's corpus with data from a GPU.

use std::fs;
use std::path::Path;

use crate::frames::payloads;
use crate::support::buffers::Capture;

const RECORDING: &[u8] = include_bytes!("../../tests/data/tour.v1.rec");
const BUFFERS: &[u8] = include_bytes!("../../tests/data/tour-13.0.buffers.zst");

pub fn file() {
    save("file", [RECORDING.to_vec()]);
}

pub fn events() {
    let events = payloads(RECORDING).concat();
    let lengths = [200, 1000, events.len()];
    save("events", (0..4).flat_map(|settings| lengths.map(|length| [&[settings], &events[..length]].concat())));
}

pub fn records() {
    let capture = Capture::read(&zstd::decode_all(BUFFERS).unwrap());
    let inputs = capture.buffers.iter().flat_map(|buffer| {
        let record = |ends: &[usize]| [&[((ends[1] - ends[0]) / 8) as u8], &buffer.bytes[ends[0]..ends[1]]].concat();
        buffer.offsets.chunks(8).map(move |offsets| offsets.windows(2).flat_map(record).collect())
    });
    save("records", inputs.take(100));
}

fn save(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, input) in inputs.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), input).unwrap();
    }
}
