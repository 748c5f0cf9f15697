//! Each operator in stock candle operations: slow, obvious, and right on any device.
//!
//! Gradients come from candle's autograd, so only operations whose gradient candle gets right appear here.
//! `upsample_nearest2d` and `softmax_last_dim` are not among them.

use anyhow::{Context, Result};
use candle_core::{D, Device, Tensor, Var};

use super::*;

/// The back end made of the twins alone.
pub struct Plain(pub Device);

impl Backend for Plain {
    fn device(&self) -> &Device {
        &self.0
    }

    fn name(&self) -> String {
        "plain candle operations".into()
    }

    fn batch(&self, _floats: usize) -> Result<Batch> {
        Ok(Batch { preferred: 1, most: 1 })
    }
}

pub(super) fn conv(op: &Conv) -> Result<Features> {
    let mut result = convolve(op, &mut |tensor| Ok(tensor.clone()))?;
    if let Some((residual, how)) = &op.residual {
        result = (result + resample(residual.view(), *how)?)?;
    }
    Features::new(&match op.activation {
        Activation::Identity => result,
        Activation::Relu => result.relu()?,
        Activation::Gelu => result.gelu_erf()?,
        Activation::QuickGelu => (&result * candle_nn::ops::sigmoid(&(&result * 1.702)?)?)?,
    })
}

/// The convolution up to its bias. Every operand passes through `track`, which lets autograd follow it.
fn convolve(op: &Conv, track: &mut dyn FnMut(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let inputs = op.inputs.iter().map(|input| track(input.view())).collect::<Result<Vec<_>>>()?;
    let mut x = Tensor::cat(&inputs, 3)?;
    let (filter, (pictures, height, width, channels)) = (&op.filter, x.dims4()?);
    if let Some(Norm { gamma, beta }) = &op.norm {
        let groups = x.reshape((pictures, height * width, GROUPS, channels / GROUPS))?;
        let mean = |x: &Tensor| x.mean_keepdim(3)?.mean_keepdim(1);
        let centred = groups.broadcast_sub(&mean(&groups)?)?;
        let unit = centred.broadcast_div(&(mean(&centred.sqr()?)? + NORM_EPSILON)?.sqrt()?)?.reshape(x.shape())?;
        x = unit.broadcast_mul(&track(&gamma.value)?)?.broadcast_add(&track(&beta.value)?)?;
    }
    if let Some(scale_shift) = &op.scale_shift {
        let halves = track(scale_shift.view())?.chunk(2, 3)?;
        x = x.broadcast_mul(&(&halves[0] + 1.0)?)?.broadcast_add(&halves[1])?;
    }
    if op.silu {
        x = x.silu()?;
    }
    x = resample(&x, filter.resample)?.permute((0, 3, 1, 2))?;
    for (axis, padding) in filter.padding.into_iter().enumerate() {
        x = x.pad_with_zeros(2 + axis, padding, padding)?;
    }
    let weight =
        track(&filter.weight.value)?.reshape((filter.outputs, channels, filter.kernel[0], filter.kernel[1]))?;
    let result = x.contiguous()?.conv2d(&weight, 0, filter.stride, 1, 1)?.permute((0, 2, 3, 1))?;
    Ok(result.broadcast_add(&track(&filter.bias.value)?)?)
}

fn resample(x: &Tensor, how: Resample) -> Result<Tensor> {
    let (n, h, w, c) = x.dims4()?;
    Ok(match how {
        Resample::Same => x.clone(),
        Resample::Down => x.reshape((n, h / 2, 2, w / 2, 2, c))?.mean(4)?.mean(2)?,
        Resample::Up => {
            x.reshape((n, h, 1, w, 1, c))?.broadcast_as((n, h, 2, w, 2, c))?.reshape((n, 2 * h, 2 * w, c))?
        }
    })
}

pub(super) fn conv_backward(op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
    let mut variables = Vec::new();
    let output = convolve(op, &mut |tensor| {
        let variable = Var::from_tensor(tensor)?.into_inner();
        variables.push((tensor.id(), variable.clone()));
        Ok(variable)
    })?;
    let gradients = (output * d_output.view())?.sum_all()?.backward()?;
    let gradient_of = |tensor: &Tensor| {
        let variable = variables.iter().find(|(id, _)| *id == tensor.id());
        variable.and_then(|(_, variable)| gradients.get(variable)).map(Tensor::detach).context("a gradient is missing")
    };
    let norm = op.norm.iter().flat_map(|norm| [&norm.gamma, &norm.beta]);
    for Parameter { value, gradient } in [&op.filter.weight, &op.filter.bias].into_iter().chain(norm) {
        if let Some(sum) = gradient {
            assign(sum, &(sum + gradient_of(value)?)?)?;
        }
    }
    let operand = |features: &Features| Features::new(&gradient_of(features.view())?);
    Ok(ConvGradients {
        inputs: op.inputs.iter().filter(|_| want_inputs).map(operand).collect::<Result<_>>()?,
        scale_shift: op.scale_shift.as_ref().map(operand).transpose()?,
    })
}

pub(super) fn resample_backward(how: Resample, d_output: &Features) -> Result<Features> {
    let (inverse, scale) = how.transposed();
    Features::new(&(resample(d_output.view(), inverse)? * f64::from(scale))?)
}

pub(super) fn attention(qkv: &Features) -> Result<Attended> {
    Ok(Attended { output: Features::new(&attend(qkv.view())?)?, log_sums: None })
}

/// `softmax(Q K^T / sqrt(d)) V` for each head.
fn attend(qkv: &Tensor) -> Result<Tensor> {
    let (pictures, height, width, channels) = qkv.dims4()?;
    let heads = qkv.reshape((pictures, height * width, (), 3, HEAD_WIDTH))?;
    let part = |index| heads.narrow(3, index, 1)?.squeeze(3)?.transpose(1, 2)?.contiguous();
    let scores = (part(0)?.matmul(&part(1)?.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
    let mixed = candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&part(2)?)?;
    Ok(mixed.transpose(1, 2)?.reshape((pictures, height, width, channels / 3))?)
}

pub(super) fn attention_backward(qkv: &Features, d_output: &Features) -> Result<Features> {
    let qkv = Var::from_tensor(qkv.view())?;
    let gradients = (attend(&qkv)? * d_output.view())?.sum_all()?.backward()?;
    Features::new(&gradients.get(&qkv).context("a gradient is missing")?.detach())
}

pub(super) fn noise(keys: &[Key], (channels, height, width): (usize, usize, usize), device: &Device) -> Result<Tensor> {
    let mut values = vec![0.0; keys.len() * channels * height * width];
    for (key, picture) in keys.iter().zip(values.chunks_mut(channels * height * width)) {
        key.fill_normal(picture);
    }
    Ok(Tensor::from_vec(values, (keys.len(), channels, height, width), device)?)
}

pub(super) fn walk(backend: &(impl Backend + ?Sized), walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
    let mut x = walk.start.clone();
    let (_, channels, height, width) = x.dims4()?;
    for step in walk.steps {
        let embedding = Tensor::from_slice(&step.embedding, (1, 1, 1, step.embedding.len()), backend.device())?;
        let output = (walk.network)(&backend.import(&[&x, walk.start])?, &backend.adopt(&embedding)?)?;
        let estimate = (&x - backend.export(&output)?)?;
        let keys: Vec<_> = walk.keys.iter().map(|key| key.at(step.time)).collect();
        let noise = backend.noise(&keys, (channels, height, width))?;
        let terms = [(&estimate, step.trust), (walk.start, step.anchor), (&noise, step.spread)];
        x = terms
            .iter()
            .try_fold((x * f64::from(step.keep))?, |sum, &(term, weight)| sum + term * f64::from(weight))?;
        on_step();
    }
    Ok(x)
}

pub(super) fn adam(step: &AdamStep) -> Result<()> {
    let blend = |old: &Tensor, new: &Tensor, decay: f64| assign(old, &((old * decay)? + (new * (1.0 - decay))?)?);
    let gradients = (step.gradients * step.gradient_scale)?;
    blend(step.mean, &gradients, step.betas.0)?;
    blend(step.mean_square, &gradients.sqr()?, step.betas.1)?;
    let (rate, unbias) = step.corrections();
    let change = ((step.mean * rate)? / step.mean_square.sqrt()?.affine(unbias, step.epsilon)?)?;
    assign(step.weights, &(step.weights - change)?)?;
    if let Some((average, decay)) = step.average {
        blend(average, step.weights, decay)?;
    }
    assign(step.gradients, &gradients.zeros_like()?)
}

/// Overwrites `target`, and so every tensor that shares its memory.
fn assign(target: &Tensor, values: &Tensor) -> Result<()> {
    Ok(target.slice_set(&values.contiguous()?, 0, 0)?)
}
