"""The launch scripts around stand-ins: for the trainer under a real torchrun, and for SLURM's commands."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
AWKWARD = ['data.system=Say "hi", it\'s $HOME * `id`\nagain', "batch.length_buckets=[64, 128]", "--show-config"]

# Found by `python -m sft_app` in the working folder, ahead of the real package.
TRAINER = """
import json, os, signal, sys
from pathlib import Path

if "--show-run-dir" in sys.argv:
    sys.exit(print(os.environ["NAMED"]))
rank = int(os.environ["RANK"])
Path(f"argv{rank}").write_text(json.dumps(sys.argv[1:]))
action = os.environ["ACTIONS"].split()[rank]
if action == "save":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.write(1, b"ready\\n")
    signal.sigwait([signal.SIGTERM])
    sys.exit(75)
if action == "hang":
    signal.pause()
if action == "die":
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(int(action))
"""


def start_torchrun(folder, actions, *words, nohup=False, **env):
    (folder / "sft_app.py").write_text(TRAINER)
    env = {"PYTHON": sys.executable, "NPROC_PER_NODE": "2", "ACTIONS": actions} | env
    return subprocess.Popen(
        [*["nohup"] * nohup, LAUNCH / "torchrun.sh", *words],
        cwd=folder,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def test_a_signal_reaches_every_rank_and_75_comes_back(tmp_path, loopback_only):
    job = start_torchrun(tmp_path, "save save", *AWKWARD)
    ready = (line for line in job.stdout if line == "ready\n")
    assert next(ready) == next(ready)
    os.killpg(job.pid, signal.SIGUSR1)  # torchrun gets it too, as under SLURM
    output, _ = job.communicate(timeout=120)

    assert job.returncode == 75
    assert "Traceback" not in output
    first, second = (json.loads((tmp_path / f"argv{rank}").read_text()) for rank in range(2))
    assert first == second
    assert first[0] == "train" and first[1].startswith("run_dir=runs/") and first[2:] == AWKWARD


def test_under_nohup_a_hangup_ends_nothing_and_a_files_run_dir_is_left_to_it(tmp_path, loopback_only):
    job = start_torchrun(tmp_path, "save", "my.yaml", nohup=True, NPROC_PER_NODE="1", NAMED="mine", DEFAULT_RUN_DIR="x")
    assert "ready\n" in job.stdout
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    for pid in (job.pid, *children):
        ignored = re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
        assert int(ignored, 16) >> (signal.SIGHUP - 1) & 1
    job.terminate()
    job.communicate(timeout=120)
    assert (job.returncode, len(children)) == (75, 1)
    assert json.loads((tmp_path / "argv0").read_text()) == ["train", "my.yaml"]


@pytest.mark.parametrize(
    ("words", "env", "code", "printed"),
    [
        (["my.yaml"], {}, 0, "s3://bucket/first"),
        (["export", "-cd", ".", "+experiment=mine"], {}, 0, "runs/sft"),
        (["my.yaml", "++run_dir=typed"], {"RUN_DIR": "variable"}, 0, "typed"),
        (["my.yaml"], {"RUN_DIR": "variable"}, 0, ""),
        (["+experiment=code_sft"], {}, 0, ""),
        (["run_dir=runs/${now:%F}"], {"DEFAULT_RUN_DIR": "job"}, 2, ""),
    ],
)
def test_the_run_dir_that_the_arguments_name(tmp_path, words, env, code, printed):
    (tmp_path / "my.yaml").write_text("name: first\nrun_dir: s3://bucket/${name}\ndata: {path: my.jsonl}")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nrun_dir: runs/${name}")
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(LAUNCH.parent)} | env
    command = [LAUNCH / "torchrun.sh", "--run-dir", *words]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (code, printed)
    assert ("fixed name" in result.stderr) == bool(code)


def test_a_signal_while_waiting_for_the_other_nodes_is_a_stop_too(tmp_path, loopback_only):
    with socket.create_server(("127.0.0.1", 0)) as silent_first_node:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(silent_first_node.getsockname()[1])}
        job = start_torchrun(tmp_path, "0 0", nohup=True, NNODES="2", NODE_RANK="1", RUN_DIR="run", **address)
        silent_first_node.settimeout(120)
        with silent_first_node.accept()[0]:
            job.terminate()
            job.communicate(timeout=120)
    assert job.returncode == 75


@pytest.mark.parametrize(("actions", "code"), [("2 hang", 2), ("hang die", 1)])
def test_a_failed_rank_ends_the_job_with_the_right_code(tmp_path, loopback_only, actions, code):
    job = start_torchrun(tmp_path, actions)
    output, _ = job.communicate(timeout=120)
    assert job.returncode == code
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"NNODES": "two"}, "NNODES=two"),
        ({"NNODES": "2", "NODE_RANK": "2"}, "from 0 to 1"),
        ({"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": ""}, "MASTER_ADDR"),
        ({"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1"}, "RUN_DIR"),
        ({"NPROC_PER_NODE": "0"}, "NPROC_PER_NODE=0"),
    ],
)
def test_an_impossible_launch_is_refused(tmp_path, loopback_only, env, message):
    job = start_torchrun(tmp_path, "0 0", **env)
    output, _ = job.communicate(timeout=120)
    assert job.returncode == 2 and message in output


SLURM_COMMAND = """#!{python} -S
import json, os, sys
name = os.path.basename(sys.argv[0])
with open("calls", "a") as calls:
    print(json.dumps({{"argv": [name, *sys.argv[1:]], "env": dict(os.environ)}}), file=calls)
if sys.argv[1] == "show":
    print("node3\\nnode4")
if "--run-dir" in sys.argv:
    sys.exit(print(os.environ["NAMED"]))
sys.exit(int(os.environ["SRUN_CODE"]) if name == "srun" else 0)
"""


def run_batch_script(folder, srun_code, *words, **env):
    for name in ("srun", "scontrol"):
        (folder / name).write_text(SLURM_COMMAND.format(python=sys.executable))
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "node[3-4]"}
    env = job | {"PATH": f"{folder}:{os.defpath}", "HOME": str(folder), "SRUN_CODE": str(srun_code)} | env
    env.setdefault("LAUNCHER", str(LAUNCH / "torchrun.sh"))
    command = [LAUNCH / "slurm.sbatch", *words, *AWKWARD]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    calls = (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []
    return result, [json.loads(call) for call in calls]


@pytest.mark.parametrize(
    ("code", "restarts", "requeued"), [(0, 0, False), (1, 0, False), (75, 0, True), (75, 99, True), (75, 100, False)]
)
def test_only_a_saved_stop_is_requeued(tmp_path, code, restarts, requeued):
    result, (_, srun, *later) = run_batch_script(tmp_path, code, SLURM_RESTART_COUNT=str(restarts))
    assert result.returncode == code
    assert [call["argv"] for call in later] == [["scontrol", "requeue", "7"]] * requeued
    assert srun["argv"][-4:] == [str(LAUNCH / "torchrun.sh"), *AWKWARD]
    assert [srun["env"][name] for name in ("NNODES", "MASTER_ADDR", "RUN_DIR")] == [
        "2",
        "node3",
        f"{tmp_path}/runs/job/7",
    ]


@pytest.mark.parametrize(("runtime", "image"), [("apptainer", "app.sif"), ("pyxis", "--container-image=app.sif")])
def test_a_container_gets_the_run_folder_and_the_overrides(tmp_path, runtime, image):
    run_dir = tmp_path / "my run"
    env = {"CONTAINER_IMAGE": "app.sif", "CONTAINER_RUNTIME": runtime, "RUN_DIR": str(run_dir)}
    _, (_, srun) = run_batch_script(tmp_path, 0, **env)
    assert image in srun["argv"]
    assert any(f"{run_dir}:{run_dir}," in word for word in srun["argv"])
    assert srun["argv"][-4:] == ["/opt/sft-app/launch/torchrun.sh", *AWKWARD]


@pytest.mark.parametrize("way", ["variable", "override", "file"])
@pytest.mark.parametrize("run_dir", ["s3://bucket/run", "link/run"])
def test_a_container_gets_the_run_dir_however_it_is_named(tmp_path, run_dir, way):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    words = {"override": [f"run_dir={run_dir}"], "file": ["my.yaml"]}.get(way, [])
    env = {"RUN_DIR" if way == "variable" else "NAMED": run_dir}
    result, (*_, srun) = run_batch_script(tmp_path, 0, *words, CONTAINER_IMAGE="app.sif", **env)

    assert result.returncode == 0
    mounts = srun["argv"][srun["argv"].index("--bind") + 1].split(",")
    typed = [word.removeprefix("run_dir=") for word in srun["argv"] if word.startswith("run_dir=")]
    used = typed[-1] if typed else srun["env"].get("RUN_DIR", env.get("NAMED"))
    if run_dir.startswith("s3"):
        assert (used, len(mounts)) == (run_dir, 2)
    else:
        assert used == str(tmp_path / "scratch/run") and f"{used}:{used}" in mounts
    assert not (tmp_path / "s3:").exists() and not (tmp_path / "runs").exists()


def test_slurms_default_folder_does_not_override_a_files(tmp_path):
    (tmp_path / "my.yaml").write_text("run_dir: mine")
    _, (_, srun) = run_batch_script(tmp_path, 0, "my.yaml", PYTHON=sys.executable, PYTHONPATH=str(LAUNCH.parent))
    assert "RUN_DIR" not in srun["env"] and srun["argv"][-4:] == ["my.yaml", *AWKWARD]


def test_a_node_count_that_contradicts_slurm_is_refused(tmp_path):
    result, calls = run_batch_script(tmp_path, 0, NNODES="4")
    assert result.returncode == 2 and "NNODES=4" in result.stderr and not calls
