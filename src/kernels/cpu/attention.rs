//! Attention that never holds more than a few scores (Dao et al. 2022).
//!
//! Scores are computed with keys as rows and 32 queries as lanes, so that a softmax needs no sum across lanes.

use std::f32::consts::LOG2_E;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::Cpu;
use super::memory::{Buffer, Disjoint, Floats};
use super::product::{Block, Pair, ROWS, multiply, multiply_transposed};
use super::vector::{LANES, Line, Vector, dispatch, prefetch};
use crate::kernels::{Attended, Features, HEAD_WIDTH};

/// The queries of one product.
const QUERIES: usize = 2 * LANES;
/// The lines of a query, key or value.
const DEPTH: usize = HEAD_WIDTH / LANES;
/// The bands of keys whose scores are held at a time.
const SPAN: usize = 12;
/// `1 / sqrt(HEAD_WIDTH)`.
const SCALE: f32 = 0.125;

/// For each channel of a head, 32 queries.
type Columns = [Pair; HEAD_WIDTH];
/// For a band of keys, a value for each of 32 queries.
type Scores = [Block; 2];
/// A band of keys or values.
type Band = [Block; DEPTH];

const NO_COLUMNS: Columns = [[[0.0; LANES]; 2]; HEAD_WIDTH];

/// Where one head's vectors of one picture lie in N x tokens x channels floats.
#[derive(Clone, Copy)]
struct Head {
    start: usize,
    stride: usize,
    tokens: usize,
}

impl Head {
    /// Head `index`, counted through the pictures, where each has `parts` vectors a token; and which of them.
    fn new([_, height, width, channels]: [usize; 4], index: usize, parts: usize, part: usize) -> Self {
        let (tokens, heads) = (height * width, channels / (parts * HEAD_WIDTH));
        let start = index / heads * tokens * channels + (index % heads * parts + part) * HEAD_WIDTH;
        Self { start, stride: channels, tokens }
    }

    fn vector(self, floats: &[f32], token: usize) -> &[f32] {
        &floats[self.start + token * self.stride..][..HEAD_WIDTH]
    }

    /// # Safety
    /// No other thread may have this head and token.
    unsafe fn vector_mut<'a>(self, floats: Disjoint<'a>, token: usize) -> &'a mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { floats.part(self.start + token * self.stride, HEAD_WIDTH) }
    }

    fn queries(self, panel: usize) -> impl Iterator<Item = (usize, usize)> {
        (panel * QUERIES..self.tokens).take(QUERIES).enumerate()
    }

    /// All its vectors as left operands.
    fn bands(self, cpu: &Cpu, floats: &[f32]) -> Buffer {
        let mut lines = cpu.pool.zeros(self.tokens.div_ceil(ROWS) * DEPTH * ROWS);
        for token in 0..self.tokens {
            for (index, line) in self.vector(floats, token).as_chunks().0.iter().enumerate() {
                lines[(token / ROWS * DEPTH + index) * ROWS + token % ROWS] = *line;
            }
        }
        lines
    }

    /// A panel of its vectors, times `scale`, as columns.
    fn columns(self, floats: &[f32], panel: usize, scale: f32) -> Aligned<Columns> {
        let mut columns = Aligned(NO_COLUMNS);
        for (lane, token) in self.queries(panel) {
            for (pair, value) in columns.0.iter_mut().zip(self.vector(floats, token)) {
                pair.as_flattened_mut()[lane] = value * scale;
            }
        }
        columns
    }

    /// The same as rows: one right operand for each half of the channels.
    fn rows(self, floats: &[f32], panel: usize) -> Aligned<[[Pair; QUERIES]; 2]> {
        let mut rows = Aligned([[[[0.0; LANES]; 2]; QUERIES]; 2]);
        for (lane, token) in self.queries(panel) {
            for (half, values) in rows.0.iter_mut().zip(self.vector(floats, token).chunks_exact(QUERIES)) {
                half[lane].as_flattened_mut().copy_from_slice(values);
            }
        }
        rows
    }
}

#[repr(align(64))]
struct Aligned<T>(T);

fn as_bands(lines: &[Line]) -> &[Band] {
    lines.as_chunks().0.as_chunks().0
}

pub fn forward(cpu: &Cpu, qkv: &Features) -> Result<Attended> {
    let (dims @ [pictures, height, width, channels], floats) = (qkv.dims(), Floats::of(qkv.view())?);
    let (floats, output_dims) = (&*floats, [pictures, height, width, channels / 3]);
    let (heads, panels) = (pictures * channels / (3 * HEAD_WIDTH), (height * width).div_ceil(QUERIES));
    let mut output = cpu.pool.take_for(output_dims);
    let shared = Disjoint::new(&mut output);
    // In base 2, for each head and query.
    let mut log_sums = vec![0.0; heads * panels * QUERIES];
    log_sums.par_chunks_exact_mut(panels * QUERIES).enumerate().for_each(|(index, log_sums)| {
        let [queries, keys, values] = [0, 1, 2].map(|part| Head::new(dims, index, 3, part));
        let (keys, values) = (keys.bands(cpu, floats), values.bands(cpu, floats));
        log_sums.par_chunks_exact_mut(QUERIES).enumerate().for_each(|(panel, log_sums)| {
            let (columns, mut mixed) = (queries.columns(floats, panel, SCALE * LOG2_E), Aligned(NO_COLUMNS));
            let operands = [as_bands(&keys), as_bands(&values)];
            let [peaks, sums] = dispatch!(cpu.isa, V => mix::<V>(&columns.0, operands, queries.tokens, &mut mixed.0));
            for (lane, token) in queries.queries(panel) {
                let sum = sums.as_flattened()[lane];
                log_sums[lane] = peaks.as_flattened()[lane] + libm::log2f(sum);
                // SAFETY: only this task has this head and panel.
                let target = unsafe { Head::new(output_dims, index, 1, 0).vector_mut(shared, token) };
                target.iter_mut().zip(&mixed.0).for_each(|(value, pair)| *value = pair.as_flattened()[lane] / sum);
            }
        });
    });
    let log_sums = Some(Tensor::new(log_sums, &Device::Cpu)?);
    Ok(Attended { output: output.into_features(output_dims)?, log_sums })
}

/// Adds the values to `mixed`, each weighted by `2^(score - peak)`, and returns the peaks and the sums of the weights.
#[inline(always)]
fn mix<V: Vector>(queries: &Columns, [keys, values]: [&[Band]; 2], tokens: usize, mixed: &mut Columns) -> [Pair; 2] {
    let (mut peaks, mut sums) = ([V::splat(f32::MIN); 2], [V::zero(); 2]);
    let mut scores = Aligned([[[[0.0; LANES]; ROWS]; 2]; SPAN]);
    for (span, (keys, values)) in keys.chunks(SPAN).zip(values.chunks(SPAN)).enumerate() {
        let scores = &mut scores.0[..keys.len()];
        dots::<V>(keys, queries, scores);
        let count = (tokens - span * SPAN * ROWS).min(keys.len() * ROWS);
        let mut fades = [V::zero(); 2];
        for half in 0..2 {
            scores[keys.len() - 1][half][(count - 1) % ROWS + 1..].fill([f32::MIN; LANES]);
            let mut peak = peaks[half];
            for band in scores.iter() {
                let mut highest = V::load(&band[half][0]);
                for line in &band[half][1..] {
                    highest = highest.max(V::load(line));
                }
                peak = peak.max(highest);
            }
            let mut sum = V::zero();
            // The next span's keys, then its values, are fetched while the exponentials keep the processor busy.
            let mut ahead = [keys, values][half].as_ptr_range().end.cast::<Line>();
            for band in scores.iter_mut() {
                for line in &mut band[half] {
                    (0..DEPTH).for_each(|index| prefetch(ahead.wrapping_add(index)));
                    ahead = ahead.wrapping_add(DEPTH);
                    let weight = (V::load(line) - peak).exp2();
                    (*line, sum) = (weight.line(), sum + weight);
                }
            }
            fades[half] = (peaks[half] - peak).exp2();
            (peaks[half], sums[half]) = (peak, sums[half].mul_add(fades[half], sum));
        }
        add_weighted(values, scores, fades, mixed);
    }
    [[peaks[0].line(), peaks[1].line()], [sums[0].line(), sums[1].line()]]
}

/// The dot product of every vector of `bands` with every column.
#[inline(always)]
fn dots<V: Vector>(bands: &[Band], columns: &Columns, scores: &mut [Scores]) {
    for (band, scores) in bands.iter().zip(scores) {
        multiply::<V, false>(
            band,
            columns,
            None,
            #[inline(always)]
            |row, half, sums| scores[half][row] = sums.line(),
        );
    }
}

/// `columns = columns * fades + bands^T * weights`.
#[inline(always)]
fn add_weighted<V: Vector>(bands: &[Band], weights: &[Scores], fades: [V; 2], columns: &mut Columns) {
    for (index, columns) in columns.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        multiply_transposed::<V, false>(
            (&bands.as_flattened()[index / 2..], index % 2 * ROWS),
            weights.as_flattened(),
            [DEPTH, 2],
            bands.len(),
            #[inline(always)]
            |row, half, sums| columns[row][half] = V::load(&columns[row][half]).mul_add(fades[half], sums).line(),
        );
    }
}

/// `bands += weights * rows`.
#[inline(always)]
fn add_to_bands<V: Vector>(weights: &[Scores], rows: &[[Pair; QUERIES]; 2], bands: &mut [Band]) {
    for (weights, band) in weights.iter().zip(bands) {
        for (rows, blocks) in rows.iter().zip(band.as_chunks_mut::<2>().0) {
            multiply::<V, false>(
                weights,
                rows,
                None,
                #[inline(always)]
                |row, half, sums| blocks[half][row] = (V::load(&blocks[half][row]) + sums).line(),
            );
        }
    }
}

/// The weights `P` are computed again. With `dS = P (dO V^T - dO . O)`: `dV = P^T dO`, `dK = dS^T Q`, `dQ = dS K`.
pub fn backward(cpu: &Cpu, qkv: &Features, attended: &Attended, d_output: &Features) -> Result<Features> {
    let log_sums = Floats::of(attended.log_sums.as_ref().context("attention kept no sums")?)?;
    let (floats, output, d_floats) =
        (Floats::of(qkv.view())?, Floats::of(attended.output.view())?, Floats::of(d_output.view())?);
    let (floats, output, d_floats, dims) = (&*floats, &*output, &*d_floats, qkv.dims());
    let mut result = cpu.pool.take_for(dims);
    let shared = Disjoint::new(&mut result);
    log_sums.par_chunks_exact((dims[1] * dims[2]).next_multiple_of(QUERIES)).enumerate().for_each(|(index, log_sums)| {
        let ([queries, keys, values], mixed) = ([0, 1, 2].map(|part| Head::new(dims, index, 3, part)), Head::new(d_output.dims(), index, 1, 0));
        let operands = [keys.bands(cpu, floats), values.bands(cpu, floats)];
        let mut gradients = [0, 1].map(|_| cpu.pool.zeros(operands[0].len()));
        for (panel, log_sums) in log_sums.as_chunks::<LANES>().0.as_chunks::<2>().0.iter().enumerate() {
            let mut expected = [[0.0; LANES]; 2];
            for (lane, token) in mixed.queries(panel) {
                let products = mixed.vector(output, token).iter().zip(mixed.vector(d_floats, token));
                expected.as_flattened_mut()[lane] = products.map(|(a, b)| a * b).sum();
            }
            let columns = [queries.columns(floats, panel, SCALE * LOG2_E), mixed.columns(d_floats, panel, 1.0)];
            let (rows, mut d_queries) = ([queries.rows(floats, panel), mixed.rows(d_floats, panel)], Aligned(NO_COLUMNS));
            dispatch!(cpu.isa, V => {
                let mut scratch = Aligned([[[[[0.0; LANES]; ROWS]; 2]; SPAN]; 2]);
                for first in (0..keys.tokens.div_ceil(ROWS)).step_by(SPAN) {
                    let span = first..keys.tokens.div_ceil(ROWS).min(first + SPAN);
                    for which in 0..2 {
                        dots::<V>(&as_bands(&operands[which])[span.clone()], &columns[which].0, &mut scratch.0[which]);
                    }
                    let [first, second] = &mut scratch.0;
                    for (first, second) in first.iter_mut().zip(second).take(span.len()) {
                        for half in 0..2 {
                            for (first, second) in first[half].iter_mut().zip(&mut second[half]) {
                                let weight = (V::load(first) - V::load(&log_sums[half])).exp2();
                                *first = (weight * (V::load(second) - V::load(&expected[half])) * V::splat(SCALE)).line();
                                *second = weight.line();
                            }
                        }
                    }
                    add_weighted(&as_bands(&operands[0])[span.clone()], &scratch.0[0], [V::splat(1.0); 2], &mut d_queries.0);
                    for which in 0..2 {
                        let bands = &mut gradients[which].as_chunks_mut().0.as_chunks_mut().0[span.clone()];
                        add_to_bands::<V>(&scratch.0[which], &rows[which].0, bands);
                    }
                }
            });
            for (lane, token) in queries.queries(panel) {
                // SAFETY: only this task has this head.
                let target = unsafe { queries.vector_mut(shared, token) };
                target.iter_mut().zip(&d_queries.0).for_each(|(value, pair)| *value = pair.as_flattened()[lane]);
            }
        }
        for (head, gradient) in [keys, values].into_iter().zip(&gradients) {
            for token in 0..head.tokens {
                // SAFETY: only this task has this head.
                let target = unsafe { head.vector_mut(shared, token) }.as_chunks_mut().0;
                target.iter_mut().zip(&as_bands(gradient)[token / ROWS]).for_each(|(line, block)| *line = block[token % ROWS]);
            }
        }
    });
    result.into_features(dims)
}
