//! One process for each device of `--devices`.
//!
//! The parent holds each child's standard input open. When that closes, because the parent was told to stop or was
//! killed, the child sends itself SIGTERM. So no child outlives the job, and training gets to save.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::rank::{OWN_COUNT, OWN_RANK};

/// Processes that are killed when this is dropped.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // These fail only for a child that has already ended.
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// Runs `count` copies of this command, until all have succeeded or one has failed.
///
/// After SIGINT or SIGTERM it waits for them to stop, then ends this process by that signal.
pub fn run(count: usize) -> Result<()> {
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
    }
    let result = supervise(count, &signal);
    match signal.load(Ordering::Relaxed) {
        0 => result,
        number => Ok(signal_hook::low_level::emulate_default_handler(number as i32)?),
    }
}

fn supervise(count: usize, signal: &AtomicUsize) -> Result<()> {
    let threads = (rayon::current_num_threads() / count).max(1);
    let mut children = Children(Vec::new());
    for rank in 0..count {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(Stdio::piped());
        command.envs(
            [(OWN_RANK, rank), (OWN_COUNT, count), ("RAYON_NUM_THREADS", threads)].map(|(k, v)| (k, v.to_string())),
        );
        children.0.push(command.spawn().with_context(|| format!("cannot start rank {rank}"))?);
    }
    loop {
        let mut running = false;
        for (rank, child) in children.0.iter_mut().enumerate() {
            if signal.load(Ordering::Relaxed) != 0 {
                child.stdin = None;
            }
            match child.try_wait()? {
                Some(status) => {
                    ensure!(status.success(), "rank {rank} of {count} ended with {status}, so all were stopped")
                }
                None => running = true,
            }
        }
        if !running {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// In a child of [`run`]: raises SIGTERM when the parent lets go.
pub fn stop_with_parent() {
    thread::spawn(|| {
        // The parent never writes, so this returns only when it is gone.
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        signal_hook::low_level::raise(SIGTERM)
    });
}
