#!/usr/bin/env bash
# Train under SLURM: save ten minutes before the time limit, requeue, and resume. Submit from the checkout:
#
#   sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sbatch +experiment=code_7b_hsdp
#
# Options on the command line win over those below. docs/clusters.md lists the variables.
#SBATCH --job-name=sft-app
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# All of each node's memory: --exclusive alone gives every core, but only the default amount of memory.
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly BAD_INPUT=2 STOPPED=75

refuse() {
    echo "error: $*" >&2
    exit "$BAD_INPUT"
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "Submit this script with sbatch."
if [[ ${NNODES:-$SLURM_JOB_NUM_NODES} != "$SLURM_JOB_NUM_NODES" ]]; then
    refuse "NNODES=$NNODES, but the job has $SLURM_JOB_NUM_NODES. Unset NNODES, and use sbatch --nodes."
fi

# A requeued job keeps its id, so it comes back to the same folder and resumes.
export DEFAULT_RUN_DIR=${DEFAULT_RUN_DIR:-$PWD/runs/$SLURM_JOB_NAME/$SLURM_JOB_ID}
export NNODES=$SLURM_JOB_NUM_NODES
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
unset NODE_RANK # each node takes its own from SLURM_NODEID

# Sets `launcher`. An argument is one more folder to mount.
use_container() {
    local mounts="$PWD:$PWD,${1:+$1:$1,}$cache:/cache${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}"
    case ${CONTAINER_RUNTIME:-apptainer} in
    apptainer) launcher=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER_IMAGE") ;;
    pyxis) launcher=(--container-image="$CONTAINER_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD") ;;
    *) refuse "CONTAINER_RUNTIME=$CONTAINER_RUNTIME is not known. Use apptainer or pyxis." ;;
    esac
    launcher+=(/opt/sft-app/launch/torchrun.sh)
}

if [[ -z ${CONTAINER_IMAGE:-} ]]; then
    # sbatch runs a copy of this file, so the launcher cannot be found beside it.
    launcher=("${LAUNCHER:-$PWD/launch/torchrun.sh}")
    [[ -x ${launcher[0]} ]] || refuse "${launcher[0]} is missing. Submit from the checkout, or set LAUNCHER."
    named=$("${launcher[@]}" --run-dir "$@")
    [[ -n $named ]] || export RUN_DIR=${RUN_DIR:-$DEFAULT_RUN_DIR}
else
    cache=${CONTAINER_CACHE:-$HOME/.cache}
    mkdir -p "$cache"
    unset PYTHON # the image has its own
    use_container
    # run_dir has to be known here, to be mounted. Only the image has the Python that reads a config.
    named='' needs_config=''
    for word in "$@"; do
        case $word in
        run_dir=* | +run_dir=* | ++run_dir=*) named=${word#*=} ;;
        *.yaml | *.yml | -c[dnp]* | --config-* | *experiment=* | hydra.searchpath=*) needs_config=yes ;;
        esac
    done
    if [[ $named == *[\$\'\"~]* || (-z $named && -n $needs_config && -z ${RUN_DIR:-}) ]]; then
        named=$(srun --nodes=1 --ntasks=1 "${launcher[@]}" --run-dir "$@")
    fi
    folder=${named:-${RUN_DIR:-$DEFAULT_RUN_DIR}}
    [[ -n $named ]] || export RUN_DIR=$folder
    if [[ $folder != *://* || $folder == file://* ]]; then
        folder=${folder#file://}
        [[ $folder != *[,:$'\n']* ]] || refuse "run_dir=$folder cannot be mounted. Name one folder, with no , or : in it."
        mkdir -p "$folder" || refuse "run_dir=$folder cannot be created. Use another run_dir."
        # A link on the way to it may lead nowhere in the container.
        real=$(realpath "$folder")
        use_container "$real"
        if [[ -z $named ]]; then
            RUN_DIR=$real
        elif [[ $real != "$folder" ]]; then
            set -- "$@" "run_dir=$real"
        fi
    fi
fi

# SLURM sends SIGUSR1 to the step and not to this shell. One node's 75 must not kill the others, but a
# node that is gone ends them after a minute. srun does not inherit --cpus-per-task in every version.
code=0
srun --ntasks="$NNODES" --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    --kill-on-bad-exit=0 --wait=60 "${launcher[@]}" "$@" || code=$?

if ((code == STOPPED)); then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})); then
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID"
    else
        [[ -n $named || $RUN_DIR == *://* ]] || how=" with RUN_DIR=$RUN_DIR" # a URL may hold a password
        echo "Not requeued: MAX_REQUEUES is reached. To go on, submit again${how:-}" >&2
    fi
fi
exit "$code"
