"""What a run says about its hardware, and the defaults that it sets for a GPU."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch

from sft_app import main
from sft_app.config.training import TrainerConfig
from sft_app.distributed import hardware, nccl_transport, ranks
from sft_app.distributed.nccl_transport import nccl_log, read_transport
from sft_app.distributed.placement import Placement
from sft_app.errors import RunError
from sft_app.model.flops import card_peak

LOGS = {
    "InfiniBand": ["NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB ib0:10.0.0.1<0>", "Using network IB"],
    "RoCE": ["NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0:10.0.0.1<0>", "Using network IBext_v8"],
    "EFA": ["NET/OFI Selected Provider is efa (found 16 nics)", "Using network AWS Libfabric"],
    "EFA direct": ["NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)", "Using network Libfabric"],
    "TCP": ["NET/IB : No device found.", "NET/Socket : Using [0]eth0:10.0.0.1<0>", "Using network Socket"],
    "TCP under Libfabric": ["NET/OFI Selected Provider is tcp;ofi_rxm (found 1 nics)", "Using network Libfabric"],
    "FasTrak": ["Using network FasTrak"],
}


def write_log(path, name):
    path.write_text("".join(f"node0:71:71 [0] NCCL INFO {line}\n" for line in LOGS[name]))
    return path


def notices(log, other_node):
    placement = Placement("torchrun", nodes=2)
    job = SimpleNamespace(
        device=torch.device("cuda"), placement=placement, nccl_log=log, gather=lambda here: [here, other_node or here]
    )
    notices = hardware.hardware_notices(job)
    return tuple([notice.text for notice in notices if notice.is_warning == wanted] for wanted in (False, True))


@pytest.mark.parametrize("name", LOGS)
def test_the_transport_is_named_and_tcp_is_a_warning(name, tmp_path):
    notes, warnings = notices(write_log(tmp_path / "log", name), None)
    [line] = warnings if name.startswith("TCP") else notes
    assert line.startswith(f"NCCL uses {name.split()[0]} ") and notes + warnings == [line]


def test_one_node_on_tcp_is_enough_for_the_warning_and_no_log_is_no_claim(tmp_path):
    other = read_transport(write_log(tmp_path / "other", "TCP"))
    assert "on rank 1" in notices(write_log(tmp_path / "log", "RoCE"), other)[1][0]
    assert "is not known" in notices(None, None)[0][0]


@pytest.fixture
def nccl_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(nccl_transport, "_CONFIG_FILES", [str(tmp_path / "nccl.conf")])
    return lambda: {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def test_the_log_is_asked_for_before_nccl_starts_and_its_warnings_outlive_a_failure(nccl_settings, monkeypatch, capsys):
    def start_nccl(*_):
        assert os.environ["NCCL_DEBUG"] == "INFO"
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:  # noqa: PTH123
            log.write("n:1:1 [0] NCCL INFO Using network IB\n\nn:1:1 [0] ibvwrap.cc:9 NCCL WARN ibv_reg_mr failed\n")

    launched = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "1"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(ranks, "_meet", lambda *_: (None, None))
    monkeypatch.setattr(ranks, "_open_default_group", start_nccl)
    for name in ("_gloo_group", "_close_groups"):
        monkeypatch.setattr(ranks, name, lambda *_: None)
    with pytest.raises(ZeroDivisionError), ranks.join_ranks(TrainerConfig(), []) as job:
        assert read_transport(job.nccl_log) == "IB"
        raise ZeroDivisionError
    assert capsys.readouterr().err == "n:1:1 [0] ibvwrap.cc:9 NCCL WARN ibv_reg_mr failed\n"
    assert nccl_settings() == {} and not job.nccl_log.exists()


def test_the_users_nccl_logging_is_left_as_it_is(nccl_settings, monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\n")
    with nccl_log() as log:
        assert (log, nccl_settings()) == (None, {})
    (tmp_path / "nccl.conf").unlink()
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    with nccl_log() as log:
        assert (log, nccl_settings()) == (None, {"NCCL_DEBUG": "INFO"})
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/%h.%p")
    with nccl_log() as log:
        assert log == tmp_path / f"{socket.gethostname().split('.')[0]}.{os.getpid()}"


def test_a_run_on_a_mac_says_that_it_leaves_the_gpu_unused(run, monkeypatch, capsys):
    mac = SimpleNamespace(backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: True)))
    monkeypatch.setattr(hardware, "torch", mac)
    assert run.train("trainer.max_steps=1", "data.val_fraction=0") == 0
    assert "warning: This run uses the CPU, and not this Mac's GPU" in capsys.readouterr().err


def test_an_nvidia_card_that_torch_cannot_use_is_mentioned_unless_it_was_hidden(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(hardware, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert hardware.unused_gpu() is None
    (tmp_path / "nvidia0").touch()
    assert "built without CUDA" in hardware.unused_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unused_gpu() is None


def test_a_driver_that_is_too_old_is_explained(monkeypatch):
    def refuse(device):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(RunError, match="too old\nCheck `nvidia-smi`"), ranks.join_ranks(TrainerConfig(), []):
        pass


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_allocator_has_expandable_segments_unless_the_user_set_it(variable, monkeypatch):
    chosen = {variable: "max_split_size_mb:64"} if variable else {}
    others = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    monkeypatch.setattr(os, "environ", others | chosen)
    during = {}
    monkeypatch.setattr("sft_app.commands.train.run", lambda *_: during.update(os.environ))
    assert main(["train"]) == 0
    found = {name: value for name, value in during.items() if name.endswith("ALLOC_CONF")}
    assert found == (chosen or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


CARDS = {
    "NVIDIA B200": 2250,
    "NVIDIA GB200": 2500,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A10": 125,
    "NVIDIA L4": 121,
    "NVIDIA L40S": 362,
    "Tesla V100-PCIE-16GB": 112,
    "NVIDIA RTX A1000": None,
    "NVIDIA RTX A4000": None,
    "NVIDIA T400": None,
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
}


def test_a_cards_peak_is_found_by_whole_words():
    assert {card: card_peak(card) for card in CARDS} == {card: peak and peak * 1e12 for card, peak in CARDS.items()}
