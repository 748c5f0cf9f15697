//! Reading pixels through everything that comes before a convolution: stacking, norm, SiLU, resampling and padding.

use super::isa::Isa;
use super::vector::{LANES, Line, Vector, dispatch, prefetch};
use crate::kernels::Resample;

/// One picture's feature maps as an operator sees them.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// The floats and channel count of the one or two maps that are stacked. An unused one has no channels.
    pub parts: [(&'a [f32], usize); 2],
    /// The stored height and width.
    pub size: [usize; 2],
    /// For each line of channels, what it is multiplied by and what is then added.
    pub affine: Option<&'a [[Line; 2]]>,
    pub silu: bool,
    pub resample: Resample,
}

impl<'a> Reader<'a> {
    /// Picture `index` of N x H x W x C floats, as it is.
    pub fn new(floats: &'a [f32], [_, height, width, channels]: [usize; 4], index: usize) -> Self {
        let length = height * width * channels;
        let parts = [(&floats[index * length..][..length], channels), (&[][..], 0)];
        Self { parts, size: [height, width], affine: None, silu: false, resample: Resample::Same }
    }

    pub fn channels(&self) -> usize {
        self.parts[0].1 + self.parts[1].1
    }

    /// The lines that hold a pixel.
    pub fn lines(&self) -> usize {
        self.channels().div_ceil(LANES)
    }

    /// Fills `pixels` with row `y` from column `x` on, [`Reader::lines`] each. Outside the picture they are zero.
    pub fn read(&self, isa: Isa, y: isize, x: isize, pixels: &mut [Line]) {
        let (lines, [height, width]) = (self.lines(), self.size.map(|side| self.resample.side(side) as isize));
        let count = if (0..height).contains(&y) { (pixels.len() / lines) as isize } else { 0 };
        let (start, end) = ((-x).clamp(0, count) as usize, (width - x).clamp(0, count) as usize);
        pixels[..start * lines].fill([0.0; LANES]);
        pixels[end * lines..].fill([0.0; LANES]);
        let (inside, y, x) = (&mut pixels[start * lines..end * lines], y as usize, (x + start as isize) as usize);
        if !inside.is_empty() {
            dispatch!(isa, V => self.read_inside::<V>(y, x, inside));
        }
    }

    #[inline(always)]
    fn read_inside<V: Vector>(&self, y: usize, x: usize, pixels: &mut [Line]) {
        let (width, lines) = (self.size[1], self.lines());
        let pixels = pixels.chunks_exact_mut(lines).zip(x..);
        match self.resample {
            Resample::Same => {
                for (pixel, x) in pixels {
                    self.pixel::<V, false>(y * width + x, pixel);
                }
            }
            Resample::Up => {
                for (pixel, x) in pixels {
                    self.pixel::<V, false>(y / 2 * width + x / 2, pixel);
                }
            }
            Resample::Down => {
                for (pixel, x) in pixels {
                    pixel.fill([0.0; LANES]);
                    for corner in 0..4 {
                        self.pixel::<V, true>((2 * y + corner / 2) * width + 2 * x + corner % 2, pixel);
                    }
                }
            }
        }
    }

    /// Writes stored pixel `index` to `pixel` or, with `QUARTER`, adds a quarter of it.
    #[inline(always)]
    fn pixel<V: Vector, const QUARTER: bool>(&self, index: usize, pixel: &mut [Line]) {
        let [first, second] =
            [0, 1].map(|part| &self.parts[part].0[index * self.parts[part].1..][..self.parts[part].1]);
        if first.len().is_multiple_of(LANES) && second.len().is_multiple_of(LANES) {
            let mut number = 0;
            for floats in [first, second] {
                for line in floats.as_chunks().0 {
                    // The tiles to the right come next.
                    prefetch(line.as_ptr().wrapping_add(AHEAD * floats.len()));
                    self.line::<V, QUARTER>(number, line, &mut pixel[number]);
                    number += 1;
                }
            }
        } else {
            let mut floats = first.iter().chain(second);
            for (number, target) in pixel.iter_mut().enumerate() {
                let mut line = [0.0; LANES];
                line.iter_mut().zip(floats.by_ref()).for_each(|(lane, value)| *lane = *value);
                self.line::<V, QUARTER>(number, &line, target);
            }
        }
    }

    #[inline(always)]
    fn line<V: Vector, const QUARTER: bool>(&self, number: usize, line: &Line, target: &mut Line) {
        let mut x = V::load(line);
        if let Some(affine) = self.affine {
            x = x.mul_add(V::load(&affine[number][0]), V::load(&affine[number][1]));
        }
        if self.silu {
            x = x / x.inverse_sigmoid(1.0);
        }
        *target = if QUARTER { x.mul_add(V::splat(0.25), V::load(target)) } else { x }.line();
    }
}

/// How many pixels ahead to prefetch.
const AHEAD: usize = 16;

/// Where a convolution looks: its kernel, stride and padding.
#[derive(Clone, Copy)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: usize,
    pub padding: [usize; 2],
}

impl Window {
    /// Each pixel alone.
    pub const POINT: Self = Self { kernel: [1, 1], stride: 1, padding: [0, 0] };

    /// Fills `patches` with the window at each output pixel of row `y` from column `x` on, `lines` each.
    pub fn read(&self, isa: Isa, reader: &Reader, [y, x]: [usize; 2], lines: usize, patches: &mut [Line]) {
        let corner = |axis: usize, at: usize| (at * self.stride) as isize - self.padding[axis] as isize;
        let ([rows, columns], channels) = (self.kernel, reader.channels());
        if self.kernel == [1, 1] && self.stride == 1 {
            return reader.read(isa, corner(0, y), corner(1, x), patches);
        }
        // A patch's channels follow each other without gaps, so that three channels do not cost sixteen.
        let span = (patches.len() / lines - 1) * self.stride + columns;
        let mut row = vec![[0.0; LANES]; span * reader.lines()];
        patches.chunks_exact_mut(lines).for_each(|patch| patch[lines - 1] = [0.0; LANES]);
        for down in 0..rows {
            reader.read(isa, corner(0, y) + down as isize, corner(1, x), &mut row);
            for (index, patch) in patches.chunks_exact_mut(lines).enumerate() {
                let targets = patch.as_flattened_mut()[down * columns * channels..].chunks_exact_mut(channels);
                let pixels = row.chunks_exact(reader.lines()).skip(index * self.stride).take(columns);
                pixels
                    .zip(targets)
                    .for_each(|(pixel, target)| target.copy_from_slice(&pixel.as_flattened()[..channels]));
            }
        }
    }
}
