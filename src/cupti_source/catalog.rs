//! Says, for each of CUPTI's API callbacks, whether we enable it and what we do with it.
//!
//! It is built from CUPTI's own names for the callbacks, so no callback id is compiled in.

use super::ffi::abi::{CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API};
use super::ffi::error::SourceError;
use super::ffi::library::Cupti;
use super::quirks::Quirk;
use crate::capture::arguments::ArgumentReader;
use crate::capture::functions::{self, Awaited, Role};
use crate::capture::gate::{Reason, Reasons};
use crate::capture::launch_layout::LaunchLayout;
use crate::capture::memory::MemoryCall;
use crate::capture::names::Names;
use crate::cuda::{Handle, PER_THREAD_STREAM};
use crate::driver_source::hooks::Hooks;
use crate::model::event::{CallKind, NameId};
use crate::settings::{ApiCalls, PcSampling, SourceSettings};

/// CUPTI 13.5 has 877 callbacks in the larger domain.
pub const MAX_IDS: u32 = 2048;

/// Which of a function's calls become events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traced {
    Always,
    /// Only a call that reports a device fault, or code that the GPU cannot run, becomes one.
    OnFault,
    /// We follow the function only for its role, or for the gate.
    Never,
}

#[derive(Clone, Copy)]
pub struct Function {
    /// This is `NameId::UNKNOWN` unless the function is always traced.
    pub name: NameId,
    pub kind: CallKind,
    pub role: Role,
    pub traced: Traced,
    pub stops_for: Reasons,
    pub arguments: Option<ArgumentReader>,
    /// This means something only for a kernel launch.
    pub layout: LaunchLayout,
    /// All but a few functions return an error code.
    pub returns_status: bool,
    pub uses_per_thread_stream: bool,
    pub is_asynchronous: bool,
    pub awaited: Awaited,
}

impl Function {
    /// Gives the handle that means this function's stream argument in any other function.
    #[inline]
    pub fn resolve_stream(&self, stream: Handle) -> Handle {
        if stream == 0 && self.uses_per_thread_stream { PER_THREAD_STREAM } else { stream }
    }

    /// Whether a call of the function matters even if it succeeds.
    #[inline]
    pub fn is_followed(&self) -> bool {
        self.traced == Traced::Always || self.role != Role::None
    }

    /// Whether the function launches a kernel, and PC sampling does not need to know.
    pub fn is_plain_launch(&self) -> bool {
        self.kind == CallKind::Kernel && !self.stops_for.contains(Reason::PcSampling)
    }
}

pub struct Catalog {
    driver: Vec<Option<Function>>,
    runtime: Vec<Option<Function>>,
    /// CUPTI's names for the driver's callbacks and the runtime's, from id 1. They are needed while it is detached too.
    names: [Vec<&'static str>; 2],
    /// Only hooked functions are followed, since CUPTI may be detached.
    pub has_hooks: bool,
}

impl Catalog {
    /// `hooks` is set if CUPTI may be detached. Only hooked functions are then followed, because of
    /// `Quirk::FinalizeNeedsQuiet`: nothing could hold a thread that is about to enter the callback of another.
    pub fn new(
        cupti: &Cupti,
        names: &Names,
        settings: &SourceSettings,
        hooks: Option<Hooks>,
    ) -> Result<Self, SourceError> {
        // A failure is how each list ends, so the first name is asked for by itself.
        cupti.callback_name(CB_DOMAIN_DRIVER_API, 1)?;
        let [driver, runtime]: [Vec<&str>; 2] = [CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API]
            .map(|domain| (1..MAX_IDS).map_while(|id| cupti.callback_name(domain, id).ok()).collect());
        let list = |functions: &[&str], is_driver| {
            let described = functions.iter().map(|full| {
                let function = describe(full, is_driver, cupti, names, settings)?;
                hooks.is_none_or(|hooks| is_driver && hooks.cover(full)).then_some(function)
            });
            std::iter::once(None).chain(described).collect()
        };
        Ok(Self {
            driver: list(&driver, true),
            runtime: list(&runtime, false),
            names: [driver, runtime],
            has_hooks: hooks.is_some(),
        })
    }

    pub fn name(&self, domain: u32, id: u32) -> &'static str {
        let names = &self.names[usize::from(domain == CB_DOMAIN_RUNTIME_API)];
        names.get((id as usize).wrapping_sub(1)).copied().unwrap_or_default()
    }

    pub fn has_runtime(&self) -> bool {
        self.runtime.iter().any(Option::is_some)
    }

    /// Gives the id of the callback for the driver's function with this full name.
    pub fn driver_id(&self, function: &str) -> Option<u32> {
        self.names[0].iter().position(|name| *name == function).map(|index| index as u32 + 1)
    }

    #[inline]
    pub fn get(&self, domain: u32, id: u32) -> Option<&Function> {
        let functions = match domain {
            CB_DOMAIN_DRIVER_API => &self.driver,
            CB_DOMAIN_RUNTIME_API => &self.runtime,
            _ => return None,
        };
        functions.get(id as usize)?.as_ref()
    }

    /// Gives the domain and id of every function that we follow.
    pub fn callbacks(&self) -> impl Iterator<Item = (u32, u32)> {
        let ids = [CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API].map(|domain| (1..MAX_IDS).map(move |id| (domain, id)));
        ids.into_iter()
            .flatten()
            .filter(|&(domain, id)| self.get(domain, id).is_some_and(|it| !self.is_left_to_hook(it)))
    }

    /// Whether the function's callback stays off, since its hook can watch for faults as well.
    #[inline]
    pub fn is_left_to_hook(&self, function: &Function) -> bool {
        self.has_hooks && !function.is_followed() && function.stops_for == Reasons::NONE
    }
}

/// Gives `None` for a function whose callback stays off.
fn describe(full: &str, is_driver: bool, cupti: &Cupti, names: &Names, settings: &SourceSettings) -> Option<Function> {
    let name = functions::plain_name(full);
    let kind = functions::kind(name);
    let role = functions::role(full);
    if kind == Some(CallKind::Kernel) && !is_driver && !follows_runtime_launches(cupti, settings) {
        return None;
    }
    let traced = match role {
        Role::StartProfiler | Role::StopProfiler => Traced::Never,
        _ if kind.is_some() || settings.api_calls == ApiCalls::All => Traced::Always,
        _ if is_driver && functions::may_report_fault(name) => Traced::OnFault,
        _ => Traced::Never,
    };
    let stops_for = if is_driver { reasons_to_stop(name, kind, role, cupti, settings) } else { Reasons::NONE };
    (traced != Traced::Never || stops_for != Reasons::NONE || role != Role::None).then(|| Function {
        name: if traced == Traced::Always { names.intern(name.as_bytes()) } else { NameId::UNKNOWN },
        kind: kind.unwrap_or(CallKind::Other),
        role,
        traced,
        stops_for,
        arguments: ArgumentReader::of(full),
        layout: LaunchLayout::of(name),
        returns_status: !matches!(name, "cudaGetErrorString" | "cudaGetErrorName" | "cudaCreateChannelDesc"),
        uses_per_thread_stream: functions::uses_per_thread_stream(full),
        is_asynchronous: name.ends_with("Async"),
        awaited: functions::awaited(name),
    })
}

/// Says what a driver function must not overlap.
fn reasons_to_stop(
    name: &str,
    kind: Option<CallKind>,
    role: Role,
    cupti: &Cupti,
    settings: &SourceSettings,
) -> Reasons {
    let changes_state = functions::may_change_driver_state(name);
    // A call that waits for the GPU is left out, or every launch of a conditional graph would wait for it.
    let queues_work = kind == Some(CallKind::Kernel) || (kind.is_some() && name.contains("Async"));
    let changes_code =
        !matches!(role, Role::None | Role::StartProfiler | Role::StopProfiler | Role::DestroyStream | Role::Memory(_));
    let uses_graph = matches!(role, Role::Instantiate | Role::LaunchGraph | Role::ChangeGraph | Role::UploadGraph);
    let destroys = matches!(role, Role::DestroyContext | Role::DestroyStream | Role::Memory(MemoryCall::DestroyPool));
    Reasons::NONE
        .with(Reason::RecordSwitch, cupti.has(Quirk::SwitchNeedsQuiet) && changes_state)
        .with(Reason::PcSampling, settings.pc_sampling != PcSampling::Off && (changes_state || kind.is_some()))
        .with(Reason::ConditionalGraph, cupti.has(Quirk::ConditionalGraphDeadlocks) && (queues_work || changes_code))
        .with(Reason::Instantiation, cupti.has(Quirk::InstantiationRaces) && uses_graph)
        .with(Reason::Handles, destroys)
}

/// Each launch of the runtime's is also one of the driver's. Left empty, the runtime's callbacks cost 1.1% of eager decoding
/// on an H200, and the driver's 0.2%, so `auto` makes do with the driver's. But a module's load, or the wait for PC
/// sampling, may come before the driver's launch, and would then be left out of it.
///
/// This is settled at the start, because of `Quirk::DisablingCallbackBreaksCalls`.
fn follows_runtime_launches(cupti: &Cupti, settings: &SourceSettings) -> bool {
    settings.overhead_budget.is_none()
        || settings.api_calls == ApiCalls::All
        || settings.pc_sampling != PcSampling::Off
        || cupti.has(Quirk::ModuleLoadsBeforeLaunch)
}
