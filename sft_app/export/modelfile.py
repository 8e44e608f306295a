"""Ollama's Modelfile. Its template is a Go template, which is derived from the output of the export's Jinja one."""

import json
import re
from pathlib import Path
from typing import Any

from sft_app.data.chat.template import Template
from sft_app.data.conversation import BadRow, Message
from sft_app.notices import Notice, warning

_SYSTEM, _USER, _ANSWER = Message("system", "QzxSystem"), Message("user", "QzxUser"), Message("assistant", "QzxAnswer")
_WORDS = re.compile("(QzxSystem|QzxUser|QzxAnswer)")
_PARAMETERS = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}


def modelfile(folder: Path, gguf: str, tokenizer: Any) -> tuple[str, list[Notice]]:
    # Ollama's default penalty would change answers that repeat a word.
    settings = {"repetition_penalty": 1} | json.loads((folder / "generation_config.json").read_bytes())
    stops = tokenizer.convert_ids_to_tokens(settings.get("eos_token_id") or [])
    lines = [f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops]
    lines += [f"PARAMETER {name} {settings[key]}" for key, name in _PARAMETERS.items() if settings.get(key) is not None]
    template, system, notices = _template(tokenizer) if tokenizer.chat_template else ("{{ .Prompt }}", "", [])
    can_quote = system and '"""' not in system and not system.endswith('"')  # otherwise, the template alone has it
    return "\n".join(
        [f"FROM ./{gguf}", f'TEMPLATE """{template}"""', *[f'SYSTEM """{system}"""'] * bool(can_quote), *lines, ""]
    ), notices


def _template(tokenizer: Any) -> tuple[str, str, list[Notice]]:
    """Returns the Go template, the default system prompt, and a warning if the template is not exact."""
    jinja = Template(tokenizer.get_chat_template(), "of the export", tokenizer.special_tokens_map)
    adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id  # and so does Ollama

    def pieces(*messages: Message) -> list[str]:
        """The text that the template writes around the messages. It is empty if it drops or reorders any."""
        try:
            text = jinja.probe(messages, prompt=True)
        except BadRow:
            return []
        parts = _WORDS.split(text.removeprefix(tokenizer.bos_token) if adds_bos else text)
        return parts[::2] if parts[1::2] == [message.content for message in messages] else []

    (start, ask), with_system = pieces(_USER) or ["", ""], pieces(_SYSTEM, _USER)
    opening, system = _literal(start), ""
    if with_system:
        before, after = with_system[:2]
        opening = _either(".System", _literal(before) + "{{ .System }}" + _literal(after), opening)
        if start.startswith(before) and start.endswith(after):
            system = start[len(before) : len(start) - len(after)]
    longer = pieces(_USER, _ANSWER, _USER, _ANSWER, _USER)
    to_answer, to_user = longer[1:3] if longer else (ask, "")
    is_last = "eq (len (slice $.Messages $i)) 1"
    user = "{{ .Content }}" + _either(is_last, _literal(ask), _literal(to_answer))
    answer = "{{ .Content }}" + _either(is_last, "", _literal(to_user))
    turn = _either('eq .Role "user"', user, _either('eq .Role "assistant"', answer, ""))
    turns = "{{ range $i, $m := .Messages }}" + turn + "{{ end }}"
    if longer == [start, *[to_answer, to_user] * 2, ask]:
        return opening + turns, system, []
    text = "The Modelfile's template is exact only for a chat's first turn. llama-server's is exact for all turns."
    return opening + turns, system, [warning("modelfile", text)]


def _either(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + ("{{ else }}" + otherwise) * bool(otherwise) + "{{ end }}"


def _literal(text: str) -> str:
    """Escapes braces, which Go would interpret, and quotes that could end the Modelfile's string."""
    return re.sub(r'\{(?=\{|$)|"(?="|$)|\r', lambda found: f'{{{{ "\\x{ord(found[0]):02x}" }}}}', text)
