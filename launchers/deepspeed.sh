#!/usr/bin/env bash
# rcal under the DeepSpeed launcher, without SLURM. HOSTFILE has a line `NAME slots=N` for each node.
#
#     launchers/deepspeed.sh HOSTFILE run CONFIG key=value ...               # once; needs pdsh and ssh
#     NODE_RANK=0 launchers/deepspeed.sh HOSTFILE run CONFIG key=value ...   # on every node; needs neither
set -euo pipefail

FORWARDED='^(AWS_|FSSPEC_|GLOO_|HF_|MLFLOW|MV2|NCCL|OMP_|PYTHON|RCAL_|TORCH_|UCX)'

fail() {
    echo "error: $*" >&2
    exit 2
}

# What a node runs. DeepSpeed's own use of pdsh would drop most variables, and let the shell read the arguments.
node_command() {
    local name file line
    for name in $(compgen -e | grep -E "$FORWARDED"); do printf 'export %q; ' "$name=${!name}"; done
    for file in {"$HOME",.}/"${DS_ENV_FILE:-.deepspeed_env}"; do
        if [[ -f $file ]]; then
            grep -E '^\w+=' "$file" | while IFS= read -r line; do printf 'export %q; ' "$line"; done || true
        fi
    done
    # shellcheck disable=SC2016  # For the node's shell.
    printf 'cd %q && PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} exec ' "$PWD"
    printf '%q ' "$@"
}

# Given no hostfile, DeepSpeed would quietly train on this machine alone.
[[ -f ${1:-} ]] || fail "the first argument must be a hostfile."
hostfile=$1
shift
mapfile -t hosts < <(awk '$1 !~ /^#/ && NF { print $1 }' "$hostfile")
head=${MASTER_ADDR:-${hosts[0]:-}}
getent ahosts "$head" >/dev/null || fail "cannot find the head node '$head'. Set MASTER_ADDR to its address."

# DeepSpeed's launcher passes no signal on, so a signal here becomes the file that asks the ranks to stop.
if [[ -z ${RCAL_STOP_FILE:-} ]]; then
    export RCAL_STOP_FILE=$PWD/.rcal-stop-$HOSTNAME-$$
    trap 'rm -f "$RCAL_STOP_FILE"' EXIT
fi
trap 'touch "$RCAL_STOP_FILE"' TERM INT HUP USR1

python=$(command -v "${PYTHON:-python}") || fail "cannot find ${PYTHON:-python}. Set PYTHON."
meeting=(--master_addr="$head" --master_port="${MASTER_PORT:-29500}")
if [[ -z ${NODE_RANK:-} ]] && ((${#hosts[@]} > 1)); then
    command -v pdsh >/dev/null || fail "pdsh is not installed. Install it, or start each node with NODE_RANK set."
    layout=$(awk '$1 !~ /^#/ && NF { sub("slots=", "", $2); ranks = 0; for (n = 1; n < $2 + 0; n++) ranks = ranks "," n
        print "\"" $1 "\": [" ranks "]" }' "$hostfile" | paste -sd,)
    remote=$(node_command "$python" -m deepspeed.launcher.launch --world_info="$(base64 --wrap=0 <<<"{$layout}")" \
        "${meeting[@]}")
    arguments=$(printf '%q ' "$@")
    # pdsh replaces %n by the node's number, and %% by %.
    command=(pdsh -R ssh -S -f 1024 -w "$(IFS=, && echo "${hosts[*]}")"
        "${remote//%/%%} --node_rank=%n --module rcal_dist ${arguments//%/%%}")
else
    command=("$python" -m deepspeed.launcher.runner --hostfile="$hostfile" "${meeting[@]}"
        ${NODE_RANK:+--no_ssh --node_rank="$NODE_RANK"} --module rcal_dist "$@")
fi

setsid --wait "${command[@]}" &
job=$!
# A signal interrupts `wait`, and the job runs on.
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
wait "$job"
