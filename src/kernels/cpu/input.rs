//! A convolution's operands, borrowed, with its norm worked out.

use anyhow::Result;

use super::Cpu;
use super::memory::Floats;
use super::norm::Normalised;
use super::reader::Reader;
use super::tiles::Tile;
use crate::kernels::{Conv, Resample};

pub struct Input<'a> {
    op: &'a Conv,
    floats: Vec<Floats<'a>>,
    /// One for each picture, if there is a norm.
    pub norms: Vec<Normalised>,
}

impl<'a> Input<'a> {
    pub fn new(cpu: &Cpu, op: &'a Conv) -> Result<Self> {
        let norms = Normalised::each_picture(cpu, op)?;
        Ok(Self { op, floats: op.inputs.iter().map(|input| Floats::of(input.view())).collect::<Result<_>>()?, norms })
    }

    /// A picture's inputs, stacked, as they are stored.
    pub fn stored(&self, picture: usize) -> Reader<'_> {
        let part = |index: usize| Reader::new(&self.floats[index], self.op.inputs[index].dims(), picture);
        let mut reader = part(0);
        if self.floats.len() > 1 {
            reader.parts[1] = part(1).parts[0];
        }
        reader
    }

    /// Each picture as `tile` wants to read it.
    pub fn readers(&self, tile: &Tile) -> Vec<Reader<'_>> {
        // A tile that steps less far than it writes does the doubling itself.
        let resample = if tile.step < tile.writes { Resample::Same } else { self.op.filter.resample };
        let reader = |picture| {
            let affine = self.norms.get(picture).map(|norm: &Normalised| &norm.affine[..]);
            Reader { affine, silu: self.op.silu, resample, ..self.stored(picture) }
        };
        (0..self.op.inputs[0].dims()[0]).map(reader).collect()
    }
}
