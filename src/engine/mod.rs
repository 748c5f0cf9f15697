//! The operators that the networks are written in, on a chosen device and at a chosen precision.
//!
//! ```
//! use candle_core::{DType, Tensor};
//! use detfill::engine::{Activation, Conv, DeviceChoice, Engine, Filter, Precision};
//!
//! let engine = Engine::open(DeviceChoice::Cpu, Precision::Exact)?;
//! let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, engine.device());
//! let filter = engine.pack(Filter::new(ones(&[8, 3, 3, 3])?, ones(&[8])?)?)?;
//! let picture = engine.import(&[&ones(&[1, 3, 20, 30])?])?;
//! let result = engine.conv(&Conv::new(&filter, &[&picture]).then(Activation::Relu))?;
//! assert_eq!(result.dims(), [1, 20, 30, 8]);
//! # anyhow::Ok(())
//! ```

mod device;
mod pass;

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

pub use self::device::DeviceChoice;
pub use self::pass::Pass;
pub use crate::kernels::cpu::confine_candle_threads;
pub use crate::kernels::twins::{Agreement, Scope, relative_error};
pub use crate::kernels::{
    Activation, AdamStep, Batch, Conv, Features, Filter, GROUPS, HEAD_WIDTH, Norm, Parameter, Precision, Resample,
};
use crate::kernels::{Attended, Backend, Products, plain::Plain, twins};
pub(crate) use crate::kernels::{Walk, WalkStep, cpu::vectorised};
use crate::random::Key;

/// A back end behind checked arguments. Cloning is cheap.
#[derive(Clone)]
pub struct Engine(Arc<dyn Backend>);

impl Engine {
    /// The tuned engine for a device. A GPU is first checked against the plain operators.
    pub fn open(device: DeviceChoice, precision: Precision) -> Result<Self> {
        let products = match precision {
            Precision::Exact => Products::Tf32,
            Precision::Fast => Products::Half,
        };
        device.open(products).map(Self)
    }

    /// The tuned engine in full f32 on a GPU too, where `exact` has TF32 products. Metrics need it.
    pub fn open_full_precision(device: DeviceChoice) -> Result<Self> {
        device.open(Products::Full).map(Self)
    }

    /// The slow, obvious engine that the tuned ones are tested against.
    pub fn plain(device: Device) -> Self {
        Self(Arc::new(Plain(device)))
    }

    /// Where its tensors live.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// A description for people, such as `CPU (AVX-512)`.
    pub fn name(&self) -> String {
        self.0.name()
    }

    /// How many pictures to process at once when one keeps `floats` activations alive.
    pub fn batch(&self, floats: usize) -> Result<Batch> {
        self.0.batch(floats)
    }

    /// The relative error that each of [`Self::compare_with_twins`] may have.
    pub fn error_bound(&self) -> f64 {
        self.0.products().error_bound()
    }

    /// The error of each operator against its plain twin, on small and awkward cases.
    pub fn compare_with_twins(&self, scope: Scope) -> Result<Vec<Agreement>> {
        twins::compare(&*self.0, scope)
    }

    /// `tensor` as contiguous f32 values on this engine's device.
    pub fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.to_dtype(DType::F32)?.contiguous()?.to_device(self.device())?)
    }

    /// Tensors of N x C x H x W, stacked along their channels, as features.
    pub fn import(&self, planes: &[&Tensor]) -> Result<Features> {
        let sizes = planes.iter().map(|x| x.dims4().map(|(n, _, h, w)| [n, h, w])).collect::<Result<Vec<_>, _>>()?;
        ensure!(!sizes.is_empty() && sizes.iter().all(|size| *size == sizes[0]), "cannot stack pictures of {sizes:?}");
        let planes = planes.iter().map(|tensor| self.upload(tensor)).collect::<Result<Vec<_>>>()?;
        self.0.import(&planes.iter().collect::<Vec<_>>())
    }

    /// Features as an f32 tensor of N x C x H x W.
    pub fn export(&self, features: &Features) -> Result<Tensor> {
        self.0.export(features)
    }

    /// A tensor of N x H x W x C as features. [`Features::tensor`] is the way back.
    pub fn adopt(&self, tensor: &Tensor) -> Result<Features> {
        self.0.adopt(&self.upload(tensor)?)
    }

    /// Moves a filter whose weights will not change to the device, and rearranges it once for every later use.
    pub fn pack(&self, mut filter: Filter) -> Result<Filter> {
        for parameter in [&mut filter.weight, &mut filter.bias] {
            parameter.value = self.upload(&parameter.value)?;
        }
        filter.packed = self.0.pack(&filter)?;
        Ok(filter)
    }

    /// See [`Conv`].
    pub fn conv(&self, op: &Conv) -> Result<Features> {
        op.check()?;
        self.0.conv(op)
    }

    /// `softmax(Q K^T / 8) V` among the pixels of each picture. The channels of `qkv` are grouped by head, then query,
    /// key and value, [`HEAD_WIDTH`] each; the result's are grouped by head.
    pub fn attention(&self, qkv: &Features) -> Result<Features> {
        Ok(self.attend(qkv)?.output)
    }

    fn attend(&self, qkv: &Features) -> Result<Attended> {
        let dims = qkv.dims();
        ensure!(
            !dims.contains(&0) && dims[3].is_multiple_of(3 * HEAD_WIDTH),
            "attention: {dims:?} holds no whole heads"
        );
        self.0.attention(qkv)
    }

    /// Standard normal values of N x `shape`, made on the device, with one key a picture.
    pub fn noise(&self, keys: &[Key], shape: (usize, usize, usize)) -> Result<Tensor> {
        self.0.noise(keys, shape)
    }

    pub(crate) fn walk(&self, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
        self.0.walk(walk, on_step)
    }

    /// See [`AdamStep`]. No two of its tensors may share memory.
    pub fn adam(&self, step: &AdamStep) -> Result<()> {
        let average = step.average.map(|(average, _)| average);
        for tensor in [step.weights, step.gradients, step.mean, step.mean_square].into_iter().chain(average) {
            self.check_flat(tensor, step.weights.elem_count())?;
        }
        self.0.adam(step)
    }

    /// The sum of the squares of a flat f32 tensor, added in a fixed order.
    pub fn sum_of_squares(&self, values: &Tensor) -> Result<f64> {
        self.check_flat(values, values.elem_count())?;
        self.0.sum_of_squares(values)
    }

    pub(crate) fn check_flat(&self, tensor: &Tensor, length: usize) -> Result<()> {
        ensure!(
            tensor.dims() == [length]
                && tensor.dtype() == DType::F32
                && tensor.is_contiguous()
                && tensor.device().same_device(self.device()),
            "expected {length} contiguous f32 values on {}, found {tensor:?}",
            self.name()
        );
        Ok(())
    }
}
