//! Convolutions and their gradients. See device/conv.cuh, conv_hopper.cuh and weight_gradient.cuh.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::{address, launch, optional_address};
use super::norm::Source;
use super::window::{Window, keeps_size};
use crate::kernels::{Activation, Conv, ConvGradients, Features, Filter, Resample};

/// The side of the tiled kernel's tiles.
const TILE: u32 = 16;

/// What a convolution reads and writes besides its input.
#[derive(Default)]
#[repr(C)]
struct Ends {
    filter: u64,
    residual: u64,
    result: u64,
    residual_halved: u32,
    activation: u32,
}

/// Which kernel runs a convolution. The choice never depends on the batch.
#[derive(Clone, Copy)]
enum Route {
    Portable,
    /// Hopper's, which can also gather the result's moments.
    Tiled {
        moments: bool,
    },
}

impl Cuda {
    /// The values of a piece of 16 bytes.
    pub(super) fn piece(&self) -> usize {
        16 / self.dtype.size_in_bytes()
    }

    fn channels_read(&self, window: &Window) -> usize {
        window.pieces as usize * self.piece()
    }

    /// The weights in the order in which the kernels read them. `transposed` ones carry gradients back.
    pub(super) fn packed(&self, filter: &Filter, window: Window, transposed: bool) -> Result<Tensor> {
        let packed = self.gpu.empty(DType::F32, window.packed_words())?;
        let grid = [window.padded_outputs as usize / 32, window.pieces.div_ceil(4) as usize, window.phases()];
        let inputs = if transposed { filter.outputs } else { filter.inputs };
        launch!(self.gpu, "pack", grid, [32, 4]; window, address(&filter.weight.value)?, address(&filter.bias.value)?,
            inputs as u32, u32::from(transposed), address(&packed)?)?;
        Ok(packed)
    }

    fn route(&self, op: &Conv, moments: bool) -> Route {
        let [_, height, width, _] = op.inputs[0].dims();
        let suits = keeps_size(&op.filter) && op.activation == Activation::Identity && height * width > 1;
        if self.tiled && suits { Route::Tiled { moments } } else { Route::Portable }
    }

    pub(super) fn convolve(&self, op: &Conv) -> Result<Features> {
        let (filter, window, normed) = (&op.filter, Window::of(&op.filter, self.piece()), self.normed(op)?);
        let packed = filter.packed.as_ref().and_then(|packed| packed.downcast_ref::<Tensor>());
        let packed = match packed.filter(|packed| packed.elem_count() == window.packed_words()) {
            Some(packed) => packed.clone(),
            None => self.packed(filter, window, false)?,
        };
        let mut ends = Ends { filter: address(&packed)?, activation: op.activation as u32, ..Ends::default() };
        let mut residual = None;
        if let Some((features, resample)) = &op.residual {
            let in_kernel = *resample == Resample::Up;
            let before = if in_kernel { Resample::Same } else { *resample };
            let residual = residual.insert(self.prepare(Source::bare(features), before, 1.0, filter.outputs)?);
            (ends.residual, ends.residual_halved) = (self.values(residual)?, in_kernel.into());
        }
        let source = Source { inputs: &op.inputs, normed: normed.as_ref(), silu: op.silu };
        let resample = if window.doubling == 1 { Resample::Same } else { filter.resample };
        // In the U-Net, these are the results that a norm reads next.
        let moments = filter.outputs.is_multiple_of(32) && (filter.kernel == [3, 3] || residual.is_some());
        self.apply(self.route(op, moments), source, resample, window, ends)
    }

    /// Applies a packed filter to `resample(source)`.
    fn apply(
        &self,
        route: Route,
        source: Source,
        resample: Resample,
        window: Window,
        mut ends: Ends,
    ) -> Result<Features> {
        let fused = matches!(route, Route::Tiled { .. })
            && resample == Resample::Same
            && source.inputs.iter().all(|input| input.dims()[3].is_multiple_of(32))
            && (source.normed.is_some() || !source.silu);
        let prepared =
            (!fused).then(|| self.prepare(source, resample, 1.0, self.channels_read(&window))).transpose()?;
        let source = prepared.as_ref().map_or(source, Source::bare);
        let window = window.on(source.dims());
        let (result, [pictures, .., outputs]) = (self.features(window.result_dims())?, window.result_dims());
        ends.result = self.values(&result)?;
        let Route::Tiled { moments } = route else {
            let pixels = pictures * (window.rows * window.columns) as usize;
            let grid = [pixels.div_ceil(128) * outputs.div_ceil(64), window.phases(), 1];
            launch!(self.gpu, "conv", grid, [128, 1]; window, self.values(&source.inputs[0])?, ends)?;
            return Ok(result);
        };
        let parts = (window.rows.div_ceil(TILE) * window.columns.div_ceil(TILE)) as usize * window.phases();
        let moments = moments.then(|| self.gpu.empty(DType::F32, (pictures, 2 * parts, outputs, 2))).transpose()?;
        // The width of the tiles changes no bit, so it may follow the batch: the least time over all waves wins.
        let tiles = |width: usize| pictures * parts * outputs.div_ceil(width);
        let widths = [192, 128, 96, 64].into_iter().filter(|width| outputs.is_multiple_of(*width)).chain([32]);
        let width = widths.min_by_key(|&width| tiles(width).div_ceil(self.gpu.multiprocessors) * (width + 48));
        let width = width.expect("32 always fits");
        launch!(self.gpu, &format!("tiled_conv_{width}"), [tiles(width).min(self.gpu.multiprocessors), 1, 1], [384, 1];
            window, self.stack(source.inputs)?, source.affine()?, u32::from(source.silu), ends,
            optional_address(moments.as_ref())?)?;
        if let Some(moments) = moments {
            result.moments().get_or_init(|| moments);
        }
        Ok(result)
    }

    pub(super) fn convolve_backward(&self, op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
        let (filter, normed) = (&op.filter, self.normed(op)?);
        let source = Source { inputs: &op.inputs, normed: normed.as_ref(), silu: op.silu };
        let back = Window::between(filter.outputs, filter.inputs, filter, self.piece());
        let d_output = self.prepare(Source::bare(d_output), Resample::Same, 1.0, self.channels_read(&back))?;
        if let Some(gradient) = &filter.bias.gradient {
            self.add_columns(&self.moments(&d_output)?, filter.outputs, [Some(gradient), None])?;
        }
        if let Some(gradient) = &filter.weight.gradient {
            self.add_weight_gradient(filter, source, &d_output, gradient)?;
        }
        if !want_inputs {
            return Ok(ConvGradients::default());
        }
        let packed = self.packed(filter, back, true)?;
        let ends = Ends { filter: address(&packed)?, ..Ends::default() };
        let gradient = self.apply(self.route(op, false), Source::bare(&d_output), Resample::Same, back, ends)?;
        let (inverse, factor) = filter.resample.transposed();
        self.source_backward(op, source, self.prepare(Source::bare(&gradient), inverse, factor, filter.inputs)?)
    }

    fn add_weight_gradient(&self, filter: &Filter, source: Source, d_output: &Features, sum: &Tensor) -> Result<()> {
        let window = Window::between(filter.inputs, filter.outputs, filter, self.piece());
        let input = self.prepare(source, filter.resample, 1.0, self.channels_read(&window))?;
        let (side, mut dims) = (filter.kernel[0], input.dims());
        let (pixels, pairs) = (dims[0] * dims[1] * dims[2], filter.outputs * filter.inputs);
        if side == 1 && pixels.is_multiple_of(8) {
            // Pixels without neighbours can be laid out to fill the tiles.
            dims = [1, pixels / 8, 8, dims[3]];
        }
        let width = if side == 1 { 96 } else { window.padded_outputs.min(64) as usize };
        let blocks = filter.inputs.div_ceil(64) * filter.outputs.div_ceil(width);
        // Each share of the pixels costs a block about as much as 768 more pixels would.
        let time = |shares: usize| (blocks * shares).div_ceil(self.gpu.multiprocessors) * (pixels / shares + 768);
        let count = (1..=self.gpu.multiprocessors).min_by_key(|&shares| time(shares)).unwrap_or(1);
        let shares = self.gpu.empty(DType::F32, (count, side * side, pairs))?;
        launch!(self.gpu, &format!("weight_gradient_{side}_{width}"), [blocks, count, 1], [384, 1]; window.on(dims),
            self.values(&input)?, self.values(d_output)?, filter.inputs as u32, address(&shares)?)?;
        launch!(self.gpu, "add_shares", [pairs.div_ceil(32), 1, 1], [32, side * side]; address(&shares)?, count as u32,
            pairs, address(sum)?)
    }
}
