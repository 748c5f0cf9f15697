//! The gradients of a convolution. The activated input is not kept; it is read again through its norm.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::filter::{PackedFilter, Use};
use super::input::Input;
use super::memory::{Disjoint, Floats, modify, with_scratch};
use super::reader::Reader;
use super::vector::{LANES, Line, Vector, dispatch};
use super::{Cpu, conv, filter_gradient, norm};
use crate::kernels::{Conv, ConvGradients, Features, Parameter, Resample};

pub fn conv(cpu: &Cpu, op: &Conv, d_output: &Features, want_inputs: bool) -> Result<ConvGradients> {
    let input = Input::new(cpu, op)?;
    if let Some(gradient) = &op.filter.weight.gradient {
        filter_gradient::add(cpu, &op.filter, &input, d_output, gradient)?;
    }
    add_rows(&op.filter.bias, norm::moments(cpu, d_output)?.iter().map(|[sum, _]| *sum as f32))?;
    if !want_inputs {
        return Ok(ConvGradients::default());
    }
    let ([pictures, height, width, _], reversed) =
        (d_output.dims(), PackedFilter::new(cpu, &op.filter, Use::Reversed)?);
    let plain = Conv::new(&op.filter.clone().after(Resample::Same), &[d_output]);
    let d_activated = conv::convolve(cpu, &plain, &reversed, [pictures, height, width, op.filter.inputs])?;
    drop(reversed);
    through_prologue(cpu, op, &input, &d_activated)
}

/// Adds each picture's values, one after the other, to a parameter's gradient.
fn add_rows(parameter: &Parameter, values: impl Iterator<Item = f32>) -> Result<()> {
    let Some(gradient) = &parameter.gradient else { return Ok(()) };
    modify(gradient, |sums| values.enumerate().for_each(|(index, value)| sums[index % sums.len()] += value))
}

/// Carries the gradient of the activated input back through the resampling, SiLU and norm.
fn through_prologue(cpu: &Cpu, op: &Conv, input: &Input, d_activated: &Features) -> Result<ConvGradients> {
    let ([pictures, height, width, _], channels) = (op.inputs[0].dims(), op.filter.inputs);
    let (lines, (resample, factor)) = (channels.div_ceil(LANES), op.filter.resample.transposed());
    let (d_floats, identity) = (Floats::of(d_activated.view())?, vec![[[1.0; LANES], [0.0; LANES]]; lines]);
    let rows = |picture| Rows {
        d_activated: Reader { resample, ..Reader::new(&d_floats, d_activated.dims(), picture) },
        input: input.stored(picture),
        affine: input.norms.get(picture).map_or(&identity, |norm| &norm.affine),
        silu: op.silu,
        factor,
    };
    let rows: Vec<_> = (0..pictures).map(rows).collect();

    let (mut norms, mut scale_shift) = (Vec::new(), None);
    if let Some(norm) = &op.norm {
        let sums = norm::sum_rows(cpu, [pictures, height, width, channels], |picture, y, scratch, sums| {
            let (rows, [d, x]) = (&rows[picture], rows[picture].read(cpu, y, scratch));
            dispatch!(cpu.isa, V => for (d, x) in d.chunks_exact(lines).zip(x.chunks_exact(lines)) {
                for (line, sums) in sums.iter_mut().enumerate() {
                    norm::add_moments(sums, rows.gradient::<V>(line, &d[line], &x[line]), V::load(&x[line]));
                }
            });
        });
        norms.extend(input.norms.iter().zip(sums.chunks_exact(channels)).map(|(norm, sums)| norm.backward(sums)));
        add_rows(&norm.gamma, norms.iter().flat_map(|norm| &norm.gamma).copied())?;
        add_rows(&norm.beta, norms.iter().flat_map(|norm| &norm.beta).copied())?;
        if let Some(rows) = &op.scale_shift {
            let values = norms.iter().flat_map(|norm| &norm.scale_shift).copied().collect();
            scale_shift = Some(Features::new(&Tensor::from_vec(values, &rows.dims(), &Device::Cpu)?)?);
        }
    }

    let mut buffers: Vec<_> = op.inputs.iter().map(|input| cpu.pool.take_for(input.dims())).collect();
    let targets: Vec<_> =
        buffers.iter_mut().zip(&op.inputs).map(|(lines, input)| (Disjoint::new(lines), input.dims()[3])).collect();
    (0..pictures * height).into_par_iter().for_each(|row| {
        with_scratch(2 * width * lines, |scratch| {
            let (rows, norm, mut first) = (&rows[row / height], norms.get(row / height), 0);
            let [d, x] = rows.read(cpu, row % height, scratch.split_at_mut(width * lines).into());
            for &(target, channels) in &targets {
                // SAFETY: only this task has this row.
                let target = unsafe { target.part(row * width * channels, width * channels) };
                dispatch!(cpu.isa, V => for (column, target) in target.chunks_exact_mut(channels).enumerate() {
                    for (line, target) in (first..).zip(target.chunks_mut(LANES)) {
                        let x = &x[column * lines + line];
                        let mut gradient = rows.gradient::<V>(line, &d[column * lines + line], x);
                        if let Some([along_x, offset]) = norm.map(|norm| &norm.through_moments[line]) {
                            let through_moments = V::load(x).mul_add(V::load(along_x), V::load(offset));
                            gradient = gradient.mul_add(V::load(&rows.affine[line][0]), through_moments);
                        }
                        gradient.store_first(target);
                    }
                });
                first += channels / LANES;
            }
        });
    });
    let inputs = buffers.into_iter().zip(&op.inputs).map(|(lines, input)| lines.into_features(input.dims()));
    Ok(ConvGradients { inputs: inputs.collect::<Result<_>>()?, scale_shift })
}

/// One picture's input, and the gradient of what the convolution read of it.
struct Rows<'a> {
    d_activated: Reader<'a>,
    input: Reader<'a>,
    affine: &'a [[Line; 2]],
    silu: bool,
    /// That of the resampling's transpose.
    factor: f32,
}

impl Rows<'_> {
    /// Row `y` of the gradient and of the input.
    fn read<'b>(&'b self, cpu: &Cpu, y: usize, [first, second]: [&'b mut [Line]; 2]) -> [&'b [Line]; 2] {
        [self.d_activated.row(cpu.isa, y, first), self.input.row(cpu.isa, y, second)]
    }

    /// The gradient of the norm's result.
    #[inline(always)]
    fn gradient<V: Vector>(&self, line: usize, d_activated: &Line, x: &Line) -> V {
        let gradient = V::load(d_activated) * V::splat(self.factor);
        if !self.silu {
            return gradient;
        }
        let ([slope, offset], one) = (&self.affine[line], V::splat(1.0));
        let z = V::load(x).mul_add(V::load(slope), V::load(offset));
        let sigmoid = one / z.inverse_sigmoid(1.0);
        gradient * sigmoid * z.mul_add(one - sigmoid, one)
    }
}
