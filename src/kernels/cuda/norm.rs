//! The steps before a filter, forward and backward: norm, scale-shift, SiLU and resampling. See device/norm.cuh.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::{address, launch, optional_address};
use crate::kernels::{Conv, ConvGradients, Features, GROUPS, NORM_EPSILON, Norm, Resample};

/// One or two features, stacked along their channels.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Stack {
    addresses: [u64; 2],
    channels: [u32; 2],
}

/// Pairs of sums: pictures x parts x channels.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Sums {
    address: u64,
    parts: u32,
    channels: u32,
}

impl Sums {
    fn of(pairs: &Tensor) -> Result<Self> {
        let (_, parts, channels, _) = pairs.dims4()?;
        Ok(Self { address: address(pairs)?, parts: parts as u32, channels: channels as u32 })
    }
}

#[repr(C)]
struct NormWeights {
    gamma: u64,
    beta: u64,
    scale_shift: u64,
    channels: u32,
    row_pitch: u32,
}

/// A norm, given its input.
pub struct Normed {
    /// The `(a, b)` of `a x + b`: pictures x channels x 2.
    affine: Tensor,
    /// The mean and the inverse deviation: pictures x groups x 2.
    statistics: Tensor,
}

/// What a filter is applied to: `silu(a x + b)` of the inputs.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub inputs: &'a [Features],
    pub normed: Option<&'a Normed>,
    pub silu: bool,
}

impl<'a> Source<'a> {
    pub fn bare(features: &'a Features) -> Self {
        Self { inputs: std::slice::from_ref(features), normed: None, silu: false }
    }

    pub fn dims(&self) -> [usize; 4] {
        let [pictures, height, width, _] = self.inputs[0].dims();
        [pictures, height, width, self.inputs.iter().map(|input| input.dims()[3]).sum()]
    }

    /// Whether it is just its one input.
    pub fn is_bare(&self) -> bool {
        self.inputs.len() == 1 && self.normed.is_none() && !self.silu
    }

    pub fn affine(&self) -> Result<u64> {
        optional_address(self.normed.map(|normed| &normed.affine))
    }
}

/// How a kernel sweeps over features. It depends on one picture's size alone, and so does the order of its sums.
struct Sweep {
    grid: [usize; 3],
    block: [usize; 2],
    /// The pixels of a block.
    span: u32,
}

impl Sweep {
    fn new([pictures, height, width, channels]: [usize; 4]) -> Self {
        let eights = channels.div_ceil(8);
        let across = (1..=32).rev().find(|count| eights.is_multiple_of(*count)).unwrap_or(1);
        let (down, pixels_each) = (256 / across, 16);
        let span = down * pixels_each;
        Self {
            grid: [(height * width).div_ceil(span), eights / across, pictures],
            block: [across, down],
            span: span as u32,
        }
    }
}

impl Cuda {
    pub(super) fn stack(&self, parts: &[Features]) -> Result<Stack> {
        let mut stack = Stack::default();
        for (index, part) in parts.iter().enumerate() {
            (stack.addresses[index], stack.channels[index]) = (self.values(part)?, part.dims()[3] as u32);
        }
        Ok(stack)
    }

    /// `factor resample(source)`, with zeros up to `channels`.
    pub(super) fn prepare(&self, source: Source, resample: Resample, factor: f32, channels: usize) -> Result<Features> {
        let [pictures, height, width, given] = source.dims();
        if source.is_bare() && resample == Resample::Same && factor == 1.0 && given == channels {
            return Ok(source.inputs[0].clone());
        }
        let (height, width) = (resample.side(height), resample.side(width));
        let result = self.features([pictures, height, width, channels])?;
        let Sweep { grid, block, span } = Sweep::new(result.dims());
        launch!(self.gpu, "prepare", grid, block; span, self.stack(source.inputs)?, source.affine()?,
            u32::from(source.silu), resample as u32, factor, height as u32, width as u32,
            self.stack(std::slice::from_ref(&result))?)?;
        Ok(result)
    }

    /// Each channel's sum and sum of squares: pictures x parts x channels x 2. The channels are a multiple of eight.
    pub(super) fn moments(&self, features: &Features) -> Result<Tensor> {
        if let Some(known) = features.moments().get() {
            return Ok(known.clone());
        }
        let [pictures, height, width, channels] = features.dims();
        let Sweep { grid, block, span } = Sweep::new(features.dims());
        let sums = self.gpu.empty(DType::F32, (pictures, grid[0], channels, 2))?;
        launch!(self.gpu, "moments", grid, block; span, self.stack(std::slice::from_ref(features))?,
            (height * width) as u32, address(&sums)?)?;
        Ok(features.moments().get_or_init(|| sums).clone())
    }

    fn norm_weights(&self, op: &Conv, norm: &Norm) -> Result<NormWeights> {
        let (channels, rows) = (op.filter.inputs as u32, op.scale_shift.as_ref());
        Ok(NormWeights {
            gamma: address(&norm.gamma.value)?,
            beta: address(&norm.beta.value)?,
            scale_shift: rows.map_or(Ok(0), |rows| self.values(rows))?,
            channels,
            row_pitch: if rows.is_some_and(|rows| rows.dims()[0] > 1) { 2 * channels } else { 0 },
        })
    }

    /// The norm of `op`, if it has one.
    pub(super) fn normed(&self, op: &Conv) -> Result<Option<Normed>> {
        let Some(norm) = &op.norm else { return Ok(None) };
        let ([pictures, height, width, _], mut moments) = (op.inputs[0].dims(), [Sums::default(); 2]);
        for (sums, input) in moments.iter_mut().zip(&op.inputs) {
            *sums = Sums::of(&self.moments(input)?)?;
        }
        let affine = self.gpu.empty(DType::F32, (pictures, op.filter.inputs, 2))?;
        let statistics = self.gpu.empty(DType::F32, (pictures, GROUPS, 2))?;
        launch!(self.gpu, "norm_affine", [GROUPS, pictures, 1], [256, 1]; moments[0], moments[1],
            (height * width) as u32, NORM_EPSILON as f32, self.norm_weights(op, norm)?, address(&affine)?,
            address(&statistics)?)?;
        Ok(Some(Normed { affine, statistics }))
    }

    /// Carries the `gradient` of `source` back to the operands of `op`, and adds to those of its norm.
    pub(super) fn source_backward(&self, op: &Conv, source: Source, gradient: Features) -> Result<ConvGradients> {
        if source.is_bare() {
            return Ok(ConvGradients { inputs: vec![gradient], scale_shift: None });
        }
        let [pictures, height, width, channels] = source.dims();
        let (Sweep { grid, block, span }, pixels) = (Sweep::new(source.dims()), (height * width) as u32);
        let (inputs, affine, silu) = (self.stack(source.inputs)?, source.affine()?, u32::from(source.silu));
        let incoming = self.stack(std::slice::from_ref(&gradient))?;
        let scale_shift = op.scale_shift.as_ref().map(|rows| self.features(rows.dims())).transpose()?;
        ensure!(scale_shift.iter().all(|rows| rows.dims()[0] == pictures), "a shared scale-shift has no gradient");
        let mut slopes = None;
        if let Some((norm, normed)) = op.norm.as_ref().zip(source.normed) {
            let sums = self.gpu.empty(DType::F32, (pictures, grid[0], channels, 2))?;
            launch!(self.gpu, "norm_sums", grid, block; span, inputs, affine, silu, incoming, pixels, address(&sums)?)?;
            let d_weights = self.gpu.empty(DType::F32, (pictures, 1, channels, 2))?;
            let slopes = slopes.insert(self.gpu.empty(DType::F32, (pictures, GROUPS, 2))?);
            launch!(self.gpu, "norm_gradients", [GROUPS, pictures, 1], [256, 1]; Sums::of(&sums)?, pixels,
                self.norm_weights(op, norm)?, address(&normed.statistics)?,
                optional_address(scale_shift.as_ref().map(Features::view))?, address(&d_weights)?, address(slopes)?)?;
            self.add_columns(&d_weights, channels, [norm.gamma.gradient.as_ref(), norm.beta.gradient.as_ref()])?;
        }
        let results = source.inputs.iter().map(|input| self.features(input.dims())).collect::<Result<Vec<_>>>()?;
        launch!(self.gpu, "input_gradient", grid, block; span, inputs, affine, silu, incoming,
            optional_address(slopes.as_ref())?, pixels, self.stack(&results)?)?;
        Ok(ConvGradients { inputs: results, scale_shift })
    }

    /// Sums the first `channels` of `pairs` over pictures and parts, and adds each half to its gradient.
    pub(super) fn add_columns(&self, pairs: &Tensor, channels: usize, gradients: [Option<&Tensor>; 2]) -> Result<()> {
        let (pictures, parts, pitch, _) = pairs.dims4()?;
        launch!(self.gpu, "add_columns", [channels, 1, 1], [128, 1]; address(pairs)?, (pictures * parts) as u32,
            pitch as u32, optional_address(gradients[0])?, optional_address(gradients[1])?)
    }
}
