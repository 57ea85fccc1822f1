//! Whether this process may read the GPU's performance counters. Tracing does not need them.

use std::fs;

use super::finding::Finding;

const DRIVER_PARAMETERS: &str = "/proc/driver/nvidia/params";
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
/// The kernel gives the first user namespace this number. The driver ignores capabilities in any other.
const FIRST_USER_NAMESPACE: &str = "user:[4026531837]";

pub fn check() -> Finding {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let is_nested = fs::read_link("/proc/self/ns/user").is_ok_and(|link| link.as_os_str() != FIRST_USER_NAMESPACE);
    judge(&read(DRIVER_PARAMETERS), &read("/proc/self/status"), is_nested)
}

fn judge(parameters: &str, status: &str, is_in_user_namespace: bool) -> Finding {
    let capabilities = field(status, "CapEff").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let has = |capability: u32| !is_in_user_namespace && capabilities >> capability & 1 == 1;
    match field(parameters, "RmProfilingAdminOnly") {
        None => {
            Finding::skipped(format_args!("{DRIVER_PARAMETERS} does not say who may read them; tracing needs none"))
        }
        Some("0") => Finding::ok("open to all users"),
        Some(_) if has(CAP_SYS_ADMIN) => Finding::ok("for administrators only, and this process has CAP_SYS_ADMIN"),
        Some(_) if has(CAP_PERFMON) => {
            Finding::ok("for administrators only, and this process has CAP_PERFMON, which recent drivers accept")
        }
        Some(_) => Finding::warning(
            "for administrators only. Tracing does not need them; PC sampling does",
            "Run with CAP_SYS_ADMIN, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0",
        ),
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status;
    use super::*;

    #[test]
    fn restricted_counters_need_a_capability_outside_any_user_namespace() {
        let (open, restricted) = ("RmProfilingAdminOnly: 0\n", "ModifyDeviceFiles: 1\nRmProfilingAdminOnly: 1\n");
        let (root, root_in_docker) = ("CapEff:\t000001ffffffffff\n", "CapEff:\t00000000a80425fb\n");
        assert_eq!(judge(open, root_in_docker, false).status, Status::Ok);
        assert_eq!(judge(restricted, root, false).status, Status::Ok);
        assert_eq!(judge(restricted, "CapEff:\t0000004000000000\n", false).status, Status::Ok);
        assert_eq!(judge(restricted, root, true).status, Status::Warning);
        assert_eq!(judge(restricted, root_in_docker, false).status, Status::Warning);
        assert_eq!(judge("", root, false).status, Status::Skipped);
    }
}
