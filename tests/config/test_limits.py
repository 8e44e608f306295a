"""Configs that would hang YAML or Hydra, or overflow the stack, by each way that a config comes in."""

import pytest
import yaml

from sft_app.config import limits
from sft_app.config.compose import load_config
from sft_app.errors import InputError


def multiplied(first, use, levels=12):
    """A `loss` section whose entries each use the one before ten times."""
    lines = [f"  a{level}: &a{level} {use(f'a{level - 1}')}" for level in range(1, levels)]
    return "\n".join(["loss:", f"  a0: &a0 {first}", *lines])


TOO_MUCH = {
    "flow": ("loss: " + "[" * 100_000, "32 levels"),
    "block": ("".join(f"{' ' * level}a:\n" for level in range(500)), "32 levels"),
    "aliases": (multiplied("[x]", lambda name: f"[{f'*{name},' * 10}]"), "250,000 keys and values"),
    "merges": (multiplied("{x: 1}", lambda name: f"{{<<: [{f'*{name},' * 10}]}}"), "250,000 keys and values"),
    "aliases of a text": (multiplied("x" * 10_000, lambda name: f"[{f'*{name},' * 10}]"), "8,000,000 characters"),
    "aliases in a chain": (multiplied("x", lambda name: f"[*{name}]", 500), "32 levels"),
    "an alias in itself": ("loss: &a {b: *a}", "32 levels"),
    "a number": ("seed: " + "1" * 5000, "1,000 digits"),
    "nested interpolations": ("name: " + "${" * 500 + "seed" + "}" * 500, "32 levels"),
    "texts": (multiplied("x" * 10_000, lambda name: f"${{loss.{name}}}" * 10), "8,000,000 characters"),
    "lists": (multiplied("[x]", lambda name: str([f"${{loss.{name}}}"] * 10)), "interpolations"),
    "a chain": (multiplied("x", lambda name: f"${{loss.{name}}}", 40), "32 levels"),
}


@pytest.mark.parametrize("is_recipe", [False, True])
@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_file_or_recipe_beyond_a_limit_is_refused(tmp_path, monkeypatch, case, is_recipe):
    monkeypatch.setattr(limits, "MAX_INTERPOLATIONS", 1200)
    (text, limit), path = TOO_MUCH[case], tmp_path / "experiment" / "my.yaml"
    path.parent.mkdir()
    path.write_text(f"# @package _global_\n{text}")
    with pytest.raises(InputError, match=f"over the limit of .*{limit}"):
        load_config(["+experiment=my" if is_recipe else path], config_dir=tmp_path)


def test_a_huge_file_is_not_read_to_its_end(tmp_path):
    with (tmp_path / "my.yaml").open("wb") as file:
        file.truncate(2**36)  # sparse
    with pytest.raises(InputError, match="32 MiB"):
        load_config(tmp_path / "my.yaml")


def test_the_dots_of_a_key_are_levels(tmp_path):
    (tmp_path / "my.yaml").write_text(f"loss{'.a' * 400}: 1")
    with pytest.raises(InputError, match="32 levels"):
        load_config(tmp_path / "my.yaml")


@pytest.mark.parametrize("is_recipe", [False, True])
def test_includes_that_multiply_are_refused(tmp_path, is_recipe):
    (folder := tmp_path / "experiment").mkdir()
    for level in range(12):
        (folder / f"f{level}.yaml").write_text(f"# @package _global_\ndefaults: [{f'f{level + 1}, ' * 10}_self_]")
    (folder / "f12.yaml").write_text("seed: 1")
    with pytest.raises(InputError, match="500 uses of included files"):
        load_config(["+experiment=f0" if is_recipe else folder / "f0.yaml"], config_dir=tmp_path)


@pytest.mark.parametrize(
    "word",
    [
        "loss.a=" + "[" * 5000 + "]" * 5000,
        "loss=" + "{a:" * 5000 + "1" + "}" * 5000,
        "loss" + ".a" * 5000 + "=1",
        "~loss" + ".a" * 5000,
        "seed=" + "int(" * 5000 + "1" + ")" * 5000,
        "seed=" + "1" * 5000,
        "name=" + "${" * 5000 + "seed" + "}" * 5000,
        "data.exclude=[" + "a," * 300_000 + "a]",
        "data.system=" + "a" * 9_000_000,
    ],
    ids=lambda word: word[:16],
)
def test_an_override_beyond_a_limit_is_refused(word):
    with pytest.raises(InputError, match="over the limit of") as refusal:
        load_config([word])
    assert len(str(refusal.value)) < 300


def test_what_people_write_is_accepted(tmp_path):
    prompt, ids = "Be brief. " * 100_000, [f"data:{number}" for number in range(100_000)]
    values = {"data": {"system": prompt, "exclude": ids}}
    text = yaml.dump(values, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))
    limits.check_yaml(text, "my.yaml")
    limits.check_values(values, "my.yaml")

    nested = "[" * 30 + "1" + "]" * 30
    (tmp_path / "my.yaml").write_text(f"loss: {{a: &a [1, 2], b: *a, c: '${{loss.a}}', d: {nested}}}")
    config = load_config([tmp_path / "my.yaml", "data.system=" + "[" * 100])
    assert config.loss == {"a": [1, 2], "b": [1, 2], "c": [1, 2], "d": yaml.safe_load(nested)}
    assert config.data.system == "[" * 100
