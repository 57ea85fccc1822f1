//! Starts each target's corpus with data from a GPU. Run it in the `fuzz` folder.

use std::fs;

use cupti_otel_fuzz::frames::payloads;
use cupti_otel_fuzz::support::buffers::Capture;

fn save(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    fs::create_dir_all(format!("corpus/{target}")).unwrap();
    for (number, input) in inputs.into_iter().enumerate() {
        fs::write(format!("corpus/{target}/seed-{number}"), input).unwrap();
    }
}

fn main() {
    let recording = fs::read("../tests/data/tour.v1.rec").unwrap();
    let events = payloads(&recording).concat();
    save("events", (0..4).map(|settings| [&[settings], &events[..]].concat()));
    save("file", [recording]);
    let capture =
        Capture::read(&zstd::decode_all(&fs::read("../tests/data/tour-13.0.buffers.zst").unwrap()[..]).unwrap());
    let inputs = capture.buffers.iter().flat_map(|buffer| {
        let record = |ends: &[usize]| [&[((ends[1] - ends[0]) / 8) as u8], &buffer.bytes[ends[0]..ends[1]]].concat();
        buffer.offsets.chunks(8).map(move |offsets| offsets.windows(2).flat_map(record).collect())
    });
    save("records", inputs.take(100));
}
