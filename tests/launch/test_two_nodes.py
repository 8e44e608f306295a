"""The real trainer through launch/torchrun.sh, on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sft_app import main
from tests.helpers import read_jsonl

SCRIPT = Path(__file__).parents[2] / "launch" / "torchrun.sh"
pytestmark = pytest.mark.slow


@pytest.fixture
def start_nodes(loopback_only):
    started = []

    def start(words, *, nodes, ranks_per_node=1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        job = {"NNODES": nodes, "NPROC_PER_NODE": ranks_per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for rank in range(nodes):
            env = {name: str(value) for name, value in (job | {"NODE_RANK": rank, "PYTHON": sys.executable}).items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            started.append(subprocess.Popen([SCRIPT, *words], env=os.environ | env, text=True, **pipes))
        return started[-nodes:]

    yield start
    for node in started:
        node.terminate()


def finish(nodes):
    output = "".join(node.communicate(timeout=300)[0] for node in nodes)
    return [node.returncode for node in nodes], output


def losses(run_dir):
    return [line["train/loss"] for line in read_jsonl(run_dir / "metrics.jsonl")[1:]]


def test_two_nodes_train_and_a_signal_to_one_saves_and_stops_both(start_nodes, overrides, tmp_path):
    words = [*overrides, "scheduler=constant", "scheduler.warmup_steps=0", 'data.system=it\'s "two" words, $quoted']
    nodes = start_nodes([*words, "trainer.max_steps=100000"], nodes=2)
    assert any(line.startswith("step 1/") for line in nodes[0].stdout)
    nodes[1].send_signal(signal.SIGTERM)
    codes, output = finish(nodes)
    assert codes == [75, 75], output
    assert "Traceback" not in output

    # One process can resume the save only if the system prompt arrived unchanged.
    steps = f"trainer.max_steps={len(losses(tmp_path / 'run')) + 1}"
    assert main(["train", *words, steps]) == 0
    assert main(["train", *words, steps, f"run_dir={tmp_path / 'alone'}"]) == 0
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-5)


def test_two_nodes_of_two_ranks_finish_under_hsdp(start_nodes, overrides, tmp_path):
    words = [*overrides, "trainer.max_steps=3"]
    codes, output = finish(start_nodes([*words, "trainer=hsdp"], nodes=2, ranks_per_node=2))
    assert codes == [0, 0], output
    assert "An all-reduce over the nodes ran at" in output
    assert main(["train", *words, f"run_dir={tmp_path / 'alone'}"]) == 0
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-5)
    assert (tmp_path / "run" / "export").is_dir()


def test_counts_that_contradict_the_launcher_end_the_job_before_any_data_is_read(start_nodes, overrides, tmp_path):
    codes, output = finish(start_nodes([*overrides, "trainer.num_nodes=4", "trainer.devices=8"], nodes=1))
    assert codes == [2]
    assert "trainer.num_nodes=4, but" in output and "trainer.devices=8, but" in output
    assert not (tmp_path / "cache").exists()
