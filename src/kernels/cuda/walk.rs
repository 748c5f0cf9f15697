//! Noise and the sampling loop. One step is recorded as a CUDA graph, and finds its numbers through a counter.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

use super::Cuda;
use super::driver::{address, launch};
use crate::kernels::{Backend, Walk};
use crate::random::Key;

impl Cuda {
    fn upload_words(&self, words: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        Ok(Tensor::from_iter(words, &self.gpu.device)?)
    }

    fn upload_keys(&self, keys: &[Key]) -> Result<Tensor> {
        self.upload_words(keys.iter().flat_map(|k| [k.seed as u32, (k.seed >> 32) as u32, k.step, k.tag[0], k.tag[1]]))
    }

    pub(super) fn normals(&self, keys: &[Key], (channels, height, width): (usize, usize, usize)) -> Result<Tensor> {
        let (result, count) =
            (self.gpu.empty(DType::F32, (keys.len(), channels, height, width))?, channels * height * width);
        let words = self.upload_keys(keys)?;
        launch!(self.gpu, "noise", [count.div_ceil(1024), keys.len(), 1], [256, 1]; address(&words)?, count,
            address(&result)?)?;
        Ok(result)
    }

    pub(super) fn take_steps(&self, walk: &Walk, on_step: &mut dyn FnMut()) -> Result<Tensor> {
        let (pictures, channels, height, width) = walk.start.dims4()?;
        let length = walk.steps.first().map_or(0, |step| step.embedding.len());
        ensure!(
            walk.keys.len() == pictures && walk.steps.iter().all(|step| step.embedding.len() == length),
            "a walk needs a key for each picture, and embeddings of one length"
        );
        let (state, keys, begun) = (walk.start.copy()?, self.upload_keys(walk.keys)?, self.upload_words([0])?);
        let embeddings = walk.steps.iter().flat_map(|step| step.embedding.iter().map(|value| value.to_bits()));
        let steps = walk
            .steps
            .iter()
            .flat_map(|s| [s.time, s.keep.to_bits(), s.trust.to_bits(), s.anchor.to_bits(), s.spread.to_bits()]);
        let (embeddings, steps) = (self.upload_words(embeddings)?, self.upload_words(steps)?);
        let graph = self.gpu.record(&|| {
            let embedding = self.features([1, 1, 1, length])?;
            launch!(self.gpu, "begin_step", [1, 1, 1], [256, 1]; address(&begun)?, address(&embeddings)?,
                length as u32, self.values(&embedding)?)?;
            let output = (walk.network)(&self.import(&[&state, walk.start])?, &embedding)?;
            ensure!(output.dims() == [pictures, height, width, channels], "the network gave {:?}", output.dims());
            launch!(self.gpu, "end_step", [(channels * height * width).div_ceil(1024), pictures, 1], [256, 1];
                address(&begun)?, address(&steps)?, address(&keys)?, self.values(&output)?, channels as u32,
                (height * width) as u32, address(walk.start)?, address(&state)?)
        })?;
        // One step is always queued behind the running one, so the GPU never waits for the progress report.
        let mut running = None;
        for index in 0..=walk.steps.len() {
            if index < walk.steps.len() {
                graph.replay()?;
            }
            if let Some(earlier) = running.replace(self.gpu.stream().record_event(None)?) {
                earlier.synchronize()?;
                on_step();
            }
        }
        Ok(state)
    }
}
