"""Runs side by side, from their folders alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os.path import commonpath
from typing import Any

from sft_app.checkpoint.run_folder import METRICS_FILE, RUN_FILE, RunRecord, require_record
from sft_app.config import Config
from sft_app.config.compose.values import leaves
from sft_app.config.saved import holds_run, read_saved
from sft_app.errors import InputError
from sft_app.evaluation.statistics import Figure, is_share, paired_p_value
from sft_app.redaction import masked
from sft_app.storage import read_lines
from sft_app.storage.mirror import pull
from sft_app.storage.urls import Location, Url, location

Table = tuple[list[str], list[list[str]]]  # the header and the rows
# An older run did not record its validation samples. These entries of its identity decided them.
_DECIDE_VALIDATION = ("data", "tokenizer", "chat template", "validation split")
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 20, 1500


@dataclass(frozen=True)
class SavedRun:
    name: str
    settings: dict[str, Any]
    record: RunRecord
    lines: list[dict[str, Any]]
    evaluation: dict[str, Any]

    def curve(self, metric: str) -> tuple[list[float], list[float]]:
        """Over the tokens trained on."""
        own = [line for line in self.lines if metric in line]
        return [line.get("tokens/total", 0) for line in own], [line[metric] for line in own]

    @property
    def scores(self) -> dict[str, Any]:
        return dict(self.evaluation.get("models", {}).get("tuned", {}))


@dataclass(frozen=True)
class Comparison:
    runs: list[SavedRun]  # the best first, if they can be ranked
    tables: dict[str, Table]
    answers: list[tuple[str, Table]]
    notes: list[str]
    warnings: list[str]


def compare(places: Sequence[str]) -> Comparison:
    runs, notes = _read_runs(places), []
    warnings = _why_not_ranked(runs)
    if is_ranked := not warnings:
        runs.sort(key=lambda run: run.curve("val/loss")[1][-1])
    warnings += [f"{run.name} has not finished." for run in runs if run.record.finished_step is None]
    settings = _differences(runs, [run.settings for run in runs], "key")
    identities = [{key: own[:12] for key, own in run.record.identity.items() if _is_data(key)} for run in runs]
    tables = {
        "Runs, by their last validation loss" if is_ranked else "Runs": _summary(runs, is_ranked),
        "What differs in the config": settings,
        "What differs in the data, as fingerprints": _differences(runs, identities, "part"),
    }
    notes += [f"{title}: nothing." for title, (_, rows) in tables.items() if not rows]
    judged = [run for run in runs if "by_row" in run.scores]
    if missing := [run.name for run in runs if run not in judged]:
        notes.append(f"For scores and answers, run `sft-app evaluate run_dir=...` on: {', '.join(missing)}.")
    for run in (run for run in judged if run.evaluation.get("step") not in (None, run.record.finished_step)):
        notes.append(f"The scores of {run.name} are those of step {run.evaluation['step']}, which is not its last.")
    alike = [run for run in judged if _evaluated_on(run) == _evaluated_on(judged[0])]
    if len(alike) < len(judged):
        others = ", ".join(run.name for run in judged if run not in alike)
        warnings.append(
            f"{others} and {judged[0].name} were evaluated on different rows or settings, and are not paired."
        )
    tables["Evaluation, with 95% intervals"] = _evaluation(judged, alike)
    return Comparison(runs, {title: own for title, own in tables.items() if own[1]}, _answers(alike), notes, warnings)


def _read_runs(places: Sequence[str]) -> list[SavedRun]:
    folders = list(dict.fromkeys(own.resolve() for place in places for own in _runs_in(location(place))))
    if len(folders) < 2:
        raise InputError("compare needs two runs or more, or a sweep's folder: sft-app compare runs/first runs/second")
    paths = [str(folder).rpartition("://")[2].lstrip("/") for folder in folders]
    start, defaults, runs = len(commonpath(paths)), dict(leaves(asdict(Config()))), []
    for folder, path in zip(folders, paths, strict=True):
        local, settings = pull(folder), defaults | dict(leaves(read_saved(folder) or {}))
        settings.pop("run_dir")
        try:
            evaluation = json.loads(file.read_bytes()) if (file := local / "evaluation.json").is_file() else {}
        except ValueError as error:
            raise InputError(f"{folder / file.name} is corrupt. Run `sft-app evaluate` again.") from error
        lines = list(read_lines(local / METRICS_FILE))
        runs.append(
            SavedRun(path[start:].lstrip("/") or folder.name, settings, require_record(local), lines, evaluation)
        )
    return runs


def _runs_in(folder: Location) -> list[Location]:
    if holds_run(folder):
        return [folder]
    if isinstance(folder, Url):
        jobs = [name.partition("/")[0] for name in folder.files(f"*/{RUN_FILE}")]
    else:
        jobs = [path.parent.name for path in folder.glob(f"*/{RUN_FILE}")]
    if not jobs:
        raise InputError(f"{folder} holds no run, and no sweep. Name folders that `train` wrote.")
    return [folder / name for name in sorted(jobs)]


def _is_data(key: str) -> bool:
    return key.startswith((*_DECIDE_VALIDATION, "rows of", "sample lengths"))


def _why_not_ranked(runs: list[SavedRun]) -> list[str]:
    if without := [run.name for run in runs if not run.curve("val/loss")[1]]:
        return [f"The runs cannot be ranked: there is no validation loss for {', '.join(without)}."]
    rows = [run.record.validation for run in runs]
    if None in rows:
        decided = (
            {key: own for key, own in run.record.identity.items() if key.startswith(_DECIDE_VALIDATION)} for run in runs
        )
        rows = [
            repr((sorted(own.items()), run.settings["data.max_length"])) for own, run in zip(decided, runs, strict=True)
        ]
    if others := [run.name for run, own in zip(runs, rows, strict=True) if own != rows[0]]:
        return [
            f"The runs cannot be ranked: {', '.join(others)} and {runs[0].name} were validated on different rows or "
            "tokens. Give them one data.val_path, or `evaluate` them on one file."
        ]
    return []


def _differences(runs: list[SavedRun], values: list[dict[str, Any]], what: str) -> Table:
    keys = dict.fromkeys(key for own in values for key in own)
    rows = [[key, *(masked(str(own.get(key))) for own in values)] for key in keys]
    return [what, *(run.name for run in runs)], [row for row in rows if len(set(row[1:])) > 1]


def _summary(runs: list[SavedRun], is_ranked: bool) -> Table:
    header = ["run", "steps", "tokens", "validation loss", "its lowest", "tokens/s", "peak GiB"]
    rows = []
    for place, run in enumerate(runs, 1):
        losses, rate = run.curve("val/loss")[1], "throughput/effective_tokens_per_s"
        timed = [line for line in run.lines if line.get(rate)]
        seconds = sum(line["tokens/per_step"] / line[rate] for line in timed)
        figures = [
            f"{max((line['step'] for line in run.lines), default=0):,}",
            f"{max(run.curve('tokens/total')[1], default=0):,.0f}",
            *((f"{losses[-1]:.4f}", f"{min(losses):.4f}") if losses else "--"),
            f"{sum(line['tokens/per_step'] for line in timed) / seconds:,.0f}" if seconds else "-",
            f"{max(run.curve('throughput/peak_memory_gib')[1], default=0):.1f}",
        ]
        rows.append([f"{place}. " * is_ranked + run.name, *figures])
    return header, rows


def _evaluated_on(run: SavedRun) -> list[Any]:
    return [run.evaluation[key] for key in ("fingerprint", "max_new_tokens", "sampling")]


def _evaluation(judged: list[SavedRun], alike: list[SavedRun]) -> Table:
    rows = []
    for metric in dict.fromkeys(name for run in judged for name in run.scores["overall"]["metrics"]):
        having = [run for run in judged if metric in run.scores["overall"]["metrics"]]
        for run in having:
            figure, first = (Figure(**own.scores["overall"]["metrics"][metric]) for own in (run, having[0]))
            paired = ["", ""]
            if run is not having[0] and run in alike and having[0] in alike:
                ours, theirs = (own.scores["by_row"][metric] for own in (run, having[0]))
                p_value = paired_p_value([ours[key] - theirs[key] for key in sorted(ours.keys() & theirs.keys())])
                difference = format(figure.value - first.value, "+.1%" if is_share(metric) else "+.4f")
                paired = [difference, f"{p_value:.2g}" + " (may be chance)" * (p_value >= 0.05)]
            rows.append([metric, run.name, figure.text(percent=is_share(metric)), *paired])
    return ["metric", "run", "value", "against the first", "paired p-value"], rows


def _answers(runs: list[SavedRun]) -> list[tuple[str, Table]]:
    """Those on which the runs disagree come first."""
    shared = [{own["id"]: own for own in run.evaluation["generations"]} for run in runs]
    found = []
    for key, question in shared[0].items() if len(runs) > 1 else ():
        if all(key in own for own in shared):
            answers = [own[key]["answers"]["tuned"]["text"][:_SHOWN_CHARACTERS] for own in shared]
            row = [question["prompt"][-_SHOWN_CHARACTERS:], question["reference"][:_SHOWN_CHARACTERS], *answers]
            found.append((key, (["prompt", "in the data", *(run.name for run in runs)], [row])))
    return sorted(found, key=lambda entry: -len(set(entry[1][1][0][2:])))[:_SHOWN_ANSWERS]
