//! Summing gradients between GPUs through NCCL.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{Collective, Team};
use crate::kernels::cuda::Ring;

/// Every rank calls this, each with a GPU of its own.
pub fn start(team: &Team, device: &Device) -> Result<Ring> {
    let rank = team.rank();
    let invitation = if rank.index == 0 { Ring::invitation()? } else { Vec::new() };
    Ring::join(device, rank.index, rank.count, &team.broadcast(&invitation)?)
}

impl Collective for Ring {
    fn name(&self) -> &'static str {
        "NCCL"
    }

    fn start_sum(&mut self, bucket: &Tensor) -> Result<()> {
        Ring::start_sum(self, bucket)
    }

    fn finish(&mut self) -> Result<()> {
        Ring::finish(self)
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ring::close(*self)
    }
}
