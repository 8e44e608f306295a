"""Trains each published family, shrunk and stored as published, and says what works.

Two steps in full and with LoRA, on one rank and under FSDP on two. Each export has to load with its base's class, have
its base's tensor names, and give the run's last validation loss.

    python -m benchmarks.published [--write docs/models.md] [--one-rank] [FAMILY ...]
"""

import argparse
import contextlib
import io
import tempfile
import traceback
from pathlib import Path

from tests.export.whole import assert_whole, published_run
from tests.published import FAMILIES

BEGIN, END = (f"<!-- {word} of the table that benchmarks/published.py writes. -->" for word in ("Start", "End"))
HEADER = "| Families | Stored as | Packs | Full tuning exports whole | LoRA exports whole |"
STORED = {
    "in_fp8": "FP8",
    "in_mxfp4": "MXFP4",
    "in_fp8_with_fp4_experts": "FP8 and FP4",
    "in_int4": "INT4",
    "in_awq": "AWQ",
}


def attempt(folder: Path, family: str, ranks: int, *words: str) -> tuple[bool, str]:
    """Whether it worked, and what it printed."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            run = published_run(folder, family, *words)
            assert run.train() == 0 if ranks == 1 else run.train_on_ranks(ranks, "trainer=fsdp") == [0] * ranks
            assert_whole(run, folder / "base")
            return True, output.getvalue()
        except Exception:
            traceback.print_exc()
            return False, output.getvalue()


def outcome(family: str, ranks: list[int]) -> tuple[str, ...]:
    """The cells of the family's row, after its name."""
    cells, packs = [], True
    for words in ((), ("lora=default",)):
        failed = []
        for count in ranks:
            with tempfile.TemporaryDirectory() as folder:
                worked, output = attempt(Path(folder), family, count, *words)
            packs &= "Falling back to" not in output
            if not worked:
                failed.append("one rank" if count == 1 else "FSDP")
                print(f"--- {family}, {count} ranks, {words}\n{output[-2500:]}")
        cells.append(f"FAILS on {' and '.join(failed)}" if failed else "Yes")
    _, config, _, quantize = FAMILIES[family]
    stored = (STORED[quantize.__name__] if quantize else "bf16") + ", with vision" * ("vision_config" in config)
    return stored, "Yes" if packs else "No", *cells


def table(outcomes: dict[str, tuple[str, ...]]) -> str:
    """Families with the same outcome share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for family, cells in outcomes.items():
        rows.setdefault(cells, []).append(family)
    lines = [f"| {', '.join(families)} | {' | '.join(cells)} |" for cells, families in rows.items()]
    return "\n".join([HEADER, "|---|---|---|---|---|", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--one-rank", action="store_true")
    parser.add_argument("--write", type=Path)
    args = parser.parse_args()
    outcomes = {}
    for family in args.families:
        outcomes[family] = outcome(family, [1] if args.one_rank else [1, 2])
        print(family, *outcomes[family], sep=" | ", flush=True)
    written = table(outcomes)
    if args.write:
        page = args.write.read_text()
        args.write.write_text("\n\n".join([page.partition(BEGIN)[0] + BEGIN, written, END + page.partition(END)[2]]))
    return int("FAILS" in written)


if __name__ == "__main__":
    raise SystemExit(main())
