//! Reads the profiles that `cupti-otel profile` writes.

use std::collections::BTreeMap;
use std::io::Read;

use cupti_otel::internal::profile::pprof::Profile;
use prost::Message;

/// Samples by stack, outermost first, as in `main;train:12;gemm:40 long_scoreboard`.
pub fn folded(file: &[u8]) -> BTreeMap<String, i64> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    let profile = Profile::decode(bytes.as_slice()).unwrap();
    let frame = |id: &u32| {
        let line = &profile.locations.iter().find(|location| location.id == *id).unwrap().lines[0];
        let function = profile.functions.iter().find(|function| function.id == line.function).unwrap();
        let name = &profile.strings[function.name as usize];
        if line.line == 0 { name.clone() } else { format!("{name}:{}", line.line) }
    };
    let frames: BTreeMap<u32, String> = profile.locations.iter().map(|one| (one.id, frame(&one.id))).collect();
    let mut stacks = BTreeMap::new();
    for sample in &profile.samples {
        let stack: Vec<&str> = sample.locations.iter().rev().map(|id| frames[id].as_str()).collect();
        let reason = &profile.strings[sample.labels[0].text as usize];
        *stacks.entry(format!("{} {reason}", stack.join(";"))).or_default() += sample.values[0];
    }
    stacks
}
