"""Finds the samples of a step, and the steps that use a sample."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sft_app.autotune.hyperparameters import prepare_for, with_hyperparameters
from sft_app.checkpoint.identity import data_identity
from sft_app.checkpoint.run_folder import SAMPLES_FILE, require_record
from sft_app.config import Config
from sft_app.data.general.replay import PROMPTS, with_replay
from sft_app.data.prepare import PreparedData
from sft_app.data.transform import Transform
from sft_app.errors import InputError
from sft_app.notices import Notice, texts, warning
from sft_app.packing.plan import Plan, Step
from sft_app.packing.planning import plan_run
from sft_app.run.replay import saved_answers
from sft_app.storage import read_lines


@dataclass(frozen=True)
class TracedSample:
    """A sample in a step. The rank, micro-batch and loss are None for a step that has not been trained yet."""

    step: int
    id: str
    start: int  # where the piece begins in the sample: 0 unless it was cut
    tokens: int
    pack: int
    user_id: str | None = None
    file: str | None = None
    line: int | None = None
    domain: str | None = None
    images: tuple[dict[str, Any], ...] = ()  # each one's path, hash, width and height
    rank: int | None = None
    micro_batch: int | None = None
    supervised_tokens: int | None = None
    loss: float | None = None  # per supervised token


@dataclass(frozen=True)
class Trace:
    samples: list[TracedSample]
    last_trained_step: int
    template_hash: str | None
    notices: list[Notice]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["notices"]
        return content | {"warnings": texts(self.notices, warnings=True)}


class Tracer:
    """Takes trained steps from samples.jsonl, since `data.exclude` and the ranks may have changed. Plans the rest."""

    def __init__(
        self, config: Config, transform: Transform, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        self._config, self._log = config, config.run_folder / SAMPLES_FILE
        identity = require_record(config.run_folder).identity
        self._data: PreparedData | None = None
        self._plan: Plan | None = None
        self._notices: list[Notice] = []
        try:
            data = prepare_for(
                config, progress=progress, transform=transform, saved_identity=identity, with_val_sets=False
            )
            planning, answers = with_hyperparameters(config, data).planning, saved_answers(config.run_folder)
            data = (
                with_replay(data, config.data, answers, identity[PROMPTS]) if PROMPTS in identity and answers else data
            )
            plan = plan_run(planning, data)
            changed = [name for name, value in data_identity(data, plan).items() if identity.get(name) != value]
            if changed:
                raise InputError(f"Changed since the run began: {', '.join(changed)}.")
            self._data, self._plan = data, plan
        except InputError as error:
            text = f"{error}\nSo only trained steps are known, without files, lines and domains."
            self._notices.append(warning("no_corpus", text))

    def step(self, number: int) -> Trace:
        samples, last = None, 0
        for line in read_lines(self._log):
            last = line["step"]
            if last == number:
                samples = [self._located(row) for row in _rows(line)]
        if samples is None:
            if self._plan is None or number > self._plan.total_steps:
                steps = self._plan.total_steps if self._plan else last
                causes = texts(self._notices, warnings=True)
                raise InputError("\n".join([*causes, f"There is no step {number}. Use step=1 to {steps}."]))
            step = self._plan.step(number)
            samples = [self._planned(step, piece) for piece in range(len(step.samples))]
        return self._trace(samples, last)

    def sample(self, sample_id: str) -> Trace:
        samples, last = [], 0
        for line in read_lines(self._log):
            last = line["step"]
            if sample_id in line["samples"]["id"]:
                samples += [self._located(row) for row in _rows(line) if row["id"] == sample_id]
        if self._data and self._plan and (index := self._data.train.index_of(sample_id)) is not None:
            for step in (self._plan.step(number) for number in self._plan.steps_with(index) if number > last):
                samples += [self._planned(step, int(piece)) for piece in np.flatnonzero(step.samples == index)]
        return self._trace(samples, last, *([] if samples else [warning("unused_sample", self._why_unused(sample_id))]))

    def _why_unused(self, sample_id: str) -> str:
        if self._data is None:
            return f"No trained step used {sample_id}."
        if sample_id in self._config.data.exclude:
            return f"{sample_id} is in data.exclude."
        if self._data.validation.index_of(sample_id) is not None:
            return f"{sample_id} is held out for validation."
        if self._data.train.index_of(sample_id) is not None:
            return f"The run ends before it reaches {sample_id}."
        if self._data.rendered.index_of(sample_id) is not None:
            return f"{sample_id} was dropped, for being longer than data.max_length."
        dropped = ", or data.transform dropped its row" if Transform(self._config.data.transform) else ""
        raise InputError(
            f"No sample has the id {sample_id}{dropped}. An id looks like {self._data.train.sample_id(0)}."
        )

    def _planned(self, step: Step, piece: int) -> TracedSample:
        assert self._data is not None
        columns = {"start": step.starts, "tokens": step.lengths, "pack": step.packs}
        row = {"step": step.number, "id": self._data.train.sample_id(int(step.samples[piece]))}
        return self._located(row | {name: int(column[piece]) for name, column in columns.items()})

    def _located(self, row: dict[str, Any]) -> TracedSample:
        if self._data is None or (index := self._data.train.index_of(row["id"])) is None:
            return TracedSample(**row)
        origin = self._data.train.origin(index)
        place: dict[str, Any] = {
            "user_id": origin.user_id,
            "file": origin.file,
            "line": origin.line,
            "domain": origin.domain,
        }
        images = tuple(image.file._asdict() for image in self._data.train.images(index))
        return TracedSample(**row | place, images=images)

    def _trace(self, samples: list[TracedSample], last: int, *notices: Notice) -> Trace:
        return Trace(samples, last, self._data.template_hash if self._data else None, [*self._notices, *notices])


def _rows(line: dict[str, Any]) -> Iterator[dict[str, Any]]:
    columns = line["samples"]
    for values in zip(*columns.values(), strict=True):
        yield {"step": line["step"], **dict(zip(columns, values, strict=True))}
