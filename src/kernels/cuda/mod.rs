//! The operators on NVIDIA GPUs, from Ampere on.
//!
//! The kernels, in device/, are this crate's own rather than cuDNN's, for two reasons. A library picks its algorithm
//! by the batch size, which changes a picture's bits; here the order of every sum is fixed by one picture's size. And
//! on Hopper a norm, its activation, the convolution, the residual and the next norm's moments are one kernel.

mod conv;
mod driver;
mod norm;
mod ring;
mod walk;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::{DType, Device, Tensor};

use self::driver::{Gpu, address, launch, optional_address};
use self::norm::Source;
pub use self::ring::Ring;
use self::window::Window;
use super::twins::{self, Scope};
use super::*;

/// The most pictures of a batch: the limit of a grid's second and third sides.
const MOST_PICTURES: usize = 65_535;
/// The activations of a batch that keeps a large GPU busy: about sixteen of the paper's pictures.
const BUSY_FLOATS: usize = 2 << 30;

/// One GPU at one precision.
pub struct Cuda {
    gpu: Gpu,
    products: Products,
    /// The type of features.
    dtype: DType,
    /// Whether Hopper's convolution is there.
    tiled: bool,
    gradients_checked: AtomicBool,
}

impl Cuda {
    /// Whether the machine has a GPU.
    pub fn is_present() -> bool {
        CudaContext::device_count().is_ok_and(|count| count > 0)
    }

    /// Opens a GPU and checks its forward operators. The others are checked before the first gradient is taken.
    pub fn open(index: usize, products: Products) -> Result<Self> {
        let (kernels, dtype): (&[u8], _) = match products {
            Products::Full => (include_bytes!(concat!(env!("OUT_DIR"), "/FULL")), DType::F32),
            Products::Tf32 => (include_bytes!(concat!(env!("OUT_DIR"), "/TF32")), DType::F32),
            Products::Half => (include_bytes!(concat!(env!("OUT_DIR"), "/HALF")), DType::BF16),
        };
        let gpu = Gpu::open(index, kernels)?;
        let tiled = gpu.has_kernel("tiled_conv_32");
        let cuda = Self { gpu, products, dtype, tiled, gradients_checked: AtomicBool::new(false) };
        cuda.check(Scope::Forward)?;
        Ok(cuda)
    }

    fn check(&self, scope: Scope) -> Result<()> {
        let bound = self.products.error_bound();
        let agreements = twins::compare(self, scope).with_context(|| format!("cannot check the {}", self.name()))?;
        if let Some(twins::Agreement { what, error }) = agreements.iter().find(|agreement| agreement.error > bound) {
            bail!(
                "the {} computes wrongly: `{what}` is off by {error:.1e} where {bound:.0e} is allowed; use \
                 `--device cpu`, and please report this",
                self.name()
            );
        }
        Ok(())
    }

    /// Features for a kernel to fill.
    fn features(&self, dims: [usize; 4]) -> Result<Features> {
        // The kernels count pixels in 32 bits.
        let fits = dims[0] <= MOST_PICTURES && dims[0] * dims[1] * dims[2] <= 1 << 30;
        ensure!(fits, "a batch of {dims:?} is too large for the GPU kernels; use a smaller one");
        Features::new(&self.gpu.empty(self.dtype, &dims)?)
    }

    /// The address of features, which must be this engine's.
    fn values(&self, features: &Features) -> Result<u64> {
        let tensor = features.view();
        ensure!(tensor.dtype() == self.dtype, "{tensor:?} comes from an engine of another precision");
        address(tensor)
    }
}

/// The tokens and the grid of attention.
fn attention_grid(qkv: &Features) -> (u32, [usize; 3]) {
    let [pictures, height, width, channels] = qkv.dims();
    ((height * width) as u32, [(height * width).div_ceil(128), channels / (3 * HEAD_WIDTH), pictures])
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.gpu.device
    }

    fn name(&self) -> String {
        self.gpu.name()
    }

    fn products(&self) -> Products {
        self.products
    }

    fn batch(&self, floats: usize) -> Result<Batch> {
        // Twice the activations leave room for prepared inputs and for gaps in the pool.
        let room = self.gpu.free_memory()? / (2 * floats.max(1) * self.dtype.size_in_bytes());
        let most = room.clamp(1, MOST_PICTURES);
        let preferred = (BUSY_FLOATS / floats.max(1)).clamp(1, 64).min(most);
        Ok(Batch { preferred: 1 << preferred.ilog2(), most })
    }

    fn import(&self, planes: &[&Tensor]) -> Result<Features> {
        let (pictures, _, height, width) = planes[0].dims4()?;
        let (pitch, mut first) = (planes.iter().map(|x| x.dims()[1]).sum(), 0);
        let (result, pixels) = (self.features([pictures, height, width, pitch])?, height * width);
        for tensor in planes {
            let channels = tensor.dims()[1] as u32;
            launch!(self.gpu, "import_planes", [pixels.div_ceil(128), pictures, 1], [128, 1]; address(tensor)?, channels,
                pixels as u32, self.values(&result)?, pitch as u32, first)?;
            first += channels;
        }
        Ok(result)
    }

    fn export(&self, features: &Features) -> Result<Tensor> {
        let [pictures, height, width, channels] = features.dims();
        let result = self.gpu.empty(DType::F32, (pictures, channels, height, width))?;
        launch!(self.gpu, "export_planes", [(height * width).div_ceil(128), pictures, 1], [128, 1];
            self.values(features)?, channels as u32, (height * width) as u32, address(&result)?)?;
        Ok(result)
    }

    fn adopt(&self, tensor: &Tensor) -> Result<Features> {
        let (dims, start, count) = (tensor.dims4()?.into(), address(tensor)?, tensor.elem_count());
        if self.dtype == DType::F32 && start.is_multiple_of(16) {
            return Features::new(tensor);
        }
        let result = self.features(dims)?;
        launch!(self.gpu, "adopt", [count.div_ceil(256), 1, 1], [256, 1]; start, count, self.values(&result)?)?;
        Ok(result)
    }

    fn pack(&self, filter: &Filter) -> Result<Option<Packed>> {
        Ok(Some(Arc::new(self.packed(filter, Window::of(filter, self.piece()), false)?)))
    }

    fn conv(&self, op: &Conv) -> Result<Features> {
        self.convolve(op)
    }

    fn conv_backward(&self, op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
        if !self.gradients_checked.swap(true, Ordering::Relaxed) {
            self.check(Scope::Backward)?;
        }
        self.convolve_backward(op, d_output, want_inputs)
    }

    fn resample_backward(&self, resample: Resample, d_output: &Features) -> Result<Features> {
        let (inverse, factor) = resample.transposed();
        self.prepare(Source::bare(d_output), inverse, factor, d_output.dims()[3])
    }

    fn add(&self, a: &Features, b: &Features) -> Result<Features> {
        ensure!(a.dims() == b.dims(), "cannot add gradients of {:?} and {:?}", a.dims(), b.dims());
        let (sum, count) = (self.features(a.dims())?, a.view().elem_count());
        launch!(self.gpu, "add", [count.div_ceil(8 * 256), 1, 1], [256, 1]; self.values(a)?, self.values(b)?, count,
            self.values(&sum)?)?;
        Ok(sum)
    }

    fn attention(&self, qkv: &Features) -> Result<Attended> {
        let ([pictures, height, width, channels], (tokens, grid)) = (qkv.dims(), attention_grid(qkv));
        let output = self.features([pictures, height, width, channels / 3])?;
        let log_sums = self.gpu.empty(DType::F32, (pictures, grid[1], height * width))?;
        launch!(self.gpu, "attention", grid, [256, 1]; self.values(qkv)?, tokens, self.values(&output)?,
            address(&log_sums)?)?;
        Ok(Attended { output, log_sums: Some(log_sums) })
    }

    fn attention_backward(&self, qkv: &Features, attended: &Attended, d_output: &Features) -> Result<Features> {
        let log_sums = attended.log_sums.as_ref().context("this attention ran on another engine")?;
        let (result, overlaps) = (self.features(qkv.dims())?, self.gpu.empty(DType::F32, log_sums.shape())?);
        let ((tokens, grid), qkv, d_output) = (attention_grid(qkv), self.values(qkv)?, self.values(d_output)?);
        launch!(self.gpu, "query_gradient", grid, [256, 1]; qkv, tokens, self.values(&attended.output)?, d_output,
            address(log_sums)?, address(&overlaps)?, self.values(&result)?)?;
        launch!(self.gpu, "key_value_gradient", grid, [256, 1]; qkv, tokens, d_output, address(log_sums)?,
            address(&overlaps)?, self.values(&result)?)?;
        Ok(result)
    }

    fn noise(&self, keys: &[Key], shape: (usize, usize, usize)) -> Result<Tensor> {
        self.normals(keys, shape)
    }

    fn walk(&self, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
        self.take_steps(walk, on_step)
    }

    fn adam(&self, step: &AdamStep) -> Result<()> {
        let (count, (rate, unbias), (average, decay)) =
            (step.weights.elem_count(), step.corrections(), step.average.unzip());
        let blend = |decay: f64| [decay as f32, (1.0 - decay) as f32];
        launch!(self.gpu, "adam", [count.div_ceil(256), 1, 1], [256, 1]; count, address(step.weights)?,
            address(step.gradients)?, address(step.mean)?, address(step.mean_square)?, optional_address(average)?,
            step.gradient_scale as f32, blend(step.betas.0), blend(step.betas.1), blend(decay.unwrap_or(0.0)),
            rate as f32, unbias as f32, step.epsilon as f32)
    }

    fn sum_of_squares(&self, values: &Tensor) -> Result<f64> {
        const BLOCKS: usize = 1024;
        let sums = Tensor::zeros(BLOCKS, DType::F64, self.device())?;
        launch!(self.gpu, "sum_of_squares", [BLOCKS, 1, 1], [256, 1]; address(values)?, values.elem_count(),
            address(&sums)?)?;
        Ok(sums.to_vec1::<f64>()?.iter().sum())
    }
}
