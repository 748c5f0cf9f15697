//! The values that flow between operators.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use candle_core::{DType, Tensor, TensorId};

/// What a back end does with a tensor's memory when nothing refers to it any more.
pub(super) type Recycle = Box<dyn FnOnce(&Tensor) + Send + Sync>;

/// A batch of feature maps, N x H x W x C, in a back end's own number format. Cloning is cheap.
#[derive(Clone)]
pub struct Features(Arc<Shared>);

struct Shared {
    tensor: Tensor,
    moments: OnceLock<Tensor>,
    recycle: Option<Recycle>,
    /// Whether the tensor has been handed out, so that its memory is no longer ours to reuse.
    escaped: AtomicBool,
}

impl Features {
    pub(super) fn new(tensor: &Tensor) -> Result<Self> {
        tensor.dims4()?;
        Ok(Self::with_recycling(tensor.contiguous()?, None))
    }

    pub(super) fn with_recycling(tensor: Tensor, recycle: Option<Recycle>) -> Self {
        Self(Arc::new(Shared { tensor, moments: OnceLock::new(), recycle, escaped: AtomicBool::new(false) }))
    }

    /// Pictures, height, width and channels.
    pub fn dims(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.0.tensor.dims()[axis])
    }

    /// The values as an f32 tensor of N x H x W x C, without a copy where they are f32 already.
    pub fn tensor(&self) -> Result<Tensor> {
        self.0.escaped.store(true, Ordering::Relaxed);
        Ok(self.0.tensor.to_dtype(DType::F32)?)
    }

    pub(crate) fn id(&self) -> TensorId {
        self.0.tensor.id()
    }

    /// The tensor itself. No clone of it may outlive these features: their memory is then reused.
    pub(super) fn view(&self) -> &Tensor {
        &self.0.tensor
    }

    /// Where a back end keeps each channel's sum and sum of squares, so that a norm need not read the values again.
    pub(super) fn moments(&self) -> &OnceLock<Tensor> {
        &self.0.moments
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(recycle) = self.recycle.take().filter(|_| !*self.escaped.get_mut()) {
            recycle(&self.tensor);
        }
    }
}
