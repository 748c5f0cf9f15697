//! The operators on the CPU.

mod isa;

pub use isa::vectorised;

use anyhow::Result;
use candle_core::Device;

use super::*;

pub struct Cpu;

impl Cpu {
    pub fn open(_: Products) -> Result<Self> {
        Ok(Self)
    }
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn name(&self) -> String {
        "CPU".into()
    }

    fn batch(&self, _floats: usize) -> Result<Batch> {
        Ok(Batch { preferred: 1, most: 1 })
    }
}
