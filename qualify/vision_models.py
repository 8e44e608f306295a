"""Tiny random vision-language models, each with its family's real processor, and chats with images for them."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from qualify.data import WORDS, Row, tiny_tokenizer

# transformers does not build their processors without it.
NEED_TORCHVISION = ("mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4")
FAMILIES = ("idefics3", "gemma3", "llava", *NEED_TORCHVISION)

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.08}
_TEXT = _SIZES | {"vocab_size": 448, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TOWER = _SIZES | {"hidden_size": 32, "num_attention_heads": 2, "patch_size": 4}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
Parts = tuple[Any, dict[str, Any]]  # the processor, and the config's settings


def save_vision_model(folder: Path, family: str) -> Path:
    processor, settings = {"idefics3": _idefics3, "gemma3": _gemma3, "llava": _llava, "mistral3": _mistral3}.get(
        family, _gemma4 if family == "gemma4" else _qwen
    )(family)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings, initializer_range=0.08)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "projection_weight" in name:  # Gemma 3 starts it at zero, where no image would matter
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return folder


def _tokenizer(mark: str, *others: str, **named: str) -> Any:
    plain = tiny_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=plain.pad_token,
        chat_template=_TEMPLATE.replace("MARK", mark),
        **named,
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    return tokenizer


def _idefics3(_: str) -> Parts:
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(
        "<image>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles
    )
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    text, tower = _TEXT | {"model_type": "llama"}, _TOWER | {"image_size": 16}
    settings = {"text_config": text, "vision_config": tower, "scale_factor": 2, "pad_token_id": 0}
    return processor, settings | {"image_token_id": processor.image_token_id}


def _llava(_: str) -> Parts:
    tokenizer = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    text, tower = _TEXT | {"model_type": "llama"}, _TOWER | {"model_type": "clip_vision_model", "image_size": 12}
    settings = {"text_config": text, "vision_config": tower, "image_token_index": tokenizer.image_token_id}
    return transformers.LlavaProcessor(images, tokenizer, **options), settings


def _mistral3(_: str) -> Parts:
    tokenizer = _tokenizer("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    processor = transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)
    text = _TEXT | {"model_type": "mistral", "sliding_window": None}
    tower = _TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 16}
    return processor, {"text_config": text, "vision_config": tower, "image_token_index": processor.image_token_id}


def _gemma_tokens(tokenizer: Any, suffix: str) -> dict[str, int]:
    return {f"{name}_token_{suffix}": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")}


def _gemma3(_: str) -> Parts:
    tokenizer = _tokenizer("<boi>", image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    settings = {
        "text_config": _TEXT | _WINDOWS,
        "vision_config": _TOWER | {"image_size": 32},
        "mm_tokens_per_image": 16,
    }
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    return processor, settings | _gemma_tokens(tokenizer, "index")


def _gemma4(_: str) -> Parts:
    sound = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    tokenizer = _tokenizer("<soft>", "<|video|>", image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>", **sound)
    images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=3)
    parts = transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, transformers.Gemma4VideoProcessor()
    text = _TEXT | _WINDOWS | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
    text |= {"vocab_size_per_layer_input": 448, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 30.0}
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    return transformers.Gemma4Processor(*parts), {"text_config": text, "vision_config": tower} | _gemma_tokens(
        tokenizer, "id"
    )


def _qwen(family: str) -> Parts:
    names = {"vision_start": "vision_start", "image": "image_pad", "vision_end": "vision_end", "video": "video_pad"}
    tokens = {f"{name}_token_id": f"<|{token}|>" for name, token in names.items()}
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", *tokens.values())
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1536})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text: dict[str, Any] = _TEXT | {"rope_parameters": rope}
    tower: dict[str, Any] = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": 64, "initializer_range": 0.08}
    processor: Any
    if family == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        processor = transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
    else:
        tower |= {"num_position_embeddings": 16} | ({"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {})
        processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    return processor, {"text_config": text, "vision_config": tower} | ids


def image_chats(folder: Path, count: int, *, seed: int = 0) -> list[Row]:
    """Chats with no, one and several images of different sizes, which are saved in `folder`. Some share an image."""
    rng, chats = random.Random(seed), list[Row]()

    def image() -> Row:
        width, height = rng.choices([16, 24, 40], k=2)
        blocks = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(blocks).resize((width, height)).save(path := folder / f"{rng.getrandbits(48):x}.png")
        return {"type": "image", "path": str(path)}

    def text() -> Row:
        return {"type": "text", "text": " ".join(rng.choices(WORDS, k=rng.randint(2, 6)))}

    while len(chats) < count:
        shared = image()
        for turns in (
            [[text()]],
            *([[shared, text()]] for _ in range(3)),
            [[text(), image(), text(), image()]],
            [[image(), text()], [text(), image()]],
        ):
            exchanges = [[("user", parts), ("assistant", [text()])] for parts in turns]
            chats.append({"messages": [{"role": role, "content": parts} for two in exchanges for role, parts in two]})
    return chats[:count]


def losses_alone(model: Any, processor: Any, chats: list[Row]) -> torch.Tensor:
    """The reference: each answer's token losses, from the unmodified model and processor on one chat at a time."""
    losses = []
    for chat in chats:
        parts = [part for message in chat["messages"] for part in message["content"]]
        images = [Image.open(part["path"]) for part in parts if part["type"] == "image"]
        text = processor.apply_chat_template(chat["messages"], tokenize=False)
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        ids = inputs.to(model.device)["input_ids"][0]
        header, stop = processor.tokenizer.encode("<|im_start|>assistant\n"), processor.tokenizer.eos_token_id
        logits, tokens = model(**inputs, use_cache=False).logits[0], ids.tolist()
        for start in (at + len(header) for at in range(len(ids)) if tokens[at : at + len(header)] == header):
            end = tokens.index(stop, start) + 1
            losses.append(
                torch.nn.functional.cross_entropy(logits[start - 1 : end - 1], ids[start:end], reduction="none")
            )
    return torch.cat(losses)
