"""Running transformers' Trainer, and any trainer that is built on it, with a sharded model."""

import contextlib
import copy
import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor
from transformers import Trainer, TrainingArguments

from moe_parallel import _compat
from moe_parallel.config import as_offloads
from moe_parallel.distributed.layout import Layout
from moe_parallel.errors import UsageError, warn
from moe_parallel.export.server_forms import warn_if_not_served
from moe_parallel.integrations.accelerator import adapt
from moe_parallel.integrations.adapter_reference import AdapterReference, changes_nothing_yet
from moe_parallel.integrations.aux_loss import pooling_aux_loss
from moe_parallel.integrations.checkpoints import Checkpoints
from moe_parallel.integrations.generation import adapt_generation, require_generation_works
from moe_parallel.integrations.metrics_file import MetricsFile
from moe_parallel.integrations.models import build_named, require_plain_head, shard_for, shard_frozen, spec_of_name
from moe_parallel.integrations.reference import build_reference, is_source_of
from moe_parallel.integrations.settings import take_settings
from moe_parallel.integrations.token_mean import (
    dividing_by_count,
    ignores_count,
    predicts_next_token,
    shift_labels,
    taking_count,
)
from moe_parallel.loss.causal_lm import normalize_loss
from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head
from moe_parallel.loss.routers import RouterLossWeights, add_router_losses
from moe_parallel.models.adapted import is_adapted, require_no_stock_peft
from moe_parallel.models.layers import find_towers
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.packing.apply import packed_attention, packing_unsupported_reason
from moe_parallel.models.patching import wrapping_method
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap
from moe_parallel.optim.adamw_8bit import new_adamw
from moe_parallel.optim.grad_norm import clip_grad_norm_
from moe_parallel.optim.groups import by_mesh
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.files import has_tokenizer, read_tokenizer
from moe_parallel.pretrained.own_code import may_shard_experts
from moe_parallel.pretrained.processor import read_processor
from moe_parallel.pretrained.repo import Repo
from moe_parallel.state import get_state

# Others look at a whole matrix, or keep state that does not follow its shards.
_OPTIMIZERS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop)
_OPTIMS_IN_8_BITS = ("adamw_8bit", "adamw_bnb_8bit")
_LOSSES_THAT_TAKE_A_COUNT = ("Trainer.compute_loss", "SFTTrainer.compute_loss")
_REFUSED = {
    "auto_find_batch_size": "a rank that runs out of memory cannot retry alone",
    "use_liger_kernel": "it replaces the model's modules",
    "precompute_ref_log_probs": "TRL would hash the whole model, which no rank holds",
    "save_on_each_node": "all ranks write one checkpoint, to a shared disk",
}


class MoETrainerMixin(Checkpoints):
    """A mixin that makes `transformers.Trainer`, or a trainer that is built on it, shard its model.

    List the mixin before the trainer, as in `class MoERLOOTrainer(MoETrainerMixin, RLOOTrainer)`. The new class takes
    the parent trainer's arguments, a `peft_config`, and the arguments below.

    If you pass the model by name, no rank ever holds the whole model. If the name is that of an adapter, the trainer
    continues training that adapter. A model that is already sharded is used as it is.

    Args:
        layout: The degree of each kind of parallelism. The default is `Layout()`.
        quantize_experts: How frozen experts are stored: "auto", "none", "nf4" or "fp8", as in `parallelize`.
        offload: What to keep in host memory: any of "experts", "activations" and "optimizer".
        share_prefixes: If several examples of a batch start with the same tokens, compute that prefix only once.
        export_quantization: The format of the weights that the trainer sends to vLLM. It needs `use_vllm`.
    """

    accelerator: Accelerator
    optimizer: Any
    _storage: dict[str, Any]
    _uses_token_logprobs = False
    _adapter_reference: AdapterReference | None = None
    # The number of a step's targets, where the trainer itself does not count them. The second is set during a step.
    _counted: Any = None
    _step_targets: Any = None

    def __init__(
        self,
        *args: Any,
        layout: Layout | None = None,
        quantize_experts: str = "auto",
        offload: str | Sequence[str] = (),
        share_prefixes: bool = True,
        export_quantization: str | None = None,
        **kwargs: Any,
    ) -> None:
        parent = inspect.signature(super().__init__).parameters
        given = dict(zip(parent, args, strict=False)) | kwargs
        if given.get("model") is None:
            raise UsageError("This trainer takes no model_init. Pass a model, or its name.")
        if given.get("quantization_config") is not None:
            raise UsageError('This trainer takes no quantization_config. For QLoRA, pass quantize_experts="nf4".')
        self.shares_prefixes = share_prefixes
        self._storage = {"quantize_experts": quantize_experts, "offload": as_offloads(offload)}
        settings, peft_config = given.get("args"), given.pop("peft_config", None)
        if export_quantization and not getattr(settings, "use_vllm", False):
            raise UsageError(
                "A trainer's export_quantization is the format of the weights that it sends to vLLM. Set use_vllm, or "
                "pass export_quantization to moe_parallel.save_pretrained instead."
            )
        checkpointing = getattr(settings, "gradient_checkpointing_kwargs", None) or {}
        selective = checkpointing.get("selective", False)
        # Otherwise `trainer.args` is the caller's object, as in the parent.
        if settings is not None and ("selective" in checkpointing or settings.n_gpu > 1):
            given["args"] = settings = _own_copy(settings)
        adapter = None
        if isinstance(given["model"], str):
            if any(cls.__name__ in ("RewardTrainer", "PRMTrainer") for cls in type(self).__mro__):
                raise UsageError(
                    "This trainer puts another head on a model, so it cannot load the model by name. Load the model "
                    "with that head yourself, and pass it."
                )
            has_expert_adapters = bool(peft_config and peft_config.target_parameters)
            needs_our_experts = has_expert_adapters or may_shard_experts(layout.expert if layout else None)
            spec = spec_of_name(given["model"], settings, needs_our_experts)
            given["model"], adapter = build(spec), spec.adapter
            if adapter and peft_config:
                raise UsageError(
                    "The model's name is that of an adapter, and an adapter brings its own config. Leave peft_config "
                    "out, or name the adapter's base model."
                )
            if adapter and given.get("processing_class") is None and has_tokenizer(adapter.weights.repo):
                given["processing_class"] = _processor_of(adapter.weights.repo, given["model"], spec.trusts_code)
        # A model with no weights yet is about to get its source's, which a reference can read too.
        has_weights = not any(parameter.is_meta for parameter in given["model"].parameters())
        self._reference_copies_policy = has_weights and given.get("ref_model") is None
        if "ref_model" in parent:
            given["ref_model"] = _reference(given, bool(peft_config or adapter), layout)
        if hasattr(settings, "max_completion_length"):
            require_generation_works(settings, layout or get_state(given["model"]).layout)
        self._original, self._sharded = given["model"], None
        self._wanted = {"layout": layout, "peft_config": peft_config, "adapter": adapter, "selective": selective}
        needs_reference = "ref_model" in parent or hasattr(settings, "num_generations")
        if needs_reference and is_adapted(self._original):  # TRL would add a second adapter as the reference
            given["model"] = unwrap(self._original)
        self._given = given["model"]
        self._vocabulary = _vocabulary(self._given)
        self._frozen = given.get("ref_model")
        with _compat.merged_weights_for_vllm() if getattr(settings, "use_vllm", False) else contextlib.nullcontext():
            super().__init__(**given)
        if any(cls.__module__.startswith("trl.") for cls in type(self).__mro__):
            require_plain_head(self.model, self.accelerator.layout, not self._uses_token_logprobs)
        if hasattr(settings, "max_completion_length"):
            adapt_generation(self, export_quantization)
        shift_labels(self)
        self.add_callback(MetricsFile)  # type: ignore[attr-defined]
        if is_adapted(self.model):
            warn_if_not_served(self.model)
            if self._frozen is None and ("ref_model" in parent or (needs_reference and self.args.beta)):
                self._keep_adapter_as_reference()
        self._finish_setup()

    def _keep_adapter_as_reference(self) -> None:
        """Keep a copy of an already trained adapter as the reference. A new adapter is just disabled instead."""
        if not (self._wanted["peft_config"] or changes_nothing_yet(self.model)):
            self._adapter_reference = AdapterReference(self.model)

    def _finish_setup(self) -> None:
        """Finish a subclass's setup. This hook runs after the parent trainer is fully constructed."""

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        """Set the model, substituting the sharded one when the parent sets the model that it was given.

        By then the sharded model may be PEFT's wrapper around the given one.
        """
        self._model = self._sharded if model is self._given and self._sharded is not None else model

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator, check the arguments, and shard the model.

        At this point the parent has made its own changes to the model, and has not yet moved it to a device.
        """
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        for name, reason in _REFUSED.items():
            if getattr(self.args, name, False):
                raise UsageError(f"{name} does not work with sharded experts, as {reason}. Leave it out.")
        if self.args.save_only_model and self.args.load_best_model_at_end:
            raise UsageError("load_best_model_at_end needs a whole checkpoint. Leave save_only_model out.")
        if (gpus := self.args.n_gpu) > 1:
            warn(
                f"This process sees {gpus} GPUs, and nn.DataParallel cannot run a sharded model. So it trains on "
                f"{self.args.device} alone, with {self.args.per_device_train_batch_size} examples in a micro-batch. "
                f"To use them all, start the script with torchrun --nproc_per_node {gpus}."
            )
            _compat.use_one_gpu(self.args)
        peft_config = self._wanted["peft_config"]
        if peft_config and not peft_config.modules_to_save and _vocabulary(self._given) != self._vocabulary:
            raise UsageError(
                "The chat template adds tokens, which LoRA alone cannot train. Put the embedding and the head in "
                "modules_to_save."
            )
        config = take_settings(self.accelerator, self._given, getattr(self.args, "fsdp_plugin_args", None))
        optim = "adamw_8bit" if self.args.optim in _OPTIMS_IN_8_BITS else "adamw"
        config = dataclasses.replace(config, optim=optim, **self._storage)
        self.is_fsdp_enabled = False
        self._sharded = self.model = shard_for(self.args, self._original, config, **self._wanted)
        self._shard_frozen_models()
        adapt(self.accelerator, self.model)

    def _shard_frozen_models(self) -> None:
        """Shard the reference model, if there is one, with its experts stored like those of the policy.

        A reference that is synced with the policy receives updates, so its experts are not quantized.
        """
        if self._frozen is not None:
            follows = getattr(self.args, "sync_ref_model", False)
            quantize = "none" if follows else get_state(self.model).config.quantize_experts
            offloads = "experts" in self._storage["offload"]
            shard_frozen(self._frozen, self.model, self.args, quantize, offloads, self._reference_copies_policy)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        reshard(self.model)
        self.model_wrapped, created = self.model, self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        parameters = set(self.model.parameters())
        if any(parameter not in parameters for group in optimizer.param_groups for parameter in group["params"]):
            raise UsageError(
                "The optimizer holds parameters from before the sharding. Pass optimizer_cls_and_kwargs instead of an "
                "optimizer."
            )
        in_8_bits = self.args.optim in _OPTIMS_IN_8_BITS and type(optimizer).__module__.startswith("bitsandbytes.")
        if created and not (in_8_bits or isinstance(optimizer, _OPTIMIZERS)):
            raise UsageError(
                f"{type(optimizer).__name__} does not work on shards. Set optim to adamw_torch or adamw_8bit."
            )
        is_adamw = in_8_bits or (type(optimizer) is torch.optim.AdamW and not optimizer.defaults["amsgrad"])
        offloads = "optimizer" in self._storage["offload"]
        if offloads and not (created and is_adamw) and not getattr(optimizer, "offload", False):
            raise UsageError(
                "Only AdamW can be offloaded. Set optim to adamw_torch or adamw_8bit, and pass no optimizer."
            )
        if created and is_adamw:
            # Ours takes any meshes, and does not round small updates to bf16 weights away.
            keys = ("params", "lr", "betas", "eps", "weight_decay")
            groups = [{key: group[key] for key in keys} for group in optimizer.param_groups]
            defaults, optim = optimizer.defaults, "adamw_8bit" if in_8_bits else "adamw"
            settings = {"seed": self.args.seed, "offload": offloads}
            self.optimizer = new_adamw(self.model, optim, groups, defaults["lr"], defaults["betas"], **settings)
        elif created:
            optimizer.param_groups = by_mesh(optimizer.param_groups)
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._step_targets = self._counted
        try:
            with self._with_its_reference():
                return super().training_step(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._step_targets = None

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_its_reference():
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def _with_its_reference(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which TRL gets the initial adapter when it disables the adapters for a reference."""
        if (reference := self._adapter_reference) is None:
            return contextlib.nullcontext()
        return wrapping_method(self.model, "disable_adapter", lambda own: reference.in_use())

    def compute_loss(
        self, model: Model, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return this micro-batch's share of the mean loss over a step's targets, for every class of model."""
        if self._step_targets is None:
            return self._loss_of(model, inputs, return_outputs, num_items_in_batch, 1)
        steps = self.current_gradient_accumulation_steps  # type: ignore[attr-defined]
        with taking_count(self), dividing_by_count(model):
            result = self._loss_of(model, inputs, return_outputs, self._step_targets, steps)
        return (result[0] * steps, result[1]) if return_outputs else result * steps  # by which the trainer divides

    def _loss_of(
        self, model: Model, inputs: Any, return_outputs: bool, num_items_in_batch: Any, aux_divisor: int
    ) -> Any:
        """Return the parent's loss, with the auxiliary loss computed over the tokens of all ranks.

        A packed sequence runs without a T x T attention mask.
        """
        base = unwrap(model)
        is_whole = base is unwrap(pretrained_in(model))
        is_packed = is_whole and "attention_mask" not in inputs and {"labels", "position_ids"} <= inputs.keys()
        packed = PackedBatch.of_labelled(inputs) if is_packed and not packing_unsupported_reason(base) else None
        averages = self.args.average_tokens_across_devices and num_items_in_batch is not None
        scale = self.accelerator.num_processes if averages else 1
        with packed_attention(base, packed, self.args.device) as packing, pooling_aux_loss(model, scale * aux_divisor):
            inputs = {**inputs, **{name: value for name, value in packing.items() if value is not None}}
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        reshard(self.model)
        return output

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return args.train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Count a step's targets as an integer, because FSDP2 casts floating-point inputs to its compute dtype.

        If the parent's loss would ignore the count, keep the count for `compute_loss` and return None.
        """
        parents_loss = super().compute_loss.__qualname__  # type: ignore[misc]
        keeps_it = parents_loss in _LOSSES_THAT_TAKE_A_COUNT and ignores_count(self)
        with taking_count(self) if keeps_it else contextlib.nullcontext():
            count = super()._get_num_items_in_batch(*args, **kwargs)  # type: ignore[misc]
        count = count.long() if isinstance(count, Tensor) else count
        self._counted = count if keeps_it else None
        return None if keeps_it else count

    def _clip_grad_norm(self, model: Model) -> Tensor:
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: Model, grad_norm: Tensor | None = None) -> Tensor:
        return clip_grad_norm_(model.parameters(), math.inf) if grad_norm is None else grad_norm


class MoETrainer(MoETrainerMixin, Trainer):
    """`transformers.Trainer` for a sharded model. It trains without storing the full logits.

    It takes the arguments of `Trainer`, a `peft_config`, and those of `MoETrainerMixin`, such as `layout`.
    """

    def _loss_of(
        self, model: Model, inputs: Any, return_outputs: bool, num_items_in_batch: Any, aux_divisor: int
    ) -> Any:
        base = unwrap(model)
        own = self.label_smoother or self.compute_loss_func or "shift_labels" in inputs or "labels" not in inputs
        if own or return_outputs or num_items_in_batch is None or not predicts_next_token(model):
            return super()._loss_of(model, inputs, return_outputs, num_items_in_batch, aux_divisor)
        config = base.config.get_text_config()
        balances = inputs.get("output_router_logits", getattr(config, "output_router_logits", False))
        reduced = reduce_at_head(model, inputs, summed_cross_entropy, balances, share_prefixes=self.shares_prefixes)
        # Each rank has a share of the loss, and their gradients are averaged.
        ranks = dist.get_world_size() // (
            1 if self.args.average_tokens_across_devices else self.accelerator.num_processes
        )
        loss = normalize_loss(reduced.value * ranks, torch.as_tensor(num_items_in_batch))
        weights = RouterLossWeights.in_config(base, micro_batches=aux_divisor)
        return add_router_losses(loss, base, reduced.router_logits, reduced.router_mask, weights).total


def _own_copy(settings: TrainingArguments) -> Any:
    """Return a copy of the caller's `TrainingArguments` that the trainer may change, without the `selective` option."""
    settings = copy.copy(settings)
    # TRL would apply its own selective checkpointing. The second is the name in older releases of transformers.
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if given := getattr(settings, name, None):
            setattr(settings, name, {key: value for key, value in given.items() if key != "selective"})
    return settings


def _reference(given: dict[str, Any], gets_adapters: bool, layout: Layout | None) -> Any:
    """Return the `ref_model` to give the parent trainer, which would otherwise load a whole one on every rank."""
    model, settings, reference = given["model"], given.get("args"), given.get("ref_model")
    if settings is None:
        raise UsageError("This trainer needs its args. Pass the trainer's config as args.")
    require_no_stock_peft(model)
    if isinstance(reference, str) and is_source_of(model, reference):
        return build_reference(model)
    if isinstance(reference, str):
        return build_named(reference, settings, may_shard_experts(layout.expert if layout else None))
    return build_reference(model) if reference is None and not (gets_adapters or is_adapted(model)) else reference


def _processor_of(adapter: Repo, model: Model, trusts_code: bool) -> Any:
    """Return the tokenizer that an adapter was trained with, in its processor if the model takes images."""
    tokenizer = read_tokenizer(adapter, trusts_code)
    return read_processor(adapter, model.config, tokenizer) if find_towers(model) else tokenizer


def _vocabulary(model: Model) -> int | None:
    config = getattr(model, "config", None)
    return config and getattr(config.get_text_config(), "vocab_size", None)
