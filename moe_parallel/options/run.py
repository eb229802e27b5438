"""All the options of a training run, and the conflicts between their groups."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from moe_parallel.options.data import DataOptions, default_data_path
from moe_parallel.options.export import ExportOptions
from moe_parallel.options.flags import Group, Trait
from moe_parallel.options.layout import KernelOptions, LayoutOptions, MemoryOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.optim import BatchOptions, FreezeOptions, OptimOptions, RouterOptions
from moe_parallel.options.output import EvaluationOptions, LogOptions, OutputOptions


@dataclass(frozen=True, kw_only=True)
class Options(Group):
    """All the options of a training run, in groups.

    `Options.of(learning_rate=1e-4)` takes the flat names. Pass a function the groups that it uses, and not this whole
    object.
    """

    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    layout: LayoutOptions = field(default_factory=LayoutOptions)
    kernels: KernelOptions = field(default_factory=KernelOptions)
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    batches: BatchOptions = field(default_factory=BatchOptions)
    optimizer: OptimOptions = field(default_factory=OptimOptions)
    frozen: FreezeOptions = field(default_factory=FreezeOptions)
    routers: RouterOptions = field(default_factory=RouterOptions)
    lora: LoraOptions = field(default_factory=LoraOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    logs: LogOptions = field(default_factory=LogOptions)
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)

    def __post_init__(self) -> None:
        is_demonstration = self.data.is_demonstration and self.model.model_name_or_path is None
        self._set("model", replace(self.model, scaled_length=self.data.max_seq_length))
        self._set("lora", replace(self.lora, is_demonstration=is_demonstration))
        self._set("optimizer", replace(self.optimizer, trains_adapters=self.lora.trains_adapters))
        self._set("evaluation", replace(self.evaluation, saves_best=self.output.save_strategy == "best"))

    def with_default_data(self) -> Self:
        return self.changed(data_path=self.data.data_path or default_data_path())

    def with_inherited(self, inherited: Mapping[str, Any], tool_defaults: Collection[str]) -> Self:
        """Return a copy in which each option that the user has not set has its value from the run being resumed.

        `tool_defaults` names the flags that have another tool's default, and so were not set by the user.
        """
        kept = self.given().keys() - tool_defaults
        if not self.lora.trains_adapters:
            kept |= self.flat(Trait.NEEDS_LORA).keys()
        return self.changed(**{name: value for name, value in inherited.items() if name not in kept})

    def deciding_the_result(self) -> dict[str, Any]:
        """Return the values that affect what a run exports, other than those that a resume requires to match."""
        when = (
            ("eval_strategy", "eval_steps", "eval_metric", "eval_max_new_tokens") if self.evaluation.tracks_best else ()
        )
        return self.flat(Trait.FOLLOWED, Trait.RESULT) | {name: self.flat()[name] for name in when}

    @property
    def evaluates(self) -> bool:
        return self.data.has_evaluation_data and self.evaluation.eval_strategy != "no"

    @property
    def plans_checkpoints(self) -> bool:
        """Whether the user has asked for any checkpoint."""
        return self.evaluation.keeps_best or not (self.output.save_strategy == "no" or self.output.saves_by_the_clock)

    def problems(self) -> Iterator[str]:
        if self.kernels.mixed_precision == "bf16" and self.model.load_model_dtype == "float16":
            yield "--mixed_precision bf16 conflicts with --load_model_dtype float16. Use float32 weights."
        for name in () if self.lora.trains_adapters else self.given(Trait.NEEDS_LORA):
            yield f"--{name} has no effect without LoRA. Add --use_lora all, or leave it out."
        for name in self.frozen.given() if self.lora.trains_adapters else ():
            yield (
                f"--{name} is for a run with no adapters. With LoRA, choose the layers to train with "
                "--lora_target_modules."
            )
        if self.export.form.merge_base != "trained" and not (self.export.merge_lora or self.frozen.given()):
            yield "--merge_base has no effect without a merge. Add --merge_lora, or leave it out."
        if self.export.form.export_quantization != "none" and self.lora.trains_adapters and not self.export.merge_lora:
            yield "--export_quantization writes a whole model, and this run saves an adapter. Add --merge_lora."
        if self.evaluation.load_best_model_at_end and self.output.save_strategy == "no":
            yield "--load_best_model_at_end needs a checkpoint of the best model. Leave --save_strategy no out."
        yield from self._problems_of_evaluating()

    def _problems_of_evaluating(self) -> Iterator[str]:
        evaluation = self.evaluation
        needing = [f"--{name}" for name in self.given(Trait.NEEDS_EVALUATION)]
        needing += ["--save_strategy best"] if evaluation.saves_best else []
        if not self.data.has_evaluation_data:
            if evaluation.eval_strategy in ("steps", "epoch"):
                needing.append(f"--eval_strategy {evaluation.eval_strategy}")
            for words in needing:
                yield f"{words} has no examples to evaluate on. Add --eval_data_path or --eval_fraction."
        elif evaluation.eval_strategy == "no":
            for words in needing:
                yield f"{words} conflicts with --eval_strategy no. Leave one out."
        elif evaluation.tracks_best and not (evaluation.eval_steps or evaluation.eval_strategy):
            yield (
                "The run evaluates only after its last step, so no evaluation can be better than another. Add "
                "--eval_steps or --eval_strategy epoch."
            )
