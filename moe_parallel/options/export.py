"""The options for the format of an exported model or adapter, and for its upload."""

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
    "peft loads in PEFT. per-expert stores separate tensors for each expert, and can be converted for llama.cpp. "
    "vllm and sglang are the formats in which those servers load an adapter for this model."
)


@dataclass(frozen=True, kw_only=True)
class UploadOptions(Group):
    TITLE = "upload"

    push_to_hub: bool = flag(
        False,
        "Upload the exported model or adapter and its model card to the Hugging Face Hub. The access token comes "
        "from hf auth login or HF_TOKEN.",
    )
    hub_model_id: str | None = flag(
        None,
        "The Hub repository to upload to, as OWNER/NAME or NAME. The default is the name of the output folder.",
        Trait.RANK_ZERO,
    )
    hub_private_repo: bool = flag(True, "Upload only to a private repository. Set it to False to allow a public one.")

    def problems(self) -> Iterator[str]:
        if not self.push_to_hub and (name := next(iter(self.given()), None)):
            yield f"--{name} has no effect without an upload. Add --push_to_hub, or leave it out."


@dataclass(frozen=True, kw_only=True)
class FormOptions(Group):
    """The export-format flags that `train` and `export` share."""

    TITLE = "export"

    merge_base: MergeBase = flag(
        "trained",
        "Which base weights to merge into, if the run quantized the experts. trained uses the dequantized weights "
        "that training saw. original uses the base model's own weights.",
        Trait.RESULT,
    )
    export_quantization: ExportQuantization = flag(
        "none",
        "Quantize a merged or fully fine-tuned model when it is written. none writes 16-bit weights. source uses the "
        "formats in which the base model was released. Any other value is the format for the routed experts. The "
        "rounding is chosen to preserve the fine-tune.",
        Trait.RESULT,
    )
    text_only_adapter: bool = flag(
        False,
        "For a model with a vision tower, save a PEFT adapter with only the keys of the text-only model class.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )

    def about_a_whole_model(self) -> Iterator[str]:
        """Yield the names of the flags that are set and that apply only to a whole model, not to an adapter."""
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

    save_model: bool = flag(
        True, "Write the trained model or adapter to the output folder at the end of the run.", Trait.RESULT
    )
    merge_lora: bool = flag(
        False,
        "Merge the adapter into the base model and save the merged model. The adapter is saved too, in the subfolder "
        "adapter.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    adapter_format: AdapterFormat = flag(
        "peft", f"The format of the saved adapter. {ADAPTER_FORMAT_HELP}", Trait.RESULT, Trait.NEEDS_LORA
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
