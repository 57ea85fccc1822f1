//! Attaches CUPTI only in bursts, for a program that cannot afford it all the time.
//!
//! While CUPTI is detached, `hooked` gives our callbacks the calls that `driver_source` sees. While it is attached,
//! `evidence` checks that every call which CUPTI reports came through a hook. Any thread may stake one of the `claims` on
//! whether CUPTI is attached, and the control thread follows them in `cycle`.

mod claims;
mod cycle;
mod evidence;
mod hooked;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use self::claims::Claims;
pub use self::cycle::Cycle;
use super::callbacks;
use super::ffi::error::SourceError;
use super::quirks::{Quirk, Release};
use super::session::{CuptiSession, EntryPoints};
use crate::cuda::{Cuda, CurrentContext};
use crate::driver_source::checkpoints;
use crate::driver_source::hooks::Hooks;
use crate::driver_source::turnstile::Turnstile;
use crate::host::Environment;
use crate::model::event::AttachmentState;
use crate::settings::{ApiCalls, Detach, PcSampling, SourceSettings};

/// A hook is passed nothing of ours, so it finds its state here.
static BURSTS: OnceLock<Bursts> = OnceLock::new();

/// Detaching can crash a program, so it is done only on a processor on which `tests/gpu/bursts.rs` has passed.
pub const PROCESSOR_CAN_DETACH: bool = cfg!(target_arch = "x86_64");
/// Tests of detaching set this variable, so that CUPTI is detached for them on aarch64 too.
const ANY_PROCESSOR_VARIABLE: &str = "CUPTI_OTEL_INTERNAL_ANY_PROCESSOR";

pub const ENTRY_POINTS: EntryPoints = EntryPoints { callback: evidence::on_callback, ..callbacks::ENTRY_POINTS };

/// The fields are in this order so that those which a counted launch uses lie together.
#[repr(C, align(64))]
pub struct Bursts {
    session: &'static CuptiSession,
    /// The count of calls for which a hook has made the callbacks.
    hooked_calls: AtomicU32,
    /// This and `current_context` are copies of the session's. A framework evicts the session's memory from the CPU's
    /// caches between two launches, so reading them there would cost each launch more cache misses.
    is_detached: AtomicBool,
    current_context: Option<CurrentContext>,
    turnstile: Turnstile,
    hooks: Hooks,
    /// The context of the latest launch.
    last_context: AtomicUsize,
    /// The id that we gave the latest call that CUPTI told of.
    last_correlation: AtomicU32,
    pub claims: Claims,
}

/// How CUPTI is to be used, as far as that is known before the program has done anything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CuptiUse {
    MayDetach,
    StaysAttached(AttachmentState),
    /// The process may be checkpointed, which `Quirk::AttachingBarsCheckpoints` would rule out.
    NeverAttached,
}

impl CuptiUse {
    pub fn of(
        settings: &SourceSettings,
        environment: &Environment,
        hooks: Option<Hooks>,
        cuda: Option<&Cuda>,
        release: Release,
    ) -> Result<Self, SourceError> {
        let avoids_cupti = match settings.detach {
            Detach::Off => return Ok(Self::StaysAttached(AttachmentState::Settings)),
            Detach::Auto => checkpoints::is_linked(),
            Detach::Always => true,
        };
        let suits_processor = PROCESSOR_CAN_DETACH || environment.get(ANY_PROCESSOR_VARIABLE).is_some();
        let can_detach = avoids_cupti || (suits_processor && !release.has(Quirk::CannotDetach));
        let obstacle = if hooks.is_none() {
            Some(AttachmentState::NoHooks)
        } else if !(can_detach && cuda.is_some_and(Cuda::can_replace_cupti)) {
            Some(AttachmentState::Unsupported)
        } else {
            obstacle_in_settings(settings)
        };
        match obstacle {
            Some(obstacle) if avoids_cupti => Err(SourceError::NeedsCupti(obstacle.obstacle().unwrap_or_default())),
            Some(obstacle) => Ok(Self::StaysAttached(obstacle)),
            None if avoids_cupti => Ok(Self::NeverAttached),
            None => Ok(Self::MayDetach),
        }
    }

    pub fn obstacle(self) -> Option<AttachmentState> {
        if let Self::StaysAttached(obstacle) = self { Some(obstacle) } else { None }
    }
}

pub fn obstacle_in_settings(settings: &SourceSettings) -> Option<AttachmentState> {
    if settings.pc_sampling != PcSampling::Off {
        Some(AttachmentState::PcSampling)
    } else {
        (settings.overhead_budget.is_none() || settings.api_calls == ApiCalls::All).then_some(AttachmentState::Settings)
    }
}

impl Bursts {
    /// Starts watching the hooks. This must come before the session subscribes.
    pub fn start(session: &'static CuptiSession, hooks: Hooks, cupti_use: CuptiUse) -> &'static Self {
        let bursts = BURSTS.get_or_init(|| Self {
            turnstile: Turnstile::default(),
            session,
            hooked_calls: AtomicU32::new(0),
            is_detached: AtomicBool::new(false),
            current_context: session.cuda.map(CurrentContext::new),
            hooks,
            last_context: AtomicUsize::new(0),
            last_correlation: AtomicU32::new(0),
            claims: Claims::new(cupti_use),
        });
        session.profiler.before_each_call(|| BURSTS.get().is_none_or(|bursts| bursts.claims.keep_for_profiler()));
        hooks.set_observer(Some(hooked::on_hook));
        bursts
    }

    /// Lets the program's calls go straight to the driver from now on.
    pub fn stop(&self) {
        self.hooks.set_observer(None);
        self.claims.close();
    }
}
