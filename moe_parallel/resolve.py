"""The model that a checkpoint was saved from, built anew with no weights."""

from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel
from peft.utils import CONFIG_NAME
from transformers import PreTrainedModel

from moe_parallel.adapters import add_adapters
from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.state import WEIGHTS, misfits, stored_quantization
from moe_parallel.errors import UsageError, some
from moe_parallel.files.names import SHARDED
from moe_parallel.models.moe.find import expert_weights
from moe_parallel.models.moe.frozen import Quantization
from moe_parallel.models.wrappers import unwrap
from moe_parallel.pretrained.adapter import read_adapter_config
from moe_parallel.pretrained.build import build_model
from moe_parallel.pretrained.files import has_tokenizer
from moe_parallel.state import get_state


@dataclass(frozen=True)
class Trained:
    stored: CheckpointReader
    base: str | None  # the pretrained model

    @classmethod
    def open(cls, path: Path, base: str | None) -> "Trained":
        """`path` may also be a trainer's checkpoint, which has ours inside. `base` replaces the one that it names."""
        stored = CheckpointReader(path / SHARDED if (path / SHARDED).is_dir() else path)
        if not (stored.path / "run" / "config.json").exists():
            raise UsageError(f"{path} is not of a transformers model. Open it with load_checkpoint.")
        return cls(stored, base or stored.state["source"])

    @property
    def configs(self) -> Path:
        return self.stored.path / "run"

    @property
    def has_adapter(self) -> bool:
        return (self.configs / CONFIG_NAME).exists()

    @property
    def quantization(self) -> Quantization | None:
        return stored_quantization(self.stored)

    @property
    def tokenizer_folder(self) -> str | None:
        """A trainer keeps its tokenizer beside our checkpoint."""
        folders = [self.configs, *([self.stored.path.parent] if self.stored.path.name == SHARDED else [])]
        return next((str(folder) for folder in folders if has_tokenizer(str(folder))), None)

    def build(self, dtype: torch.dtype | None, attn_implementation: str | None, trust: bool) -> PreTrainedModel:
        """Of the class that was trained: the config of a text-only one has no tower."""
        model = build_model(self.configs, dtype, attn_implementation, None, trust, whole=True)
        model.name_or_path = model.config.name_or_path = self.base or ""
        get_state(model).new_tokens = tuple(self.stored.state.get("new_tokens", ()))
        get_state(model).max_image_pixels = self.stored.state.get("max_image_pixels")
        get_state(model).has_default_dtype = self.stored.state.get("has_default_dtype", model.dtype == torch.bfloat16)
        return model

    def has_all_weights(self, model: PreTrainedModel) -> bool:
        stored = self.stored.tensors
        return all(stored.get(WEIGHTS + name, {}).get("shape") == list(p.shape) for name, p in model.named_parameters())

    def has_trained_experts(self, model: PreTrainedModel) -> bool:
        return any(WEIGHTS + name in self.stored.tensors for name in expert_weights(unwrap(model)))

    def add_adapters(self, model: PreTrainedModel) -> PeftModel:
        config = read_adapter_config(str(self.configs))
        config.lora_dropout = self.stored.state.get("lora_dropout") or config.lora_dropout
        adapted = add_adapters(model, config, as_stock=True)
        get_state(adapted).adapter_keys = self.stored.state["adapter_keys"]
        if problems := misfits(adapted, self.stored):
            raise UsageError(
                f"{self.stored.path} does not fit its own config: {some(problems.values(), 2)}. Use load_checkpoint."
            )
        return adapted

    def require_same_base(self, digest: str) -> None:
        if self.stored.state["source_digest"] not in (None, digest):
            raise UsageError(
                f"{self.base} has other weights than the model that was trained on. Give that model's "
                "folder as --model_name_or_path."
            )
