"""Edits a chat template so that a server, given no arguments, writes the prompts that were trained.

The template's original text is never changed. Defaults go before it, and a new end of the prompt after it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sft_app.data.chat import thoughts
from sft_app.data.chat.endings import between, common_prefix
from sft_app.data.chat.template import ANSWER, CALL, QUESTION, RESULT, Template
from sft_app.data.conversation import BadRow, Message

# Whether a run's answers come directly or after reasoning. "none" means that its rows are not chats.
Answers = Literal["none", "direct", "reasoned"]

# The arguments by which templates turn thinking off, and on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_budget": (0, -1),
    "reasoning_effort": ("none", "medium"),
}
_DEFAULT = re.compile(r"\{% set (\w+) = \1 if \1 is defined else ")
_BEGIN, _END = "{% set as_written %}\n", '{{ "" }}{% endset %}\n'
_KEPT_END = 24  # characters of context by which the edited template recognizes the end of a prompt


def fitted(template: Template, answers: Answers, user_args: Mapping[str, Any], tokenizer: Any) -> str:
    """The template's text, edited so that its generation prompt suits `answers`. It never overrides `user_args`."""
    if answers == "none":
        return template.source
    source = template.source
    if _BEGIN in source and _END in source:  # as an earlier run fitted it
        source = source.rpartition(_END)[0].replace(_BEGIN, "", 1) + "\n"
    switches = (name for name in _SWITCHES if name not in user_args and re.search(rf"(?<![\w.'\"]){name}\b", source))
    sources = [source, *(with_defaults(source, {name: _SWITCHES[name][answers == "reasoned"]}) for name in switches)]
    tried = [template if text == template.source else template.with_source(text) for text in sources]
    chosen = next((variant for variant in tried if variant and _suits(variant, answers)), tried[0]) or template
    histories = ([QUESTION], [QUESTION, CALL, RESULT])
    ends = dict(filter(None, (_prompt_end(chosen, history, answers, tokenizer) for history in histories)))
    return _with_prompt_ends(chosen.source, ends) if ends else chosen.source


def with_defaults(source: str, arguments: Mapping[str, Any]) -> str:
    lines = (
        f"{{% set {name} = {name} if {name} is defined else {_literal(value)} %}}\n"
        for name, value in arguments.items()
    )
    return "".join(lines) + source


def with_fixed_defaults(source: str) -> str:
    """Makes the added defaults unconditional, since llama-server passes `enable_thinking` unasked."""
    lines, seen = source.split("\n"), set()
    for number, line in enumerate(lines):
        if (found := _DEFAULT.match(line)) and found[1] not in seen:
            seen.add(found[1])
            lines[number] = f"{{% set {found[1]} = {line[found.end() :]}"
    return "\n".join(lines)


def with_system_prompt(source: str, message: dict[str, Any]) -> str:
    has_none = 'messages and messages[0]["role"] not in ["system", "developer"]'
    return f"{{% if {has_none} %}}{{% set messages = [{_literal(message)}] + messages %}}{{% endif %}}\n{source}"


def has_system_prompt(source: str) -> bool:
    return "{% set messages = [{" in source


def _suits(template: Template, answers: Answers) -> bool:
    prompt, lead = _prompt_and_lead(template, [QUESTION])
    if answers == "reasoned":
        return not thoughts.CLOSED.search(prompt)
    rest = lead[len(_shared(prompt, lead)) :]
    return not thoughts.OPENED.search(prompt) and (
        bool(thoughts.CLOSED.search(prompt)) or not thoughts.MARKER.search(rest)
    )


def _prompt_and_lead(template: Template, history: Sequence[Message]) -> tuple[str, str]:
    """The text after the history's last message: in the generation prompt, and before the answer in a whole chat."""
    last = history[-1].content
    prompt = between(template.probe(history, prompt=True), last)
    return prompt, between(template.probe([*history, ANSWER]), last, ANSWER.content)


def _shared(prompt: str, lead: str) -> str:
    """The common prefix of the two texts, cut back so that it does not end inside a marker."""
    shared = common_prefix(prompt, lead)
    return shared[: shared.rindex("<")] if shared.rfind("<") > shared.rfind(">") and shared != prompt else shared


def _prompt_end(
    template: Template, history: Sequence[Message], answers: Answers, tokenizer: Any
) -> tuple[str, str] | None:
    """The end of the prompt after `history` and its replacement, or None if it needs no change."""
    try:
        prompt, lead = _prompt_and_lead(template, history)
        is_unprompted = prompt == between(template.probe(history), history[-1].content)
    except BadRow:
        return None
    shared = _shared(prompt, lead)
    extra, rest, wanted = prompt[len(shared) :], lead[len(shared) :], prompt
    is_open = bool(thoughts.OPENED.search(prompt))
    if is_unprompted and not extra and not thoughts.has_only_markers(rest):  # it lacks the assistant's header
        wanted = lead if answers == "direct" else shared + thoughts.MARKER.split(rest)[0]
    elif answers == "direct" and thoughts.has_only_markers(extra + rest):
        has_empty_thought = thoughts.MARKER.search(rest) and not thoughts.CLOSED.search(prompt)
        wanted = lead if is_open or has_empty_thought else prompt
    elif answers == "direct" and is_open:
        wanted = thoughts.OPENED.sub("", prompt)
    # Most tokenizers join a space to the word after it, so that no answer would follow this prompt's last token.
    ids = [tokenizer.encode(wanted + word, add_special_tokens=False) for word in ("", "the")]
    if wanted != prompt or ids[1][: len(ids[0])] != ids[0]:
        wanted = wanted.rstrip(" ")
    start = max(0, len(common_prefix(prompt, wanted)) - _KEPT_END)
    return (prompt[start:], wanted[start:]) if wanted != prompt else None


def _with_prompt_ends(source: str, ends: Mapping[str, str]) -> str:
    def branch(old: str) -> str:
        # The template takes the length itself, since llama.cpp counts bytes and Jinja characters.
        kept = f"as_written[:-({_literal(old)} | length)]" if old else "as_written"
        condition = f"add_generation_prompt and as_written.endswith({_literal(old)})"
        return f"if {condition} %}}{{{{ {kept} ~ {_literal(ends[old])} }}}}"

    branches = "{% " + "{% el".join(map(branch, sorted(ends, key=len, reverse=True)))
    # Jinja drops one newline at a template's end.
    return _BEGIN + source.removesuffix("\n") + _END + branches + "{% else %}{{ as_written }}{% endif %}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(entry)}" for key, entry in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
