//! Group norm. With its scale-shift it is one multiply-add a channel, which rides in the next convolution's reads;
//! the sums that it needs come from the last convolution's writes.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::Cpu;
use super::memory::{Floats, with_scratch};
use super::reader::Reader;
use super::vector::{LANES, Line, Vector, dispatch};
use crate::kernels::{Conv, Features, GROUPS, NORM_EPSILON};

/// Two sums for each picture and channel.
pub type Sums = Vec<[f64; 2]>;

/// Adds up partial sums in their order. Each picture has the same number of them, `lines` pairs of lines each.
pub fn total(partials: &[Line], pictures: usize, lines: usize, channels: usize) -> Sums {
    let mut sums = Sums::with_capacity(pictures * channels);
    for partials in partials.chunks_exact(partials.len() / pictures) {
        let mut wide = vec![0.0; lines * 2 * LANES];
        for partial in partials.as_flattened().chunks_exact(wide.len()) {
            wide.iter_mut().zip(partial).for_each(|(sum, value)| *sum += f64::from(*value));
        }
        sums.extend(
            (0..channels)
                .map(|channel| [0, 1].map(|which| wide[(channel / LANES * 2 + which) * LANES + channel % LANES])),
        );
    }
    sums
}

/// Two sums for each picture and channel of `dims`. `add` is given a picture, a row, room for two rows, and the row's sums.
pub fn sum_rows(
    cpu: &Cpu,
    [pictures, height, width, channels]: [usize; 4],
    add: impl Fn(usize, usize, [&mut [Line]; 2], &mut [[Line; 2]]) + Sync,
) -> Sums {
    let lines = channels.div_ceil(LANES);
    let mut partials = cpu.pool.zeros(pictures * height * lines * 2);
    partials.par_chunks_exact_mut(lines * 2).enumerate().for_each(|(row, sums)| {
        with_scratch(2 * width * lines, |scratch| {
            add(row / height, row % height, scratch.split_at_mut(width * lines).into(), sums.as_chunks_mut().0);
        });
    });
    total(&partials, pictures, lines, channels)
}

/// Adds `a` and `a * b` to the two sums.
#[inline(always)]
pub fn add_moments<V: Vector>([sum, products]: &mut [Line; 2], a: V, b: V) {
    (*sum, *products) = ((V::load(sum) + a).line(), a.mul_add(b, V::load(products)).line());
}

pub fn keep_moments(features: &Features, sums: Sums) -> Result<()> {
    // Another thread may have been first, with the same values.
    let _ = features.moments().set(Tensor::new(sums.as_flattened(), &Device::Cpu)?);
    Ok(())
}

/// The sum of each channel's values and of their squares.
pub fn moments(cpu: &Cpu, features: &Features) -> Result<Sums> {
    if let Some(kept) = features.moments().get() {
        return Ok(kept.to_vec1::<f64>()?.as_chunks().0.to_vec());
    }
    let (floats, dims) = (Floats::of(features.view())?, features.dims());
    let floats = &*floats;
    let sums = sum_rows(cpu, dims, |picture, y, [scratch, _], sums| {
        let row = Reader::new(floats, dims, picture).row(cpu.isa, y, scratch);
        dispatch!(cpu.isa, V => for pixel in row.chunks_exact(sums.len()) {
            for (line, sums) in pixel.iter().zip(&mut *sums) {
                add_moments(sums, V::load(line), V::load(line));
            }
        });
    });
    keep_moments(features, sums.clone())?;
    Ok(sums)
}

/// One channel of one picture's norm: `((x - mean) * inverse_deviation * gamma + beta) * gain + shift`.
#[derive(Clone, Copy)]
struct Channel {
    mean: f64,
    inverse_deviation: f64,
    gamma: f64,
    beta: f64,
    gain: f64,
}

/// One picture's norm.
pub struct Normalised {
    channels: Vec<Channel>,
    /// The values of one group.
    count: f64,
    /// For each line of channels, what it is multiplied by and what is then added.
    pub affine: Vec<[Line; 2]>,
}

/// The gradients of one picture's norm, each by channel.
pub struct NormGradients {
    pub gamma: Vec<f32>,
    pub beta: Vec<f32>,
    /// The scales, then the shifts.
    pub scale_shift: Vec<f32>,
    /// The part of the input's gradient that comes through the mean and variance, as an affine function of the input.
    pub through_moments: Vec<[Line; 2]>,
}

impl Normalised {
    /// The norm of `op` for each picture; empty if it has none.
    pub fn each_picture(cpu: &Cpu, op: &Conv) -> Result<Vec<Self>> {
        let Some(norm) = &op.norm else { return Ok(Vec::new()) };
        let ([pictures, height, width, _], channels) = (op.inputs[0].dims(), op.filter.inputs);
        let moments = op.inputs.iter().map(|input| moments(cpu, input)).collect::<Result<Vec<_>>>()?;
        let (gamma, beta) = (Floats::of(&norm.gamma.value)?, Floats::of(&norm.beta.value)?);
        let scale_shift = op.scale_shift.as_ref().map(|rows| Floats::of(rows.view())).transpose()?;
        let (members, count) = (channels / GROUPS, (height * width * channels / GROUPS) as f64);
        let one = |picture: usize| {
            let row = scale_shift.as_ref().map(|rows| &rows[picture * 2 * channels % rows.len()..]);
            let stacked: Sums = moments
                .iter()
                .flat_map(|sums| &sums[picture * sums.len() / pictures..][..sums.len() / pictures])
                .copied()
                .collect();
            let mut result = Self { channels: Vec::new(), count, affine: vec![[[0.0; LANES]; 2]; channels / LANES] };
            for group in stacked.chunks_exact(members) {
                let [mean, mean_square] = [0, 1].map(|which| group.iter().map(|sums| sums[which]).sum::<f64>() / count);
                let inverse_deviation = 1.0 / ((mean_square - mean * mean).max(0.0) + NORM_EPSILON).sqrt();
                for c in (result.channels.len()..).take(members) {
                    let (scale, shift) =
                        row.map_or((0.0, 0.0), |row| (f64::from(row[c]), f64::from(row[channels + c])));
                    let (gamma, beta, gain) = (f64::from(gamma[c]), f64::from(beta[c]), 1.0 + scale);
                    let slope = inverse_deviation * gamma * gain;
                    set(&mut result.affine, c, [slope, beta * gain + shift - mean * slope]);
                    result.channels.push(Channel { mean, inverse_deviation, gamma, beta, gain });
                }
            }
            result
        };
        Ok((0..pictures).map(one).collect())
    }

    /// `sums` holds each channel's sum of `g`, the gradient of the norm's result, and of `g * x`.
    pub fn backward(&self, sums: &[[f64; 2]]) -> NormGradients {
        let (channels, members) = (self.channels.len(), self.channels.len() / GROUPS);
        // The sums of `g` and of `g` times the normalised input.
        let centred = |c: usize| {
            let Channel { mean, inverse_deviation, .. } = self.channels[c];
            [sums[c][0], (sums[c][1] - mean * sums[c][0]) * inverse_deviation]
        };
        let mut through_moments = vec![[[0.0; LANES]; 2]; channels / LANES];
        for group in (0..GROUPS).map(|group| group * members..(group + 1) * members) {
            let weighted = |c: usize, which: usize| centred(c)[which] * self.channels[c].gamma * self.channels[c].gain;
            let [along_one, along_x] =
                [0, 1].map(|which| group.clone().map(|c| weighted(c, which)).sum::<f64>() / self.count);
            let Channel { mean, inverse_deviation, .. } = self.channels[group.start];
            let slope = -inverse_deviation * inverse_deviation * along_x;
            group.for_each(|c| set(&mut through_moments, c, [slope, -inverse_deviation * along_one - mean * slope]));
        }
        let each = |value: fn(Channel, [f64; 2]) -> f64| {
            (0..channels).map(move |c| value(self.channels[c], centred(c)) as f32)
        };
        NormGradients {
            gamma: each(|channel, [_, along_x]| along_x * channel.gain).collect(),
            beta: each(|channel, [sum, _]| sum * channel.gain).collect(),
            scale_shift: each(|channel, [sum, along_x]| along_x * channel.gamma + sum * channel.beta)
                .chain(each(|_, [sum, _]| sum))
                .collect(),
            through_moments,
        }
    }
}

fn set(affine: &mut [[Line; 2]], channel: usize, values: [f64; 2]) {
    for (line, value) in affine[channel / LANES].iter_mut().zip(values) {
        line[channel % LANES] = value as f32;
    }
}
