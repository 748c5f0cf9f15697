//! The gradients of a convolution. The activated input is not kept; it is read again through its norm.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::filter::{PackedFilter, Use};
use super::input::Input;
use super::memory::{Disjoint, Floats, modify};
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
    let d_floats = Floats::of(d_activated.view())?;
    let identity = vec![[[1.0; LANES], [0.0; LANES]]; lines];
    let readers: Vec<_> = (0..pictures)
        .map(|picture| {
            let affine = input.norms.get(picture).map_or(&identity, |norm| &norm.affine);
            (Reader { resample, ..Reader::new(&d_floats, d_activated.dims(), picture) }, input.stored(picture), affine)
        })
        .collect();
    // One row of the input `x`, and of the gradient `g` of the norm's result.
    let silu = op.silu;
    let fill = |picture: usize, y: usize, g: &mut [Line], x: &mut [Line]| {
        let (d_reader, reader, affine) = &readers[picture];
        d_reader.read(cpu.isa, y as isize, 0, g);
        reader.read(cpu.isa, y as isize, 0, x);
        dispatch!(cpu.isa, V => for (g, x) in g.chunks_exact_mut(lines).zip(x.chunks_exact(lines)) {
            for ((g, x), [slope, offset]) in g.iter_mut().zip(x).zip(*affine) {
                let mut derivative = V::splat(factor);
                if silu {
                    let (z, one) = (V::load(x).mul_add(V::load(slope), V::load(offset)), V::splat(1.0));
                    let sigmoid = one / z.inverse_sigmoid(1.0);
                    derivative = derivative * sigmoid * z.mul_add(one - sigmoid, one);
                }
                *g = (V::load(g) * derivative).line();
            }
        });
    };

    let (mut norms, mut scale_shift) = (Vec::new(), None);
    if let Some(norm) = &op.norm {
        let sums = norm::sum_rows(cpu, [pictures, height, width, channels], fill);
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
    (0..pictures * height).into_par_iter().for_each_init(
        || cpu.pool.take(2 * width * lines),
        |scratch, row| {
            let ((g, x), picture) = (scratch.split_at_mut(width * lines), row / height);
            fill(picture, row % height, g, x);
            for (column, (g, x)) in g.chunks_exact_mut(lines).zip(x.chunks_exact(lines)).enumerate() {
                if let Some(norm) = norms.get(picture) {
                    let weights = readers[picture].2.iter().zip(&norm.through_moments);
                    dispatch!(cpu.isa, V => for ((g, x), ([slope, _], [along_x, offset])) in g.iter_mut().zip(x).zip(weights) {
                        *g = V::load(g).mul_add(V::load(slope), V::load(x).mul_add(V::load(along_x), V::load(offset))).line();
                    });
                }
                let mut rest = g.as_flattened();
                for &(target, channels) in &targets {
                    // SAFETY: only this task has this row.
                    unsafe { target.part((row * width + column) * channels, channels) }.copy_from_slice(&rest[..channels]);
                    rest = &rest[channels..];
                }
            }
        },
    );
    let inputs = buffers.into_iter().zip(&op.inputs).map(|(lines, input)| lines.into_features(input.dims()));
    Ok(ConvGradients { inputs: inputs.collect::<Result<_>>()?, scale_shift })
}
