//! LPIPS on AlexNet as a training loss: its value, and its gradient with respect to the prediction.
//!
//! The network is frozen, so the gradient is carried back by hand, with the engine's forward convolution on
//! rearranged weights.

use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};

use super::net::cnn::{ALEXNET, ALEXNET_WINDOW, Layer};
use super::net::ops::{LENGTH_FLOOR, unit_vectors, weighted_squares};
use super::net::perceptual::{self, ALEXNET_SIDE, Lpips, SHIFT_AND_SCALE};
use super::weights;
use crate::engine::{Conv, Engine, Filter};
use crate::fetch::Fetcher;

/// The loss on one device. Pictures are N x 3 x H x W, nominally from -1 to 1, and at least 31 pixels a side.
pub struct Loss {
    lpips: Lpips,
    /// For each convolution, the one that carries a gradient back through it.
    transposed: Vec<Filter>,
    shift: Tensor,
    scale: Tensor,
}

/// The convolution from the gradient of a result to that of its padded input. With a stride s, its channels are the
/// s x s input pixels of each step, then the input's channels.
fn transpose(weight: &Tensor, stride: usize) -> Result<Filter> {
    let (outputs, inputs, side, _) = weight.dims4()?;
    let steps = side.div_ceil(stride);
    let whole = weight.pad_with_zeros(2, 0, steps * stride - side)?.pad_with_zeros(3, 0, steps * stride - side)?;
    let by_phase = whole.reshape((outputs, inputs, steps, stride, steps, stride))?.permute([3, 5, 1, 0, 2, 4])?;
    let flipped = by_phase.reshape(((), outputs, steps, steps))?.contiguous()?.flip(&[2, 3])?;
    let filter = Filter::new(flipped, Tensor::zeros(stride * stride * inputs, DType::F32, &Device::Cpu)?)?;
    Ok(if stride == 1 { filter } else { filter.with_window(1, [steps - 1; 2]) })
}

impl Loss {
    /// The loss with the AlexNet in `checkpoint` if that has the published one, as upstream's do. Otherwise AlexNet
    /// comes from the cache, or is downloaded.
    pub fn new(engine: &Engine, fetcher: &Fetcher, checkpoint: Option<&Path>) -> Result<Self> {
        let store = match checkpoint.map(perceptual::open_alexnet) {
            Some(Ok(store)) => store,
            _ => perceptual::open_alexnet(&weights::alexnet(fetcher)?)?,
        };
        let transposed = ALEXNET.iter().map(|(index, shape)| {
            let stride = if *index == 0 { ALEXNET_WINDOW.0 } else { 1 };
            engine.pack(transpose(&store.layer(&index.to_string(), shape)?.0, stride)?)
        });
        let [shift, scale] = SHIFT_AND_SCALE.map(|values| Tensor::from_slice(&values, (3, 1, 1), engine.device()));
        Ok(Self {
            lpips: Lpips::alex(engine, &store)?,
            transposed: transposed.collect::<Result<_>>()?,
            shift: shift?,
            scale: scale?,
        })
    }

    /// Each stage's result for the prediction, and for the target.
    fn taps(&self, prediction: &Tensor, target: &Tensor) -> Result<[Vec<Tensor>; 2]> {
        let (network, (_, _, height, width)) = (&self.lpips.network, prediction.dims4()?);
        ensure!(
            prediction.dims() == target.dims(),
            "LPIPS cannot compare {:?} with {:?}",
            prediction.dims(),
            target.dims()
        );
        ensure!(height.min(width) >= ALEXNET_SIDE, "LPIPS needs {ALEXNET_SIDE} pixels a side, not {width} x {height}");
        let taps = |pictures: &Tensor| {
            let scaled = network.engine.upload(pictures)?.broadcast_sub(&self.shift)?.broadcast_div(&self.scale)?;
            network.taps(&network.engine.import(&[&scaled])?)
        };
        Ok([taps(prediction)?, taps(target)?])
    }

    /// The mean LPIPS of the batch, as a scalar on the engine's device.
    pub fn value(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        let [ours, theirs] = self.taps(prediction, target)?;
        let terms = ours.iter().zip(&theirs).zip(&self.lpips.heads);
        let terms = terms.map(|((x, y), head)| weighted_squares(&(unit_vectors(x)?.1 - unit_vectors(y)?.1)?, head));
        Ok(Tensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?)
    }

    /// [`Self::value`] and its gradient with respect to `prediction`, of that shape.
    pub fn value_and_gradient(&self, prediction: &Tensor, target: &Tensor) -> Result<(Tensor, Tensor)> {
        let ([ours, theirs], network) = (self.taps(prediction, target)?, &self.lpips.network);
        let (engine, mut terms) = (&network.engine, Vec::new());
        let mut gradient = ours[ours.len() - 1].zeros_like()?;
        for (stage, (x, head)) in ours.iter().zip(&self.lpips.heads).enumerate().rev() {
            let (lengths, units) = unit_vectors(x)?;
            let gaps = (&units - unit_vectors(&theirs[stage])?.1)?;
            terms.insert(0, weighted_squares(&gaps, head)?);
            // For u = x / (|x| + e): dx = du / (|x| + e) - u (u . du) / |x|. Where |x| is 0, so is u.
            let d_units = gaps.broadcast_mul(&(head * (2.0 / lengths.elem_count() as f64))?)?;
            let along = ((&units * &d_units)?.sum_keepdim(D::Minus1)? / lengths.maximum(f32::MIN_POSITIVE)?)?;
            let d_x = (d_units.broadcast_div(&(lengths + LENGTH_FLOOR)?)? - units.broadcast_mul(&along)?)?;
            // The sign of a ReLU's result is its slope.
            let d_sums = engine.adopt(&((d_x + gradient)? * x.sign()?)?)?;
            gradient = engine.conv(&Conv::new(&self.transposed[stage], &[&d_sums]))?.tensor()?;
            if let Layer::Pool(pool) = &network.stages[stage][0] {
                gradient = pool.backward(&ours[stage - 1], &gradient)?;
            }
        }
        let ((stride, padding), (pictures, down, across, _)) = (ALEXNET_WINDOW, gradient.dims4()?);
        let phases = gradient.reshape((pictures, down, across, stride, stride, 3))?.permute([0, 5, 1, 3, 2, 4])?;
        let padded = phases.reshape((pictures, 3, down * stride, across * stride))?;
        let inside = padded.narrow(2, padding, prediction.dim(2)?)?.narrow(3, padding, prediction.dim(3)?)?;
        Ok((Tensor::stack(&terms, 0)?.sum_all()?, inside.broadcast_div(&self.scale)?))
    }
}
