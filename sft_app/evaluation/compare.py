"""Compares runs, using only what their folders hold."""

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
from sft_app.evaluation.statistics import Estimate, is_percentage, paired_p_value
from sft_app.redaction import masked
from sft_app.storage import read_lines
from sft_app.storage.mirror import pull
from sft_app.storage.urls import Location, location

Table = tuple[list[str], list[list[str]]]  # the header and the rows
# An older run did not record its validation samples. They followed from these entries of its identity.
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
        """The metric's curve: the tokens trained on so far, and its value at each of those points."""
        lines = [line for line in self.lines if metric in line]
        return [line.get("tokens/total", 0) for line in lines], [line[metric] for line in lines]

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
    runs, notes = read_runs(places), []
    warnings = _why_not_ranked(runs)
    if is_ranked := not warnings:
        runs.sort(key=lambda run: run.curve("val/loss")[1][-1])
    warnings += [f"{run.name} has not finished." for run in runs if run.record.finished_step is None]
    settings = _differences(runs, [run.settings for run in runs], "key")
    identities = [{key: value[:12] for key, value in run.record.identity.items() if _is_data(key)} for run in runs]
    tables = {
        "Runs, by their last validation loss" if is_ranked else "Runs": _summary(runs, is_ranked),
        "What differs in the config": settings,
        "What differs in the data, as fingerprints": _differences(runs, identities, "part"),
    }
    notes += [f"{title}: nothing." for title, (_, rows) in tables.items() if not rows]
    evaluated = [run for run in runs if "by_row" in run.scores]
    if missing := [run.name for run in runs if run not in evaluated]:
        notes.append(f"For scores and answers, run `sft-app evaluate run_dir=...` on: {', '.join(missing)}.")
    for run in (run for run in evaluated if run.evaluation.get("step") not in (None, run.record.finished_step)):
        notes.append(f"The scores of {run.name} are those of step {run.evaluation['step']}, which is not its last.")
    comparable = [run for run in evaluated if _evaluated_on(run) == _evaluated_on(evaluated[0])]
    if len(comparable) < len(evaluated):
        others = ", ".join(run.name for run in evaluated if run not in comparable)
        warnings.append(
            f"{others} and {evaluated[0].name} were evaluated on different rows or settings, and are not paired."
        )
    tables["Evaluation, with 95% intervals"] = _evaluation(evaluated, comparable)
    tables = {title: (header, rows) for title, (header, rows) in tables.items() if rows}
    return Comparison(runs, tables, _answers(comparable), notes, warnings)


def read_runs(places: Sequence[str]) -> list[SavedRun]:
    folders = list(dict.fromkeys(folder.resolve() for place in places for folder in _runs_in(location(place))))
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
        name = path[start:].lstrip("/") or folder.name
        runs.append(SavedRun(name, settings, require_record(local), lines, evaluation))
    return runs


def _runs_in(folder: Location) -> list[Location]:
    if holds_run(folder):
        return [folder]
    jobs = [path.parent.name for path in folder.glob(f"*/{RUN_FILE}")]
    if not jobs:
        raise InputError(f"{folder} holds no run, and no sweep. Name folders that `train` wrote.")
    return [folder / name for name in sorted(jobs)]


def _is_data(key: str) -> bool:
    return key.startswith((*_DECIDE_VALIDATION, "rows of", "sample lengths"))


def _validation_inputs(run: SavedRun) -> dict[str, Any]:
    inputs = {key: value for key, value in run.record.identity.items() if key.startswith(_DECIDE_VALIDATION)}
    return inputs | {"max_length": run.settings["data.max_length"]}


def _why_not_ranked(runs: list[SavedRun]) -> list[str]:
    if without := [run.name for run in runs if not run.curve("val/loss")[1]]:
        return [f"The runs cannot be ranked: there is no validation loss for {', '.join(without)}."]
    keys: list[object] = [run.record.validation for run in runs]
    if None in keys:
        keys = [_validation_inputs(run) for run in runs]
    if others := [run.name for run, key in zip(runs, keys, strict=True) if key != keys[0]]:
        return [
            f"The runs cannot be ranked: {', '.join(others)} and {runs[0].name} were validated on different rows or "
            "tokens. Give them one data.val_path, or `evaluate` them on one file."
        ]
    return []


def _differences(runs: list[SavedRun], values: list[dict[str, Any]], what: str) -> Table:
    keys = dict.fromkeys(key for of_run in values for key in of_run)
    rows = [[key, *(masked(str(of_run.get(key))) for of_run in values)] for key in keys]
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


def _evaluation(evaluated: list[SavedRun], comparable: list[SavedRun]) -> Table:
    rows = []
    for metric in dict.fromkeys(name for run in evaluated for name in run.scores["overall"]["metrics"]):
        having = [run for run in evaluated if metric in run.scores["overall"]["metrics"]]
        for run in having:
            figure, first = (Estimate(**each.scores["overall"]["metrics"][metric]) for each in (run, having[0]))
            paired = ["", ""]
            if run is not having[0] and run in comparable and having[0] in comparable:
                ours, theirs = (each.scores["by_row"][metric] for each in (run, having[0]))
                p_value = paired_p_value([ours[key] - theirs[key] for key in sorted(ours.keys() & theirs.keys())])
                difference = format(figure.value - first.value, "+.1%" if is_percentage(metric) else "+.4f")
                paired = [difference, f"{p_value:.2g}" + " (may be chance)" * (p_value >= 0.05)]
            rows.append([metric, run.name, figure.text(percent=is_percentage(metric)), *paired])
    return ["metric", "run", "value", "against the first", "paired p-value"], rows


def _answers(runs: list[SavedRun]) -> list[tuple[str, Table]]:
    """A table for each question that all runs answered. The questions on which they disagree come first."""
    by_id = [{question["id"]: question for question in run.evaluation["generations"]} for run in runs]
    header, rows = ["prompt", "in the data", *(run.name for run in runs)], {}
    for key, question in by_id[0].items() if len(runs) > 1 else ():
        if all(key in of_run for of_run in by_id):
            answers = [of_run[key]["answers"]["tuned"]["text"][:_SHOWN_CHARACTERS] for of_run in by_id]
            rows[key] = [question["prompt"][-_SHOWN_CHARACTERS:], question["reference"][:_SHOWN_CHARACTERS], *answers]
    shown = sorted(rows, key=lambda key: -len(set(rows[key][2:])))[:_SHOWN_ANSWERS]
    return [(key, (header, [rows[key]])) for key in shown]
