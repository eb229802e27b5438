"""Tiny models that read images, with their families' own processors and chat templates, and drawn images."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoConfig

from tests import tiny_models
from tests.releases import DELTA_NET, TEXT, TOWER

FAMILIES = ("qwen3_vl", "qwen3_5", "gemma4")
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
}
GEMMA_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
TEMPLATES = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_nothink", "gemma4": "gemma4"}
VOCAB = 280


def save_vision_model(family, folder):
    import trl

    tokenizer = tiny_models.tokenizer()
    if family == "gemma4":
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, **GEMMA_TOKENS
        )
    added = ["<|turn>", "<turn|>", "<|video|>"] if family == "gemma4" else QWEN_TOKENS
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{TEMPLATES[family]}.jinja").read_text()
    ids = tokenizer.get_vocab()
    if family == "gemma4":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "patch_size": 2}
        tower |= {
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "position_embedding_size": 64,
            "pooling_kernel_size": 2,
        }
        sizes = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB}
        text = tiny_models.build(
            "gemma4", pad_token_id=0, use_bidirectional_attention="vision", **sizes
        ).config.to_dict()
        tokens = {f"{name}_id": ids[token] for name, token in GEMMA_TOKENS.items() if name != "eoa_token"}
        config = AutoConfig.for_model(
            "gemma4", text_config=text, vision_config=tower, video_token_id=ids["<|video|>"], **tokens
        )
        settings = {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        }
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
        text = TEXT | {"vocab_size": VOCAB, "rope_parameters": rope, "initializer_range": 0.08}
        text |= DELTA_NET | {"shared_expert_intermediate_size": 20} if family == "qwen3_5" else {}
        tower = (
            TOWER
            | {"patch_size": 4, "initializer_range": 0.1}
            | ({"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {})
        )
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        tokens = {name: ids[token] for name, token in zip(names, QWEN_TOKENS[2:], strict=True)}
        config = AutoConfig.for_model(f"{family}_moe", text_config=text, vision_config=tower, **tokens)
        settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        settings["size"] = {"shortest_edge": 64, "longest_edge": 2**14}
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")) or (family == "gemma4" and name.endswith("q_norm.weight")):
            parameter.data.normal_(0.3, 0.03)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def draw(number, size=None):
    """A circle, whose place and colour go by the number."""
    width, height = size or (16 + 8 * (number % 3), 16 + 8 * (number % 2))
    image = Image.new("RGB", (width, height), "white")
    colour = tuple(np.random.default_rng(number).integers(255, size=3).tolist())
    ImageDraw.Draw(image).ellipse((number % 5, number % 3, width - 3, height - 4), fill=colour)
    return image


def drawn_rows(folder, count=8):
    """With no image, with one, or with two in different turns."""
    rows = []
    for number in range(count):
        messages = []
        for turn in range(1 + (number % 4 == 3)):
            draw(number + 9 * turn).save(Path(folder, name := f"{number}-{turn}.png"))
            parts = [{"type": "text", "text": "See "}, {"type": "image", "image": name}] if number % 4 else []
            messages += [{"role": "user", "content": [*parts, {"type": "text", "text": f" Is {number}?"}]}]
            messages += [{"role": "assistant", "content": f"No{'!' * number}"}]
        rows.append({"messages": messages})
    return rows


def plain_inputs(model_folder, image_folder, row, **options):
    """Of one row, by the stock chat template on its parts, and by the family's processor on all of that."""
    cls = transformers.PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(model_folder))]
    parts = dict.fromkeys(cls.get_attributes()) | {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(model_folder)
    }
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(model_folder)
    processor = type("WithNoVideos", (cls,), {"check_argument_for_proper_class": lambda *arguments: None})(**parts)
    contents = [message["content"] for message in row["messages"] if isinstance(message["content"], list)]
    images = [
        Image.open(Path(image_folder, part["image"])) for content in contents for part in content if "image" in part
    ]
    text = parts["tokenizer"].apply_chat_template(row["messages"], tokenize=False, **options)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def rows_of_paths(row, example):
    """Return the row that each of the example's paths renders: the conversation up to that path's answer."""
    turns = range(2, len(row["messages"]) + 1, 2)[-len(example.paths) :]
    return [{"messages": row["messages"][:count]} for count in turns]
