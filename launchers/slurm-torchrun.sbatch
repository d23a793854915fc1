#!/usr/bin/env bash
# rcal under torchrun on SLURM. The arguments are rcal's:
#
#     sbatch --nodes=4 --gpus-per-node=8 launchers/slurm-torchrun.sbatch run webvision data.train=... out=...
#
#SBATCH --job-name=rcal
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

# SLURM runs a copy of this file, and remembers where the original is.
original=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
# shellcheck source=launchers/slurm-common.sh
source "${original%slurm-torchrun.sbatch*}slurm-common.sh"

describe_job
# shellcheck disable=SC2016  # The node's rank is known only on the node.
run_on_each_node bash -c 'NODE_RANK=$SLURM_NODEID NODES=$SLURM_JOB_NUM_NODES exec bash "$@"' - \
    "${original%slurm-torchrun.sbatch*}torchrun.sh" "$@"
