#!/usr/bin/env bash
# rcal under the DeepSpeed launcher, without SLURM. HOSTFILE has a line `NAME slots=N` for each node.
#
#     launchers/deepspeed.sh HOSTFILE run CONFIG key=value ...               # once; needs pdsh and ssh
#     NODE_RANK=0 launchers/deepspeed.sh HOSTFILE run CONFIG key=value ...   # on every node; needs neither
set -euo pipefail

fail() {
    echo "error: $*" >&2
    exit 2
}

# Given no hostfile, DeepSpeed would quietly train on this machine alone.
[[ -f ${1:-} ]] || fail "the first argument must be a hostfile."
hostfile=$1
shift
head=${MASTER_ADDR:-$(awk '$1 !~ /^#/ && NF { print $1; exit }' "$hostfile")}
getent ahosts "$head" >/dev/null || fail "cannot find the head node '$head'. Set MASTER_ADDR to its address."

options=(--hostfile="$hostfile" --master_addr="$head" --master_port="${MASTER_PORT:-29500}")
if [[ -n ${NODE_RANK:-} ]]; then
    options+=(--no_ssh --node_rank="$NODE_RANK")
fi
exec "${PYTHON:-python}" -m deepspeed.launcher.runner "${options[@]}" --module rcal_dist "$@"
