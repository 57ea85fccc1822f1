//! Our view of CUPTI's structs and constants, checked by the C compiler against NVIDIA's own headers.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::abi;
use crate::capture::arguments;

/// The placeholders in `abi`, and the name that each record's struct has before its version number.
const RECORDS: [(&str, &str); 4] = [
    ("KERNEL_RECORD", "CUpti_ActivityKernel"),
    ("PEER_MEMCPY_RECORD", "CUpti_ActivityMemcpyPtoP"),
    ("MEMCPY_RECORD", "CUpti_ActivityMemcpy"),
    ("MEMSET_RECORD", "CUpti_ActivityMemset"),
];

#[test]
#[ignore = "needs NVIDIA's headers, which .ci/headers fetches"]
fn layouts_match_nvidias_headers_in_every_release() {
    let releases = env::var("CUPTI_OTEL_TEST_HEADERS").expect("set it to the folder that .ci/headers filled");
    let releases: Vec<_> = fs::read_dir(releases).unwrap().map(|release| release.unwrap().path()).collect();
    assert!(releases.len() >= 3, "too few releases: {releases:?}");
    for release in releases {
        let assumed = assumptions(&release);
        assert_eq!(compile(&release, &assumed), Ok(()), "{release:?}");
        let wrong = [("offsetof(CUpti_CallbackData, correlationId)".to_owned(), 4)];
        assert!(compile(&release, &wrong).unwrap_err().contains("static assertion failed"));
        println!("{}: {} assumptions hold", release.display(), assumed.len());
    }
}

fn assumptions(release: &Path) -> Vec<(String, usize)> {
    let read = |name| fs::read_to_string(release.join(name)).unwrap();
    let (activity, callbacks) = (read("cupti_activity.h"), read("cupti_callbacks.h"));
    let mut assumed = abi::layout();
    for (placeholder, name) in RECORDS {
        let newest = (1..40)
            .rev()
            .map(|version| format!("{name}{version}"))
            .find(|name| activity.contains(&format!("}} {name};")));
        let newest = newest.unwrap();
        assumed.iter_mut().for_each(|(expression, _)| *expression = expression.replace(placeholder, &newest));
    }
    let later = abi::LATER_CONSTANTS.iter().filter(|(name, _)| activity.contains(name) || callbacks.contains(name));
    assumed.extend(later.map(|&(name, value)| (name.to_owned(), value as usize)));
    if activity.contains("copyCount") {
        let kind = assumed.iter().find(|(expression, _)| expression.contains("copyKind)")).unwrap();
        assumed.push((kind.0.replace("copyKind", "copyCount"), abi::MEMCPY_COPY_COUNT_OFFSET));
    }
    if activity.contains("CUpti_BufferCallbackCompleteInfo") {
        assumed.push(("sizeof(CUpti_BufferCallbackCompleteInfo)".into(), size_of::<abi::BufferInfo>()));
    }
    // PC sampling's calls take a size, a reserved word, the context and then a word for each argument.
    let calls = [("Enable", 0), ("Disable", 0), ("GetData", 1), ("GetNumStallReasons", 1), ("ConfigurationInfo", 2)];
    for (call, words) in calls.into_iter().chain([("GetStallReasons", 3)]) {
        assumed.push((format!("CUpti_PCSampling{call}ParamsSize"), 24 + 8 * words));
        assumed.push((format!("offsetof(CUpti_PCSampling{call}Params, ctx)"), 16));
    }
    assumed.push(("CUpti_GetCubinCrcParamsSize".into(), 32));
    assumed.push(("sizeof(CUpti_PCSamplingData)".into(), size_of::<abi::PcSamplingData>()));
    assumed.push(("sizeof(CUpti_PCSamplingPCData) - 8 * (CUPTI_API_VERSION >= 22)".into(), size_of::<abi::PcRecord>()));
    assumed.extend(crate::cuda::graphs::layout().map(|(expression, value)| (expression.to_owned(), value)));
    // Batched copies and copies with attributes came after 12.0.
    let driver = read("generated_cuda_meta.h");
    let is_later = |name: &str| ["Batch", "BATCH", "WithAttributes"].iter().any(|word| name.contains(word));
    for (name, field, offset) in arguments::layout() {
        if !is_later(&name) || driver.contains(&name) {
            assumed.push((format!("offsetof({name}, {field})"), offset));
            let is_word = !["kind", "src", "dst", "srcMemoryType", "dstMemoryType", "srcAccessOrder"].contains(&field);
            assumed.extend(is_word.then(|| (format!("sizeof((({name} *)0)->{field})"), 8)));
        }
    }
    for (constant, value) in [
        ("CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT", 5),
        ("CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT", 2),
        ("CU_MEM_LOCATION_TYPE_DEVICE", 1),
        ("(CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)", 0xc0),
    ] {
        assumed.push((constant.into(), value));
    }
    for (name, field, offset) in [
        ("cuLaunchKernel_params", "gridDimX", 8),
        ("cuLaunchCooperativeKernel_params", "gridDimX", 8),
        ("cudaLaunchKernel_v7000_params", "gridDim", 8),
        ("cudaLaunchCooperativeKernel_v9000_params", "gridDim", 8),
        ("cuLaunchKernelEx_params", "config", 0),
        ("cudaLaunchKernelExC_v11060_params", "config", 0),
        ("CUlaunchConfig", "gridDimX", 0),
        ("cudaLaunchConfig_t", "gridDim", 0),
        ("cuLaunchKernel_params", "hStream", 40),
        ("cuLaunchCooperativeKernel_params", "hStream", 40),
        ("cudaLaunchKernel_v7000_params", "stream", 48),
        ("cudaLaunchCooperativeKernel_v9000_params", "stream", 48),
        ("CUlaunchConfig", "hStream", 32),
        ("cudaLaunchConfig_t", "stream", 32),
        ("cuMemAllocPitch_v2_params", "pPitch", 8),
        ("cuMemCreate_params", "prop", 16),
        ("cuMemMap_params", "handle", 24),
        ("cuMipmappedArrayCreate_params", "numMipmapLevels", 16),
        ("CUmemAllocationProp", "location.id", 12),
        ("CUmemPoolProps", "location.id", 12),
        ("CUDA_ARRAY_DESCRIPTOR", "NumChannels", 20),
        ("CUDA_ARRAY3D_DESCRIPTOR", "Flags", 32),
        ("cuGraphLaunch_params", "hStream", 8),
        ("cuGraphInstantiateWithFlags_params", "hGraph", 8),
        ("cuGraphInstantiateWithParams_params", "hGraph", 8),
        ("cuGraphNodeSetEnabled_params", "hGraphExec", 0),
    ] {
        assumed.push((format!("offsetof({name}, {field})"), offset));
    }
    assumed
}

fn compile(release: &Path, assumed: &[(String, usize)]) -> Result<(), String> {
    let checks = assumed
        .iter()
        .map(|(expression, value)| format!("_Static_assert({expression} == {value}, \"{expression}\");\n"));
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(
        &source,
        format!(
            "#include <stddef.h>\n#include <cupti.h>\n#include <cupti_pcsampling.h>\n{}",
            checks.collect::<String>()
        ),
    )
    .unwrap();
    let output =
        Command::new("cc").args(["-fsyntax-only", "-w", "-I"]).arg(release).arg(source.path()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}
