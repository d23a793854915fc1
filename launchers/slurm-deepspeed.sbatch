#!/usr/bin/env bash
# rcal under DeepSpeed on SLURM. The arguments are rcal's:
#
#     sbatch --nodes=4 --gpus-per-node=8 launchers/slurm-deepspeed.sbatch run webvision data.train=... out=...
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
source "${original%slurm-deepspeed.sbatch*}slurm-common.sh"

describe_job
# What the `deepspeed` command would start on each node over ssh, srun starts here.
ranks=$(seq -s, 0 $((RANKS_PER_NODE - 1)))
layout=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/.*/\"&\": [$ranks]/" | paste -sd,)
# shellcheck disable=SC2016  # The node's rank is known only on the node. USR1 is for the ranks, not the launcher.
run_on_each_node bash -c 'trap "" USR1; exec "$0" -m deepspeed.launcher.launch --node_rank="$SLURM_NODEID" "$@"' \
    "$PYTHON" --world_info="$(base64 --wrap=0 <<<"{$layout}")" \
    --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT" --module rcal_dist "$@"
