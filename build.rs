//! Compiles the GPU kernels, for builds with the `cuda` feature.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

const SOURCES: &str = "src/kernels/cuda/device";
/// Machine code for Ampere and Ada and for Hopper, and PTX that the driver compiles for later GPUs.
const TARGETS: [&str; 2] = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90a,code=sm_90a"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed={SOURCES}");
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let nvcc = env::var_os("CUDA_HOME").map_or("nvcc".into(), |home| Path::new(&home).join("bin/nvcc"));
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    thread::scope(|scope| {
        for products in ["FULL", "TF32", "HALF"] {
            let mut command = Command::new(&nvcc);
            command.args([
                "-std=c++17",
                "-fatbin",
                "-Xfatbin=-compress-all",
                "-Werror=all-warnings",
                &format!("-DPRODUCTS_{products}"),
            ]);
            command.args(TARGETS.map(|target| format!("-gencode={target}")));
            command.arg(Path::new(SOURCES).join("kernels.cu")).arg("-o").arg(folder.join(products));
            scope.spawn(move || {
                let status = command.status().expect("cannot run nvcc; set CUDA_HOME to the CUDA toolkit's folder");
                assert!(status.success(), "nvcc could not compile the kernels");
            });
        }
    });
}
