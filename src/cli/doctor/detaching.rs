//! Whether CUPTI could be detached between bursts, as far as that can be known without running the program.

use super::finding::Finding;
use crate::cli::hooks;
use crate::cupti_source::{PROCESSOR_CAN_DETACH, obstacle_in_settings};
use crate::settings::{Detach, Settings};

pub fn check(settings: &Settings) -> Finding {
    if settings.source.detach == Detach::Off {
        return Finding::ok("CUPTI stays attached, as detach is off");
    }
    if let Err(error) = hooks::provide() {
        return without_hooks(settings, &format!("the driver's hooks cannot be loaded: {error}"));
    }
    match obstacle_in_settings(&settings.source).and_then(|state| state.obstacle()) {
        Some(cause) if settings.source.detach == Detach::Always => Finding::failed(
            format_args!("nothing would be traced, since detach is always and {cause}"),
            "Change one of the two settings",
        ),
        None if settings.source.detach == Detach::Always => Finding::ok("under run, CUPTI is never attached"),
        Some(cause) => Finding::ok(format_args!("CUPTI stays attached: {cause}")),
        None if !PROCESSOR_CAN_DETACH => {
            Finding::ok("CUPTI stays attached: detaching has not been tried on this processor")
        }
        None => Finding::ok("under run, CUPTI is detached where it costs more than the budget")
            .with(["if a program keeps it attached, the summary and the metric cupti_otel.attachment say why"]),
    }
}

fn without_hooks(settings: &Settings, cause: &str) -> Finding {
    let fix = "Set TMPDIR to a folder from which libraries can be loaded";
    if settings.source.detach == Detach::Always {
        return Finding::failed(format_args!("nothing would be traced, since detach is always and {cause}"), fix);
    }
    Finding::warning(format_args!("CUPTI stays attached, as {cause}"), fix)
        .with(["CUPTI 13.0 to 13.3 then lose 32 bytes on each launch of a thread that has made a CUDA graph"])
}
