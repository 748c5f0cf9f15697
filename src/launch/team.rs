//! How the ranks of a job find each other, trade small messages, and notice that one has died.
//!
//! Rank 0 listens on a free port and leaves its address, with a one-time password, in a private file in the job's
//! folder. The others read the file and connect. That needs no setting and works under every launcher, as long as
//! the ranks share the folder. The connections stay open, and one that closes without a farewell means a dead rank.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Rank;

/// How long the ranks wait for each other at the start.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long one attempt to connect or greet may take.
const GREETING: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(10);
/// Sent in place of a message's length by a rank that has finished.
const FAREWELL: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
struct Invitation {
    host: String,
    port: u16,
    password: [u64; 2],
}

/// A connection between rank 0 and another rank.
struct Link {
    peer: usize,
    stream: TcpStream,
    inbox: Receiver<Vec<u8>>,
}

/// The ranks of a job, connected. Dropping it without [`Team::leave`] tells the others that this rank has failed.
pub struct Team {
    rank: Rank,
    /// For rank 0 one link to each other rank, in order; for the others the one to rank 0.
    links: Vec<Link>,
    closing: Arc<AtomicBool>,
}

impl Team {
    /// A job of one process.
    pub fn alone() -> Self {
        Self { rank: Rank::ALONE, links: Vec::new(), closing: Arc::default() }
    }

    /// Waits for all ranks to join through `folder`.
    ///
    /// If a rank dies later, `on_loss` is called with its index, on another thread. MPI and NCCL would wait for that
    /// rank for ever, so a program that uses them should end the process there.
    pub fn join(rank: Rank, folder: &Path, on_loss: fn(usize)) -> Result<Self> {
        let (file, deadline) = (folder.join(".rendezvous"), Instant::now() + PATIENCE);
        let streams = match rank.index {
            _ if rank.count == 1 => Ok(Vec::new()),
            0 => host(rank, &file, deadline),
            _ => visit(rank, &file, deadline).map(|stream| vec![(0, stream)]),
        };
        let streams =
            streams.with_context(|| format!("the {} ranks cannot meet in {}", rank.count, folder.display()))?;
        let mut team = Self { rank, links: Vec::new(), closing: Arc::default() };
        for (peer, stream) in streams {
            stream.set_nodelay(true)?;
            stream.set_read_timeout(None)?;
            let ((sender, inbox), mut reader, closing) = (channel(), stream.try_clone()?, team.closing.clone());
            thread::spawn(move || {
                loop {
                    match receive(&mut reader) {
                        Ok(Some(message)) => _ = sender.send(message),
                        Err(_) if !closing.load(Ordering::Relaxed) => return on_loss(peer),
                        Ok(None) | Err(_) => return,
                    }
                }
            });
            team.links.push(Link { peer, stream, inbox });
        }
        Ok(team)
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Every rank calls this with its own bytes, and gets what `combine` makes of all of them, in the order of ranks.
    /// Only rank 0 runs `combine`.
    pub fn exchange(&self, own: &[u8], combine: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8>) -> Result<Vec<u8>> {
        if self.rank.index > 0 {
            self.links[0].send(own)?;
            return self.links[0].receive();
        }
        let others = self.links.iter().map(Link::receive);
        let result = combine([Ok(own.to_vec())].into_iter().chain(others).collect::<Result<_>>()?);
        self.links.iter().try_for_each(|link| link.send(&result))?;
        Ok(result)
    }

    /// Every rank calls this, and gets the bytes that rank 0 passed.
    pub fn broadcast(&self, own: &[u8]) -> Result<Vec<u8>> {
        self.exchange(own, |mut all| all.swap_remove(0))
    }

    /// Every rank calls this with as many values, and gets their sums over the ranks, added in the order of ranks.
    pub fn sum(&self, own: &[f32]) -> Result<Vec<f32>> {
        let values = |bytes: &[u8]| bytemuck::pod_collect_to_vec::<u8, f32>(bytes);
        let add = |sums: Vec<f32>, more: Vec<f32>| sums.iter().zip(more).map(|(sum, value)| sum + value).collect();
        let sums = self.exchange(bytemuck::cast_slice(own), |all| {
            bytemuck::cast_slice(&all.iter().map(|bytes| values(bytes)).reduce(add).unwrap_or_default()).to_vec()
        })?;
        Ok(values(&sums))
    }

    /// Waits until every rank has finished, and parts from them.
    pub fn leave(self) -> Result<()> {
        self.broadcast(&[])?;
        self.closing.store(true, Ordering::Relaxed);
        // A peer that has already left needs no farewell.
        self.links.iter().for_each(|link| _ = (&link.stream).write_all(&FAREWELL.to_le_bytes()));
        Ok(())
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        self.links.iter().for_each(|link| _ = link.stream.shutdown(Shutdown::Write));
    }
}

impl Link {
    fn send(&self, message: &[u8]) -> Result<()> {
        let mut stream = &self.stream;
        let sent = stream.write_all(&(message.len() as u64).to_le_bytes()).and_then(|()| stream.write_all(message));
        sent.with_context(|| format!("rank {} is gone", self.peer))
    }

    fn receive(&self) -> Result<Vec<u8>> {
        self.inbox.recv().ok().with_context(|| format!("rank {} is gone", self.peer))
    }
}

/// The next message, or `None` for a farewell.
fn receive(stream: &mut TcpStream) -> io::Result<Option<Vec<u8>>> {
    let [length] = words(stream)?;
    if length == FAREWELL {
        return Ok(None);
    }
    let mut message = Vec::new();
    stream.take(length).read_to_end(&mut message)?;
    if message.len() as u64 == length { Ok(Some(message)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn words<const N: usize>(stream: &mut TcpStream) -> io::Result<[u64; N]> {
    let mut words = [0; N];
    stream.read_exact(bytemuck::cast_slice_mut(&mut words))?;
    Ok(words)
}

/// Rank 0's side: the connections of all other ranks, in order.
fn host(rank: Rank, file: &Path, deadline: Instant) -> Result<Vec<(usize, TcpStream)>> {
    let (interface, host) = if rank.one_host {
        (Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST.to_string())
    } else {
        let name = env::var("MASTER_ADDR").or_else(|_| fs::read_to_string("/proc/sys/kernel/hostname"));
        (Ipv4Addr::UNSPECIFIED, name.context("set MASTER_ADDR to the name of rank 0's host")?.trim().to_owned())
    };
    let listener = TcpListener::bind((interface, 0))?;
    listener.set_nonblocking(true)?;
    // The standard library keys its hashers from the system's source of randomness.
    let password = [0, 1].map(|half: u8| RandomState::new().hash_one(half));
    let folder = file.parent().context("the folder has no name")?;
    fs::create_dir_all(folder)?;
    let mut private = tempfile::NamedTempFile::new_in(folder)?;
    serde_json::to_writer(&mut private, &Invitation { host, port: listener.local_addr()?.port(), password })?;
    private.persist(file)?;

    let mut guests = std::collections::BTreeMap::new();
    while guests.len() + 1 < rank.count && Instant::now() < deadline {
        let Ok((mut stream, _)) = listener.accept() else {
            thread::sleep(POLL);
            continue;
        };
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(GREETING))?;
        if let Ok([first, second, index]) = words(&mut stream)
            && [first, second] == password
            && (1..rank.count as u64).contains(&index)
            && stream.write_all(&index.to_le_bytes()).is_ok()
        {
            guests.insert(index as usize, stream);
        }
    }
    fs::remove_file(file)?;
    let missing: Vec<_> = (1..rank.count).filter(|index| !guests.contains_key(index)).collect();
    ensure!(missing.is_empty(), "ranks {missing:?} did not come; all hosts must share that folder");
    Ok(guests.into_iter().collect())
}

/// Another rank's side. The file may be missing, or left by a killed job, until rank 0 writes it.
fn visit(rank: Rank, file: &Path, deadline: Instant) -> Result<TcpStream> {
    let attempt = || {
        let Invitation { host, port, password: [first, second] } = serde_json::from_slice(&fs::read(file)?)?;
        let mut addresses = (host.as_str(), port).to_socket_addrs()?;
        let stream = addresses.find_map(|address| TcpStream::connect_timeout(&address, GREETING).ok());
        let mut stream = stream.with_context(|| format!("{host}:{port} does not answer"))?;
        stream.set_read_timeout(Some(2 * GREETING))?;
        stream.write_all(bytemuck::cast_slice(&[first, second, rank.index as u64]))?;
        ensure!(words(&mut stream)? == [rank.index as u64], "{host}:{port} is not rank 0");
        Ok(stream)
    };
    loop {
        match attempt() {
            Ok(stream) => return Ok(stream),
            Err(error) if Instant::now() > deadline => {
                bail!("rank 0 cannot be reached ({error:#}); all hosts must share that folder")
            }
            Err(_) => thread::sleep(POLL),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    fn in_threads<T: Send>(count: usize, on_loss: fn(usize), work: impl Fn(Team) -> T + Sync) -> Vec<T> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(".rendezvous"), "left by a killed job").unwrap();
        let run = |index| work(Team::join(Rank { index, count, ..Rank::ALONE }, folder.path(), on_loss).unwrap());
        let results = thread::scope(|scope| {
            let threads: Vec<_> = (0..count).rev().map(|index| scope.spawn(move || run(index))).collect();
            threads.into_iter().rev().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        results
    }

    #[test]
    fn every_rank_gets_the_id_of_rank_0_and_the_sums() {
        static LOSSES: AtomicUsize = AtomicUsize::new(0);
        let results = in_threads(
            3,
            |_| _ = LOSSES.fetch_add(1, Ordering::Relaxed),
            |team| {
                let index = team.rank().index;
                let result =
                    (team.broadcast(&[index as u8 + 7; 128]).unwrap(), team.sum(&[1.0, index as f32]).unwrap());
                team.leave().unwrap();
                result
            },
        );
        assert_eq!(results, vec![(vec![7; 128], vec![3.0, 3.0]); 3]);
        assert_eq!(LOSSES.load(Ordering::Relaxed), 0);
    }

    #[test]
    fn a_rank_that_fails_is_an_error_for_all() {
        static LOST: AtomicUsize = AtomicUsize::new(0);
        let errors = in_threads(
            3,
            |peer| _ = LOST.fetch_max(peer, Ordering::Relaxed),
            |team| (team.rank().index != 2).then(|| team.sum(&[1.0]).unwrap_err().to_string()),
        );
        assert_eq!(errors, [Some("rank 2 is gone".into()), Some("rank 0 is gone".into()), None]);
        assert_eq!(LOST.load(Ordering::Relaxed), 2);
    }
}
