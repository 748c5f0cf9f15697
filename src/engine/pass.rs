//! One run of a network, and the way back through it.
//!
//! candle's autograd keeps every intermediate and silently drops or overwrites some gradients of this architecture.
//! A pass instead records its few fused operators. It keeps only their operands: norms and activations are computed
//! again on the way back.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use candle_core::TensorId;

use super::Engine;
use crate::kernels::{Activation, Attended, Conv, Features, Resample};

/// Runs operators on an engine, recording them if gradients are wanted.
pub struct Pass {
    engine: Engine,
    tape: Option<Vec<(TensorId, Record)>>,
}

enum Record {
    Conv { op: Box<Conv>, residual: Option<(TensorId, Resample)> },
    Attention { qkv: Features, attended: Attended },
}

impl Pass {
    /// A pass that keeps nothing.
    pub fn forward_only(engine: &Engine) -> Self {
        Self { engine: engine.clone(), tape: None }
    }

    /// A pass that [`Pass::backward`] can follow.
    pub fn recording(engine: &Engine) -> Self {
        Self { engine: engine.clone(), tape: Some(Vec::new()) }
    }

    /// See [`Engine::conv`].
    pub fn conv(&mut self, mut op: Conv) -> Result<Features> {
        let output = self.engine.conv(&op)?;
        if let Some(tape) = &mut self.tape {
            let filter = &op.filter;
            ensure!(
                matches!((filter.kernel, filter.padding), ([1, 1], [0, 0]) | ([3, 3], [1, 1]))
                    && filter.stride == 1
                    && op.activation == Activation::Identity
                    && op.scale_shift.as_ref().is_none_or(|rows| rows.dims()[0] == output.dims()[0]),
                "only the U-Net's kinds of convolution have a gradient"
            );
            let residual = op.residual.take().map(|(residual, resample)| (residual.id(), resample));
            tape.push((output.id(), Record::Conv { op: Box::new(op), residual }));
        }
        Ok(output)
    }

    /// See [`Engine::attention`].
    pub fn attention(&mut self, qkv: &Features) -> Result<Features> {
        let attended = self.engine.attend(qkv)?;
        let output = attended.output.clone();
        if let Some(tape) = &mut self.tape {
            tape.push((output.id(), Record::Attention { qkv: qkv.clone(), attended }));
        }
        Ok(output)
    }

    /// Adds to the gradient of every weight, given the gradient of the last operator's result.
    ///
    /// After each convolution, `finished` learns how many weights, counted from the end of the pass, are done with.
    pub fn backward(self, d_output: Features, finished: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let (backend, mut tape) = (&self.engine.0, self.tape.context("this pass was not recorded")?);
        let computed: HashSet<_> = tape.iter().map(|(id, _)| *id).collect();
        let mut gradients = HashMap::from([(tape.last().context("this pass is empty")?.0, d_output)]);
        let mut weights = 0;
        while let Some((id, record)) = tape.pop() {
            let d_output = gradients.remove(&id).context("an operator's result has no gradient")?;
            let mut found = Vec::new();
            match record {
                Record::Attention { qkv, attended } => {
                    found.push((qkv.id(), backend.attention_backward(&qkv, &attended, &d_output)?));
                }
                Record::Conv { op, residual } => {
                    let shape = d_output.dims();
                    ensure!(
                        shape == op.output_dims(),
                        "a gradient of {shape:?} for a result of {:?}",
                        op.output_dims()
                    );
                    let wanted = op.norm.is_some() || op.inputs.iter().any(|input| computed.contains(&input.id()));
                    let result = backend.conv_backward(&op, &d_output, wanted)?;
                    found.extend(op.inputs.iter().map(Features::id).zip(result.inputs));
                    found.extend(op.scale_shift.as_ref().map(Features::id).zip(result.scale_shift));
                    match residual {
                        Some((id, Resample::Same)) => found.push((id, d_output)),
                        Some((id, resample)) => found.push((id, backend.resample_backward(resample, &d_output)?)),
                        None => (),
                    }
                    let norm = if op.norm.is_some() { 2 * op.filter.inputs } else { 0 };
                    weights += op.filter.weight.value.elem_count() + op.filter.outputs + norm;
                    finished(weights)?;
                }
            }
            for (id, gradient) in found {
                let sum = gradients.remove(&id).map(|earlier| backend.add(&earlier, &gradient)).transpose()?;
                gradients.insert(id, sum.unwrap_or(gradient));
            }
        }
        Ok(())
    }
}
