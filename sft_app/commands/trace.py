"""`trace`: the samples of a step, or the steps of a sample."""

import re
from collections.abc import Sequence

from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.errors import InputError
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.evaluation.trace import Tracer
from sft_app.report.trace import show_trace
from sft_app.storage.ownership import write_json


def run(config: Config, argv: Sequence[str]) -> None:
    if (config.step is None) == (config.sample is None):
        raise InputError("Give either step=N or sample=ID, such as: sft-app trace run_dir=runs/first step=12")
    with tokenizing_progress() as progress:
        tracer = Tracer(config, allowed_transform(config, argv), progress)
    subject: dict[str, object]
    if config.step is not None:
        trace = tracer.step(config.step)
        title, name, subject = f"Step {config.step}", str(config.step), {"step": config.step}
    else:
        sample = str(config.sample)
        trace = tracer.sample(sample)
        title, name = f"Sample {sample}", "sample-" + re.sub(r"[^\w.-]", "_", sample)
        subject = {"sample": sample, "steps": sorted({entry.step for entry in trace.samples})}
    show_trace(title, trace)
    path = config.run_folder / f"trace-{name}.json"
    write_json(path, subject | trace.to_json())
    say(f"Wrote {config.shown(path)}")
