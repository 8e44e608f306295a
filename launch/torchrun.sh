#!/usr/bin/env bash
# Run sft-app under torchrun. Start it once on every node:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 RUN_DIR=/shared/run launch/torchrun.sh [COMMAND] OVERRIDE...
#
# SIGTERM, SIGUSR1 or Ctrl-C, on any one node, makes every node save and exit with 75.
# docs/clusters.md lists the variables.
set -euo pipefail

readonly BAD_INPUT=2 STOPPED=75
export PYTHON=${PYTHON:-python3}

# One rank. torchrun replaces a worker's exit code with its own, so the real one is left in a file.
if [[ ${1:-} == --rank ]]; then
    state=$2
    shift 2
    trap : TERM INT USR1 # outlive a signal to the whole process group
    code=0
    (
        echo "$BASHPID" >"$state/pid.$LOCAL_RANK"
        [[ ! -e $state/stop ]] || kill -TERM "$BASHPID"
        exec "$PYTHON" -u -m sft_app "$@"
    ) || code=$?
    echo "$code" >"$state/code.$LOCAL_RANK"
    rm -f "$state/pid.$LOCAL_RANK"
    # To torchrun 75 is a failure, for which it would kill the ranks that are still writing.
    exit $((code == STOPPED ? 0 : code))
fi

refuse() {
    echo "error: $*" >&2
    exit "$BAD_INPUT"
}

command=train
if [[ ${1:-} =~ ^[a-z]+$ ]]; then
    command=$1
    shift
fi
for word in "$@"; do
    [[ $word != run_dir=* ]] || RUN_DIR=${word#run_dir=}
done

nodes=${NNODES:-1}
[[ $nodes =~ ^[1-9][0-9]*$ ]] || refuse "NNODES=$nodes is not a number of nodes."
if ((nodes > 1)); then
    node_rank=${NODE_RANK:-${SLURM_NODEID:-${JOB_COMPLETION_INDEX:-}}}
    if ! [[ $node_rank =~ ^(0|[1-9][0-9]*)$ ]] || ((node_rank >= nodes)); then
        refuse "NODE_RANK=$node_rank does not fit NNODES=$nodes. Give each node its own, from 0 to $((nodes - 1))."
    fi
    [[ -n ${MASTER_ADDR:-} ]] || refuse "Set MASTER_ADDR to the address of node 0."
    [[ -n ${RUN_DIR:-} ]] || refuse "Set RUN_DIR to one folder that all $nodes nodes can write to."
    meeting=(--node-rank "$node_rank" --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
else
    meeting=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1) # any free port
fi

ranks=${NPROC_PER_NODE:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || refuse "NPROC_PER_NODE=$ranks is not a number of ranks."
# Chosen here, since each rank's clock would give it a folder of its own.
run_dir=${RUN_DIR:-runs/torchrun/$(date +%Y-%m-%d_%H-%M-%S)_$$}

# torchrun, but deaf to the stop signals, after which it would kill the ranks on a timer, even in mid-save.
# A rank that fails has said why, so torchrun's own traceback is left out.
readonly TORCHRUN='
import signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run
try:
    run(parse_args(sys.argv[1:]))
except ChildFailedError:
    sys.exit(1)
'

shopt -s nullglob
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT

"$PYTHON" -c "$TORCHRUN" --nnodes "$nodes" --nproc-per-node "$ranks" "${meeting[@]}" \
    --signals-to-handle SIGHUP,SIGQUIT --no-python \
    bash "${BASH_SOURCE[0]}" --rank "$state" "$command" "run_dir=$run_dir" "$@" &
agent=$!

# shellcheck disable=SC2317,SC2329  # called by the trap
stop() {
    echo "Signal received: saving and stopping." >&2
    : >"$state/stop"
    local file started=("$state"/pid.* "$state"/code.*)
    for file in "$state"/pid.*; do
        kill -TERM "$(cat "$file" 2>/dev/null)" 2>/dev/null || true
    done
    ((${#started[@]})) || kill -HUP "$agent" 2>/dev/null || true
}
trap stop TERM INT USR1

# A trapped signal ends `wait` early.
while
    result=0
    wait "$agent" || result=$?
    kill -0 "$agent" 2>/dev/null
do :; done

codes=" "
for file in "$state"/code.*; do
    codes+="$(<"$file") "
done
killed=("$state"/pid.*)
if [[ $codes == *" $BAD_INPUT "* ]]; then
    exit "$BAD_INPUT"
elif [[ $codes =~ ^\ (0\ ){$ranks}$ ]]; then
    exit 0
elif [[ $codes =~ ^\ (($STOPPED|0)\ ){$ranks}$ ]]; then
    exit "$STOPPED"
elif [[ -e $state/stop && ${#killed[@]} == 0 && $codes =~ ^\ (($STOPPED|130|138|143)\ )*$ ]]; then
    exit "$STOPPED" # the signal came before training began, so there was nothing to save
fi
echo "error: the job failed on this node (torchrun: $result; ranks:$codes)." >&2
exit 1
