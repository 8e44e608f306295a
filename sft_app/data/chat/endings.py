"""How a template ends the assistant's turn, and so which token stops generation."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sft_app.data.chat.template import ANSWER, ARGUMENT, CALL, FOLLOW_UP, QUESTION, RESULT, Template
from sft_app.notices import Notice


@dataclass(frozen=True)
class Ending:
    stop: str
    trailer: str = ""  # what the template writes after the stop token
    addition: str = ""  # where it writes no stop token: the text to add, which ends in one
    then: str = ""  # a token to add after `stop`, where that cannot stop generation


@dataclass(frozen=True)
class Endings:
    plain: Ending
    call: Ending  # of a turn with tool calls
    turn_markers: frozenset[str]  # tokens that mark turns, even if the tokenizer does not call them special
    warning: Notice | None
    unasked_prompt: str = ""  # the generation prompt, if the template writes it whether asked or not


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def common_prefix(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (character by character is what is meant)


def between(text: str, first: str, second: str | None = None) -> str:
    after = text.rpartition(first)[2] if first in text else ""
    return after.partition(second)[0] if second else after


def find_endings(template: Template, added: Collection[str], known_stops: Collection[str], eos: str | None) -> Endings:
    """`added` are the tokenizer's added tokens, and `known_stops` those that already stop generation."""
    tokens = any_of(token for token in added if token.strip())
    finished, prompt = template.probe([QUESTION, ANSWER]), template.probe([QUESTION], prompt=True)
    has_prompt = prompt != template.try_probe([QUESTION])
    after_question = between(prompt, QUESTION.content)
    at_end = between(finished, ANSWER.content)
    mid_chat = between(template.try_probe([QUESTION, ANSWER, FOLLOW_UP]), ANSWER.content, FOLLOW_UP.content)

    def written(tail: str, candidates: list[re.Match[str]], fallback: int = -1) -> Ending:
        stop = next((match for match in candidates if match[0] in known_stops), candidates[fallback])
        return Ending(stop[0], trailer=tail[stop.end() :])

    def next_marker(tail: str, continued: str) -> Ending | None:
        match = tokens.search(continued, len(tail)) if continued.startswith(tail) else None
        if match is None or continued[len(tail) : match.start()].strip():
            return None
        return Ending(match[0], addition=continued[len(tail) : match.end()])

    warning = None
    # The turn's end is what also closes it in mid-chat. Tokens after that may end the whole document.
    closing = list(tokens.finditer(common_prefix(at_end, mid_chat))) or list(tokens.finditer(at_end))
    if closing:
        # Some templates open the next answer whether asked or not. That header is no part of this turn.
        opens_next = not has_prompt and after_question.endswith(at_end[closing[0].end() :])
        plain = written(at_end, closing, 0 if opens_next else -1)
    elif marker := next_marker(at_end, mid_chat):
        plain = marker
    elif eos is not None:
        plain = Ending(eos, addition=eos)
        text = f"The chat template {template.name} ends a turn with no stop token, so {eos} is added to answers."
        warning = Notice("no_stop_token", text, is_warning=True)
    else:
        raise template.refusal("ends a turn with no stop token, and the tokenizer has no end-of-sequence token")

    call = plain
    call_end = between(template.try_probe([QUESTION, CALL]), ARGUMENT)
    if plain.addition and not warning:
        continued = between(template.try_probe([QUESTION, CALL, RESULT]), ARGUMENT, RESULT.content)
        call = next_marker(call_end, continued) or plain
    elif call_end and not plain.addition and not call_end.endswith(plain.stop + plain.trailer):
        candidates = list(tokens.finditer(call_end))
        if candidates and not call_end[candidates[-1].end() :].strip():
            call = written(call_end, candidates)
        else:
            call = Ending(plain.stop, addition=plain.stop)

    lead = between(finished, QUESTION.content, ANSWER.content)
    opening = common_prefix(after_question, lead)
    markers = {plain.stop, call.stop, *tokens.findall(mid_chat), *tokens.findall(opening)[:1]}
    unasked = (
        plain.trailer if not has_prompt and plain.trailer.strip() and after_question.endswith(plain.trailer) else ""
    )
    return Endings(plain, call, frozenset(markers), warning, unasked)
