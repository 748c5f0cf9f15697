#!/bin/bash
# The paper's run on ten GPUs: sbatch scripts/train.slurm ROOT OUT
#
# Five minutes before the time limit the ranks get SIGTERM, save and stop. Submit it again to go on.
# OUT must be on a file system that all nodes share.
#SBATCH --job-name=detfill
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

srun --kill-on-bad-exit detfill train --config scribble_illust --data "${1:?the data root}" --out "${2:?the folder of the run}"
