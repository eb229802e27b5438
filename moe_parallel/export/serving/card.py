"""An export's model card. It may be published, so it names no path of the machine that it was made on."""

import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import ModelCardData

from moe_parallel.export.serving.commands import recipes
from moe_parallel.export.serving.description import Export, describe_rounding
from moe_parallel.export.serving.public import is_hub_name, public_name
from moe_parallel.files.model_folder import CARD, card_mark

_LIBRARIES = {None: "transformers", "peft": "peft"}
_FORMS = {
    "peft": "in PEFT's format",
    "per-expert": "with separate tensors for each expert",
    "vllm": "in the format that vLLM loads",
    "sglang": "in the format that SGLang loads",
}


def _as_text(name: str) -> str:
    """Escape what Markdown or HTML would take for markup."""
    return re.sub(r"[][<>&*`\\!|#~\r\n]|\b_|_\b", lambda found: f"&#{ord(found[0])};", name)


def write_card(export: Export, training: Mapping[str, object], folder: Path) -> None:
    is_on_hub = is_hub_name(export.base)
    base = _as_text(public_name(export.base)) or "an unnamed model"
    metadata = ModelCardData(
        base_model=export.base if is_on_hub else None,
        library_name=None if export.transformers_fault else _LIBRARIES.get(export.adapter_format),
        tags=["moe_parallel", "lora"] if export.adapter_format else ["moe_parallel"],
    )
    if export.adapter_format:
        title = f"LoRA adapter for {base}"
        summary = f"An adapter of rank {export.rank}, {_FORMS[export.adapter_format]}, trained with moe_parallel."
    else:
        title, summary = f"Fine-tune of {base}", "Trained with moe_parallel."
    if export.base_commit:
        summary += f" The base model's revision is {_as_text(export.base_commit)}."
    summary += " The base model's licence and terms of use apply."
    paragraphs = [f"---\n{metadata.to_yaml()}\n---", card_mark(folder), f"# {title}", summary]
    if sentences := describe_rounding(export):
        paragraphs.append(" ".join(sentences))
    if stops := export.new_stop_tokens:
        paragraphs.append(
            f"Generation has to stop at the token ids {stops}, which this folder's generation_config.json lists."
        )
    if export.config_overrides:
        paragraphs.append("Make these changes to the base model's config.json before you load the adapter with PEFT:")
        paragraphs.append(textwrap.indent(json.dumps(export.config_overrides, indent=2), "    "))
    if export.grown_to:
        paragraphs.append(
            "The adapter has new tokens, so use the tokenizer in this folder. Before you load the adapter with PEFT, "
            f"call `resize_token_embeddings({export.grown_to})` on the base model."
        )
    if training:
        rows = [f"| {name} | {value} |" for name, value in training.items()]
        paragraphs += ["## Training", "\n".join(["| | |", "|---|---|", *rows])]

    names_base = export.adapter_format is not None and not is_on_hub
    places = (
        "In these commands, replace `FOLDER` with the path of this folder, and `BASE` with the path of the base model."
        if names_base
        else "In these commands, replace `FOLDER` with the path of this folder."
    )
    paragraphs += ["## Use", places]
    for recipe in recipes(export, "FOLDER", export.base if is_on_hub else "BASE", names_base):
        paragraphs += [f"{recipe.title}:", "\n".join(["```bash", *recipe.commands, "```"])]
    (folder / CARD).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
