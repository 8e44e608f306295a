"""`chat`: talk to the tuned model, its base, or both."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sft_app.config import Config
from sft_app.console import say, warn
from sft_app.data.images.files import ImageFile
from sft_app.errors import InputError
from sft_app.evaluation.chat import Chat
from sft_app.evaluation.inputs import chosen_models
from sft_app.report.chat import show_answers
from sft_app.run.job import start_job

_RESET, _EXIT, _IMAGE = "/reset", "/exit", "/image"


def run(config: Config, argv: Sequence[str]) -> None:
    typed = {word.partition("=")[0].lstrip("+") for word in argv}
    one_device = replace(config.trainer, devices=1, num_nodes=None, shard_size=None, context_parallel=1)
    config = replace(config, trainer=one_device)
    with start_job(config, argv) as ranks, chosen_models(config, typed, ranks) as (models, _):
        chat = Chat(config, models, typed, ranks.device)

    images: list[ImageFile] = []  # for the next message

    def answer(question: str, label: str, show: Callable[[str], None]) -> bool:
        return chat.answer(label, question, show, images)

    for line in _lines():
        if line == _RESET:
            chat.reset()
            images.clear()
            continue
        try:
            if line.startswith(f"{_IMAGE} "):
                images.append(chat.find_image(line.removeprefix(_IMAGE).strip()))
            else:
                show_answers(chat.labels, partial(answer, line))
                images.clear()
        except (InputError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            warn(str(error) or "Stopped. That answer is not part of the chat.")


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        commands = (
            f"{_IMAGE} FILE adds an image to the next one, {_RESET} starts a new chat, and {_EXIT} or Ctrl-D ends"
        )
        say(f"Each line is a message. {commands}.", style="dim")
    with suppress(EOFError):
        while (line := input("> " * is_terminal).strip()) != _EXIT:
            if line:
                yield line
