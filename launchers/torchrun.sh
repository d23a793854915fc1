#!/usr/bin/env bash
# rcal under torchrun, without SLURM. Run it on every node, each with its own NODE_RANK:
#
#     NODES=2 NODE_RANK=0 MASTER_ADDR=node0 RANKS_PER_NODE=8 launchers/torchrun.sh run CONFIG key=value ...
set -euo pipefail

if ((${NODES:-1} == 1)); then
    meeting=(--standalone) # Takes a free port, so that jobs on one machine do not clash.
elif [[ -n ${NODE_RANK:-} && -n ${MASTER_ADDR:-} ]] && getent ahosts "$MASTER_ADDR" >/dev/null; then
    meeting=(--nnodes="$NODES" --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}")
else
    echo "error: several nodes need NODE_RANK, and in MASTER_ADDR a head node that can be found." >&2
    exit 2
fi

# By default torchrun would not pass USR1 on, and would kill ranks that are still saving after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
exec "${PYTHON:-python}" -m torch.distributed.run "${meeting[@]}" --nproc-per-node="${RANKS_PER_NODE:-1}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 -m rcal_dist "$@"
