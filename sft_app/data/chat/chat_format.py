"""The tokenizer and the chat template of a run, made to fit each other."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sft_app.config.model import ModelConfig
from sft_app.data.chat.endings import between, find_endings
from sft_app.data.chat.serving import Answers, fitted, with_defaults, with_system_prompt
from sft_app.data.chat.template import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, USE_CHATML, Template
from sft_app.data.chat.thoughts import closing_markers
from sft_app.data.chat.tokenizer import generation_stop_ids, load_tokenizer, processor_template
from sft_app.data.chat.turns import TurnRenderer
from sft_app.data.conversation import Conversation, Message
from sft_app.data.hashing import digest
from sft_app.data.images.processor import Processor
from sft_app.errors import InputError
from sft_app.notices import Notice, warning
from sft_app.redaction import masked, masked_values

_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>")
_END_MARKER = re.compile(r"<[^<>\s]+>")
_SET_PER_RENDER = {"messages", "tools", "add_generation_prompt"}
# Given the markers that end a reasoning block, it says whether the run's answers have reasoning.
Survey = Callable[[list[str]], Answers]


@dataclass
class ChatFormat:
    model_name: str
    tokenizer: Any
    renderers: dict[str, TurnRenderer]  # "default", and "tool_use" if there is one; empty without a template
    stop_ids: tuple[int, ...]
    new_token_ids: tuple[int, ...]
    token_pieces: dict[int, list[int]]  # for each of `model.add_tokens`, the ids that spelled it before
    control_tokens: frozenset[str]  # special tokens and turn markers, which text in the data must not produce
    template_hash: str
    tokenizer_hash: str
    notices: list[Notice]
    leading_ids: list[int]  # before raw text: BOS, or nothing
    processor: Processor
    answers: Answers | None = None  # the kind of answers that the template was edited for, if it was

    @property
    def is_known_to_model(self) -> bool:
        """Whether there is a template, and the model has been trained on all of its tokens."""
        return bool(self.renderers) and set(self.new_token_ids) <= self.token_pieces.keys()

    def renderer(self, chat: Conversation) -> TurnRenderer:
        if not self.renderers:
            raise InputError(f"{self.model_name} has no chat template, and this row is a chat. Set {USE_CHATML}.")
        return self.renderers["tool_use" if chat.tools and "tool_use" in self.renderers else "default"]


def load_chat_format(model: ModelConfig, answers: Survey | None = lambda _: "none") -> ChatFormat:
    """Loads tokenizer and template. `answers` is called if the template depends on it; None behaves as version 0.1."""
    text, tokenizer = _template_text(model.chat_template), load_tokenizer(model)
    if answers and (served := processor_template(model)):
        known = tokenizer.chat_template
        has_tools_too = isinstance(known, str) and "tools" in known and "tools" not in served
        tokenizer.chat_template = {"default": served, "tool_use": known} if has_tools_too else served
    return build_chat_format(tokenizer, model, text, generation_stop_ids(model), answers)


def build_chat_format(
    tokenizer: Any,
    model: ModelConfig,
    text: str | None,
    known_stop_ids: list[int],
    answers: Survey | None = lambda _: "none",
) -> ChatFormat:
    """Changes `tokenizer`: it gets the template to be served, that template's markers, and a pad token."""
    if reserved := sorted(_SET_PER_RENDER & model.template_args.keys()):
        raise InputError(f"model.template_args.{reserved[0]} comes from the data. Leave it out.")
    had_template, added_by_tokenizer = bool(tokenizer.chat_template), _leading_ids(tokenizer)
    leading_ids = added_by_tokenizer or [tokenizer.bos_token_id] * bool(answers and _template_writes_bos(tokenizer))
    if text is not None:
        wants_bos = model.chat_template == "chatml" and leading_ids == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{- bos_token -}}\n" + text if wants_bos else text
    if model.chat_template == "chatml":
        tokenizer.response_template = json.loads(Path(__file__).with_name("chatml_response.json").read_bytes())
    name = model.chat_template or f"of {model.name}"
    variables = {**tokenizer.special_tokens_map, **model.template_args}
    templates = {kind: Template(source, name, variables) for kind, source in _template_sources(tokenizer).items()}

    def fit(kind: Answers) -> dict[str, str]:
        return {key: fitted(template, kind, model.template_args, tokenizer) for key, template in templates.items()}

    texts, chosen = fit("none"), None
    if answers and not texts == fit("direct") == fit("reasoned"):
        texts = fit(chosen := answers(closing_markers("".join(texts.values()))))
        templates = {kind: Template(source, name, variables) for kind, source in texts.items()}
    public_args = {key: value for key, value in model.template_args.items() if masked_values(value, key) == value}
    _set_templates(tokenizer, {kind: with_defaults(source, public_args) for kind, source in texts.items()})

    notices, new_ids = [], []
    if text is not None:
        markers = _markers(templates["default"])
        if missing := [marker for marker in markers if marker not in tokenizer.get_added_vocab()]:
            tokenizer.add_tokens(missing, special_tokens=True)
            notices.append(Notice("added_tokens", f"Added to the tokenizer, for the template: {' '.join(missing)}"))
        # A base model may have the markers in its vocabulary, but it has never been trained on them.
        trained = (tokenizer.bos_token, tokenizer.eos_token)
        new_ids = tokenizer.convert_tokens_to_ids(missing if had_template else [m for m in markers if m not in trained])

    pieces = _add_tokens(tokenizer, model.add_tokens, notices)
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    known_ids = [number for number in (tokenizer.eos_token_id, *known_stop_ids) if number is not None]
    known = [token for token, number in added.items() if number in known_ids]
    endings = {kind: find_endings(template, added, known, tokenizer.eos_token) for kind, template in templates.items()}
    stops = [ending.stop for found in endings.values() for ending in (found.plain, found.call)]
    stop_ids = tuple(dict.fromkeys([*tokenizer.convert_tokens_to_ids(stops), *known_ids]))
    control = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    control = control.union(*(found.turn_markers for found in endings.values()))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(stop_ids[-1] if stop_ids else 0)

    notices += [found.warning for found in endings.values() if found.warning]
    for argument in model.template_args:
        if not any(argument in source for source in texts.values()):
            problem = f"The chat template does not use model.template_args.{argument}. Leave it out."
            notices.append(warning("unused_template_argument", problem))
    written_bos = [] if added_by_tokenizer else leading_ids
    return ChatFormat(
        model_name=model.name,
        tokenizer=tokenizer,
        renderers={kind: TurnRenderer(template, endings[kind]) for kind, template in templates.items()},
        stop_ids=stop_ids,
        new_token_ids=tuple(sorted({*new_ids, *pieces})),
        token_pieces=pieces,
        control_tokens=frozenset(token for token in control if len(token.strip()) > 1),
        template_hash=digest(texts, model.template_args),
        tokenizer_hash=digest(tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, stops, *written_bos),
        notices=notices,
        leading_ids=leading_ids,
        processor=Processor(model, tokenizer),
        answers=chosen,
    )


def serve_system_prompt(chat: ChatFormat, prompts: set[str | None]) -> tuple[str | None, list[Notice]]:
    """Gives the tokenizer's template a default system prompt, if all sources have the same one of `prompts`."""
    if not (any(prompts) and chat.renderers):
        return None, []
    prompt = next(filter(None, prompts))
    if len(prompts) > 1 or masked(prompt) != prompt:
        cause = "The sources differ in theirs" if len(prompts) > 1 else "It holds a secret"
        return None, [Notice("system_prompt", f"The export has no default system prompt. {cause}, so clients send it.")]
    sources = {
        kind: with_system_prompt(source, chat.renderers[kind].template.as_dict(Message("system", prompt)))
        for kind, source in _template_sources(chat.tokenizer).items()
    }
    _set_templates(chat.tokenizer, sources)
    return prompt, []


def _template_sources(tokenizer: Any) -> dict[str, str]:
    texts = tokenizer.chat_template or {}
    if isinstance(texts, str):
        return {"default": texts}
    return {kind: texts[kind] for kind in ("default", "tool_use") if kind in texts}


def _set_templates(tokenizer: Any, sources: dict[str, str]) -> None:
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = tokenizer.chat_template | sources
    elif sources:
        tokenizer.chat_template = sources["default"]


def _template_writes_bos(tokenizer: Any) -> bool:
    """Whether the template writes BOS at the start and nowhere else. Some models open every turn with it."""
    if not (tokenizer.bos_token and (source := _template_sources(tokenizer).get("default"))):
        return False
    try:
        text = Template(source, "", tokenizer.special_tokens_map).try_probe([QUESTION, ANSWER])
    except InputError:
        return False
    return text.rfind(tokenizer.bos_token) == 0


def without_stops(chat: ChatFormat, inner: set[int]) -> ChatFormat:
    """Drops the stop ids in `inner`, which occur inside answers. If one also ends them, EOS is added after it."""
    tokenizer, endings = chat.tokenizer, [renderer.endings for renderer in chat.renderers.values()]
    ending_ids = {tokenizer.convert_tokens_to_ids(end.stop) for found in endings for end in (found.plain, found.call)}
    kept = tuple(number for number in chat.stop_ids if number not in inner)
    if not inner & ending_ids:
        return replace(chat, stop_ids=kept)
    eos, names = tokenizer.eos_token, " ".join(tokenizer.convert_ids_to_tokens(sorted(inner)))
    text = (
        f"The chat template ends answers with {names}, and writes that inside them too, where it would stop generation."
    )
    if tokenizer.eos_token_id not in kept:
        notice = warning("stop_stays_inside_answer", f"{text} No other token can end them. Set {USE_CHATML}.")
        return replace(chat, notices=[*chat.notices, notice])
    renderers = {
        kind: TurnRenderer(old.template, replace(old.endings, plain=replace(old.endings.plain, then=eos)))
        for kind, old in chat.renderers.items()
    }
    stop_ids = (tokenizer.eos_token_id, *(stop for stop in kept if stop not in (tokenizer.eos_token_id, *ending_ids)))
    notices = [*chat.notices, warning("stop_inside_answer", f"{text} So {eos} is added to answers, as the only stop.")]
    tokenizer_hash = digest(chat.tokenizer_hash, eos)
    return replace(chat, renderers=renderers, stop_ids=stop_ids, tokenizer_hash=tokenizer_hash, notices=notices)


def _add_tokens(tokenizer: Any, tokens: list[str], notices: list[Notice]) -> dict[int, list[int]]:
    """Adds `model.add_tokens` as ordinary tokens, which the data may use. Maps each new id to its earlier ids."""
    if not all(token.strip() for token in tokens):
        raise InputError("model.add_tokens has a blank token. Remove it.")
    spelled = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens}
    vocabulary = tokenizer.get_vocab() if tokens else {}
    if known := [token for token in spelled if token in vocabulary]:
        notices.append(warning("known_tokens", f"model.add_tokens has what is a token already: {' '.join(known)}"))
    if new := [token for token in spelled if token not in known]:
        from tokenizers import AddedToken

        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    return {tokenizer.convert_tokens_to_ids(token): spelled[token] for token in new}


def _leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a plain text: BOS, or nothing."""
    ids: list[int] = tokenizer.encode("a")
    return ids[: ids.index(tokenizer.encode("a", add_special_tokens=False)[0])]


def _template_text(setting: str | None) -> str | None:
    if setting is None:
        return None
    path = Path(__file__).with_name("chatml.jinja") if setting == "chatml" else Path(setting).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(
            f"model.chat_template={setting} cannot be read ({cause}). Name a Jinja file, or the bundled chatml."
        ) from error
    if not text.strip():
        raise InputError(f"model.chat_template={setting} is empty. Name a Jinja file, or the bundled chatml.")
    return text


def _markers(template: Template) -> list[str]:
    """The texts that the template means as single tokens: anything like <|this|>, and the tag that closes an answer."""
    plain = template.probe([QUESTION, ANSWER])
    others = (
        [Message("system", "s"), QUESTION, ANSWER, FOLLOW_UP],
        [QUESTION, CALL],
        [QUESTION, CALL, RESULT, ANSWER],
    )
    text = "\n".join([plain, *map(template.try_probe, others)])
    return list(dict.fromkeys(_MARKER.findall(text) + _END_MARKER.findall(between(plain, ANSWER.content))))
