//! Says, from a hooked function's name, what must be done about its calls while CUPTI is detached.

use crate::capture::functions::{self, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Other = 1,
    /// The call matters only if it fails. That depends on the settings too, so `of` never gives this.
    WatchForFaults,
    /// Only CUPTI tells which contexts there are afterwards.
    ChangeContexts,
    Instantiate,
    /// The call launches a kernel, with the arguments of `cuLaunchKernel` or of `cuLaunchKernelEx`.
    Launch,
    ConfiguredLaunch,
}

impl Purpose {
    const ALL: [Self; 6] = [
        Self::Other,
        Self::WatchForFaults,
        Self::ChangeContexts,
        Self::Instantiate,
        Self::Launch,
        Self::ConfiguredLaunch,
    ];

    pub fn of(function: &str) -> Self {
        let name = functions::plain_name(function);
        let role = functions::role(function);
        match name {
            "cuLaunchKernel" => Self::Launch,
            "cuLaunchKernelEx" => Self::ConfiguredLaunch,
            "cuCtxCreate" | "cuGreenCtxCreate" | "cuDevicePrimaryCtxRetain" => Self::ChangeContexts,
            _ if role == Role::DestroyContext => Self::ChangeContexts,
            _ if role == Role::Instantiate => Self::Instantiate,
            _ => Self::Other,
        }
    }

    /// Undoes `self as u8`, and gives `None` for zero.
    #[inline(always)]
    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number).wrapping_sub(1)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_has_the_same_purpose_under_each_of_its_names() {
        for (names, purpose) in [
            (["cuEventRecord", "cuEventRecord_ptsz"], Purpose::Other),
            (["cuLaunchKernel", "cuLaunchKernel_ptsz"], Purpose::Launch),
            (["cuCtxCreate", "cuCtxCreate_v4"], Purpose::ChangeContexts),
            (["cuGraphInstantiate", "cuGraphInstantiateWithParams_ptsz"], Purpose::Instantiate),
        ] {
            assert_eq!(names.map(Purpose::of), [purpose; 2]);
        }
        assert!(Purpose::ALL.iter().all(|&purpose| Purpose::from_number(purpose as u8) == Some(purpose)));
    }
}
