//! A convolution's geometry as the kernels read it.

use crate::kernels::{Filter, Resample};

/// `Window` in cuda/device/layout.h, which explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Window {
    pub pictures: u32,
    pub height: u32,
    pub width: u32,
    pub pieces: u32,
    pub rows: u32,
    pub columns: u32,
    pub outputs: u32,
    pub padded_outputs: u32,
    pub kernel: [u32; 2],
    pub stride: u32,
    pub padding: [u32; 2],
    pub doubling: u32,
}

/// Whether a filter is of the U-Net's kinds: 1x1 or 3x3, and keeping the size.
pub fn keeps_size(filter: &Filter) -> bool {
    filter.stride == 1 && matches!((filter.kernel, filter.padding), ([1, 1], [0, 0]) | ([3, 3], [1, 1]))
}

impl Window {
    /// For `filter` on no picture yet, where 16 bytes hold `piece` values.
    pub fn of(filter: &Filter, piece: usize) -> Self {
        let window = Self::between(filter.inputs, filter.outputs, filter, piece);
        if filter.resample == Resample::Up && keeps_size(filter) && filter.kernel == [3, 3] {
            return Self { kernel: [2, 2], doubling: 1, ..window };
        }
        window
    }

    /// The window of `filter` between other numbers of channels, and without its resampling.
    pub fn between(inputs: usize, outputs: usize, filter: &Filter, piece: usize) -> Self {
        // The sweeps write eight channels at a time, and the tiled kernel reads four pieces.
        let multiple = if keeps_size(filter) { 32 } else { 8 };
        Self {
            pictures: 0,
            height: 0,
            width: 0,
            pieces: (inputs.next_multiple_of(multiple) / piece) as u32,
            rows: 0,
            columns: 0,
            outputs: outputs as u32,
            padded_outputs: outputs.next_multiple_of(32) as u32,
            kernel: filter.kernel.map(|side| side as u32),
            stride: filter.stride as u32,
            padding: filter.padding.map(|side| side as u32),
            doubling: 0,
        }
    }

    /// The same window on an input of these dimensions.
    pub fn on(self, dims: [usize; 4]) -> Self {
        let [pictures, height, width, _] = dims.map(|length| length as u32);
        let side = |length, axis: usize| {
            (length + 2 * self.padding[axis] - self.kernel[axis] - self.doubling) / self.stride + 1
        };
        Self { pictures, height, width, rows: side(height, 0), columns: side(width, 1), ..self }
    }

    /// The result's pictures, height, width and channels.
    pub fn result_dims(&self) -> [usize; 4] {
        [self.pictures, self.rows << self.doubling, self.columns << self.doubling, self.outputs].map(|n| n as usize)
    }

    pub fn phases(&self) -> usize {
        1 + 3 * self.doubling as usize
    }

    /// The length of the packed filter, in words of four bytes.
    pub fn packed_words(&self) -> usize {
        let pieces = self.phases() * (self.kernel[0] * self.kernel[1] * self.pieces) as usize;
        (4 * pieces + 1) * self.padded_outputs as usize
    }
}
