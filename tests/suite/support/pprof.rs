//! Reads the profiles that `cupti-otel profile` writes.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::process::Command;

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

/// Whether the real `pprof` shows a stack in which this function stands above a frame that starts with `kernel`.
pub fn shows_above(file: &Path, function: &str, kernel: &str) -> bool {
    let output = Command::new("pprof").arg("-traces").arg(file).output().expect("pprof must be on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // It prints each stack innermost first, between rules, with the count in front of its first frame.
    String::from_utf8(output.stdout).unwrap().split("-----------+").any(|stack| {
        let mut words = stack.split_whitespace();
        words.any(|word| word.starts_with(kernel)) && words.any(|word| word == function)
    })
}
