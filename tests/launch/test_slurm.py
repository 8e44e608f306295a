"""launch/slurm.sbatch under a real one-node SLURM, in namespaces of its own that have only loopback."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.helpers import read_jsonl

LAUNCH = Path(__file__).parents[2] / "launch"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
STEPS = 60

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=test Nodes=localhost Default=YES State=UP
"""
# Without a second address, getaddrinfo takes the host to have no network at all.
BOOT = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=m.pid --seed-file=m.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
touch booted
wait
"""


def wait_for(condition, logs):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "\n".join(log.read_text()[-3000:] for log in logs.glob("*.out"))
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path):
    """A function that runs a command in the cluster. Everything in it ends with its PID namespace."""
    if missing := [name for name in PROGRAMS if shutil.which(name) is None]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    isolate = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0 or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs root, and the right to make namespaces")
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(home=tmp_path))
    (tmp_path / "munge.key").write_bytes(os.urandom(128))
    (tmp_path / "munge.key").chmod(0o600)
    job = {"PYTHON": sys.executable, "LAUNCHER": str(LAUNCH / "torchrun.sh"), "NPROC_PER_NODE": "1"}
    env = os.environ | job | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    with (tmp_path / "daemons.out").open("w") as log:
        cluster = subprocess.Popen([*isolate, "bash", "-c", BOOT], cwd=tmp_path, env=env, stdout=log, stderr=log)

    def run(*words):
        enter = ["nsenter", f"--target={cluster.pid}", "--net", "--uts"]
        return subprocess.run([*enter, *words], cwd=tmp_path, env=env, capture_output=True, text=True).stdout.strip()

    try:
        wait_for(lambda: (tmp_path / "booted").exists() and run("sinfo", "--noheader", "-o%T") == "idle", tmp_path)
        yield run
    finally:
        cluster.kill()
        cluster.wait()


@pytest.mark.slow
def test_a_job_saves_before_its_time_limit_requeues_and_finishes(slurm, overrides, tmp_path):
    words = [word for word in overrides if not word.startswith("run_dir=")]
    system = 'it\'s "two" words, $quoted'
    job = slurm(
        "sbatch", "--parsable", LAUNCH / "slurm.sbatch", *words, f"trainer.max_steps={STEPS}", f"data.system={system}"
    )
    log, run_dir = tmp_path / f"slurm-{job}.out", tmp_path / "runs" / "sft-app" / job

    def has_logged(text):
        return log.exists() and text in log.read_text()

    def limit_time(minutes):
        slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
        return slurm("squeue", "--noheader", "-o%l") == f"{minutes}:00"

    # SLURM looks at time limits every half minute. Until its signal wakes the run, that is frozen and cannot finish.
    wait_for(lambda: has_logged("step 1/"), tmp_path)
    slurm("scancel", "--signal=STOP", job)
    wait_for(lambda: limit_time(9), tmp_path)
    wait_for(lambda: has_logged("Signal received"), tmp_path)
    wait_for(lambda: limit_time(50), tmp_path)
    ended = ("COMPLETED", "FAILED", "CANCELLED")
    wait_for(lambda: slurm("squeue", "--noheader", "--states=all", "-o%T") in ended, tmp_path)

    state = slurm("scontrol", "show", "job", job).split()
    assert {"JobState=COMPLETED", "Restarts=1", "ExitCode=0:0"} <= set(state), log.read_text()
    assert has_logged("Saved step") and has_logged("Resuming from")
    assert [line["step"] for line in read_jsonl(run_dir / "metrics.jsonl")] == list(range(STEPS + 1))
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["data"]["system"] == system
    assert (run_dir / "export").is_dir()
