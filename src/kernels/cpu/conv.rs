//! The convolution: spread some bands of tiles, multiply them by each group of panels, and gather the results.
//!
//! Every sum has a fixed order, so how the work is cut, and among how many threads, changes no bit.

use anyhow::Result;
use rayon::prelude::*;

use super::Cpu;
use super::filter::{PackedFilter, Use};
use super::input::Input;
use super::memory::{Disjoint, Floats, with_scratch};
use super::norm;
use super::product::{Ahead, Pair, ROWS, multiply};
use super::spread::{Grid, Operands, Spread};
use super::vector::{LANES, Line, Vector, dispatch, prefetch};
use super::writer::{Strip, Writer};
use crate::kernels::{Activation, Conv, Features};

pub fn forward(cpu: &Cpu, op: &Conv) -> Result<Features> {
    let once;
    let filter = match op.filter.packed.as_ref().and_then(|packed| packed.downcast_ref()) {
        Some(packed) => packed,
        None => {
            once = PackedFilter::new(cpu, &op.filter, Use::Forward)?;
            &once
        }
    };
    convolve(cpu, op, filter, op.output_dims())
}

/// `op` with `filter` in place of its own, which gives a result of `dims`.
pub fn convolve(cpu: &Cpu, op: &Conv, filter: &PackedFilter, dims: [usize; 4]) -> Result<Features> {
    let ([pictures, height, width, channels], tile) = (dims, filter.tile);
    let input = Input::new(cpu, op)?;
    let readers = input.readers(tile);
    let residual = op.residual.as_ref().map(|(features, _)| Floats::of(features.view())).transpose()?;
    let mut output = cpu.pool.take_for(dims);
    let writer = Writer {
        output: Disjoint::new(&mut output),
        dims,
        bias: &filter.bias,
        residual: residual.as_deref().zip(op.residual.as_ref().map(|(_, resample)| *resample)),
        activation: op.activation,
    };
    let grid = Grid::new(tile, height, width);
    let job = Job { cpu, filter, grid, writer };
    let spread = Spread::input(tile, filter.window, filter.depth, filter.pairs);

    // Sums are gathered where a norm is likely to follow. Elsewhere a norm takes them itself.
    let (bands, lines) = (pictures * grid.bands(), 2 * filter.panels);
    let kept = if tile.points > 1 && op.activation == Activation::Identity { bands } else { 0 };
    let mut moments = cpu.pool.take(kept * lines * 2);
    let shared_moments = Disjoint::new(&mut moments);
    let tasks = job.tasks(bands);
    (0..tasks).into_par_iter().with_max_len(1).for_each(|task| {
        let (first, end) = (task * bands / tasks, (task + 1) * bands / tasks);
        let source = |index: usize| (readers[(first + index) / grid.bands()], (first + index) % grid.bands());
        let operands = spread.bands(cpu, grid, end - first, source);
        (0..filter.panels.div_ceil(filter.group)).into_par_iter().for_each(|group| {
            let lines_here = 2 * filter.group(group).1;
            let band_length = ROWS * lines_here * tile.positions();
            with_scratch((end - first + 2) * band_length + 2 * lines_here, |scratch| {
                let (sums, scratch) = scratch.split_at_mut(2 * lines_here);
                let (scratch, products) = scratch.split_at_mut(2 * band_length);
                match filter.pairs {
                    true => dispatch!(cpu.isa, V => job.multiply::<V, true>(&operands, group, products)),
                    false => dispatch!(cpu.isa, V => job.multiply::<V, false>(&operands, group, products)),
                }
                for (band, products) in (first..).zip(products.chunks_exact(band_length)) {
                    sums.fill([0.0; LANES]);
                    job.gather(band, group, products, scratch, sums.as_chunks_mut().0);
                    if band < kept {
                        let start = (band * lines + 2 * group * filter.group) * 2 * LANES;
                        // SAFETY: only this task has this band and this group.
                        unsafe { shared_moments.part(start, sums.len() * LANES) }.copy_from_slice(sums.as_flattened());
                    }
                }
            });
        });
    });

    let output = output.into_features(dims)?;
    if kept > 0 {
        norm::keep_moments(&output, norm::total(&moments, pictures, lines, channels))?;
    }
    Ok(output)
}

struct Job<'a> {
    cpu: &'a Cpu,
    filter: &'a PackedFilter,
    grid: Grid,
    writer: Writer<'a>,
}

impl Job<'_> {
    /// How many pieces to cut `bands` into. Each streams the whole filter, so a large filter wants long pieces; but
    /// short ones keep their operands in the cache.
    fn tasks(&self, bands: usize) -> usize {
        let (filter, threads) = (self.filter, rayon::current_num_threads());
        let longest = match (filter.tile.points, filter.bytes()) {
            (1, _) => 16,
            (_, ..=0x8_0000) => 2,
            (_, ..=0x80_0000) => 4 + 2 * usize::from(filter.pairs),
            _ => 8 + 3 * usize::from(filter.pairs),
        };
        // With many threads, shorter pieces until there is a piece or a group for each.
        let enough = threads.div_ceil(filter.panels.div_ceil(filter.group));
        let tasks = bands.div_ceil(longest).max(enough);
        if tasks > threads { tasks.next_multiple_of(threads) } else { tasks }.min(bands)
    }

    /// Fills `products` with, for each tile and line of the group's outputs, every position.
    #[inline(always)]
    fn multiply<V: Vector, const PAIRS: bool>(&self, operands: &Operands, group: usize, products: &mut [Line]) {
        let ((panels, members), positions) = (self.filter.group(group), self.filter.tile.positions());
        let (tile_length, depth) = (2 * members * positions, operands.depth);
        let bands = products.len() / (ROWS * tile_length);
        // The bands fetch the next panel between them.
        let share = size_of::<Pair>().div_ceil(bands);
        for (index, panel) in panels.enumerate() {
            let (position, member) = (index / members, index % members);
            for band in 0..bands {
                let left = &operands.from(band, position)[..depth];
                let (next_band, next_position) =
                    if band + 1 < bands { (band + 1, position) } else { (0, (index + 1) / members) };
                let ahead = Ahead {
                    left: operands.from(next_band, next_position).as_ptr(),
                    right: (panel.as_ptr_range().end.cast::<u8>().wrapping_add(band * depth * LANES * share), share),
                };
                let target = &mut products[band * ROWS * tile_length + 2 * member * positions + position..];
                let place = |row: usize, half: usize| row * tile_length + half * positions;
                (0..2 * ROWS).for_each(|index| prefetch(target.as_ptr().wrapping_add(place(index / 2, index % 2))));
                let quanta = PAIRS.then(|| (operands.quanta(band, position), &panel[panel.len() - 1]));
                multiply::<V, PAIRS>(
                    left,
                    panel,
                    Some(ahead),
                    #[inline(always)]
                    |row, half, mut sums| {
                        if let Some((rows, columns)) = quanta {
                            sums = sums.to_floats() * (V::splat(rows[row]) * V::load(&columns[half]));
                        }
                        target[place(row, half)] = sums.line();
                    },
                );
            }
        }
    }

    /// Transforms a band's products back into pixels and writes them.
    fn gather(&self, band: usize, group: usize, products: &[Line], scratch: &mut [Line], moments: &mut [[Line; 2]]) {
        let (isa, tile, lines) = (self.cpu.isa, self.filter.tile, moments.len());
        let (points, writes, positions) = (tile.points, tile.writes, tile.positions());
        let (picture, band) = (band / self.grid.bands(), band % self.grid.bands());
        for run in self.grid.runs(band, if points == 1 { ROWS } else { (16 / lines).max(1) }) {
            let (count, row) = (run.count * lines, run.count * writes * lines);
            let mut pixels = &products[run.slot * lines * positions..][..count * positions];
            if points > 1 {
                let (half, whole) = scratch.split_at_mut(count * writes * points);
                let source = (pixels, [points, 0, positions, 1]);
                (tile.output)(isa, [1, count, points], source, (half, [count * points, 0, points, 1]));
                let source = (&*half, [1, count * points, lines * points, points]);
                (tile.output)(isa, [writes, run.count, lines], source, (whole, [lines, row, writes * lines, 1]));
                pixels = whole;
            }
            for (down, values) in pixels.chunks_exact(row).take(writes).enumerate() {
                let at = [picture, run.at[0] * writes + down, run.at[1] * writes];
                // SAFETY: tiles do not overlap, and only this task has this band and this group.
                unsafe { self.writer.write(isa, Strip { at, first: 2 * group * self.filter.group, values, moments }) };
            }
        }
    }
}
