//! Shares CUPTI's one subscription between us and the profiler. CUPTI makes each callback that either of us has enabled.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::redirect::{Redirection, redirections};
use super::{Mediator, answer, call_later};
use crate::cupti_source::catalog::MAX_IDS;
use crate::cupti_source::ffi::abi::{self, Callback, Subscriber, SubscriberParams};
use crate::cupti_source::ffi::error::SourceError;
use crate::cupti_source::ffi::library::{Cupti, Functions, Subscription};
use crate::host::epoch;

const DOMAINS: u32 = 8;

/// The profiler's callback. It is never freed, since it may still be running when the profiler unsubscribes.
struct Client {
    callback: Callback,
    data: *mut c_void,
}

/// Who wants one callback.
#[derive(Default)]
struct Wanted {
    by_us: AtomicBool,
    by_client: AtomicBool,
}

pub struct Subscriptions {
    client: AtomicPtr<Client>,
    cupti: &'static Cupti,
    /// The profiler gets our real handle, so that it is valid in the functions that we do not answer.
    handle: AtomicUsize,
    /// There are `MAX_IDS` entries for each domain.
    wanted: Box<[Wanted]>,
}

impl Subscriptions {
    pub fn new(cupti: &'static Cupti) -> Self {
        let wanted = (0..DOMAINS * MAX_IDS).map(|_| Wanted::default()).collect();
        Self { client: AtomicPtr::default(), cupti, handle: AtomicUsize::new(0), wanted }
    }

    /// Becomes CUPTI's subscriber, with no callback enabled yet.
    pub fn subscribe<T>(&self, callback: Callback, data: &'static T) -> Result<(), SourceError> {
        self.handle.store(self.cupti.subscribe(callback, data)?.0, Release);
        for wanted in &self.wanted {
            wanted.by_us.store(false, Relaxed);
        }
        Ok(())
    }

    pub fn unsubscribe(&self) -> Result<(), SourceError> {
        self.cupti.unsubscribe(self.subscription())
    }

    /// Switches one of our callbacks, and leaves it on if the profiler wants it.
    pub fn set_ours(&self, domain: u32, id: u32, on: bool) -> Result<(), SourceError> {
        let Some(wanted) = self.wanted(domain, id) else { return Ok(()) };
        if wanted.by_us.swap(on, SeqCst) == on || wanted.by_client.load(SeqCst) {
            return Ok(());
        }
        self.cupti.set_callback(self.subscription(), domain, id, on)?;
        // The profiler may have asked for it just now.
        if !on && wanted.by_client.load(SeqCst) {
            self.cupti.set_callback(self.subscription(), domain, id, true)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn has_client(&self) -> bool {
        !self.client.load(Acquire).is_null()
    }

    /// Passes a callback on to the profiler, if it wants it.
    ///
    /// # Safety
    /// The arguments must be those of the running callback.
    #[inline]
    pub unsafe fn forward(&self, domain: u32, id: u32, data: *const c_void) {
        // SAFETY: a client is never freed, and its callback expects what CUPTI passed.
        unsafe {
            if let Some(client) = self.client.load(Acquire).as_ref()
                && self.is_wanted_by_client(domain, id)
            {
                (client.callback)(client.data, domain, id, data);
            }
        }
    }

    pub(super) fn remove_client(&self) -> u32 {
        self.client.store(ptr::null_mut(), Release);
        self.set_clients_domains(1..DOMAINS, false)
    }

    unsafe fn add_client(&self, handle: *mut Subscriber, callback: Option<Callback>, data: *mut c_void) -> u32 {
        unsafe extern "C" fn ignore(_: *mut c_void, _: u32, _: u32, _: *const c_void) {}
        // SAFETY: the profiler passes null or a place for its handle.
        let Some(handle) = (unsafe { handle.as_mut() }) else { return abi::ERROR_INVALID_PARAMETER };
        let client = Box::into_raw(Box::new(Client { callback: callback.unwrap_or(ignore), data }));
        if self.client.compare_exchange(ptr::null_mut(), client, AcqRel, Acquire).is_err() {
            return abi::ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
        }
        // The fast path forwards nothing.
        epoch::advance();
        *handle = self.subscription().0 as Subscriber;
        abi::SUCCESS
    }

    /// Notes what the profiler wants of one callback, and switches it in CUPTI unless we want it ourselves. Because of
    /// `Quirk::DisablingCallbackBreaksCalls`, only the callback for modules goes off again, since it costs memory.
    fn set_clients(&self, domain: u32, id: u32, on: bool) -> u32 {
        let Some(wanted) = self.wanted(domain, id) else { return abi::ERROR_INVALID_PARAMETER };
        let is_left_on = !on && (domain, id) != (abi::CB_DOMAIN_RESOURCE, abi::CBID_RESOURCE_MODULE_LOADED);
        if wanted.by_client.swap(on, SeqCst) == on || is_left_on || wanted.by_us.load(SeqCst) {
            return abi::SUCCESS;
        }
        // SAFETY: the handle is our own subscription's.
        unsafe {
            (self.cupti.functions.cuptiEnableCallback)(on.into(), self.subscription().0 as Subscriber, domain, id)
        }
    }

    /// CUPTI refuses the ids that it does not have, which is no failure here.
    fn set_clients_domains(&self, domains: impl Iterator<Item = u32>, on: bool) -> u32 {
        for (domain, id) in domains.flat_map(ids) {
            self.set_clients(domain, id, on);
        }
        self.cupti.clear_last_error();
        abi::SUCCESS
    }

    #[cold]
    fn is_wanted_by_client(&self, domain: u32, id: u32) -> bool {
        self.wanted(domain, id).is_some_and(|wanted| wanted.by_client.load(Relaxed))
    }

    fn wanted(&self, domain: u32, id: u32) -> Option<&Wanted> {
        (domain < DOMAINS && id < MAX_IDS).then(|| &self.wanted[(domain * MAX_IDS + id) as usize])
    }

    fn subscription(&self) -> Subscription {
        Subscription(self.handle.load(Acquire))
    }
}

fn ids(domain: u32) -> impl Iterator<Item = (u32, u32)> {
    (1..MAX_IDS).map(move |id| (domain, id))
}

pub fn redirections(functions: &Functions) -> Vec<Redirection> {
    redirections! { functions:
        cuptiSubscribe => subscribe,
        cuptiUnsubscribe => unsubscribe,
        cuptiEnableCallback => enable_callback,
        cuptiEnableDomain => enable_domain,
        cuptiEnableAllDomains => enable_all_domains,
        cuptiGetCallbackState => callback_state;
        cuptiSubscribe_v2 => subscribe_v2
    }
}

unsafe extern "C" fn subscribe(handle: *mut Subscriber, callback: Option<Callback>, data: *mut c_void) -> u32 {
    // SAFETY: the arguments are the profiler's own.
    unsafe {
        answer(
            |real| (real.cuptiSubscribe)(handle, callback, data),
            |mediator| mediator.subscriptions.add_client(handle, callback, data),
        )
    }
}

unsafe extern "C" fn subscribe_v2(
    handle: *mut Subscriber,
    callback: Option<Callback>,
    data: *mut c_void,
    parameters: *mut SubscriberParams,
) -> u32 {
    // SAFETY: the arguments are the profiler's own.
    unsafe {
        answer(
            |real| call_later!(real, cuptiSubscribe_v2(handle, callback, data, parameters)),
            |mediator| mediator.subscriptions.add_client(handle, callback, data),
        )
    }
}

unsafe extern "C" fn unsubscribe(handle: Subscriber) -> u32 {
    // SAFETY: the argument is the profiler's own.
    answer(|real| unsafe { (real.cuptiUnsubscribe)(handle) }, |mediator| mediator.subscriptions.remove_client())
}

unsafe extern "C" fn enable_callback(on: u32, handle: Subscriber, domain: u32, id: u32) -> u32 {
    // SAFETY: the arguments are the profiler's own.
    let real = |real: &Functions| unsafe { (real.cuptiEnableCallback)(on, handle, domain, id) };
    answer(real, |mediator| mediator.subscriptions.set_clients(domain, id, on != 0))
}

unsafe extern "C" fn enable_domain(on: u32, handle: Subscriber, domain: u32) -> u32 {
    // SAFETY: the arguments are the profiler's own.
    let real = |real: &Functions| unsafe { (real.cuptiEnableDomain)(on, handle, domain) };
    answer(real, |mediator| match domain {
        ..DOMAINS => mediator.subscriptions.set_clients_domains(domain..domain + 1, on != 0),
        _ => abi::ERROR_INVALID_PARAMETER,
    })
}

unsafe extern "C" fn enable_all_domains(on: u32, handle: Subscriber) -> u32 {
    // SAFETY: the arguments are the profiler's own.
    let real = |real: &Functions| unsafe { (real.cuptiEnableAllDomains)(on, handle) };
    answer(real, |mediator| mediator.subscriptions.set_clients_domains(1..DOMAINS, on != 0))
}

unsafe extern "C" fn callback_state(state: *mut u32, handle: Subscriber, domain: u32, id: u32) -> u32 {
    let ours = |mediator: &Mediator| {
        // SAFETY: the profiler passes null or a place for the answer.
        let Some(state) = (unsafe { state.as_mut() }) else { return abi::ERROR_INVALID_PARAMETER };
        *state = mediator.subscriptions.is_wanted_by_client(domain, id).into();
        abi::SUCCESS
    };
    // SAFETY: the arguments are the profiler's own.
    answer(|real| unsafe { (real.cuptiGetCallbackState)(state, handle, domain, id) }, ours)
}
