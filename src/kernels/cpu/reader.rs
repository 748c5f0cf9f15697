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
    ///
    /// Lanes past the last channel hold the next pixel's values, which later meet zero weights or are dropped.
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

    /// Whole row `y`: the stored one where nothing is done to it, else read into `scratch`.
    pub fn row<'b>(&self, isa: Isa, y: usize, scratch: &'b mut [Line]) -> &'b [Line]
    where
        'a: 'b,
    {
        self.stored(y, 0, scratch.len()).unwrap_or_else(|| {
            self.read(isa, y as isize, 0, scratch);
            scratch
        })
    }

    #[inline(always)]
    fn stored(&self, y: usize, x: usize, length: usize) -> Option<&'a [Line]> {
        let ([(floats, channels), (_, more)], plain) = (self.parts, self.affine.is_none() && !self.silu);
        (plain && more == 0 && channels.is_multiple_of(LANES) && self.resample == Resample::Same)
            .then(|| &floats[(y * self.size[1] + x) * channels..].as_chunks().0[..length])
    }

    #[inline(always)]
    fn read_inside<V: Vector>(&self, y: usize, x: usize, pixels: &mut [Line]) {
        let (width, lines) = (self.size[1], self.lines());
        if let Some(stored) = self.stored(y, x, pixels.len()) {
            for (target, line) in pixels.iter_mut().zip(stored) {
                prefetch(std::ptr::from_ref(line).wrapping_add(stored.len()));
                *target = *line;
            }
            return;
        }
        let count = pixels.len() / lines;
        for line in 0..lines {
            let channel = line * LANES;
            let (floats, channels) = match self.parts {
                [(floats, channels), _] if channel < channels => (&floats[channel..], channels),
                [(_, before), (floats, channels)] => (&floats[channel - before..], channels),
            };
            let [slope, offset] = self.affine.map_or(&[[1.0; LANES], [0.0; LANES]], |affine| &affine[line]);
            let source = Source { floats, channels, affine: [V::load(slope), V::load(offset)], silu: self.silu, count };
            let targets = (0..count).map(|index| (x + index, index * lines + line));
            match self.resample {
                Resample::Same => {
                    for (x, target) in targets {
                        pixels[target] = source.at(y * width + x).line();
                    }
                }
                Resample::Up => {
                    for (x, target) in targets {
                        pixels[target] = source.at(y / 2 * width + x / 2).line();
                    }
                }
                Resample::Down => {
                    for (x, target) in targets {
                        let (top, bottom) = (2 * (y * width + x), 2 * (y * width + x) + width);
                        let sum = (source.at(top) + source.at(top + 1)) + (source.at(bottom) + source.at(bottom + 1));
                        pixels[target] = (sum * V::splat(0.25)).line();
                    }
                }
            }
        }
    }
}

/// One line of channels of every stored pixel.
struct Source<'a, V> {
    floats: &'a [f32],
    channels: usize,
    affine: [V; 2],
    silu: bool,
    /// The pixels of one read. As many to the right are likely to come next.
    count: usize,
}

impl<V: Vector> Source<'_, V> {
    #[inline(always)]
    fn at(&self, pixel: usize) -> V {
        prefetch(self.floats.as_ptr().wrapping_add((pixel + self.count) * self.channels));
        let x = V::load_first(&self.floats[pixel * self.channels..]).mul_add(self.affine[0], self.affine[1]);
        if self.silu { x / x.inverse_sigmoid(1.0) } else { x }
    }
}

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
