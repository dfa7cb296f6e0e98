#!/bin/bash
# sbatch examples/train.slurm DATA [more flags of instep train]
#SBATCH --job-name=instep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
# Two minutes before the limit, the ranks get SIGTERM: they write a checkpoint and stop.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

# A requeued job keeps its number, and so continues its own run.
out="runs/$SLURM_JOB_ID"

# Only processes that know this are let into the ranks' first meeting.
INSTEP_SECRET=$(head -c 24 /dev/urandom | base64)
export INSTEP_SECRET

# Some releases of srun do not inherit --cpus-per-task from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit instep train "$@" --out "$out" --resume
