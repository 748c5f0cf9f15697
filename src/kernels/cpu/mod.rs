//! The operators on the CPU, channels last.
//!
//! The fastest frameworks convolve directly at nine tenths of the processor's peak, so only fewer multiplications
//! can beat them. A 3x3 convolution is therefore cut into Winograd [`tiles`]: the [`reader`] applies norm and SiLU on
//! the way in, [`spread`] transforms the pixels, one small [`product`] does all the multiplying, and the [`writer`]
//! adds bias and residual on the way out. Other convolutions take the same road with a tile of one pixel.

mod attention;
mod backward;
mod conv;
mod elementwise;
mod filter;
mod filter_gradient;
mod input;
mod isa;
mod memory;
mod norm;
mod product;
mod reader;
mod spread;
#[cfg(test)]
mod tests;
mod tiles;
mod vector;
mod writer;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use anyhow::Result;
use candle_core::{Device, Tensor};

use self::filter::{PackedFilter, Use};
pub use self::isa::vectorised;
use self::isa::{Isa, Level};
use self::memory::Pool;
use super::*;

/// The activations, in floats, below which more pictures at once keep the threads busier.
const SMALL: usize = 1 << 21;
/// The activations above which they only cost memory: 512 MiB.
const LARGE: usize = 1 << 27;

/// Keeps candle's element-wise operations on the calling thread. Call it first thing in `main`.
///
/// candle gives them a thread pool of their own that ignores rayon's size and waits by spinning, which takes the cores
/// from the operators. Only an environment variable turns it off, so this does nothing where that is set already, or
/// unless Linux confirms that the process has one thread.
pub fn confine_candle_threads() {
    const VARIABLE: &str = "CANDLE_NUM_THREADS";
    if std::env::var_os(VARIABLE).is_none() && std::fs::read_dir("/proc/self/task").is_ok_and(|all| all.count() == 1) {
        // SAFETY: there is no other thread to read the environment meanwhile.
        unsafe { std::env::set_var(VARIABLE, "1") };
    }
}

pub struct Cpu {
    isa: Isa,
    /// Whether convolutions multiply pairs of i16.
    pairs: bool,
    pool: Pool,
}

impl Cpu {
    pub fn open(products: Products) -> Result<Self> {
        Ok(Self::on(Isa::chosen()?, products))
    }

    fn on(isa: Isa, products: Products) -> Self {
        // Without an instruction for pairs, f32 is the faster as well as the better.
        Self { isa, pairs: products == Products::Half && isa.level() != Level::Portable, pool: Pool::default() }
    }
}

/// Runs `work` on one of rayon's threads. From there a parallel loop starts without a system call.
fn in_pool<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    rayon::scope(|_| work())
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn name(&self) -> String {
        format!("CPU ({})", self.isa)
    }

    fn products(&self) -> Products {
        if self.pairs { Products::Half } else { Products::Full }
    }

    fn batch(&self, floats: usize) -> Result<Batch> {
        let most = (LARGE / floats.max(1)).max(1);
        Ok(Batch { preferred: (rayon::current_num_threads() * SMALL / floats.max(1)).clamp(1, most.min(64)), most })
    }

    fn import(&self, planes: &[&Tensor]) -> Result<Features> {
        elementwise::import(self, planes)
    }

    fn pack(&self, filter: &Filter) -> Result<Option<Packed>> {
        Ok(Some(Arc::new(PackedFilter::new(self, filter, Use::Forward)?)))
    }

    fn conv(&self, op: &Conv) -> Result<Features> {
        in_pool(|| conv::forward(self, op))
    }

    fn conv_backward(&self, op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
        in_pool(|| backward::conv(self, op, d_output, want_inputs))
    }

    fn resample_backward(&self, resample: Resample, d_output: &Features) -> Result<Features> {
        elementwise::resample_backward(self, resample, d_output)
    }

    fn add(&self, a: &Features, b: &Features) -> Result<Features> {
        elementwise::add(self, a, b)
    }

    fn attention(&self, qkv: &Features) -> Result<Attended> {
        in_pool(|| attention::forward(self, qkv))
    }

    fn attention_backward(&self, qkv: &Features, attended: &Attended, d_output: &Features) -> Result<Features> {
        in_pool(|| attention::backward(self, qkv, attended, d_output))
    }

    fn walk(&self, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
        elementwise::walk(self, walk, on_step)
    }

    fn adam(&self, step: &AdamStep) -> Result<()> {
        elementwise::adam(self, step)
    }

    fn sum_of_squares(&self, values: &Tensor) -> Result<f64> {
        elementwise::sum_of_squares(values)
    }
}
