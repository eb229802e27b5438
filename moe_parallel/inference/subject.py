"""Loading a model, an adapter or a checkpoint at any layout, for `generate` and `eval`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME

from moe_parallel.adapters import add_adapters
from moe_parallel.apply import load_pretrained, parallelize_model
from moe_parallel.checkpoint.ownership import MANIFEST
from moe_parallel.checkpoint.state import restore
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.layout import as_flags
from moe_parallel.errors import UsageError, logger
from moe_parallel.experts.storage import note_other_base
from moe_parallel.files.names import SHARDED
from moe_parallel.lora.fit import for_whole_class
from moe_parallel.models.build import materialize
from moe_parallel.models.wrappers import Model
from moe_parallel.options.commands import EvalOptions, GenerateOptions
from moe_parallel.options.parallel import parallel_config
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.build import build_model
from moe_parallel.pretrained.files import has_tokenizer, read_generation_config
from moe_parallel.pretrained.own_code import may_shard_experts, uses_own_code
from moe_parallel.resolve import Trained
from moe_parallel.state import get_state
from moe_parallel.train.model.trainable import name_model

InferenceOptions = EvalOptions | GenerateOptions


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is to be run."""

    title: str
    configs: str  # the folder or the hub name that has its config.json
    tokenizer: str  # the one that has its tokenizer
    adapter: Adapter | None = None
    trained: Trained | None = None
    needs_tower: bool = False

    @property
    def base(self) -> str | None:
        """The pretrained model of a checkpoint."""
        return self.trained.base if self.trained else None

    def with_tower(self) -> "Subject":
        adapter = self.adapter and for_whole_class(self.adapter, self.configs)
        return dataclasses.replace(self, adapter=adapter, needs_tower=True)


def find_subject(options: InferenceOptions) -> Subject:
    """All ranks call it. model_name_or_path may itself be an adapter or a checkpoint."""
    base, adapter = options.model_name_or_path, options.adapter or options.adapter_name_or_path
    checkpoint = options.checkpoint
    if base and not (adapter or checkpoint):
        if Path(base, MANIFEST).is_file() or Path(base, SHARDED, MANIFEST).is_file():
            checkpoint, base = base, None
        elif Path(base, CONFIG_NAME).is_file():
            adapter, base = base, None
    if checkpoint and options.adapter:
        raise UsageError("A checkpoint has its own adapter. Give --checkpoint or --adapter, not both.")
    if not (base or adapter or checkpoint):
        raise UsageError("Name what to run, with --model_name_or_path, --adapter or --checkpoint.")
    if checkpoint:
        trained = Trained.open(Path(checkpoint), base)
        tokenizer = trained.tokenizer_folder or trained.base or str(trained.configs)
        return Subject(
            title=f"the checkpoint {checkpoint}", configs=str(trained.configs), tokenizer=tokenizer, trained=trained
        )
    with raise_on_all_ranks():
        named = dataclasses.replace(options, model_name_or_path=base, adapter_name_or_path=adapter, use_lora="all")
        name, opened = name_model(named)
        tokenizer = adapter if adapter and has_tokenizer(adapter) else name
    title = f"{name} with the adapter {adapter}" if adapter else f"{name}, with no adapter"
    return Subject(title=title, configs=name, tokenizer=tokenizer, adapter=opened)


def load_subject(subject: Subject, options: InferenceOptions, device: torch.device) -> Model:
    """Sharded, frozen and in evaluation mode."""
    with raise_on_all_ranks():
        model, source = _build(subject, options)
    # Nothing is kept for a backward, and a compiled layer would run eagerly anyway.
    eager = {"activation_checkpointing": "none", "torch_compile": False, "fsdp_mode": "hooks", "enable_overlap": False}
    config = parallel_config(dataclasses.replace(options, inspect_graph=False, **eager))  # type: ignore[arg-type]
    if subject.trained and subject.trained.has_trained_experts(model):
        if options.quantizes_experts or "experts" in config.offload:
            raise UsageError(
                "This checkpoint's experts were trained, and only a model's own can be quantized or offloaded. "
                "Make a model of it with moe-parallel export, or leave that flag out."
            )
        config = dataclasses.replace(config, quantize_experts="none")
    parallelize_model(model.requires_grad_(False), config, device, source)
    logger.info(f"Running {subject.title}, at {as_flags(get_state(model).layout)}.")
    if source is None:
        for tensor in model.state_dict(keep_vars=True).values():
            if tensor.is_meta:
                materialize(tensor, device)
    load_pretrained(model, subject.adapter)
    if trained := subject.trained:
        with raise_on_all_ranks():
            if origin := get_state(model).origin:
                trained.require_same_base(origin.digest)
        note_other_base(f"The checkpoint {trained.stored.path}", trained.quantization, get_state(model).quantization)
        restore(model, trained.stored, None, hyperparameters=False)
    if options.tf32 and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    return model.eval()


def _build(subject: Subject, options: InferenceOptions) -> tuple[Model, str | None]:
    """Return the model with no weights, and the pretrained model that it needs, if any."""
    dtype, trust = getattr(torch, options.load_model_dtype), options.trust_remote_code
    if trained := subject.trained:
        model = trained.build(dtype, options.attn_implementation, trust)
        if not trained.has_adapter and trained.has_all_weights(model):
            return model, None
        if not trained.base:
            raise UsageError(
                f"{trained.stored.path} lacks the frozen weights. Give their model as --model_name_or_path."
            )
        return (trained.add_adapters(model) if trained.has_adapter else model), trained.base
    whole = subject.needs_tower or (subject.adapter is not None and subject.adapter.needs_towers)
    if subject.adapter is None:
        own_code = uses_own_code(subject.configs, trust, may_shard_experts(options.expert_degree))
    else:
        own_code = subject.adapter.uses_own_code
    new_tokens, attention = subject.adapter.new_tokens if subject.adapter else (), options.attn_implementation
    model = build_model(subject.configs, dtype, attention, options.num_layers, own_code, whole, new_tokens)
    if subject.adapter is None:
        return model, subject.configs
    read_generation_config(model, subject.adapter.weights.name)
    return add_adapters(model, subject.adapter.config, as_stock=True), subject.configs
