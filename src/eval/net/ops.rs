//! What the networks need beside the engine's operators, on tensors whose channels come last.
//!
//! Each operator is stated in candle's operations, which a GPU runs, and again as one pass for the CPU.

use anyhow::Result;
use candle_core::{D, DType, Storage, Tensor};
use rayon::prelude::*;

use crate::engine::vectorised;
use crate::eval::pixel::sum_pairs;

/// Pixels that one task takes. Sums are cut at these fixed places, so the threads do not change them.
const PIXELS: usize = 512;

/// Lends the values of a CPU tensor.
fn with_values<T>(tensor: &Tensor, work: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { anyhow::bail!("{tensor:?} is not on the CPU") };
    work(&storage.as_slice()?[layout.start_offset()..][..tensor.elem_count()])
}

/// What a pooling window does with its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduce {
    /// The largest.
    Max,
    /// The mean of those inside the picture.
    Mean,
    /// The root of the squares' mean under the window (1, 2, 1) / 4, with zeros outside. DISTS pools so.
    Energy,
}

/// A square pooling window.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub reduce: Reduce,
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
}

const ENERGY_FLOOR: f32 = 1e-12;

impl Pool {
    /// The maximum of unpadded windows, two pixels apart.
    pub const fn max(size: usize) -> Self {
        Self { reduce: Reduce::Max, size, stride: 2, padding: 0 }
    }

    /// For each output along an axis, the inputs that it reads and their weights. One outside the picture is replaced
    /// by the nearest inside, with weight zero.
    fn taps(&self, inputs: usize) -> Vec<Vec<(usize, f32)>> {
        let inside = |padded: &usize| (self.padding..inputs + self.padding).contains(padded);
        let taps = |first: usize| {
            let window = first..first + self.size;
            let weight = |padded: usize| match self.reduce {
                _ if !inside(&padded) => 0.0,
                Reduce::Energy => [0.25, 0.5, 0.25][padded - first],
                _ => 1.0 / window.clone().filter(inside).count() as f32,
            };
            window.clone().map(|padded| (padded.saturating_sub(self.padding).min(inputs - 1), weight(padded))).collect()
        };
        (0..=inputs + 2 * self.padding - self.size).step_by(self.stride).map(taps).collect()
    }

    /// For each place in the window, what it reads along `axis`: the indices, and those slices of `x`.
    fn shifts(&self, x: &Tensor, axis: usize) -> Result<Vec<(Tensor, Tensor)>> {
        let taps = self.taps(x.dim(axis)?);
        let shift = |place: usize| {
            let indices = Tensor::from_iter(taps.iter().map(|taps| taps[place].0 as u32), x.device())?;
            Ok((indices.clone(), x.index_select(&indices, axis)?))
        };
        (0..self.size).map(shift).collect()
    }

    fn along(&self, x: &Tensor, axis: usize) -> Result<Tensor> {
        let (taps, shifts) = (self.taps(x.dim(axis)?), self.shifts(x, axis)?);
        if self.reduce == Reduce::Max {
            return Ok(shifts[1..].iter().try_fold(shifts[0].1.clone(), |most, (_, x)| most.maximum(x))?);
        }
        let shape = [&[taps.len()][..], &[1, 1][axis - 1..]].concat();
        Ok(shifts.iter().enumerate().try_fold(shifts[0].1.zeros_like()?, |sum, (place, (_, x))| {
            let weights = Tensor::from_iter(taps.iter().map(|taps| taps[place].1), x.device())?;
            sum + x.broadcast_mul(&weights.reshape(&shape[..])?)?
        })?)
    }

    fn plain(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self.reduce {
            Reduce::Energy => (self.along(&self.along(&x.sqr()?, 2)?, 1)? + f64::from(ENERGY_FLOOR))?.sqrt()?,
            _ => self.along(&self.along(x, 2)?, 1)?,
        })
    }

    /// Pools N x H x W x C.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        if !x.device().is_cpu() {
            return self.plain(x);
        }
        let (pictures, height, width, channels) = x.dims4()?;
        let (down, across) = (self.taps(height), self.taps(width));
        let start = if self.reduce == Reduce::Max { f32::NEG_INFINITY } else { 0.0 };
        let mut pooled = vec![0f32; pictures * down.len() * across.len() * channels];
        with_values(x, |x| {
            pooled.par_chunks_mut(across.len() * channels).enumerate().for_each(|(row, pooled)| {
                pooled.fill(start);
                for (out, columns) in pooled.chunks_exact_mut(channels).zip(&across) {
                    for (&(y, v), &(at, u)) in
                        down[row % down.len()].iter().flat_map(|y| columns.iter().map(move |x| (y, x)))
                    {
                        let pixel = &x[((row / down.len() * height + y) * width + at) * channels..][..channels];
                        let pairs = out.iter_mut().zip(pixel);
                        match self.reduce {
                            Reduce::Max => pairs.for_each(|(out, &x)| *out = if x > *out { x } else { *out }),
                            Reduce::Mean => pairs.for_each(|(out, x)| *out += u * v * x),
                            Reduce::Energy => pairs.for_each(|(out, x)| *out += u * v * x * x),
                        }
                    }
                }
                if self.reduce == Reduce::Energy {
                    pooled.iter_mut().for_each(|sum| *sum = (*sum + ENERGY_FLOOR).sqrt());
                }
            });
            Ok(())
        })?;
        Ok(Tensor::from_vec(pooled, (pictures, down.len(), across.len(), channels), x.device())?)
    }

    /// The gradient of a maximum pool's input `x`. Of equal maxima the first in reading order takes all, as in PyTorch.
    pub fn backward(&self, x: &Tensor, d_output: &Tensor) -> Result<Tensor> {
        let narrow = self.along(x, 2)?;
        let spread = |x: &Tensor, maxima: &Tensor, mut unclaimed: Tensor, axis: usize| -> Result<Tensor> {
            let mut d_x = x.zeros_like()?;
            for (indices, shifted) in self.shifts(x, axis)? {
                let claimed = (&unclaimed * shifted.eq(maxima)?.to_dtype(DType::F32)?)?;
                (d_x, unclaimed) = (d_x.index_add(&indices, &claimed, axis)?, (unclaimed - &claimed)?);
            }
            Ok(d_x)
        };
        spread(x, &narrow, spread(&narrow, &self.along(&narrow, 1)?, d_output.clone(), 1)?, 2)
    }
}

/// A layer norm over the channels.
pub struct LayerNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub epsilon: f32,
}

impl LayerNorm {
    fn plain(&self, x: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::ops::layer_norm(&x.contiguous()?, &self.weight, &self.bias, self.epsilon)?)
    }

    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        if !x.device().is_cpu() {
            return self.plain(x);
        }
        let (weight, bias) = (self.weight.to_vec1::<f32>()?, self.bias.to_vec1::<f32>()?);
        let (channels, mut normed) = (weight.len(), vec![0f32; x.elem_count()]);
        with_values(x, |x| {
            normed.par_chunks_mut(channels).zip(x.par_chunks(channels)).with_min_len(32).for_each(|(out, x)| {
                let mean = sum_pairs(x, x, |x, _| x) / channels as f32;
                let variance = sum_pairs(x, x, |x, _| (x - mean) * (x - mean)) / channels as f32;
                let scale = 1.0 / (variance + self.epsilon).sqrt();
                for ((out, x), (weight, bias)) in out.iter_mut().zip(x).zip(weight.iter().zip(&bias)) {
                    *out = (x - mean) * scale * weight + bias;
                }
            });
            Ok(())
        })?;
        Ok(Tensor::from_vec(normed, x.shape(), x.device())?)
    }
}

/// What LPIPS adds to a length before it divides by it.
pub const LENGTH_FLOOR: f64 = 1e-10;

/// The length of each pixel's vector of channels, and the vectors scaled to about 1.
pub fn unit_vectors(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let lengths = x.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?;
    let units = x.broadcast_div(&(&lengths + LENGTH_FLOOR)?)?;
    Ok((lengths, units))
}

/// The mean over the pixels of the weighted squares of `gaps`, as a scalar.
pub fn weighted_squares(gaps: &Tensor, weights: &Tensor) -> Result<Tensor> {
    Ok(gaps.sqr()?.broadcast_mul(weights)?.sum(D::Minus1)?.mean_all()?)
}

fn plain_unit_distance(x: &Tensor, y: &Tensor, weights: &Tensor) -> Result<f64> {
    Ok(weighted_squares(&(unit_vectors(x)?.1 - unit_vectors(y)?.1)?, weights)?.to_scalar::<f32>()?.into())
}

/// Maps runs of pixels of two CPU tensors of one shape, in parallel.
fn map_runs<T: Send>(x: &Tensor, y: &Tensor, map: impl Fn(&[f32], &[f32]) -> T + Sync) -> Result<Vec<T>> {
    let run = PIXELS * x.dim(D::Minus1)?;
    with_values(x, |x| {
        with_values(y, |y| Ok(x.par_chunks(run).zip(y.par_chunks(run)).map(|(x, y)| map(x, y)).collect()))
    })
}

/// One layer's term of LPIPS: the mean weighted squared distance between the pixels' unit vectors.
pub fn unit_distance(x: &Tensor, y: &Tensor, weights: &Tensor) -> Result<f64> {
    if !x.device().is_cpu() {
        return plain_unit_distance(x, y, weights);
    }
    let weights = weights.to_vec1::<f32>()?;
    let sums = map_runs(x, y, |x, y| {
        vectorised(
            #[inline(always)]
            || {
                let (mut sums, channels) = (vec![0f32; weights.len()], weights.len());
                for (x, y) in x.chunks_exact(channels).zip(y.chunks_exact(channels)) {
                    let a = 1.0 / (sum_pairs(x, x, |x, _| x * x).sqrt() + LENGTH_FLOOR as f32);
                    let b = 1.0 / (sum_pairs(y, y, |y, _| y * y).sqrt() + LENGTH_FLOOR as f32);
                    for (sum, (x, y)) in sums.iter_mut().zip(x.iter().zip(y)) {
                        *sum += (a * x - b * y) * (a * x - b * y);
                    }
                }
                f64::from(sum_pairs(&sums, &weights, |sum, weight| sum * weight))
            },
        )
    })?;
    Ok(sums.iter().sum::<f64>() / (x.elem_count() / weights.len()) as f64)
}

fn plain_moments(x: &Tensor, y: &Tensor) -> Result<Vec<Vec<f64>>> {
    let (x, y) = (x.to_dtype(DType::F64)?.flatten_to(2)?, y.to_dtype(DType::F64)?.flatten_to(2)?);
    let terms = [x.clone(), y.clone(), (x.sqr()? + y.sqr()?)?, (x * y)?];
    Ok(terms.iter().map(|term| term.mean(0)?.to_vec1()).collect::<Result<_, _>>()?)
}

/// Each channel's mean of x, of y, of x^2 + y^2 and of xy, for one picture. They are in f64, where variances can be
/// taken from them without loss.
pub fn moments(x: &Tensor, y: &Tensor) -> Result<Vec<Vec<f64>>> {
    if !x.device().is_cpu() {
        return plain_moments(x, y);
    }
    let channels = x.dim(D::Minus1)?;
    let runs = map_runs(x, y, |x, y| {
        vectorised(
            #[inline(always)]
            || {
                let mut sums = [0; 4].map(|_| vec![0f64; channels]);
                let [xs, ys, squares, products] = sums.each_mut().map(|sums| &mut sums[..channels]);
                for (x, y) in x.chunks_exact(channels).zip(y.chunks_exact(channels)) {
                    for c in 0..channels {
                        let (x, y) = (f64::from(x[c]), f64::from(y[c]));
                        (xs[c], ys[c]) = (xs[c] + x, ys[c] + y);
                        (squares[c], products[c]) = (squares[c] + (x * x + y * y), products[c] + x * y);
                    }
                }
                sums
            },
        )
    })?;
    let pixels = (x.elem_count() / channels) as f64;
    let mean = |term: usize, channel: usize| runs.iter().map(|sums| sums[term][channel]).sum::<f64>() / pixels;
    Ok((0..4).map(|term| (0..channels).map(|channel| mean(term, channel)).collect()).collect())
}

#[cfg(test)]
mod tests {
    use super::super::tests::noise;
    use super::*;
    use crate::engine::relative_error;

    #[test]
    fn each_cpu_pass_is_within_1e_6_of_its_twin() -> Result<()> {
        for shape in [[2, 7, 10, 5], [1, 3, 3, 64], [1, 31, 20, 35]] {
            let [x, y] = ["x", "y"].map(|name| noise(name, &shape));
            let padded = |reduce, stride| Pool { reduce, size: 3, stride, padding: 1 };
            for pool in
                [Pool::max(2), Pool::max(3), padded(Reduce::Max, 1), padded(Reduce::Mean, 1), padded(Reduce::Energy, 2)]
            {
                assert!(relative_error(&pool.apply(&x)?, &pool.plain(&x)?)? < 1e-6, "{pool:?} {shape:?}");
            }
            let [weight, bias] = ["weight", "bias"].map(|name| noise(name, &shape[3..]));
            let weights = weight.abs()?;
            assert!((unit_distance(&x, &y, &weights)? / plain_unit_distance(&x, &y, &weights)? - 1.0).abs() < 1e-6);
            let norm = LayerNorm { weight, bias, epsilon: 1e-5 };
            assert!(relative_error(&norm.apply(&x)?, &norm.plain(&x)?)? < 1e-6, "{shape:?}");
            let (fast, plain) = (moments(&x, &y)?.concat(), plain_moments(&x, &y)?.concat());
            assert!(fast.len() == plain.len() && fast.iter().zip(plain).all(|(a, b)| (a - b).abs() < 1e-12));
        }
        Ok(())
    }
}
