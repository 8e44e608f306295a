"""Static checks of the launch files."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from sft_app.config.compose import compose_config
from sft_app.errors import InputError, Stopped

ROOT = Path(__file__).parents[2]
SERVICE, JOB = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
OLDEST_KUBERNETES = "1.34"


@pytest.mark.parametrize(
    ("linter", "files"), [("shellcheck", ["launch/torchrun.sh", "launch/slurm.sbatch"]), ("hadolint", ["Dockerfile"])]
)
def test_linters_pass(linter, files):
    if shutil.which(linter) is None:
        pytest.skip(f"{linter} is not installed")
    result = subprocess.run([linter, *files], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_manifest_fits_the_kubernetes_schema():
    for resource in (SERVICE, JOB):
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)
    misspelt = json.loads(json.dumps(JOB).replace("restartPolicy", "restartPolicies"))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, OLDEST_KUBERNETES, strict=True)


def test_the_manifest_agrees_with_itself_and_with_the_trainer():
    spec, pod = JOB["spec"], JOB["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    config = compose_config(container["args"][1:])

    assert int(env["NNODES"]) == spec["completions"] == spec["parallelism"]
    assert int(env["NPROC_PER_NODE"]) == int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert int(env["NPROC_PER_NODE"]) == config.trainer.devices
    assert "RUN_DIR" not in env and env["DEFAULT_RUN_DIR"]  # RUN_DIR would override a YAML file's run_dir
    assert pod["subdomain"] == SERVICE["metadata"]["name"]
    assert env["MASTER_ADDR"] == f"{JOB['metadata']['name']}-0.{pod['subdomain']}"
    assert list(SERVICE["spec"]["selector"].values()) == [JOB["metadata"]["name"]]
    assert f"USER {pod['securityContext']['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {InputError.exit_code: "FailJob", Stopped.exit_code: "Ignore"}


def test_the_image_and_the_manifest_give_nccl_rdma():
    (container,) = JOB["spec"]["template"]["spec"]["containers"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    installed = re.search(r"apt-get install([^&]+)", (ROOT / "Dockerfile").read_text())[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(installed)


def test_the_pods_meet_the_baseline_standard():
    pod = JOB["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert not container["securityContext"].get("capabilities", {}).get("add")
    assert not container["securityContext"].get("privileged")
    assert not {"hostNetwork", "hostPID", "hostIPC"} & pod.keys()
    assert not any("hostPath" in volume for volume in pod["volumes"])


def test_the_image_installs_the_extras_that_groups_and_recipes_name(tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    extras = re.search(r'ARG EXTRAS="(.*)"', dockerfile)[1]
    groups = "".join(path.read_text() for path in ROOT.glob("conf/*/*.yaml"))
    needed = {"".join(names) for names in re.findall(r"`(\w+)` extra|sft-app\[(\w+)]", groups)}
    assert needed - set(extras.split()) == {"mlflow"} and "mlflow-skinny" in dockerfile

    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    program = re.search(r'RUN python3 -c "(.*?)" >', dockerfile)[1]
    listed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env={"EXTRAS": extras}, text=True)
    assert all(name in listed for name in ("bitsandbytes", "torchao", "flash-linear-attention", "gcsfs"))
    assert "lightning" in (tmp_path / "requirements.txt").read_text()


def test_the_images_flash_attn_builds_against_the_pinned_torch():
    torch = re.search(r"^torch==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    builds_flash_attn_2 = re.search(r'ARG FLASH_ATTN="flash-attn.*<3"', (ROOT / "Dockerfile").read_text())
    assert not builds_flash_attn_2 or (int(torch[1]), int(torch[2])) < (2, 14)


def test_the_slurm_job_asks_for_all_of_each_nodes_memory():
    header = (ROOT / "launch/slurm.sbatch").read_text().partition("set -euo")[0]  # sbatch reads no further
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(header.splitlines())


def test_the_image_copies_exactly_what_is_sent_to_the_builder():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY ") for name in line.split()[1:-1]}
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert copied == sent
    assert all((ROOT / name).exists() for name in copied)
