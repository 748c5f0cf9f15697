//! Writing pixels through everything that follows a convolution: bias, residual, activation, and the next norm's sums.

use super::isa::Isa;
use super::memory::Disjoint;
use super::vector::{LANES, Line, Vector, dispatch, prefetch};
use crate::kernels::{Activation, Resample};

/// Where a convolution's result goes.
pub struct Writer<'a> {
    pub output: Disjoint<'a>,
    pub dims: [usize; 4],
    pub bias: &'a [Line],
    pub residual: Option<(&'a [f32], Resample)>,
    pub activation: Activation,
}

/// Some neighbouring pixels of one row, and some of their channels.
pub struct Strip<'a> {
    /// The picture, row and column of the first pixel.
    pub at: [usize; 3],
    /// The first line of channels.
    pub first: usize,
    /// The pixels, as many lines each as `moments` has.
    pub values: &'a [Line],
    /// For each line, where the sums of the results and of their squares are added.
    pub moments: &'a mut [[Line; 2]],
}

impl Writer<'_> {
    /// Writes what of `strip` lies inside the output.
    ///
    /// # Safety
    /// No other thread may write the same channels of the same pixels.
    pub unsafe fn write(&self, isa: Isa, strip: Strip) {
        if strip.at[1] < self.dims[1] {
            dispatch!(isa, V => self.write_row::<V>(strip));
        }
    }

    #[inline(always)]
    fn write_row<V: Vector>(&self, Strip { at: [picture, y, x], first, values, moments }: Strip) {
        let ([_, height, width, channels], lines) = (self.dims, moments.len());
        let (row, count) = (picture * height + y, (values.len() / lines).min(width - x));
        for (line, moments) in moments.iter_mut().enumerate().take(channels.div_ceil(LANES) - first) {
            let (channel, bias) = ((first + line) * LANES, V::load(&self.bias[first + line]));
            let (lanes, mut sum, mut squares) = (LANES.min(channels - channel), V::zero(), V::zero());
            for (index, x) in (x..x + count).enumerate() {
                let pixel = row * width + x;
                let mut value = V::load(&values[index * lines + line]) + bias;
                if let Some((floats, resample)) = self.residual {
                    let floats = &floats[channel..];
                    let index = match resample {
                        Resample::Same => pixel,
                        Resample::Up => row / 2 * (width / 2) + x / 2,
                        Resample::Down => 4 * row * width + 2 * x,
                    };
                    prefetch(floats.as_ptr().wrapping_add((index + count) * channels));
                    let mut residual = V::load_first(&floats[index * channels..]);
                    if resample == Resample::Down {
                        for neighbour in [1, 2 * width, 2 * width + 1] {
                            residual = residual + V::load_first(&floats[(index + neighbour) * channels..]);
                        }
                        residual = residual * V::splat(0.25);
                    }
                    value = value + residual;
                }
                value = match self.activation {
                    Activation::Identity => value,
                    Activation::Relu => V::zero().max(value),
                    Activation::Gelu => value.gelu(),
                    Activation::QuickGelu => value / value.inverse_sigmoid(1.702),
                };
                (sum, squares) = (sum + value, value.mul_add(value, squares));
                prefetch(self.output.address((pixel + count) * channels + channel));
                // SAFETY: the caller of `write` has these channels of this pixel alone.
                value.store_first(unsafe { self.output.part(pixel * channels + channel, lanes) });
            }
            *moments = [(V::load(&moments[0]) + sum).line(), (V::load(&moments[1]) + squares).line()];
        }
    }
}
