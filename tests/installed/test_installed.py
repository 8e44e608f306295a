"""The package and its exports, outside the checkout."""

import csv
import random
import re
import socket
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
INSTALL = {
    "wheel": f"pip wheel -q --no-deps '{ROOT}'; pip install -q sft_app-*.whl",
    "git": f"pip install -q 'git+{ROOT.as_uri()}'",
}
TICKETS = {
    "billing": ["I was charged twice for order {}", "The invoice for order {} is wrong", "Refund order {}, please"],
    "shipping": ["The parcel for order {} has not come", "Where is order {}?", "Order {} went to my old address"],
    "accounts": ["I cannot log in as user {}", "Reset the password of user {}", "Delete the profile of user {}"],
}
IN_OLD_TRANSFORMERS = """
import torch, transformers
assert transformers.__version__.startswith("4.57")
tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
model = transformers.AutoModelForCausalLM.from_pretrained("run/export", dtype=torch.float32)
ids = tokenizer.apply_chat_template({chat}, return_tensors="pt")
torch.save((ids, model(ids).logits.detach()), "old.pt")
"""


@pytest.mark.parametrize("source", INSTALL)
def test_an_installed_package_runs_the_first_recipe_to_a_checked_export(shell, tmp_path, source):
    shell(INSTALL[source])
    assert str(tmp_path) in shell("python -c 'import sft_app; print(sft_app.__file__)'")
    short = "trainer.max_steps=1 data.val_max_samples=2 logger.generations=0"
    assert "Export checked" in shell(f"sft-app train +experiment=code_sft {short}")


def test_an_export_gives_the_same_ids_and_logits_in_transformers_4(shell, chat_file, tmp_path):
    words = [f"data.path={chat_file}", "data.val_fraction=0", "data.max_length=256", "batch.tokens_per_step=256"]
    words += ["trainer.max_steps=1", "verify.at_start=false", "logger=none", "logger.report=false"]
    assert sft_app.main(["train", *words, "model.add_tokens=[<new>]", f"run_dir={tmp_path / 'run'}"]) == 0
    chat = [{"role": "user", "content": "Größe  12345 <new> x\n\ty " * 20}, {"role": "assistant", "content": "Ja."}]
    (tmp_path / "old.py").write_text(IN_OLD_TRANSFORMERS.format(chat=chat), encoding="utf-8")
    shell("pip install -q 'transformers==4.57.*'; python old.py")

    (ids, logits), folder = torch.load(tmp_path / "old.pt"), tmp_path / "run" / "export"
    assert ids[0].tolist() == AutoTokenizer.from_pretrained(folder).apply_chat_template(chat).input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-3, rtol=0)


def test_the_tutorial(shell, tmp_path):
    rng = random.Random(0)
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        teams = rng.choices(list(TICKETS), k=130)
        rows = [(rng.choice(TICKETS[team]).format(rng.randint(1, 9999)), team, rng.randint(2, 5)) for team in teams]
        csv.writer(file).writerows([("Ticket", "Team", "Rating"), *rows])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    shell(INSTALL["wheel"])
    *_, evaluated, served = (shell(block.replace("8000", str(port))) for block in blocks)
    assert re.search(r"exact_match .* 100\.0% \(", evaluated)
    assert '"content":"billing"' in served
