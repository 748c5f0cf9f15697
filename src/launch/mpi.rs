//! Summing gradients through MPI, on a thread of its own so that the backward pass goes on meanwhile.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::Tensor;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::Rank;
use super::collective::{Collective, overwrite};

const STOPPED: &str = "the MPI thread has stopped";

pub struct Mpi {
    /// Values to sum, or `None` to finalise.
    requests: Sender<Option<Vec<f32>>>,
    sums: Receiver<Vec<f32>>,
    /// The buckets whose sums are on their way, oldest first.
    waiting: VecDeque<Tensor>,
    thread: JoinHandle<()>,
}

impl Mpi {
    pub fn start(rank: Rank) -> Result<Self> {
        let ((requests, inbox), (outbox, sums), (report, started)) =
            (channel::<Option<Vec<f32>>>(), channel(), channel());
        let thread = thread::spawn(move || {
            let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else { return };
            // Dropping it finalises, which waits for all ranks: right after success, a hang after a failure.
            let universe = ManuallyDrop::new(universe);
            let world = universe.world();
            _ = report.send(world.size() as usize);
            for request in inbox {
                let Some(values) = request else { return drop(ManuallyDrop::into_inner(universe)) };
                let mut sum = vec![0.0; values.len()];
                world.all_reduce_into(&values[..], &mut sum[..], SystemOperation::sum());
                _ = outbox.send(sum);
            }
        });
        let size = started.recv().context("MPI can be started only once in a process")?;
        ensure!(
            size == rank.count,
            "MPI sees {size} of the {} ranks; use the `mpirun` of the library that detfill was built with, or `srun --mpi=pmi2`",
            rank.count
        );
        Ok(Self { requests, sums, waiting: VecDeque::new(), thread })
    }
}

impl Collective for Mpi {
    fn name(&self) -> &'static str {
        "MPI"
    }

    fn start_sum(&mut self, bucket: &Tensor) -> Result<()> {
        self.requests.send(Some(bucket.to_vec1()?)).ok().context(STOPPED)?;
        self.waiting.push_back(bucket.clone());
        // Taking finished sums now keeps few copies in memory.
        for sum in self.sums.try_iter() {
            overwrite(&self.waiting.pop_front().context("MPI returned a sum that nobody asked for")?, sum)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.waiting.drain(..).try_for_each(|bucket| overwrite(&bucket, self.sums.recv().context(STOPPED)?))
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.requests.send(None).ok().context(STOPPED)?;
        self.thread.join().map_err(|_| anyhow!(STOPPED))
    }
}
