//! A filter's gradient, on the convolution's own tiles: `dg = G^T [sum over tiles of (B^T d B) . (A dY A^T)] G`.

use anyhow::Result;
use candle_core::Tensor;
use rayon::prelude::*;

use super::Cpu;
use super::filter::{PANEL, Use, takes_pairs, tile_for};
use super::input::Input;
use super::memory::{Floats, modify, with_scratch};
use super::product::{Block, Pair, ROWS, multiply_transposed, quantise, quantum};
use super::reader::{Reader, Window};
use super::spread::{Grid, Operands, Spread};
use super::vector::{LANES, Line, Vector, dispatch};
use crate::kernels::{Features, Filter};

/// The bands whose products are summed at a time.
const SLAB: usize = 32;

/// Adds to `gradient`, which has the filter's shape.
pub fn add(cpu: &Cpu, filter: &Filter, input: &Input, d_output: &Features, gradient: &Tensor) -> Result<()> {
    let (tile, dims) = (tile_for(filter, Use::Forward), d_output.dims());
    let (depth, panels) = (filter.inputs.div_ceil(LANES), filter.outputs.div_ceil(PANEL));
    let (readers, d_floats) = (input.readers(tile), Floats::of(d_output.view())?);
    let d_readers: Vec<_> = (0..dims[0]).map(|picture| Reader::new(&d_floats, dims, picture)).collect();
    let inputs = Spread::input(tile, Window { padding: filter.padding, ..Window::POINT }, depth, false);
    let outputs = Spread::output_gradient(tile, filter.outputs.div_ceil(LANES));

    // For each position and panel, the pair of lines of each input.
    let (panel_length, grid) = (depth * LANES * 2, Grid::new(tile, dims[1], dims[2]));
    let mut sums = cpu.pool.take(tile.positions() * panels * panel_length);
    let (bands, pairs) = (dims[0] * grid.bands(), takes_pairs(cpu, filter));
    for first in (0..bands).step_by(SLAB) {
        let count = SLAB.min(bands - first);
        let spread = |spread: &Spread, readers: &[Reader]| {
            let source = |index: usize| (readers[(first + index) / grid.bands()], (first + index) % grid.bands());
            spread.bands(cpu, grid, count, source)
        };
        let (left, right) = rayon::join(|| spread(&inputs, &readers), || spread(&outputs, &d_readers));
        sums.par_chunks_exact_mut(panels * panel_length).enumerate().for_each(|(position, sums)| {
            let slab = Slab { bands: count, position, pairs };
            with_scratch(depth.div_ceil(2) * slab.strip_length(), |inputs| {
                for (index, strip) in inputs.chunks_exact_mut(slab.strip_length()).enumerate() {
                    dispatch!(cpu.isa, V => slab.gather::<V>(&left, index, strip));
                }
                sums.par_chunks_exact_mut(panel_length).enumerate().for_each(|(panel, sums)| {
                    with_scratch(slab.strip_length(), |outputs| {
                        dispatch!(cpu.isa, V => slab.gather::<V>(&right, panel, outputs));
                        match pairs {
                            true => dispatch!(cpu.isa, V => multiply::<V, true>(inputs, outputs, first > 0, sums)),
                            false => dispatch!(cpu.isa, V => multiply::<V, false>(inputs, outputs, first > 0, sums)),
                        }
                    });
                });
            });
        });
    }

    let (side, points, sums) = (tile.taps, tile.points, &*sums);
    let (taps, position) = (side * side, panels * panel_length);
    modify(gradient, |gradient| {
        gradient.par_chunks_mut(PANEL * filter.inputs * taps).enumerate().for_each(|(panel, gradient)| {
            let (mut half, mut plain) = (cpu.pool.take(side * points * PANEL), cpu.pool.take(taps * PANEL));
            for line in 0..depth {
                let source = (&sums[panel * panel_length + line * PANEL..], [points * position, 0, position, 1]);
                (tile.filter_gradient)(cpu.isa, [1, points, PANEL], source, (&mut half, [points * PANEL, 0, PANEL, 1]));
                let (source, target) = ([PANEL, points * PANEL, 2, 1], [2, 2 * side, 2 * taps, 1]);
                (tile.filter_gradient)(cpu.isa, [side, LANES, 2], (&half, source), (&mut plain, target));
                let rows = plain.as_flattened().as_chunks::<PANEL>().0;
                for (column, gradient) in gradient.chunks_exact_mut(filter.inputs * taps).enumerate() {
                    gradient[line * LANES * taps..].iter_mut().zip(rows).for_each(|(sum, row)| *sum += row[column]);
                }
            }
        })
    })
}

/// One position of some bands. The sum runs over their tiles, so 32 channels of them are gathered into a strip: two
/// blocks for each band, or for each two bands as pairs of i16, and then what each channel's unit stands for.
#[derive(Clone, Copy)]
struct Slab {
    bands: usize,
    position: usize,
    pairs: bool,
}

impl Slab {
    fn strip_length(self) -> usize {
        2 * ROWS * if self.pairs { self.bands.div_ceil(2) } else { self.bands } + 2
    }

    #[inline(always)]
    fn gather<V: Vector>(self, operands: &Operands, index: usize, strip: &mut [Line]) {
        let (blocks, quanta) = strip.split_at_mut(strip.len() - 2);
        let targets = blocks.as_chunks_mut::<ROWS>().0.as_chunks_mut::<2>().0;
        for half in 0..2 {
            let block = |band: usize| -> &Block {
                if band < self.bands {
                    &operands.from(band, self.position)[2 * index + half]
                } else {
                    &[[0.0; LANES]; ROWS]
                }
            };
            if !self.pairs {
                targets.iter_mut().enumerate().for_each(|(band, target)| target[half] = *block(band));
                continue;
            }
            let mut squares = V::zero();
            for band in 0..self.bands {
                let mut sum = V::zero();
                for line in block(band) {
                    sum = V::load(line).mul_add(V::load(line), sum);
                }
                squares = squares + sum;
            }
            quanta[half] = squares.line();
            quanta[half].iter_mut().for_each(|squares| *squares = quantum(*squares));
            let scale = V::splat(1.0) / V::load(&quanta[half]);
            for (number, target) in targets.iter_mut().enumerate() {
                for ((target, low), high) in target[half].iter_mut().zip(block(2 * number)).zip(block(2 * number + 1)) {
                    *target = quantise(low, high, scale);
                }
            }
        }
    }
}

/// Every strip of `inputs` times the strip `outputs`, written to `sums` or added to them.
#[inline(always)]
fn multiply<V: Vector, const PAIRS: bool>(inputs: &[Line], outputs: &[Line], add: bool, sums: &mut [Line]) {
    let (right, columns) = outputs.as_chunks::<ROWS>();
    let sums: &mut [[Pair; ROWS]] = sums.as_chunks_mut().0.as_chunks_mut().0;
    for (strip, sums) in inputs.chunks_exact(outputs.len()).zip(sums.chunks_mut(PANEL / ROWS)) {
        let (left, rows) = strip.as_chunks::<ROWS>();
        for (index, sums) in sums.iter_mut().enumerate() {
            multiply_transposed::<V, PAIRS>(
                (&left[index / 2..], index % 2 * ROWS),
                right,
                [2, 2],
                right.len() / 2,
                #[inline(always)]
                |row, half, mut sum| {
                    if PAIRS {
                        let unit = V::splat(rows.as_flattened()[index * ROWS + row]);
                        sum = sum.to_floats() * unit * V::load(&columns[half]);
                    }
                    sums[row][half] = if add { sum + V::load(&sums[row][half]) } else { sum }.line();
                },
            );
        }
    }
}
