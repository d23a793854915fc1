# shellcheck shell=bash
# What the two batch scripts share: finding the head node, stopping in time, and requeueing.

fail() {
    echo "error: $*" >&2
    exit 2
}

# Sets MASTER_ADDR, MASTER_PORT and RANKS_PER_NODE, unless they are set already.
describe_job() {
    local head asked
    head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    if [[ -z ${MASTER_ADDR:-} && -n $head ]]; then
        MASTER_ADDR=$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p') || true
    fi
    if [[ -z ${MASTER_ADDR:-} ]] || ! getent ahosts "$MASTER_ADDR" >/dev/null; then
        fail "cannot find the address of the head node '$head'. Set MASTER_ADDR to it."
    fi
    # The batch script runs on the head node, so a port that is free here is free there.
    MASTER_PORT=${MASTER_PORT:-$("$PYTHON" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')}
    # With --exclusive the job holds all of a node's GPUs, but its steps get only those that were asked for.
    asked=${SLURM_GPUS_PER_NODE:+gpu:$SLURM_GPUS_PER_NODE}
    if [[ ${asked:-$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%b)} =~ gpu(:[^:,]+)?[:=]([0-9]+)(,|$) ]]; then
        RANKS_PER_NODE=${RANKS_PER_NODE:-${BASH_REMATCH[2]}}
    fi
    RANKS_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
    export MASTER_ADDR MASTER_PORT RANKS_PER_NODE
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE + RANKS_PER_NODE - 1) / RANKS_PER_NODE))}
}

# Runs a command once on each node. If the ranks stop on request, the job goes back into the queue.
run_on_each_node() {
    # rcal stops when this file appears, and creates it when a signal has stopped it. A failure leaves none.
    export RCAL_STOP_FILE=$SLURM_SUBMIT_DIR/.rcal-stop-$SLURM_JOB_ID
    rm -f "$RCAL_STOP_FILE"
    trap 'touch "$RCAL_STOP_FILE"' USR1 TERM

    # One node's launcher must not cut short another's save, so the others get two minutes after the first ends.
    # srun kills its step when it gets TERM, so it stays out of this script's process group.
    setsid srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 --wait=120 "$@" &
    local step=$! status=0
    # A signal interrupts `wait`, and the step runs on.
    while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
    wait "$step" || status=$?

    if [[ -e $RCAL_STOP_FILE ]]; then
        rm -f "$RCAL_STOP_FILE"
        # A job that was cancelled, or that SLURM is requeueing itself, is no longer RUNNING.
        if ((status != 0)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
            echo "Requeueing job $SLURM_JOB_ID."
            scontrol requeue "$SLURM_JOB_ID"
        fi
    fi
    exit "$status"
}

PYTHON=${PYTHON:-python}
