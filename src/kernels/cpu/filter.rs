//! Filters, transformed and laid out in the order in which the products read them.

use anyhow::Result;
use rayon::prelude::*;

use super::Cpu;
use super::memory::{Buffer, Floats};
use super::product::{Pair, quantise, quantum};
use super::reader::Window;
use super::tiles::{DIRECT, DOUBLING, FOUR, Tile};
use super::vector::{LANES, Line, Vector, dispatch};
use crate::kernels::{Filter, Resample};

/// The outputs of a panel: the columns of one product.
pub const PANEL: usize = 2 * LANES;

/// The most panels of a group.
const GROUP: usize = 3;

/// What a filter is packed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// The convolution itself.
    Forward,
    /// The convolution of the output's gradient that gives the input's: inputs and outputs swap, and the taps turn.
    Reversed,
}

/// The right operands of a convolution: for each group of panels, position and panel, the steps of the summed axis.
pub struct PackedFilter {
    pub tile: &'static Tile,
    pub window: Window,
    /// The lines along the summed axis.
    pub depth: usize,
    /// Whether the operands are pairs of i16. A panel's steps are then followed by what its columns' units stand for.
    pub pairs: bool,
    pub panels: usize,
    /// The panels that are multiplied while a left operand is in the cache.
    pub group: usize,
    pub bias: Vec<Line>,
    lines: Buffer,
}

/// The tile with the fewest multiplications that suits a filter.
pub fn tile_for(filter: &Filter, usage: Use) -> &'static Tile {
    if filter.kernel != [3, 3] || filter.stride != 1 {
        &DIRECT
    } else if filter.resample == Resample::Up && filter.padding == [1, 1] && usage != Use::Reversed {
        &DOUBLING
    } else {
        &FOUR
    }
}

/// Whether a filter's products are of i16. The thin first and last layers would gain nothing, and their error would go
/// straight into the picture.
pub fn takes_pairs(cpu: &Cpu, filter: &Filter) -> bool {
    cpu.pairs && filter.inputs.is_multiple_of(PANEL) && filter.outputs.is_multiple_of(PANEL)
}

impl PackedFilter {
    pub fn new(cpu: &Cpu, filter: &Filter, usage: Use) -> Result<Self> {
        let reversed = usage == Use::Reversed;
        let (inputs, outputs) =
            if reversed { (filter.outputs, filter.inputs) } else { (filter.inputs, filter.outputs) };
        let pairs = takes_pairs(cpu, filter);
        let (tile, all_taps) = (tile_for(filter, usage), filter.kernel[0] * filter.kernel[1]);
        // A direct tile sums over the taps too; the others transform them.
        let (taps, summed) = (tile.taps * tile.taps, inputs * all_taps / (tile.taps * tile.taps));
        let (depth, panels) = (summed.div_ceil(LANES), outputs.div_ceil(PANEL));
        let group = panels.div_ceil(panels.div_ceil(GROUP));
        let (steps, positions) = (Self::steps_of(depth, pairs), tile.positions());

        let weights = Floats::of(&filter.weight.value)?;
        let weights = &*weights;
        let (output_stride, input_stride) =
            if reversed { (all_taps, outputs * all_taps) } else { (inputs * all_taps, all_taps) };
        // The taps of sixteen steps of a panel.
        let gather = |panel: usize, line: usize, target: &mut [Line]| {
            target.fill([0.0; LANES]);
            let columns = PANEL.min(outputs - panel * PANEL);
            let rows = target.as_flattened_mut().as_chunks_mut::<PANEL>().0.chunks_exact_mut(taps);
            for (step, rows) in (line * LANES..summed).zip(rows) {
                for (tap, row) in (step / inputs..).zip(rows) {
                    let tap = if reversed { all_taps - 1 - tap } else { tap };
                    let first = panel * PANEL * output_stride + step % inputs * input_stride + tap;
                    for (column, value) in row[..columns].iter_mut().enumerate() {
                        *value = weights[first + column * output_stride];
                    }
                }
            }
        };
        // Writes a panel in f32, with its positions `stride` lines apart.
        let transform = |panel: usize, target: &mut [Line], stride: usize| {
            let (side, points) = (tile.taps, tile.points);
            let (mut plain, mut half) = (cpu.pool.take(2 * LANES * taps), cpu.pool.take(2 * LANES * points * side));
            for line in 0..depth {
                gather(panel, line, &mut plain);
                let between = [2 * LANES * side, 2 * LANES, 2, 1];
                (tile.filter)(cpu.isa, [side, LANES, 2], (&plain, [2 * side, 2, 2 * taps, 1]), (&mut half, between));
                let target = (&mut target[line * 2 * LANES..], [stride, points * stride, 0, 1]);
                (tile.filter)(cpu.isa, [points, 1, 2 * LANES], (&half, [2 * LANES, 2 * LANES * side, 0, 1]), target);
            }
        };

        let mut lines = cpu.pool.take(panels * positions * steps * 2);
        lines.par_chunks_mut(group * positions * steps * 2).enumerate().for_each(|(index, lines)| {
            let stride = lines.len() / positions;
            for member in 0..stride / (2 * steps) {
                let (panel, target) = (index * group + member, &mut lines[member * steps * 2..]);
                if pairs {
                    let mut unrounded = cpu.pool.take(positions * depth * LANES * 2);
                    transform(panel, &mut unrounded, depth * LANES * 2);
                    for (from, to) in unrounded.chunks_exact(depth * LANES * 2).zip(target.chunks_mut(stride)) {
                        dispatch!(cpu.isa, V => round::<V>(from.as_chunks().0, &mut to.as_chunks_mut().0[..steps]));
                    }
                } else {
                    transform(panel, target, stride);
                }
            }
        });

        let mut bias = vec![[0.0; LANES]; 2 * panels];
        if !reversed {
            bias.as_flattened_mut()[..outputs].copy_from_slice(&Floats::of(&filter.bias.value)?);
        }
        let window = Window { kernel: filter.kernel, stride: filter.stride, padding: filter.padding };
        Ok(Self { tile, window, depth, pairs, panels, group, bias, lines })
    }

    fn steps_of(depth: usize, pairs: bool) -> usize {
        if pairs { depth * LANES / 2 + 1 } else { depth * LANES }
    }

    /// The operands of a group, position by position and then panel by panel, and how many panels it has.
    pub fn group(&self, index: usize) -> (std::slice::ChunksExact<'_, Pair>, usize) {
        let steps = Self::steps_of(self.depth, self.pairs);
        let (panel, members) = (self.tile.positions() * steps, self.group.min(self.panels - index * self.group));
        (self.lines.as_chunks().0[index * self.group * panel..][..members * panel].chunks_exact(steps), members)
    }

    /// The bytes that a convolution streams.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.lines)
    }
}

/// Rounds one position of a panel. A word pairs steps sixteen apart, as the left operand's does.
#[inline(always)]
fn round<V: Vector>(from: &[Pair], to: &mut [Pair]) {
    for half in 0..2 {
        let mut squares = V::zero();
        for step in from {
            squares = V::load(&step[half]).mul_add(V::load(&step[half]), squares);
        }
        let quanta = squares.line().map(quantum);
        let scale = V::splat(1.0) / V::load(&quanta);
        for (word, to) in to.iter_mut().enumerate().take(from.len() / 2) {
            let low = word / LANES * 2 * LANES + word % LANES;
            to[half] = quantise(&from[low][half], &from[low + LANES][half], scale);
        }
        to[from.len() / 2][half] = quanta;
    }
}
