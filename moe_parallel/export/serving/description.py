"""A description of an export, with the facts that are needed to serve it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Export:
    base: str  # the pretrained model: a folder, a name on the hub, or empty
    base_commit: str | None = None  # of one on the hub
    runs_own_code: bool = False
    files: tuple[str, ...] = ()  # their names in the export's folder
    quantization_method: str | None = None  # the `quant_method` of a model, or of an adapter's base

    # Of a model.
    quantized_to: str | None = None  # the format of most of its weights
    transformers_fault: str | None = None  # what transformers would get wrong in loading it
    kept_share: float | None = None  # of the update, in the weights that had to be rounded

    # Of an adapter.
    adapter_format: str | None = None
    config_overrides: dict[str, Any] | None = None  # which its base needs
    rank: int = 0  # its highest
    served_forms: tuple[str, ...] = ()  # in which a server is known to apply all of it
    server_folders: dict[str, str] = field(default_factory=dict)  # which each server loads: a subfolder, or ""
    truncated_to: int | None = None  # the number of layers, if its base has more
    grown_to: int | None = None  # the size of the vocabulary, if its base has a smaller one
    has_new_tokenizer: bool = False  # with another chat template, or other tokens, than the base's
    has_new_template: bool = False
    new_stop_tokens: list[int] | None = None  # all of them, if the base has others


def describe_rounding(export: Export) -> list[str]:
    """Return sentences that say which format a model is in, and what it has kept of the fine-tune."""
    sentences = [f"Most of the weights are in {export.quantized_to}."] if export.quantized_to else []
    if export.kept_share is not None:
        sentences.append(f"The rounded weights keep {export.kept_share:.1%} of the fine-tune's update.")
    if export.transformers_fault:
        sentences.append(f"Load it with vLLM or moe-parallel. transformers {export.transformers_fault}.")
    return sentences


def describe_losses(base: float, unrounded: float, exported: float) -> str:
    """Return a sentence that compares an export's evaluation loss with its base's and with the trained model's."""
    sentence = (
        f"The evaluation loss is {base:.4f} for the base, {unrounded:.4f} for the model as it was trained, and "
        f"{exported:.4f} for the export."
    )
    return (
        f"{sentence} The export keeps {(base - exported) / (base - unrounded):.1%} of the gain over the base."
        if unrounded < base
        else sentence
    )
