//! A process's rank, from the variables that its launcher sets.

use anyhow::{Context, Result, ensure};

/// What started a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Nothing: it is the whole job.
    None,
    /// This program, for `--devices`.
    Detfill,
    /// `torchrun`, or a script that sets its variables.
    Torchrun,
    /// `mpirun` of MPICH, Open MPI or a relative.
    Mpirun,
    /// Slurm's `srun`.
    Slurm,
}

pub(super) const OWN_RANK: &str = "DETFILL_RANK";
pub(super) const OWN_COUNT: &str = "DETFILL_RANKS";

/// Each launcher's variables: rank, number of ranks, rank on the host, and ranks on the host. Launchers nest, so the
/// innermost come first. `SLURM_NTASKS` would not do: it is also set for a lone process in a batch script.
const VARIABLES: [(Launcher, [&str; 4]); 5] = [
    (Launcher::Detfill, [OWN_RANK, OWN_COUNT, OWN_RANK, OWN_COUNT]),
    (Launcher::Torchrun, ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]),
    (
        Launcher::Mpirun,
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ),
    (Launcher::Mpirun, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
    (Launcher::Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"]),
];

/// A process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// From 0, below `count`.
    pub index: usize,
    /// The processes of the job.
    pub count: usize,
    /// Its index among the processes of its host.
    pub local: usize,
    /// Whether the launcher says that the whole job is on this host.
    pub one_host: bool,
    /// What started it.
    pub launcher: Launcher,
}

impl Rank {
    /// The only process of a job.
    pub const ALONE: Self = Self { index: 0, count: 1, local: 0, one_host: true, launcher: Launcher::None };

    /// The rank that `--devices`, `torchrun`, `mpirun` or `srun` gave this process, else [`Rank::ALONE`].
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            let parse =
                |text: String| text.parse().with_context(|| format!("the variable {name} is `{text}`, not a count"));
            get(name).map(parse).transpose()
        };
        for (launcher, [rank, ranks, local, ranks_here]) in VARIABLES {
            // `srun --mpi=pmi2` sets MPICH's first two variables, but only Slurm's give the rank on the host.
            let set_by_slurm = rank == "PMI_RANK" && get(local).is_none() && get("SLURM_STEP_NUM_TASKS").is_some();
            if set_by_slurm || get(rank).is_none() || get(ranks).is_none() {
                continue;
            }
            let (index, count): (usize, usize) = number(rank)?.zip(number(ranks)?).unwrap_or((0, 1));
            ensure!(index < count, "the variable {rank} is {index}, which is not below {ranks}, {count}");
            let one_host = get(ranks_here) == get(ranks);
            return Ok(Self { index, count, local: number(local)?.unwrap_or(index), one_host, launcher });
        }
        Ok(Self::ALONE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(variables: &str) -> Result<Rank> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Rank::from_variables(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn each_launcher_is_recognised() {
        let srun = "SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=10 SLURM_LOCALID=2 SLURM_STEP_TASKS_PER_NODE=5(x2)";
        let cases = [
            ("", (0, 1, 0, true, Launcher::None)),
            ("SLURM_PROCID=0 SLURM_NTASKS=10 RANK=captain", (0, 1, 0, true, Launcher::None)),
            (srun, (7, 10, 2, false, Launcher::Slurm)),
            (&format!("{srun} PMI_RANK=7 PMI_SIZE=10"), (7, 10, 2, false, Launcher::Slurm)),
            (&format!("{srun} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"), (5, 8, 1, false, Launcher::Torchrun)),
            ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (1, 2, 1, true, Launcher::Mpirun)),
            ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", (3, 4, 3, false, Launcher::Mpirun)),
        ];
        for (variables, (index, count, local, one_host, launcher)) in cases {
            assert_eq!(rank(variables).unwrap(), Rank { index, count, local, one_host, launcher }, "{variables}");
        }
    }

    #[test]
    fn impossible_ranks_are_named() {
        assert!(rank("RANK=2 WORLD_SIZE=2").unwrap_err().to_string().contains("RANK is 2"));
        assert!(rank("RANK=0 WORLD_SIZE=many").unwrap_err().to_string().contains("WORLD_SIZE is `many`"));
    }
}
