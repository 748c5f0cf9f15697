//! Summing gradients over the ranks: the interface, and its plain implementation.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::Team;

/// Sums tensors over the ranks of a job while the caller goes on computing.
///
/// All ranks make the same calls in the same order, and all end with the same bits.
pub trait Collective {
    /// What carries the data, for the user's information.
    fn name(&self) -> &'static str;

    /// Begins to replace `bucket`, in place, by its sum over the ranks. It is a contiguous one-dimensional f32 view of
    /// a larger buffer, whose values are final. The caller leaves them alone until [`Collective::finish`], but may
    /// write to the rest of the buffer.
    fn start_sum(&mut self, bucket: &Tensor) -> Result<()>;

    /// Makes all sums begun so far visible to whatever is next computed on the device.
    fn finish(&mut self) -> Result<()>;

    /// Ends a job that went well. After a failure the collective is only dropped, which must not wait for other ranks.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// The best collective that this build has for tensors on `device`. Every rank calls it.
pub fn collective<'a>(team: &'a Team, device: &Device) -> Result<Box<dyn Collective + 'a>> {
    Ok(match (device, team.rank().launcher) {
        #[cfg(feature = "mpi")]
        (Device::Cpu, super::Launcher::Mpirun | super::Launcher::Slurm) => {
            Box::new(super::mpi::Mpi::start(team.rank())?)
        }
        #[cfg(feature = "cuda")]
        (Device::Cuda(_), _) => Box::new(super::nccl::start(team, device)?),
        _ => Box::new(Plain(team)),
    })
}

/// Sends every bucket through rank 0 and waits for the sum. It needs no library, and suits a few ranks on one host.
struct Plain<'a>(&'a Team);

impl Collective for Plain<'_> {
    fn name(&self) -> &'static str {
        "TCP"
    }

    fn start_sum(&mut self, bucket: &Tensor) -> Result<()> {
        overwrite(bucket, self.0.sum(&bucket.to_vec1()?)?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(super) fn overwrite(bucket: &Tensor, values: Vec<f32>) -> Result<()> {
    Ok(bucket.slice_set(&Tensor::from_vec(values, bucket.shape(), bucket.device())?, 0, 0)?)
}
