//! Builds `tests/stand_in`: the stand-in for CUDA, CUPTI and NVML, and the programs that use it.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cuda {
    V12_8,
    /// Before Update 1.
    V13_0_0,
    V13_0,
    V13_5,
    WithoutCupti,
    WithoutDriver,
}

impl Cuda {
    pub const RELEASES: [Self; 4] = [Self::V12_8, Self::V13_0_0, Self::V13_0, Self::V13_5];

    pub fn deadlocks_at_a_switch(self) -> bool {
        matches!(self, Self::V12_8 | Self::V13_0_0)
    }

    /// For `LD_LIBRARY_PATH`.
    pub fn folder(self) -> PathBuf {
        built(&format!("{self:?}"))
    }
}

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file that `build` made.
pub fn built(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        let files = ["include", "tests/stand_in"].into_iter().flat_map(|folder| files_under(&source(folder)));
        files.for_each(|file| fs::read(file).unwrap().hash(&mut hasher));
        include_str!("stand_in.rs").hash(&mut hasher);
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{:016x}", hasher.finish()));
        if !folder.exists() {
            let draft = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            build(draft.path());
            // If another process was quicker, its copy is as good.
            _ = fs::rename(draft.path(), &folder);
        }
        folder
    });
    FOLDER.join(name)
}

/// Ours, as this build made it.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcupti_otel.so")
}

/// The driver's hooks, which `run` preloads.
pub fn hooks() -> &'static str {
    concat!(env!("OUT_DIR"), "/libcupti_otel_hooks.so")
}

/// A command that sees the stand-in, and nothing of this machine's CUDA or OpenTelemetry settings.
pub fn clean_command(program: impl AsRef<OsStr>, cuda: Cuda) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("LD_LIBRARY_PATH", cuda.folder());
    command
}

/// The C compiler, with warnings as errors and our header on its path. `CUPTI_OTEL_TEST_CC` names a cross compiler.
pub fn cc() -> Command {
    let mut command = Command::new(std::env::var_os("CUPTI_OTEL_TEST_CC").unwrap_or("cc".into()));
    command.args(["-Wall", "-Wextra", "-Werror", "-I"]).arg(source("include"));
    command
}

#[track_caller]
pub fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
}

pub fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.to_owned()] };
    let mut files: Vec<_> = entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect();
    files.sort();
    files
}

fn build(folder: &Path) {
    let compile = |output: &str, sources: &str, flags: &[&str]| {
        let files = files_under(&source("tests/stand_in").join(sources));
        let files = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "c"));
        succeed(cc().current_dir(folder).args(["-o", output]).args(files).args(flags).args(["-pthread", "-ldl"]));
    };
    compile("nvml.so", "nvml", &["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]);
    for (cuda, version, major) in
        [(Cuda::V12_8, 26, 12), (Cuda::V13_0_0, 130_000, 13), (Cuda::V13_0, 130_001, 13), (Cuda::V13_5, 130_501, 13)]
    {
        let release = folder.join(format!("{cuda:?}"));
        fs::create_dir(&release).unwrap();
        let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", &format!("-DCUPTI_VERSION={version}")];
        compile(&format!("{cuda:?}/libcuda.so.1"), "library", &flags);
        symlink("libcuda.so.1", release.join("libcuda.so")).unwrap();
        symlink("../nvml.so", release.join("libnvidia-ml.so.1")).unwrap();
        symlink("libcuda.so.1", release.join(format!("libcupti.so.{major}"))).unwrap();
    }
    let [without_cupti, without_driver] = [Cuda::WithoutCupti, Cuda::WithoutDriver].map(|cuda| {
        fs::create_dir(folder.join(format!("{cuda:?}"))).unwrap();
        fs::write(folder.join(format!("{cuda:?}/libnvidia-ml.so.1")), "").unwrap();
        folder.join(format!("{cuda:?}/libcuda.so.1"))
    });
    symlink("../V13_0/libcuda.so.1", without_cupti).unwrap();
    // The loader stops at a broken file, and so never reaches the machine's real driver.
    fs::write(without_driver, "").unwrap();
    compile("host", "host", &["-rdynamic", "V13_0/libcuda.so.1"]);
    compile("checkpointing", "checkpointing.c", &["V13_0/libcuda.so.1"]);
    compile("libcupti.so.12", "second_cupti", &["-shared", "-fPIC"]);
    compile("plugin.so", "plugin", &["-shared", "-fPIC"]);
    compile("interposer.so", "interposer.c", &["-shared", "-fPIC"]);
    compile("graph_at_load.so", "graph_at_load.c", &["-shared", "-fPIC"]);
    compile("thread_context.so", "thread_context", &["-shared", "-fPIC"]);
    compile("thread_context.o", "thread_context", &["-c"]);
    compile("host_with_thread_context", "host", &["-rdynamic", "thread_context.o", "V13_0/libcuda.so.1"]);
}
