//! The operators, and their three implementations.
//!
//! [`Backend`] lists the operators. [`plain`] states each in stock candle operations, on any device; it is slow, and
//! is what the other two are tested against. [`cpu`] and `cuda` are the tuned ones. This is the only module of the
//! crate that may use `unsafe`.

#![allow(unsafe_code)]

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(all(test, not(feature = "cuda")))]
#[path = "cuda/layout_tests.rs"]
mod cuda_layout_tests;
mod features;
mod ops;
pub mod plain;
pub mod twins;

use anyhow::Result;
use candle_core::{Device, Tensor};

pub use features::Features;
pub use ops::*;

use crate::random::Key;

/// One implementation of the operators. Arguments have been checked by the engine, and tensors are contiguous.
///
/// Every result is a function of the arguments alone, to the bit, and in the forward operators one picture's result
/// does not depend on the other pictures of its batch. The provided methods are the plain twins.
pub trait Backend: Send + Sync {
    /// Where its tensors live.
    fn device(&self) -> &Device;

    /// A description for people, such as `CPU (AVX-512)`.
    fn name(&self) -> String;

    /// The number format that its products really have.
    fn products(&self) -> Products {
        Products::Full
    }

    /// How many pictures to process at once when one keeps `floats` activations alive.
    fn batch(&self, floats: usize) -> Result<Batch>;

    /// Stacks f32 tensors of N x C x H x W along their channels, and moves the channels last.
    fn import(&self, planes: &[&Tensor]) -> Result<Features> {
        Features::new(&Tensor::cat(planes, 1)?.permute((0, 2, 3, 1))?)
    }

    /// Features as an f32 tensor of N x C x H x W.
    fn export(&self, features: &Features) -> Result<Tensor> {
        Ok(features.view().permute((0, 3, 1, 2))?.force_contiguous()?)
    }

    /// An f32 tensor of N x H x W x C as features in this back end's number format.
    fn adopt(&self, tensor: &Tensor) -> Result<Features> {
        Features::new(tensor)
    }

    /// The form of a filter that [`Backend::conv`] reads fastest. `conv` makes it anew for a filter that has none.
    fn pack(&self, _filter: &Filter) -> Result<Option<Packed>> {
        Ok(None)
    }

    /// See [`Conv`].
    fn conv(&self, op: &Conv) -> Result<Features> {
        plain::conv(op)
    }

    /// Adds to the gradients of the filter and the norm, and returns those of the operands.
    ///
    /// `op` has stride 1, keeps the size, and has neither residual nor activation. Without `want_inputs` it has no
    /// norm either, and no operand's gradient is needed.
    fn conv_backward(&self, op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
        plain::conv_backward(op, d_output, want_inputs)
    }

    /// The gradient of the input of `resample`, which is not [`Resample::Same`].
    fn resample_backward(&self, resample: Resample, d_output: &Features) -> Result<Features> {
        plain::resample_backward(resample, d_output)
    }

    /// The sum of two gradients.
    fn add(&self, a: &Features, b: &Features) -> Result<Features> {
        Features::new(&(a.view() + b.view())?)
    }

    /// Softmax attention among the pixels of each picture. The channels of `qkv` are grouped by head, then query, key
    /// and value, [`HEAD_WIDTH`] each.
    fn attention(&self, qkv: &Features) -> Result<Attended> {
        plain::attention(qkv)
    }

    /// The gradient of `qkv`.
    fn attention_backward(&self, qkv: &Features, _attended: &Attended, d_output: &Features) -> Result<Features> {
        plain::attention_backward(qkv, d_output)
    }

    /// Standard normal values of N x `shape`, one key a picture.
    fn noise(&self, keys: &[Key], shape: (usize, usize, usize)) -> Result<Tensor> {
        plain::noise(keys, shape, self.device())
    }

    /// Takes every step of `walk`, calling `on_step` after each, and returns the last state.
    fn walk(&self, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
        plain::walk(self, walk, on_step)
    }

    /// See [`AdamStep`].
    fn adam(&self, step: &AdamStep) -> Result<()> {
        plain::adam(step)
    }

    /// The sum of the squares of a flat f32 tensor.
    fn sum_of_squares(&self, values: &Tensor) -> Result<f64> {
        Ok(values.to_dtype(candle_core::DType::F64)?.sqr()?.sum_all()?.to_scalar()?)
    }
}
