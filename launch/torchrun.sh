#!/usr/bin/env bash
# Run sft-app under torchrun. Start it once on every node:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 RUN_DIR=/shared/run launch/torchrun.sh [COMMAND] OVERRIDE...
#
# SIGTERM, SIGUSR1, SIGHUP or Ctrl-C, on any one node, makes every node save and exit with 75.
# docs/clusters.md lists the variables.
set -euo pipefail

readonly BAD_INPUT=2 STOPPED=75
export PYTHON=${PYTHON:-python3}

# One rank. torchrun replaces a worker's exit code with its own, so the real one is left in a file.
if [[ ${1:-} == --rank ]]; then
    state=$2
    shift 2
    trap : TERM INT USR1 HUP # outlive a signal to the whole process group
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

trap 'exit "$STOPPED"' TERM INT USR1 HUP # until torchrun starts, there is nothing to save

# With --run-dir, it only prints the run_dir that the arguments name, if any. slurm.sbatch asks that.
only_run_dir=
if [[ ${1:-} == --run-dir ]]; then
    only_run_dir=yes
    shift
fi
command=train
if [[ ${1:-} =~ ^[a-z]+$ ]]; then
    command=$1
    shift
fi

named_run_dir() {
    local word named='' needs_config=''
    for word in "$@"; do
        case $word in
        run_dir=* | +run_dir=* | ++run_dir=*) named=${word#*=} ;;
        *.yaml | *.yml | -c[dnp]* | --config-* | *experiment=* | hydra.searchpath=*) needs_config=yes ;;
        esac
    done
    if [[ $named == *[\$\'\"~]* || (-z $named && -n $needs_config && -z ${RUN_DIR:-}) ]]; then
        "$PYTHON" -m sft_app "$command" "$@" --show-run-dir
    else
        echo "$named"
    fi
}

named=$(named_run_dir "$@")
# A job that gets restarted has to find its folder again. These two zones never have the same date.
if [[ -n $named && -n ${DEFAULT_RUN_DIR:-} ]] &&
    [[ $(TZ=UTC+12 named_run_dir "$@") != "$(TZ=UTC-14 named_run_dir "$@")" ]]; then
    refuse "run_dir has the time in it, so a restarted job would not resume. Give run_dir a fixed name."
fi
if [[ -n $only_run_dir ]]; then
    echo "$named"
    exit 0
fi
run_dir=${RUN_DIR:-${DEFAULT_RUN_DIR:-}}

nodes=${NNODES:-1}
[[ $nodes =~ ^[1-9][0-9]*$ ]] || refuse "NNODES=$nodes is not a number of nodes."
if ((nodes > 1)); then
    node_rank=${NODE_RANK:-${SLURM_NODEID:-${JOB_COMPLETION_INDEX:-}}}
    if ! [[ $node_rank =~ ^(0|[1-9][0-9]*)$ ]] || ((node_rank >= nodes)); then
        refuse "NODE_RANK=$node_rank does not fit NNODES=$nodes. Give each node its own, from 0 to $((nodes - 1))."
    fi
    [[ -n ${MASTER_ADDR:-} ]] || refuse "Set MASTER_ADDR to the address of node 0."
    [[ -n $named$run_dir ]] || refuse "Set RUN_DIR or run_dir to one folder that all $nodes nodes can write to."
    meeting=(--node-rank "$node_rank" --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
else
    meeting=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1) # any free port
fi

ranks=${NPROC_PER_NODE:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || refuse "NPROC_PER_NODE=$ranks is not a number of ranks."
# Chosen here, since each rank's clock would give it a folder of its own.
[[ -n $named ]] || set -- "run_dir=${run_dir:-runs/torchrun/$(date +%Y-%m-%d_%H-%M-%S)_$$}" "$@"

ulimit -S -l hard 2>/dev/null || true # RDMA pins its buffers in memory

# torchrun, but deaf to the stop signals, after which it would kill the ranks on a timer, even in mid-save.
# SIGUSR2 ends it, since nohup leaves SIGHUP ignored. A rank that fails has said why, so the traceback is left out.
readonly TORCHRUN='
import signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
signal.signal(signal.SIGUSR2, signal.SIG_DFL)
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
    --signals-to-handle SIGUSR2,SIGQUIT --no-python \
    bash "${BASH_SOURCE[0]}" --rank "$state" "$command" "$@" &
agent=$!

# shellcheck disable=SC2317,SC2329  # called by the trap
stop() {
    : >"$state/stop"
    local file started=("$state"/pid.* "$state"/code.*)
    for file in "$state"/pid.*; do
        kill -TERM "$(cat "$file" 2>/dev/null)" 2>/dev/null || true
    done
    ((${#started[@]})) || kill -USR2 "$agent" 2>/dev/null || true
    (echo "Signal received: saving and stopping." >&2) || true # the terminal may be gone
}
trap stop TERM INT USR1 HUP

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
