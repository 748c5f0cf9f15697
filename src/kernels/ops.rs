//! What the operators take and return.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::Features;
use crate::random::Key;

/// The groups of every norm.
pub const GROUPS: usize = 32;
/// What a norm adds to the variance.
pub const NORM_EPSILON: f64 = 1e-5;
/// The channels of one attention head.
pub const HEAD_WIDTH: usize = 64;

/// The number format of the products inside the networks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// 32-bit floats; on a GPU with TF32 products, as upstream runs there.
    #[default]
    Exact,
    /// 16-bit operands with 32-bit sums.
    Fast,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exact => "exact",
            Self::Fast => "fast",
        })
    }
}

/// The number format of a back end's products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Products {
    /// f32 throughout.
    Full,
    /// TF32 where the device has it, else f32.
    Tf32,
    /// 16 bits.
    Half,
}

impl Products {
    /// The relative error that an operator may have against its plain twin.
    pub fn error_bound(self) -> f64 {
        match self {
            Self::Full => 2e-5,
            Self::Tf32 => 2e-3,
            Self::Half => 2e-2,
        }
    }
}

/// How many pictures a back end takes at once.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// Enough to keep the device busy.
    pub preferred: usize,
    /// The most that its memory allows; larger batches are cut into pieces.
    pub most: usize,
}

/// An f32 weight and, in training, the tensor of the same shape that its gradient is added to.
#[derive(Clone)]
pub struct Parameter {
    /// The weight.
    pub value: Tensor,
    /// The sum of its gradients so far.
    pub gradient: Option<Tensor>,
}

impl From<Tensor> for Parameter {
    fn from(value: Tensor) -> Self {
        Self { value, gradient: None }
    }
}

/// A back end's own form of a filter.
pub type Packed = Arc<dyn Any + Send + Sync>;

/// The weights and geometry of a convolution. A linear layer is a 1x1 convolution. Cloning is cheap.
#[derive(Clone)]
pub struct Filter {
    /// Outputs x inputs x height x width, where axes of length 1 may be missing from the end.
    pub(crate) weight: Parameter,
    pub(crate) bias: Parameter,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    pub(crate) kernel: [usize; 2],
    pub(crate) stride: usize,
    pub(crate) padding: [usize; 2],
    /// What is done to the input just before this filter reads it.
    pub(crate) resample: Resample,
    pub(crate) packed: Option<Packed>,
}

impl Filter {
    /// A filter of stride 1 whose zero padding keeps the size. `weight` is outputs x inputs (x height x width).
    pub fn new(weight: impl Into<Parameter>, bias: impl Into<Parameter>) -> Result<Self> {
        let (mut weight, mut bias) = (weight.into(), bias.into());
        let (outputs, inputs, kernel) = match *weight.value.dims() {
            [outputs, inputs] | [outputs, inputs, 1] => (outputs, inputs, [1, 1]),
            [outputs, inputs, height, width] => (outputs, inputs, [height, width]),
            ref other => bail!("a filter of shape {other:?} is neither a linear layer nor a 2-D convolution"),
        };
        ensure!(weight.value.elem_count() > 0, "a filter of shape {:?} is empty", weight.value.dims());
        ensure!(bias.value.dims() == [outputs], "a bias of shape {:?} for {outputs} outputs", bias.value.dims());
        for parameter in [&mut weight, &mut bias] {
            parameter.value = parameter.value.to_dtype(DType::F32)?.contiguous()?;
        }
        let padding = kernel.map(|side| side / 2);
        Ok(Self { weight, bias, outputs, inputs, kernel, stride: 1, padding, resample: Resample::Same, packed: None })
    }

    /// The same weights with another stride, and zero padding above and below, then left and right.
    pub fn with_window(self, stride: usize, padding: [usize; 2]) -> Self {
        Self { stride, padding, packed: None, ..self }
    }

    /// The same weights, applied after halving or doubling the input.
    pub fn after(self, resample: Resample) -> Self {
        Self { resample, packed: None, ..self }
    }
}

/// A change of resolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resample {
    /// None.
    Same,
    /// The mean of each 2x2 pixels.
    Down,
    /// Each pixel repeated 2x2 times.
    Up,
}

impl Resample {
    /// What becomes of a side of this length.
    pub fn side(self, length: usize) -> usize {
        match self {
            Self::Same => length,
            Self::Down => length / 2,
            Self::Up => length * 2,
        }
    }

    /// The resampling and the factor that together carry a gradient back through this one.
    pub(super) fn transposed(self) -> (Self, f32) {
        match self {
            Self::Same => (Self::Same, 1.0),
            Self::Down => (Self::Up, 0.25),
            Self::Up => (Self::Down, 4.0),
        }
    }
}

/// The function applied to a convolution's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x`.
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x (1 + erf(x / sqrt 2)) / 2`.
    Gelu,
    /// `x sigmoid(1.702 x)`.
    QuickGelu,
}

/// A group norm's weights, one of each a channel.
#[derive(Clone)]
pub struct Norm {
    /// What the normalised value is multiplied by.
    pub gamma: Parameter,
    /// What is then added.
    pub beta: Parameter,
}

/// A convolution with the cheap steps around it folded in:
///
/// ```text
/// x = the inputs, stacked along their channels
/// x = norm(x) * (1 + scale) + shift
/// x = resample(silu(x))
/// result = activation(filter(x) + bias + resample(residual))
/// ```
#[derive(Clone)]
pub struct Conv {
    pub(crate) filter: Filter,
    pub(crate) inputs: Vec<Features>,
    pub(crate) norm: Option<Norm>,
    /// The scales, then the shifts: N x 1 x 1 x 2C, or one row for all pictures when no gradient is taken.
    pub(crate) scale_shift: Option<Features>,
    pub(crate) silu: bool,
    pub(crate) residual: Option<(Features, Resample)>,
    pub(crate) activation: Activation,
}

impl Conv {
    /// `filter` applied to one input, or to two stacked of which the first has a multiple of 32 channels.
    pub fn new(filter: &Filter, inputs: &[&Features]) -> Self {
        Self {
            filter: filter.clone(),
            inputs: inputs.iter().copied().cloned().collect(),
            norm: None,
            scale_shift: None,
            silu: false,
            residual: None,
            activation: Activation::Identity,
        }
    }

    /// Normalises the input first.
    pub fn norm(self, norm: &Norm) -> Self {
        Self { norm: Some(norm.clone()), ..self }
    }

    /// Scales and shifts the normalised input.
    pub fn scale_shift(self, scale_shift: &Features) -> Self {
        Self { scale_shift: Some(scale_shift.clone()), ..self }
    }

    /// Applies SiLU to the input, after any norm.
    pub fn silu(self) -> Self {
        Self { silu: true, ..self }
    }

    /// Adds `residual`, resampled, to the result.
    pub fn plus(self, residual: &Features, resample: Resample) -> Self {
        Self { residual: Some((residual.clone(), resample)), ..self }
    }

    /// Applies `activation` last.
    pub fn then(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The result's pictures, height, width and channels.
    pub(crate) fn output_dims(&self) -> [usize; 4] {
        let ([pictures, sides @ .., _], filter) = (self.inputs[0].dims(), &self.filter);
        let side = |axis: usize| {
            (filter.resample.side(sides[axis]) + 2 * filter.padding[axis] - filter.kernel[axis]) / filter.stride + 1
        };
        [pictures, side(0), side(1), filter.outputs]
    }

    /// Refuses operands that do not fit together. The kernels' memory safety rests on this.
    pub(crate) fn check(&self) -> Result<()> {
        let (filter, shapes) = (&self.filter, self.inputs.iter().map(Features::dims).collect::<Vec<_>>());
        let halves = |resample, sides: &[usize]| resample != Resample::Down || sides.iter().all(|side| side % 2 == 0);
        ensure!(
            (shapes.len() == 1 || shapes.len() == 2 && shapes[0][3] % GROUPS == 0)
                && shapes.iter().all(|dims| dims[..3] == shapes[0][..3] && !dims.contains(&0))
                && shapes.iter().map(|dims| dims[3]).sum::<usize>() == filter.inputs
                && filter.stride > 0
                && halves(filter.resample, &shapes[0][1..3])
                && (0..2).all(|i| filter.resample.side(shapes[0][1 + i]) + 2 * filter.padding[i] >= filter.kernel[i]),
            "conv: inputs of {shapes:?} do not fit a filter of {:?}",
            filter.weight.value.dims()
        );
        if let Some(Norm { gamma, beta }) = &self.norm {
            ensure!(
                shapes.iter().all(|dims| dims[3] % GROUPS == 0)
                    && [gamma, beta].iter().all(|weights| weights.value.dims() == [filter.inputs]),
                "conv: inputs of {shapes:?} do not fit a norm of {:?} in {GROUPS} groups",
                gamma.value.dims()
            );
        }
        if let Some([rows, rest @ ..]) = self.scale_shift.as_ref().map(Features::dims) {
            ensure!(
                self.norm.is_some() && (rows == 1 || rows == shapes[0][0]) && rest == [1, 1, 2 * filter.inputs],
                "conv: {rows} scale-shifts of {rest:?} do not fit a norm over {shapes:?}"
            );
        }
        if let Some((residual, resample)) = &self.residual {
            let ([pictures, height, width, channels], output) = (residual.dims(), self.output_dims());
            ensure!(
                halves(*resample, &[height, width])
                    && [pictures, resample.side(height), resample.side(width), channels] == output,
                "conv: a residual of {:?} does not fit a result of {output:?}",
                residual.dims()
            );
        }
        Ok(())
    }
}

/// The gradients of a convolution's operands.
#[derive(Default)]
pub struct ConvGradients {
    /// One for each input, or none if they were not wanted.
    pub inputs: Vec<Features>,
    /// That of the scale-shift, if there is one.
    pub scale_shift: Option<Features>,
}

/// The result of attention.
#[derive(Clone)]
pub struct Attended {
    /// The mixed values, grouped by head.
    pub output: Features,
    /// What the back end keeps for its backward pass: the logarithm of each softmax's denominator.
    pub log_sums: Option<Tensor>,
}

/// One step of a [`Walk`]: `x = keep x + trust (x - network(x)) + anchor start + spread z`, with standard normal `z`.
#[derive(Clone, Debug)]
pub struct WalkStep {
    /// The step of the noise keys.
    pub time: u32,
    /// The time as the network reads it.
    pub embedding: Vec<f32>,
    /// The weight of the state.
    pub keep: f32,
    /// The weight of the network's estimate of the end.
    pub trust: f32,
    /// The weight of the first state.
    pub anchor: f32,
    /// The weight of the noise.
    pub spread: f32,
}

/// A whole sampling loop, handed over at once so that a GPU can record one step and replay it.
pub struct Walk<'a> {
    /// The first state, which is also the condition: f32, N x C x H x W.
    pub start: &'a Tensor,
    /// The noise of each picture.
    pub keys: &'a [Key],
    /// The steps, in order.
    pub steps: &'a [WalkStep],
    /// Maps the state stacked on the condition, and a 1 x 1 x 1 x E embedding, to C channels. It calls only `conv` and
    /// `attention`, the same ones every time.
    pub network: &'a (dyn Fn(&Features, &Features) -> Result<Features> + Sync),
}

/// One Adam update of flat f32 tensors of one length, in place. It leaves the gradients at zero.
pub struct AdamStep<'a> {
    /// The weights.
    pub weights: &'a Tensor,
    /// Their gradients.
    pub gradients: &'a Tensor,
    /// The running mean of the gradients.
    pub mean: &'a Tensor,
    /// The running mean of their squares.
    pub mean_square: &'a Tensor,
    /// If given, `average = decay average + (1 - decay) weights` follows the update. A decay of 0 copies.
    pub average: Option<(&'a Tensor, f64)>,
    /// What the gradients are multiplied by first, for averaging and clipping.
    pub gradient_scale: f64,
    /// The learning rate.
    pub rate: f64,
    /// The decays of the two running means.
    pub betas: (f64, f64),
    /// What is added to the denominator.
    pub epsilon: f64,
    /// The number of this update, from 1.
    pub number: u64,
}

impl AdamStep<'_> {
    /// `(a, b)` of `weight -= a mean / (b sqrt(mean_square) + epsilon)`, which undo the means' start at zero.
    pub(super) fn corrections(&self) -> (f64, f64) {
        let filled = |beta: f64| 1.0 - libm::pow(beta, self.number as f64);
        (self.rate / filled(self.betas.0), 1.0 / filled(self.betas.1).sqrt())
    }
}
