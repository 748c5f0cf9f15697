//! Numbers as files store them, and their way into f32 tensors.

use std::io::Read;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

/// Reads `count` little-endian numbers as f32. The caller has checked that the file is long enough to hold them.
pub fn read_values(mut reader: impl Read, dtype: Dtype, count: usize) -> Result<Vec<f32>> {
    fn read<T: bytemuck::Pod>(reader: &mut impl Read, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        reader.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
    const { assert!(cfg!(target_endian = "little")) };

    let reader = &mut reader;
    Ok(match dtype {
        Dtype::F32 => read(reader, count)?,
        Dtype::F16 => read::<f16>(reader, count)?.to_f32_vec(),
        Dtype::BF16 => read::<bf16>(reader, count)?.to_f32_vec(),
        Dtype::F64 => read::<f64>(reader, count)?.iter().map(|&value| value as f32).collect(),
        Dtype::I64 => read::<i64>(reader, count)?.iter().map(|&value| value as f32).collect(),
        Dtype::I32 => read::<i32>(reader, count)?.iter().map(|&value| value as f32).collect(),
        Dtype::I16 => read::<i16>(reader, count)?.into_iter().map(f32::from).collect(),
        Dtype::I8 => read::<i8>(reader, count)?.into_iter().map(f32::from).collect(),
        Dtype::U8 | Dtype::BOOL => read::<u8>(reader, count)?.into_iter().map(f32::from).collect(),
        other => bail!("it holds numbers of the unsupported type {other}"),
    })
}

/// The place of a tensor's elements in a run of stored values.
#[derive(Debug)]
pub struct View {
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl View {
    /// The most axes of a tensor.
    pub const MAX_RANK: usize = 8;

    /// The view, if it lies within `stored` values.
    pub fn within(stored: usize, offset: usize, shape: Vec<usize>, strides: Vec<usize>) -> Option<Self> {
        countable(&shape).then_some(())?;
        let reach = |end: usize, (&size, &stride): (&usize, &usize)| {
            end.checked_add(size.saturating_sub(1).checked_mul(stride)?)
        };
        let last = shape.iter().zip(&strides).try_fold(offset, reach)?;
        (shape.len() == strides.len() && (last < stored || shape.contains(&0))).then_some(Self {
            offset,
            shape,
            strides,
        })
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The tensor, which takes over `values` where they are exactly its elements.
    pub fn take(&self, values: Vec<f32>) -> Result<Tensor> {
        let mut step = 1;
        let in_order =
            self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
                size == 1 || stride == std::mem::replace(&mut step, stride.saturating_mul(size))
            });
        if in_order && self.offset == 0 && self.elements() == values.len() {
            return Ok(Tensor::from_vec(values, self.shape.as_slice(), &Device::Cpu)?);
        }
        self.copy(&values)
    }

    /// The tensor, copied out of `values`.
    pub fn copy(&self, values: &[f32]) -> Result<Tensor> {
        fn gather(out: &mut Vec<f32>, values: &[f32], shape: &[usize], strides: &[usize]) {
            match (shape, strides) {
                (&[size], [1]) => out.extend_from_slice(&values[..size]),
                (&[size, ref shape @ ..], &[stride, ref strides @ ..]) => {
                    (0..size).for_each(|index| gather(out, &values[index * stride..], shape, strides));
                }
                _ => out.push(values[0]),
            }
        }
        let mut elements = Vec::with_capacity(self.elements());
        if self.elements() > 0 {
            gather(&mut elements, &values[self.offset..], &self.shape, &self.strides);
        }
        Ok(Tensor::from_vec(elements, self.shape.as_slice(), &Device::Cpu)?)
    }
}

/// Whether a tensor of this shape can be indexed without overflow, even if it is empty.
pub fn countable(shape: &[usize]) -> bool {
    shape.len() <= View::MAX_RANK
        && shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1))).is_some()
}
