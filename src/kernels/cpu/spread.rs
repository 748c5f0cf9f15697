//! The way into the products: pixels become the left operands of every position of their tiles.

use rayon::prelude::*;

use super::Cpu;
use super::memory::{Buffer, with_scratch};
use super::product::{Block, ROWS, quantise, quantum};
use super::reader::{Reader, Window};
use super::tiles::{Tile, Transform};
use super::vector::{LANES, Line, Vector, dispatch};

/// An output picture cut into tiles, which are numbered row by row. [`ROWS`] of them in a row make a band.
#[derive(Clone, Copy)]
pub struct Grid {
    across: usize,
    tiles: usize,
}

/// Tiles of one band that lie side by side.
pub struct Run {
    /// The first one's place in its band.
    pub slot: usize,
    /// Its row and column in the grid.
    pub at: [usize; 2],
    pub count: usize,
}

impl Grid {
    pub fn new(tile: &Tile, height: usize, width: usize) -> Self {
        let across = width.div_ceil(tile.writes);
        Self { across, tiles: height.div_ceil(tile.writes) * across }
    }

    pub fn bands(self) -> usize {
        self.tiles.div_ceil(ROWS)
    }

    /// The tiles of a band, at most `longest` at a time.
    pub fn runs(self, band: usize, longest: usize) -> impl Iterator<Item = Run> {
        let (mut next, end) = (band * ROWS, self.tiles.min((band + 1) * ROWS));
        std::iter::from_fn(move || {
            let at = [next / self.across, next % self.across];
            let run = Run { slot: next % ROWS, at, count: longest.min(self.across - at[1]).min(end - next) };
            next += run.count;
            (run.count > 0).then_some(run)
        })
    }
}

/// How a picture is spread.
#[derive(Clone, Copy)]
pub struct Spread {
    tile: &'static Tile,
    transform: Transform,
    reads: usize,
    step: usize,
    window: Window,
    /// The lines along the summed axis.
    depth: usize,
    /// Whether the operands are pairs of i16.
    pairs: bool,
}

/// The operands of some bands: for each band and position, the blocks along the summed axis.
pub struct Operands {
    lines: Buffer,
    /// The blocks from one band to the next. It is odd, so that bands do not share cache sets.
    pub stride: usize,
    /// The blocks of one position.
    pub depth: usize,
    positions: usize,
}

impl Operands {
    /// The blocks from those of `band` and `position` to the end.
    #[inline(always)]
    pub fn from(&self, band: usize, position: usize) -> &[Block] {
        &self.lines.as_chunks().0[band * self.stride + position * self.depth..]
    }

    /// For pairs of i16, what each row's unit stands for. They follow the band's last position.
    #[inline(always)]
    pub fn quanta(&self, band: usize, position: usize) -> &[f32; ROWS] {
        &self.from(band, self.positions).as_flattened().as_flattened().as_chunks().0[position]
    }
}

impl Spread {
    /// For a convolution's input of `depth` lines a pixel, or a patch if the tile is direct.
    pub fn input(tile: &'static Tile, window: Window, depth: usize, pairs: bool) -> Self {
        Self { tile, transform: tile.input, reads: tile.reads, step: tile.step, window, depth, pairs }
    }

    /// For the gradient of its output.
    pub fn output_gradient(tile: &'static Tile, depth: usize) -> Self {
        let (transform, side) = (tile.output_gradient, tile.writes);
        Self { tile, transform, reads: side, step: side, window: Window::POINT, depth, pairs: false }
    }

    /// The operands of `count` bands, where `source` gives each one's picture and its number there.
    pub fn bands<'a>(
        &self,
        cpu: &Cpu,
        grid: Grid,
        count: usize,
        source: impl Fn(usize) -> (Reader<'a>, usize) + Sync,
    ) -> Operands {
        let (positions, depth) = (self.tile.positions(), if self.pairs { self.depth / 2 } else { self.depth });
        // The spare blocks hold the quanta, and give an odd depth something to read as its last pair's second half.
        let stride = (positions * depth + positions.div_ceil(LANES)) | 1;
        let mut lines = cpu.pool.take(count * stride * ROWS);
        let fewest = (1024 / (positions * self.depth)).max(1);
        let bands = lines.par_chunks_exact_mut(stride * ROWS).enumerate().with_min_len(fewest);
        bands.for_each(|(index, target)| {
            let (reader, band) = source(index);
            if (band + 1) * ROWS > grid.tiles {
                target.fill([0.0; LANES]);
            }
            with_scratch(self.scratch().iter().sum(), |scratch| {
                grid.runs(band, self.longest_run()).for_each(|run| self.run(cpu, &reader, &run, scratch, target));
            });
        });
        Operands { lines, stride, depth, positions }
    }

    /// Long runs read fewer pixels twice; short ones stay in the cache.
    fn longest_run(&self) -> usize {
        (24 / self.depth).clamp(2, ROWS)
    }

    /// The lines for a run's pixels, for their transform down the columns, and for one tile before it is rounded.
    fn scratch(&self) -> [usize; 3] {
        let row = ((self.longest_run() - 1) * self.step + self.reads) * self.depth;
        [self.reads * row, self.tile.points * row, self.tile.positions() * self.depth]
    }

    fn run(&self, cpu: &Cpu, reader: &Reader, run: &Run, scratch: &mut [Line], band: &mut [Line]) {
        let (isa, depth, points, [first, second, _]) = (cpu.isa, self.depth, self.tile.points, self.scratch());
        let (pixels, rest) = scratch.split_at_mut(first);
        let (columns, unrounded) = rest.split_at_mut(second);
        let row = ((run.count - 1) * self.step + self.reads) * depth;
        if points == 1 {
            self.window.read(isa, reader, run.at, depth, &mut columns[..row]);
        } else {
            let [y, x] = [0, 1].map(|axis| (run.at[axis] * self.step) as isize - self.window.padding[axis] as isize);
            for (down, pixels) in pixels.chunks_exact_mut(row).take(self.reads).enumerate() {
                reader.read(isa, y + down as isize, x, pixels);
            }
            (self.transform)(isa, [1, 1, row], (pixels, [row, 0, 0, 1]), (columns, [row, 0, 0, 1]));
        }
        let along_rows = [depth, row, self.step * depth, 1];
        if !self.pairs {
            let position = depth * ROWS;
            let target = (&mut band[run.slot..], [position, points * position, 1, ROWS]);
            return (self.transform)(isa, [points, run.count, depth], (columns, along_rows), target);
        }
        for index in 0..run.count {
            let source = (&columns[index * self.step * depth..], along_rows);
            (self.transform)(isa, [points, 1, depth], source, (unrounded, [depth, points * depth, 0, 1]));
            dispatch!(isa, V => round::<V>(&unrounded[..points * points * depth], depth, run.slot + index, band));
        }
    }
}

/// Rounds each position of a tile to pairs of i16, as row `slot` of a band.
#[inline(always)]
fn round<V: Vector>(tile: &[Line], depth: usize, slot: usize, band: &mut [Line]) {
    let (blocks, quanta) = band.split_at_mut(tile.len() / 2 * ROWS);
    let quanta = quanta.as_flattened_mut().as_chunks_mut::<ROWS>().0;
    let (mut scales, positions) = ([0.0; 64], tile.len() / depth);
    for (lines, scale) in tile.chunks_exact(depth).zip(&mut scales) {
        let (mut even, mut odd) = (V::zero(), V::zero());
        for [low, high] in lines.as_chunks().0 {
            (even, odd) = (V::load(low).mul_add(V::load(low), even), V::load(high).mul_add(V::load(high), odd));
        }
        *scale = (even + odd).sum();
    }
    let mut units = [0.0; 64];
    for (scale, unit) in scales.iter_mut().zip(&mut units).take(positions.next_multiple_of(LANES)) {
        *unit = quantum(*scale);
        *scale = 1.0 / *unit;
    }
    let targets = blocks.as_chunks_mut::<ROWS>().0.chunks_exact_mut(depth / 2);
    for (position, (lines, blocks)) in tile.chunks_exact(depth).zip(targets).enumerate() {
        quanta[position][slot] = units[position];
        for ([low, high], block) in lines.as_chunks().0.iter().zip(blocks) {
            block[slot] = quantise(low, high, V::splat(scales[position]));
        }
    }
}
