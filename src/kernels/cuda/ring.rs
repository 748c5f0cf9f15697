//! Sums over several GPUs through NCCL, on a stream beside the one that computes.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::nccl::result::{self, NcclError};
use candle_core::cuda::cudarc::nccl::sys;
use candle_core::{DType, Device, Tensor};

use super::driver::address;

/// One process's end of an NCCL communicator.
///
/// Dropping it leaves the communicator to the end of the process: tearing it down could wait for a rank that has died.
pub struct Ring {
    communicator: sys::ncclComm_t,
    computing: Arc<CudaStream>,
    sending: Arc<CudaStream>,
    /// The tensors in flight, whose memory must not be reused yet.
    held: Vec<Tensor>,
}

fn explain(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed with {:?}; run again with NCCL_DEBUG=WARN to see why", error.0)
}

impl Ring {
    /// The bytes by which the ranks of a new ring find each other. One rank makes them.
    pub fn invitation() -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&result::get_uniqueid().map_err(explain)?.internal).to_vec())
    }

    /// Waits until all `count` ranks have joined, each with its own GPU.
    pub fn join(device: &Device, rank: usize, count: usize, invitation: &[u8]) -> Result<Self> {
        let computing = device.as_cuda_device()?.cuda_stream();
        let sending = computing.context().new_stream_with_priority(-1)?;
        let internal = bytemuck::cast_slice(invitation).try_into().context("rank 0 sent no NCCL id")?;
        let mut communicator = std::ptr::null_mut();
        // SAFETY: it writes one handle. Making the stream has bound the GPU to this thread.
        unsafe {
            result::comm_init_rank(&raw mut communicator, count as i32, sys::ncclUniqueId { internal }, rank as i32)
        }
        .map_err(explain)?;
        Ok(Self { communicator, computing, sending, held: Vec::new() })
    }

    /// Begins to sum f32 values in place, after all that has been launched so far.
    pub fn start_sum(&mut self, values: &Tensor) -> Result<()> {
        ensure!(values.dtype() == DType::F32, "cannot sum {values:?} over the ranks");
        let (at, count) = (address(values)? as *mut c_void, values.elem_count());
        let (format, sum) = (sys::ncclDataType_t::ncclFloat32, sys::ncclRedOp_t::ncclSum);
        self.sending.join(&self.computing)?;
        self.held.push(values.clone());
        // SAFETY: `held` keeps these `count` values alive until the computing stream has waited for the sum.
        unsafe { result::all_reduce(at, at, count, format, sum, self.communicator, self.sending.cu_stream().cast()) }
            .map_err(explain)?;
        Ok(())
    }

    /// Makes all later launches wait for the sums.
    pub fn finish(&mut self) -> Result<()> {
        self.computing.join(&self.sending)?;
        self.held.clear();
        Ok(())
    }

    /// Leaves in good order. Every rank calls it.
    pub fn close(self) -> Result<()> {
        self.sending.synchronize()?;
        // SAFETY: nothing is in flight, and `self` ends here.
        unsafe { result::comm_destroy(self.communicator) }.map_err(explain)?;
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // After a failure a sum may still be writing to these.
        self.held.drain(..).for_each(std::mem::forget);
    }
}
