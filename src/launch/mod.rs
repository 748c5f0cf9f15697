//! Jobs of several processes: who this one is, how they start, and how they add up their gradients.
//!
//! [`place`] is all that a command needs to take its share of independent work. Training also joins a [`Team`], and
//! sums its gradients through a [`Collective`].

mod collective;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod rank;
mod spawn;
mod team;

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

pub use self::collective::{Collective, collective};
pub use self::rank::{Launcher, Rank};
pub use self::team::Team;
use crate::engine::DeviceChoice;

/// A list of devices, one for each process on a host: GPU indices (`0,1,2`) or device names (`cpu,cpu`).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Devices(Vec<DeviceChoice>);

impl FromStr for Devices {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut devices = Vec::new();
        for name in text.split(',').map(str::trim) {
            let device = name.parse().map(DeviceChoice::Cuda).or_else(|_| name.parse())?;
            ensure!(device != DeviceChoice::Auto, "name each device, as in 0,1 or cpu,cpu");
            ensure!(device == DeviceChoice::Cpu || !devices.contains(&device), "GPU {name} is listed twice");
            devices.push(device);
        }
        let cpus = devices.iter().filter(|&&device| device == DeviceChoice::Cpu).count();
        ensure!(cpus == 0 || cpus == devices.len(), "list only GPUs, or only `cpu`");
        Ok(Self(devices))
    }
}

impl Devices {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// One process's part in a job.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// Its place among the processes.
    pub rank: Rank,
    /// Where it computes.
    pub device: DeviceChoice,
}

/// Decides what this process does, given the `--devices` and `--device` options.
///
/// With several `devices` and no launcher, it runs this program again with the same arguments, once for each device,
/// and returns `None` when all have succeeded; the first failure ends the others. In those processes, and under
/// `mpirun`, `srun` or `torchrun`, it returns the rank and that rank's device.
pub fn place(devices: Option<&Devices>, device: DeviceChoice) -> Result<Option<Placement>> {
    let rank = Rank::from_env()?;
    if rank.launcher == Launcher::Detfill {
        spawn::stop_with_parent();
    }
    let device = match devices {
        Some(devices) if rank.count == 1 && devices.count() > 1 => return spawn::run(devices.count()).map(|()| None),
        Some(Devices(list)) => *list.get(rank.local).with_context(|| {
            format!("--devices lists {}, but this is process {} on its host", list.len(), rank.local + 1)
        })?,
        None if rank.count > 1 && matches!(device, DeviceChoice::Auto | DeviceChoice::Cuda(0)) => {
            // A launcher shows each process either all of the host's GPUs or only its own.
            rank.local.checked_rem(gpu_count()).map_or(device, DeviceChoice::Cuda)
        }
        None => device,
    };
    Ok(Some(Placement { rank, device }))
}

#[cfg(feature = "cuda")]
fn gpu_count() -> usize {
    candle_core::cuda::cudarc::driver::CudaContext::device_count().map_or(0, |count| count as usize)
}

#[cfg(not(feature = "cuda"))]
fn gpu_count() -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_lists_name_each_gpu_once() {
        assert_eq!("0, cuda:3".parse::<Devices>().unwrap().0, [DeviceChoice::Cuda(0), DeviceChoice::Cuda(3)]);
        assert_eq!("cpu,cpu".parse::<Devices>().unwrap().count(), 2);
        for (text, fault) in [("1,1", "twice"), ("0,cpu", "only GPUs"), ("auto", "name each"), ("0,", "not a device")] {
            assert!(text.parse::<Devices>().unwrap_err().to_string().contains(fault), "{text}");
        }
    }
}
