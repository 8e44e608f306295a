"""Which tokens' rows a LoRA run trains beside its adapters."""

from dataclasses import replace

import numpy as np

from sft_app.data.spacing import evenly_spaced
from sft_app.errors import InputError
from sft_app.hub.models import model_folder
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.untrained_rows import untrained_rows
from sft_app.notices import Notice, warning
from sft_app.run.spec import RunSpec

_SURVEYED_SAMPLES, _SHOWN = 500, 8


def with_trained_rows(spec: RunSpec) -> tuple[RunSpec, list[Notice]]:
    """A resumed run keeps those that it began with. All ranks have to call this."""
    if not spec.config.lora.enabled:
        return spec, []
    wanted, tokenizer = spec.ranks.on_rank_zero(lambda: _rows_to_train(spec)), spec.data.tokenizer

    def names(ids: list[int]) -> str:
        return " ".join(tokenizer.convert_ids_to_tokens(ids[:_SHOWN])) + " …" * (len(ids) > _SHOWN)

    if spec.saved_weights is not None:
        left = sorted(set(wanted) - set(spec.vocabulary.new_ids))
        text = (
            f"This run goes on as it began. A new run would also train the rows of {names(left)}, which are unlearned."
        )
        return spec, [warning("earlier_parameters", text)] * bool(left)
    text = f"The rows of {names(wanted)} are trained too, since the base model has not learned those tokens."
    return replace(spec, vocabulary=replace(spec.vocabulary, new_ids=wanted)), [Notice("new_rows", text)] * bool(wanted)


def _rows_to_train(spec: RunSpec) -> list[int]:
    data, options, size = spec.data, spec.config.model, spec.model_config.get_text_config().vocab_size
    corpus, tokenizer = data.train, data.tokenizer
    chosen = evenly_spaced(len(corpus), _SURVEYED_SAMPLES)
    seen = set(np.unique(np.concatenate([corpus.text_tokens(index) for index in chosen])).tolist())
    special = {*tokenizer.added_tokens_decoder, *range(len(tokenizer), size)}
    unlearned = untrained_rows(model_folder(options, weights=True), size, special & seen, special - seen)
    needed = {*data.new_token_ids, *range(size, spec.vocabulary.size)}
    if options.adapter:
        adapter = SavedAdapter(options.adapter)
        if more := sorted(needed - {*adapter.token_ids, *range(adapter.whole_rows)}):
            token = tokenizer.convert_ids_to_tokens(more[0])
            raise InputError(f"The adapter has no row for the new token {token}. Merge it, and name the result.")
        return adapter.token_ids
    return sorted({*needed, *unlearned})
