//! A user's choice of device.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Error, Result, bail};

#[cfg(feature = "cuda")]
use crate::kernels::cuda::Cuda;
use crate::kernels::{Backend, Products, cpu::Cpu};

/// Where to compute: `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if this build has CUDA and the machine has a GPU, else the CPU.
    #[default]
    Auto,
    /// The CPU, on rayon's current thread pool.
    Cpu,
    /// The GPU of this index.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            _ => bail!("`{text}` is not a device; use auto, cpu, cuda or cuda:N"),
        }
    }
}

impl DeviceChoice {
    pub(super) fn open(self, products: Products) -> Result<Arc<dyn Backend>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Auto if Cuda::is_present() => Self::Cuda(0).open(products),
            Self::Auto | Self::Cpu => Ok(Arc::new(Cpu::open(products)?)),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => Ok(Arc::new(Cuda::open(index, products)?)),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => bail!(
                "this build of detfill has no CUDA support; use `--device cpu`, or install the CUDA toolkit and NCCL \
                 and build with `cargo install --path . --features cuda` (docs/gpu.md)"
            ),
        }
    }
}
