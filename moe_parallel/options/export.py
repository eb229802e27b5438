"""The options that say in which form a result is written, and where it is uploaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from moe_parallel.options.flags import Group, Trait, flag

if TYPE_CHECKING:
    from moe_parallel.export.save import ExportForm

AdapterFormat = Literal["peft", "per-expert", "vllm", "sglang"]
MergeBase = Literal["trained", "original"]
ExportQuantization = Literal["none", "source", "fp8", "mxfp4", "nvfp4", "int4"]

ADAPTER_FORMAT_HELP = (
    "peft loads in PEFT. per-expert has a tensor for each expert, and converts for llama.cpp. vllm and sglang are what "
    "that server loads for this model."
)


@dataclass(frozen=True, kw_only=True)
class UploadOptions(Group):
    TITLE = "upload"

    push_to_hub: bool = flag(
        False, "Upload the export and its model card to the hub, with the token of hf auth login or HF_TOKEN."
    )
    hub_model_id: str | None = flag(
        None,
        "The repository to upload to, as OWNER/NAME or NAME. By default the output folder's name.",
        Trait.RANK_ZERO,
    )
    hub_private_repo: bool = flag(True, "Upload only to a private repository.")

    def problems(self) -> Iterator[str]:
        if not self.push_to_hub and (name := next(iter(self.given()), None)):
            yield f"--{name} has no effect without an upload. Add --push_to_hub, or leave it out."


@dataclass(frozen=True, kw_only=True)
class FormOptions(Group):
    """The flags of the written form that `train` and `export` have alike."""

    TITLE = "export"

    merge_base: MergeBase = flag(
        "trained",
        "Where a run has quantized the experts, merge into the dequantized weights that it saw (trained), or into the "
        "source's (original).",
        Trait.RESULT,
    )
    export_quantization: ExportQuantization = flag(
        "none",
        "Write a merged or fully trained model in its source's own formats (source), or with its routed experts in "
        "this format. The rounding keeps the fine-tune. none writes 16 bits.",
        Trait.RESULT,
    )
    text_only_adapter: bool = flag(
        False,
        "For a release with a vision tower, give a PEFT adapter the keys of the text-only class.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )

    def about_a_whole_model(self) -> Iterator[str]:
        """Yield the names of the flags that are set, and that mean nothing for an adapter."""
        if self.merge_base != "trained":
            yield "merge_base"
        if self.export_quantization != "none":
            yield "export_quantization"

    def as_form(self, adapter_format: str, with_server_forms: bool = True) -> "ExportForm":
        from moe_parallel.export.save import ExportForm  # which imports torch
        from moe_parallel.export.server_forms import AdapterForm

        return ExportForm(adapter=AdapterForm(adapter_format, self.text_only_adapter, with_server_forms))


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Group):
    TITLE = "export"

    save_model: bool = flag(True, "Write the model to the output folder at the end.", Trait.RESULT)
    merge_lora: bool = flag(
        False, "Save the merged model, with the adapter in its subfolder adapter.", Trait.RESULT, Trait.NEEDS_LORA
    )
    adapter_format: AdapterFormat = flag(
        "peft", f"The form of the saved adapter. {ADAPTER_FORMAT_HELP}", Trait.RESULT, Trait.NEEDS_LORA
    )

    form: FormOptions = field(default_factory=FormOptions)
    upload: UploadOptions = field(default_factory=UploadOptions)

    def problems(self) -> Iterator[str]:
        yield from adapter_form_problems(self.adapter_format, self.form.text_only_adapter)
        uses = {"merge_lora": self.merge_lora, "push_to_hub": self.upload.push_to_hub}
        for name, is_set in (uses | {"export_quantization": self.form.export_quantization != "none"}).items():
            if is_set and not self.save_model:
                yield f"--{name} conflicts with --save_model False. Leave one out."


def adapter_form_problems(adapter_format: str | None, text_only_adapter: bool) -> Iterator[str]:
    if text_only_adapter and adapter_format not in (None, "peft"):
        yield f"--text_only_adapter conflicts with --adapter_format {adapter_format}. Leave one out."
