//! The operators that only stream through memory.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::memory::{Floats, modify};
use super::reader::Reader;
use super::vector::LANES;
use super::{Cpu, in_pool};
use crate::kernels::{AdamStep, Features, Resample, Walk};

/// The floats of one task.
const CHUNK: usize = 1 << 14;

pub fn import(cpu: &Cpu, planes: &[&Tensor]) -> Result<Features> {
    let (pictures, _, height, width) = planes[0].dims4()?;
    let (floats, pixels) =
        (planes.iter().map(|tensor| Floats::of(tensor)).collect::<Result<Vec<_>>>()?, height * width);
    let dims = [pictures, height, width, planes.iter().map(|tensor| tensor.dims()[1]).sum()];
    let mut output = cpu.pool.take_for(dims);
    for picture in 0..pictures {
        let planes =
            floats.iter().flat_map(|all| all[picture * all.len() / pictures..][..all.len() / pictures].chunks(pixels));
        for (channel, plane) in planes.enumerate() {
            let targets = output.as_flattened_mut()[picture * pixels * dims[3] + channel..].iter_mut().step_by(dims[3]);
            targets.zip(plane).for_each(|(target, value)| *target = *value);
        }
    }
    output.into_features(dims)
}

pub fn walk(cpu: &Cpu, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
    let (state, (_, channels, height, width)) = (walk.start.force_contiguous()?, walk.start.dims4()?);
    let (pixels, mut noise) = (height * width, vec![0.0; state.elem_count()]);
    for step in walk.steps {
        in_pool(|| {
            let embedding = Tensor::from_slice(&step.embedding, (1, 1, 1, ()), &Device::Cpu)?;
            let output = (walk.network)(&import(cpu, &[&state, walk.start])?, &Features::new(&embedding)?)?;
            let pictures = noise.par_chunks_exact_mut(channels * pixels).zip(walk.keys);
            pictures.for_each(|(noise, key)| key.at(step.time).fill_normal(noise));
            let (output, start) = (&*Floats::of(output.view())?, &*Floats::of(walk.start)?);
            modify(&state, |state| {
                let planes = state.par_chunks_exact_mut(pixels).zip(noise.par_chunks_exact(pixels));
                planes.enumerate().for_each(|(plane, (state, noise))| {
                    let output =
                        output[plane / channels * channels * pixels + plane % channels..].iter().step_by(channels);
                    for (((x, z), y), output) in state.iter_mut().zip(noise).zip(&start[plane * pixels..]).zip(output) {
                        *x = *x * step.keep + (*x - output) * step.trust + y * step.anchor + z * step.spread;
                    }
                });
            })
        })?;
        on_step();
    }
    Ok(state)
}

pub fn add(cpu: &Cpu, a: &Features, b: &Features) -> Result<Features> {
    let (first, second, mut output) = (Floats::of(a.view())?, Floats::of(b.view())?, cpu.pool.take_for(a.dims()));
    let chunks = (
        output.as_flattened_mut()[..first.len()].par_chunks_mut(CHUNK),
        first.par_chunks(CHUNK),
        second.par_chunks(CHUNK),
    );
    chunks
        .into_par_iter()
        .for_each(|(sums, a, b)| sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum = a + b));
    output.into_features(a.dims())
}

pub fn resample_backward(cpu: &Cpu, forward: Resample, d_output: &Features) -> Result<Features> {
    let (from @ [pictures, height, width, channels], (resample, factor)) = (d_output.dims(), forward.transposed());
    anyhow::ensure!(channels.is_multiple_of(LANES), "a residual of {channels} channels has no gradient");
    let dims = [pictures, resample.side(height), resample.side(width), channels];
    let (floats, affine) = (Floats::of(d_output.view())?, vec![[[factor; LANES], [0.0; LANES]]; channels / LANES]);
    let (floats, mut output) = (&*floats, cpu.pool.take_for(dims));
    output.par_chunks_exact_mut(dims[2] * channels / LANES).enumerate().for_each(|(row, pixels)| {
        let reader = Reader { affine: Some(&affine), resample, ..Reader::new(floats, from, row / dims[1]) };
        reader.read(cpu.isa, (row % dims[1]) as isize, 0, pixels);
    });
    output.into_features(dims)
}

pub fn adam(cpu: &Cpu, step: &AdamStep) -> Result<()> {
    let ((rate, unbias), (first, second)) = (step.corrections(), step.betas);
    let [rate, unbias, epsilon, scale] = [rate, unbias, step.epsilon, step.gradient_scale].map(|x| x as f32);
    let decays = [first, second, step.average.map_or(0.0, |(_, decay)| decay)];
    let [first, second, third] = decays.map(|decay| (decay as f32, (1.0 - decay) as f32));
    let update = |weights: &mut [f32], gradients: &mut [f32], means: &mut [f32], squares: &mut [f32]| {
        let chunks = [weights, gradients, means, squares].map(|floats| floats.par_chunks_mut(CHUNK));
        let [weights, gradients, means, squares] = chunks;
        (weights, gradients, means, squares).into_par_iter().for_each(|(weights, gradients, means, squares)| {
            cpu.isa.enable(
                #[inline(always)]
                || {
                    for (((weight, gradient), mean), square) in
                        weights.iter_mut().zip(gradients).zip(means).zip(squares)
                    {
                        let gradient = std::mem::take(gradient) * scale;
                        *mean = *mean * first.0 + gradient * first.1;
                        *square = *square * second.0 + gradient * gradient * second.1;
                        *weight -= *mean * rate / (square.sqrt() * unbias + epsilon);
                    }
                },
            );
        });
    };
    modify(step.weights, |weights| {
        modify(step.gradients, |gradients| {
            modify(step.mean, |means| modify(step.mean_square, |squares| update(weights, gradients, means, squares)))
        })
    })????;
    let Some((average, _)) = step.average else { return Ok(()) };
    let weights = Floats::of(step.weights)?;
    modify(average, |average| {
        average.par_chunks_mut(CHUNK).zip(weights.par_chunks(CHUNK)).for_each(|(average, weights)| {
            average
                .iter_mut()
                .zip(weights)
                .for_each(|(average, weight)| *average = *average * third.0 + weight * third.1);
        });
    })
}

pub fn sum_of_squares(values: &Tensor) -> Result<f64> {
    let partial = |chunk: &[f32]| {
        let mut sums = [0.0; LANES];
        for line in chunk.chunks(LANES) {
            sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum += f64::from(value) * f64::from(value));
        }
        sums.iter().sum::<f64>()
    };
    Ok(Floats::of(values)?.par_chunks(CHUNK).map(partial).collect::<Vec<_>>().iter().sum())
}
