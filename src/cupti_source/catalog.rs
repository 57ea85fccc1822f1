//! Which API functions we trace, and what each is. Built from CUPTI's own names, so no callback id is compiled in.

use super::abi::{CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API};
use super::arguments::Arguments;
use super::error::SourceError;
use super::library::Cupti;
use super::names::Names;
use crate::event::{CallKind, NameId};
use crate::settings::ApiCalls;

/// CUPTI 13.5 has 877 in the larger domain.
pub const MOST_IDS: u32 = 2048;

pub struct Function {
    pub name: NameId,
    pub kind: CallKind,
    pub arguments: Option<&'static Arguments>,
    /// All but a few return an error code.
    pub returns_status: bool,
    /// Set for `cudaProfilerStart` and its like, which get no span.
    pub switches_profiler: Option<bool>,
}

pub struct Catalog {
    driver: Vec<Option<Function>>,
    runtime: Vec<Option<Function>>,
}

impl Catalog {
    pub fn new(cupti: &Cupti, names: &Names, wanted: ApiCalls) -> Result<Self, SourceError> {
        // A failure is how each list ends, so the first name is asked for by itself.
        cupti.callback_name(CB_DOMAIN_DRIVER_API, 1)?;
        let describe = |full: &str| {
            let name = plain_name(full);
            let switches_profiler = name.split_once("Profiler").and_then(|(_, verb)| match verb {
                "Start" => Some(true),
                "Stop" => Some(false),
                _ => None,
            });
            let is_wanted = wanted == ApiCalls::All || switches_profiler.is_some();
            let kind = classify(name).or(is_wanted.then_some(CallKind::Other))?;
            let returns_status = !matches!(name, "cudaGetErrorString" | "cudaGetErrorName" | "cudaCreateChannelDesc");
            let (name, arguments) = (names.intern(name.as_bytes()), Arguments::of(full));
            Some(Function { name, kind, arguments, returns_status, switches_profiler })
        };
        let domain = |domain| {
            let named = (1..MOST_IDS).map_while(|id| cupti.callback_name(domain, id).ok()).map(describe);
            std::iter::once(None).chain(named).collect()
        };
        Ok(Self { driver: domain(CB_DOMAIN_DRIVER_API), runtime: domain(CB_DOMAIN_RUNTIME_API) })
    }

    pub fn get(&self, domain: u32, id: u32) -> Option<&Function> {
        let functions = if domain == CB_DOMAIN_DRIVER_API { &self.driver } else { &self.runtime };
        functions.get(id as usize)?.as_ref()
    }

    /// The domain and id of every traced function.
    pub fn callbacks(&self) -> impl Iterator<Item = (u32, u32)> {
        let ids = [CB_DOMAIN_DRIVER_API, CB_DOMAIN_RUNTIME_API].map(|domain| (1..MOST_IDS).map(move |id| (domain, id)));
        ids.into_iter().flatten().filter(|&(domain, id)| self.get(domain, id).is_some())
    }
}

/// The name as it is written in a program: `cudaLaunchKernel` for `cudaLaunchKernel_ptsz_v7000`.
fn plain_name(full: &str) -> &str {
    full.find("_v").into_iter().chain(full.find("_pt")).min().map_or(full, |suffix| &full[..suffix])
}

/// `None` for getters, setters, queries and bookkeeping, of which PyTorch makes about 14 for each kernel.
fn classify(name: &str) -> Option<CallKind> {
    let verb = name.strip_prefix("cuda").or_else(|| name.strip_prefix("cu"))?;
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| verb.starts_with(prefix));
    Some(match verb {
        "GraphLaunch" => CallKind::Graph,
        "LaunchKernel" | "LaunchKernelEx" | "LaunchKernelExC" | "LaunchCooperativeKernel" => CallKind::Kernel,
        "MemCreate" | "HostAlloc" | "MemHostAlloc" | "HostRegister" | "MemHostRegister" => CallKind::Allocate,
        "MemRelease" | "HostUnregister" | "MemHostUnregister" => CallKind::Free,
        "DeviceReset" | "StreamEndCapture" | "GraphExecUpdate" | "GraphUpload" => CallKind::Other,
        _ if starts(&["Memcpy"]) => CallKind::Memcpy,
        _ if starts(&["Memset"]) => CallKind::Memset,
        _ if verb.ends_with("Synchronize") => CallKind::Synchronize,
        _ if starts(&["Malloc", "MemAlloc"]) => CallKind::Allocate,
        _ if starts(&["Free", "MemFree"]) => CallKind::Free,
        _ if starts(&["ModuleLoad", "LibraryLoad"]) => CallKind::LoadModule,
        _ if starts(&["GraphInstantiate", "StreamBeginCapture", "MemPrefetch", "Launch"]) => CallKind::Other,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_known_by_name_in_every_spelling() {
        for (full, name, kind) in [
            ("cudaLaunchKernel_ptsz_v7000", "cudaLaunchKernel", Some(CallKind::Kernel)),
            ("cuMemcpyHtoDAsync_v2_ptsz", "cuMemcpyHtoDAsync", Some(CallKind::Memcpy)),
            ("cuMemsetD2D8_v2", "cuMemsetD2D8", Some(CallKind::Memset)),
            ("cuCtxSynchronize_v2", "cuCtxSynchronize", Some(CallKind::Synchronize)),
            ("cuLibraryLoadData", "cuLibraryLoadData", Some(CallKind::LoadModule)),
            ("cudaMallocAsync_v11020", "cudaMallocAsync", Some(CallKind::Allocate)),
            ("cudaLaunchHostFunc_v10000", "cudaLaunchHostFunc", Some(CallKind::Other)),
            ("cuMemSetAccess", "cuMemSetAccess", None),
            ("cudaGetDevice_v3020", "cudaGetDevice", None),
            ("cudaStreamIsCapturing_v10000", "cudaStreamIsCapturing", None),
        ] {
            assert_eq!((plain_name(full), classify(plain_name(full))), (name, kind));
        }
    }
}
