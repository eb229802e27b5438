"""Each command's own flags, its example, and the options of a run that it uses.

A command's docstring opens its --help, and the first line is its summary in the list of commands. Every command accepts
all options of a training run, so that one config file serves them all. Its help lists only the options that it `USES`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from moe_parallel.options.data import DataOptions
from moe_parallel.options.export import (
    ADAPTER_FORMAT_HELP,
    AdapterFormat,
    ExportOptions,
    FormOptions,
    UploadOptions,
    adapter_form_problems,
)
from moe_parallel.options.flags import Group, Trait, flag
from moe_parallel.options.layout import KernelOptions, LayoutOptions, MemoryOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.method import FLAGS_OF, MethodOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.optim import BatchOptions, OptimOptions
from moe_parallel.options.output import METRIC_HELP
from moe_parallel.options.run import Options


def _of(*groups: type[Group], without: str = "") -> tuple[str, ...]:
    return tuple(name for group in groups for name in group.flags() if name not in without.split())


_ONLY_FOR_TRAINING_DATA = (
    "data_weights data_stopping_strategy shuffle packing_strategy add_special_tokens add_tokens train_vision "
    "projector_learning_rate"
)
_ONLY_FOR_SFT = (
    *("data_weights", "data_stopping_strategy", "train_on_prompt", "split_turns", "packing", "packing_strategy"),
    *("add_special_tokens", "add_tokens", "lora_trainable_tokens", "merge_micro_batches", "balance_experts"),
    *("image_folder", "max_image_pixels", "allow_image_urls", "train_vision", "projector_learning_rate"),
    *("fsdp_mode", "enable_overlap", "router_z_loss_coef", "router_bias_update_rate", "profile", "results_csv"),
    *("eval_metric", "eval_samples", "eval_max_new_tokens"),
)
_TO_RUN_A_MODEL = (
    *_of(ModelOptions, MemoryOptions),
    *_of(LayoutOptions, without="fsdp_mode enable_overlap balance_experts ddp_timeout"),
    *_of(KernelOptions, without="activation_checkpointing torch_compile inspect_graph"),
    "adapter_name_or_path",
    "allow_other_base",
)


@dataclass(frozen=True, kw_only=True)
class Command(Group):
    EXAMPLE: ClassVar[str]
    USES: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True, kw_only=True)
class RunCommand(Command):
    """A command that works on the model or the data of a run. It validates the run's options as `train` does."""

    ON_RANKS: ClassVar[bool] = True

    run: Options = field(default_factory=Options)


@dataclass(frozen=True, kw_only=True)
class TrainCommand(RunCommand):
    """Fine-tune a model on your data (SFT), in full or with LoRA.

    The experts are sharded over the ranks, and the rest of the model uses FSDP2. A rank is one process, with one GPU.
    Run the command under torchrun, or alone: it then starts as many local ranks as the layout flags need. Most runs
    need only --model_name_or_path, --data_path, --output_dir, and --use_lora or --expert_degree.
    """

    EXAMPLE = "moe-parallel train --model_name_or_path Qwen/Qwen3-30B-A3B --data_path train.jsonl --expert_degree 8"
    USES = _of(Options)


@dataclass(frozen=True, kw_only=True)
class MethodCommand(RunCommand):
    """A command that takes the flags of DPO, KTO, GRPO or distillation. `METHOD` or else --method selects which."""

    METHOD: ClassVar[str | None] = None

    loss: MethodOptions = field(default_factory=MethodOptions)

    def problems(self) -> Iterator[str]:
        if (method := self.loss.method) == "sft":
            return
        for name in self.run.given().keys() & _ONLY_FOR_SFT:
            yield f"--{name} is for supervised training, and {method} does not support it. Leave it out."
        if self.run.data.long_examples == "split":
            yield f"{method} cannot split an example. Use --long_examples truncate or drop."
        if self.run.model.load_model_dtype == "float16":
            yield f"{method} has no loss scaling for float16. Use --load_model_dtype bfloat16 or float32."
        if self.loss.generates and self.run.layout.tensor_degree * self.run.layout.context_degree > 1:
            yield (
                f"{method} gives each rank prompts of its own, so it cannot use tensor or context parallelism. Leave "
                "--tensor_degree and --context_degree out."
            )
        if self.METHOD and not self.run.data.data_path:
            yield f"{method} needs its data. Give --data_path."
        if self.METHOD == "grpo" and not (self.loss.reward_funcs or self.loss.reward_model_name_or_path):
            yield "grpo needs a reward. Give --reward_funcs, as in --reward_funcs rewards.py:is_correct."
        if self.METHOD == "distill" and not self.loss.teacher_model_name_or_path:
            yield "distill needs a teacher. Give --teacher_model_name_or_path."


def _flags_of(method: str) -> tuple[str, ...]:
    return *FLAGS_OF[method].split(), *_of(Options, without=" ".join(_ONLY_FOR_SFT))


@dataclass(frozen=True, kw_only=True)
class DpoCommand(MethodCommand):
    """Train on pairs of a chosen and a rejected answer, with TRL's DPO.

    It needs TRL and --data_path. To continue from a fine-tuned adapter, give --adapter_name_or_path.
    """

    METHOD, USES = "dpo", _flags_of("dpo")
    EXAMPLE = "moe-parallel dpo --adapter_name_or_path sft --data_path pairs.jsonl --output_dir dpo"


@dataclass(frozen=True, kw_only=True)
class KtoCommand(MethodCommand):
    """Train on answers that are each labelled good or bad, with TRL's KTO.

    It needs TRL and --data_path. To continue from a fine-tuned adapter, give --adapter_name_or_path.
    """

    METHOD, USES = "kto", _flags_of("kto")
    EXAMPLE = "moe-parallel kto --adapter_name_or_path sft --data_path labelled.jsonl --output_dir kto"


@dataclass(frozen=True, kw_only=True)
class GrpoCommand(MethodCommand):
    """Train by reinforcement learning from rewards, with TRL's GRPO.

    The model samples several completions for each prompt, and learns from their rewards. It needs TRL, prompts in
    --data_path, and --reward_funcs or --reward_model_name_or_path.
    """

    METHOD, USES = "grpo", _flags_of("grpo")
    EXAMPLE = "moe-parallel grpo --adapter_name_or_path sft --data_path prompts.jsonl --reward_funcs rewards.py:score"


@dataclass(frozen=True, kw_only=True)
class DistillCommand(MethodCommand):
    """Distill a teacher model into a student, with TRL's distillation trainer.

    The student, --model_name_or_path, answers each prompt and learns the teacher's token probabilities for that answer.
    It needs TRL, prompts in --data_path, and --teacher_model_name_or_path.
    """

    METHOD, USES = "distill", _flags_of("distill")
    EXAMPLE = "moe-parallel distill --model_name_or_path small --teacher_model_name_or_path large --data_path in.jsonl"


@dataclass(frozen=True, kw_only=True)
class DataCommand(MethodCommand):
    """Preview the tokenized data, and see which tokens would be trained.

    It prints a few examples with the trained tokens in [[double brackets]], followed by statistics on lengths and
    packing. It loads no weights.
    """

    TITLE = "display"
    EXAMPLE = "moe-parallel data --model_name_or_path Qwen/Qwen3-30B-A3B --data_path train.jsonl"
    USES = (
        *_of(ModelOptions, without="load_model_dtype attn_implementation truncate_model_for_debug"),
        *_of(DataOptions, without="shuffle train_vision projector_learning_rate"),
        *("adapter_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps", "method"),
    )
    ON_RANKS = False

    json: bool = flag(
        False,
        "Print only JSON lines, with the input_ids and labels of each example. A conversation that is trained as "
        "several paths of a prefix tree gets one line for each path.",
    )
    num_examples: int = flag(3, "The number of examples to show.", least=0)


@dataclass(frozen=True, kw_only=True)
class VerifyCommand(RunCommand):
    """Check that a parallel layout trains the same as plain transformers.

    It takes a few training steps with your flags, on the model's first layers, and repeats them with plain transformers
    in one process. It compares the loss, the gradients, a checkpoint and an export, and exits with status 2 on a
    mismatch. Without --data_path, it uses random examples.
    """

    TITLE = "verify"
    EXAMPLE = "moe-parallel verify --model_name_or_path Qwen/Qwen3-30B-A3B --expert_degree 8"
    USES = (
        *_of(
            ModelOptions, DataOptions, LayoutOptions, KernelOptions, MemoryOptions, without="eval_data_path ddp_timeout"
        ),
        *_of(BatchOptions, without="per_device_eval_batch_size num_epochs max_steps"),
        *_of(OptimOptions, without="lr_scheduler_type lr_scheduler_kwargs num_warmup_steps warmup_ratio"),
        *_of(LoraOptions, without="lora_dropout"),
        *("freeze", "train_only", "freeze_router", "merge_lora", "merge_base", "output_dir"),
    )

    shrink: bool = flag(
        False, "Use a narrower copy of the model with random weights, so that only its config is downloaded."
    )
    steps: int = flag(3, "The number of training steps to compare.", least=1)


@dataclass(frozen=True, kw_only=True)
class PlanCommand(MethodCommand):
    """Estimate memory and training time, and list the layouts that fit your GPUs.

    A layout is a way to shard the model over the GPUs. Each one is listed with the command that runs it. With
    --data_path, the estimates use the real lengths of your examples. It needs no GPU and loads no weights.
    """

    TITLE = "plan"
    EXAMPLE = "moe-parallel plan --model_name_or_path Qwen/Qwen3-30B-A3B --gpus 8 --gpu H100 --use_lora all"
    USES = (
        *_of(ModelOptions, LayoutOptions, KernelOptions, MemoryOptions, without="ddp_timeout inspect_graph tf32"),
        *_of(LoraOptions, without="lora_trainable_tokens lora_alpha use_rslora allow_other_base"),
        *("data_path", "columns", "max_seq_length", "packing", "long_examples", "chat_template", "eval_fraction"),
        *("per_device_train_batch_size", "gradient_accumulation_steps", "num_epochs", "max_steps"),
        *(
            "optim",
            "freeze",
            "train_only",
            "freeze_router",
            "router_bias_update_rate",
            "add_tokens",
            "add_special_tokens",
        ),
        *("save_model", "merge_lora", "adapter_format", "text_only_adapter", "method"),
    )
    ON_RANKS = False

    gpus: int = flag(8, "The total number of GPUs, over all nodes.", least=1, below=2**16)
    gpu: str = flag(
        "H100", "The GPU model, such as H100, H200, B200, GB200, A100, A100-40GB, L40S, MI300X, 4090 or RTX-PRO-6000."
    )
    gpu_memory_gb: float | None = flag(
        None, "The memory of each GPU in GiB. The default is the memory of the --gpu model.", above=2
    )
    host_memory_gb: float | None = flag(
        None, "The CPU memory of each node in GB, which limits what --offload can hold.", above=0
    )
    gpus_per_node: int = flag(
        8, "The number of GPUs in each node. They are assumed to share a fast interconnect.", least=1
    )
    total_tokens: float | None = flag(
        None,
        "The number of training tokens for the time estimate. By default it follows from --data_path or --max_steps, "
        "or else it is one billion.",
        least=1,
    )
    top: int = flag(5, "The number of layouts to list.", least=1)
    json: bool = flag(False, "Print the plan as one JSON object.")


@dataclass(frozen=True, kw_only=True)
class ReportCommand(Command):
    """Write an HTML page with the charts of one or more training runs."""

    TITLE = "report"
    EXAMPLE = "moe-parallel report runs/first runs/second --output report.html"

    runs: tuple[str, ...] | None = flag(
        None,
        "The output folders of the runs to compare. You can also list them without the flag, as in the example.",
        Trait.PATH,
    )
    output: str = flag("report.html", "The HTML file to write.", Trait.PATH)

    def problems(self) -> Iterator[str]:
        if not self.runs:
            yield "report needs a run's output folder, as in: moe-parallel report runs/first runs/second"


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Group):
    """The options of `moe-parallel export`: what it reads, and what it writes."""

    TITLE = "export"

    checkpoint: str | None = flag(None, "The checkpoint folder to export.", Trait.PATH)
    adapter: str | None = flag(
        None,
        "An adapter to export instead of a checkpoint, as a local folder or a Hub name. It is merged into its base "
        "model, unless --adapter_format or --text_only_adapter is given.",
        Trait.PATH,
    )
    output_dir: str | None = flag(
        None, "The folder to write the model or adapter to. It is required.", Trait.PATH, Trait.ONE_ATTEMPT
    )
    overwrite_output_dir: bool = flag(
        False, "Allow an --output_dir that is not empty, and replace the model in it.", Trait.ONE_ATTEMPT
    )
    merge_lora: bool = ExportOptions.like(
        "merge_lora", "For a checkpoint of a LoRA run, write the merged model instead of the adapter."
    )
    adapter_format: AdapterFormat | None = flag(
        None, f"Write the adapter in this format instead of merging it. {ADAPTER_FORMAT_HELP}"
    )
    allow_other_base: bool = LoraOptions.like("allow_other_base")

    form: FormOptions = field(default_factory=FormOptions)
    data: DataOptions = field(default_factory=DataOptions)  # to evaluate a model on, and the seed of its rounding
    model: ModelOptions = field(default_factory=ModelOptions)
    upload: UploadOptions = field(default_factory=UploadOptions)

    @property
    def writes_adapter(self) -> bool:
        return self.adapter_format is not None or self.form.text_only_adapter

    def problems(self) -> Iterator[str]:
        if (self.checkpoint is None) == (self.adapter is None) or self.output_dir is None:
            yield "export needs --output_dir OUT, and either --checkpoint DIR or --adapter DIR, as flags."
        yield from adapter_form_problems(self.adapter_format, self.form.text_only_adapter)
        if self.merge_lora and self.writes_adapter:
            yield (
                "--merge_lora writes a model, but --adapter_format and --text_only_adapter write an adapter. Choose "
                "one."
            )
        if self.data.eval_data_path and self.writes_adapter:
            yield (
                "--eval_data_path is set, but an adapter is written, and export evaluates only whole models. Run "
                "moe-parallel eval on the adapter instead."
            )
        for name in self.form.about_a_whole_model() if self.writes_adapter else ():
            yield f"--{name} is set, but an adapter is written, and nothing is merged. Leave it out."


@dataclass(frozen=True, kw_only=True)
class ExportCommand(Command):
    """Turn a checkpoint into a model or an adapter, or merge or convert an adapter.

    Give --output_dir, and either --checkpoint or --adapter. It runs in one process. Add --eval_data_path to
    measure the loss of the exported model. The other data flags, except --seed, apply only to that evaluation.
    """

    EXAMPLE = "moe-parallel export --checkpoint out/checkpoint-500 --output_dir model"
    USES = _of(
        ConvertOptions,
        without=f"load_model_dtype attn_implementation rope_scaling data_path eval_fraction {_ONLY_FOR_TRAINING_DATA}",
    )

    convert: ConvertOptions = field(default_factory=ConvertOptions)


@dataclass(frozen=True, kw_only=True)
class SubjectOptions(Group):
    """The options that name a checkpoint or an adapter for `eval` and `generate` to run."""

    TITLE = "what to run"

    checkpoint: str | None = flag(None, "A checkpoint folder to run, instead of a model or an adapter.", Trait.PATH)
    adapter: str | None = flag(
        None,
        "A LoRA adapter to run, as a local folder or a Hub name, in any adapter format. It is applied to "
        "--model_name_or_path, or by default to the base model that its config names.",
        Trait.PATH,
    )

    def problems(self) -> Iterator[str]:
        if self.checkpoint and self.adapter:
            yield "A checkpoint has its own adapter. Give --checkpoint or --adapter, not both."


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(Group):
    TITLE = "answers"

    system_prompt: str | None = flag(None, "A system message to add to each conversation that has none.")
    max_new_tokens: int = flag(512, "The maximum length of an answer in tokens.", least=1)
    temperature: float = flag(
        0,
        "The sampling temperature. 0 is greedy decoding. Above 0, sampling uses the model's own top_k and top_p.",
        least=0,
    )
    output_file: str | None = flag(
        None,
        "Write the answers to this file as JSON lines. Each line is a row of the data, with the model's answer under "
        "the key `generated`.",
        Trait.PATH,
    )


@dataclass(frozen=True, kw_only=True)
class EvalCommand(RunCommand):
    """Measure the loss of a model, an adapter or a checkpoint, and score its answers.

    Give the examples as --data_path or --eval_data_path. With --metric, it also generates answers and scores them, next
    to those of the base model. It prints the results as one line of JSON.
    """

    TITLE = "eval"
    EXAMPLE = "moe-parallel eval --adapter out --data_path test.jsonl --metric last_number"
    USES = (
        *_of(SubjectOptions, AnswerOptions),
        *_TO_RUN_A_MODEL,
        *_of(DataOptions, without=_ONLY_FOR_TRAINING_DATA),
        "per_device_eval_batch_size",
    )

    metric: tuple[str, ...] | None = flag(
        None,
        "Generate an answer for every example, and score it against the answer in the data with these metrics. "
        f"{METRIC_HELP}",
    )
    compare_with: str | None = flag(
        None,
        "A second model or adapter to evaluate for comparison. With --metric, the default is the base model from "
        "which the first one was trained. none turns the comparison off.",
        Trait.PATH,
    )

    answers: AnswerOptions = field(default_factory=AnswerOptions)
    subject: SubjectOptions = field(default_factory=SubjectOptions)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics to score. Without --metric they are those of a run's config."""
        return self.metric or self.run.evaluation.eval_metric or ()

    def problems(self) -> Iterator[str]:
        for name in () if self.metrics else self.answers.given():
            yield (
                f"--{name} has no effect without --metric, since nothing is generated. Add --metric, or leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class GenerateCommand(RunCommand):
    """Generate answers with a model, an adapter or a checkpoint.

    Give --prompt to answer a few prompts, --data_path to answer every row of a dataset, or --chat to chat in the
    terminal.
    """

    TITLE = "generate"
    EXAMPLE = "moe-parallel generate --adapter out --data_path test.jsonl --output_file answers.jsonl"
    USES = (
        *_of(AnswerOptions, SubjectOptions),
        *_TO_RUN_A_MODEL,
        *("data_path", "columns", "data_encoding", "text_unit", "alpaca_prompt", "response_template", "skip_bad_rows"),
        *("use_images", "image_folder", "max_image_pixels", "allow_image_urls"),
        *("chat_template", "eos_token", "seed", "max_seq_length", "per_device_eval_batch_size"),
    )

    prompt: tuple[str, ...] | None = flag(
        None, "One or more prompts to answer, instead of --data_path. Quote each prompt."
    )
    chat: bool = flag(False, "Chat with the model in the terminal, instead of answering --data_path.")
    use_chat_template: bool = flag(
        True,
        "Format each --prompt with the model's chat template. With False, or if the model has no chat template, the "
        "prompt is continued as plain text.",
    )

    answers: AnswerOptions = field(default_factory=AnswerOptions)
    subject: SubjectOptions = field(default_factory=SubjectOptions)

    def problems(self) -> Iterator[str]:
        if not (self.prompt or self.chat or self.run.data.data_path):
            yield 'generate needs a prompt. Give --prompt "Hello", --data_path FILE or --chat.'
        if self.chat and (self.prompt or self.answers.output_file):
            yield "--chat reads its prompts from the terminal and prints there. Leave --prompt and --output_file out."
        if not (self.use_chat_template or self.prompt):
            yield (
                "--use_chat_template is only for --prompt. With --data_path or --chat, conversations always use the "
                "chat template and plain text never does. Leave it out."
            )


# `moe-parallel NAME` calls `run` in the module of `cli/` that is listed here with its options.
COMMANDS: dict[str, tuple[type[Command], str]] = {
    "train": (TrainCommand, "train"),
    "dpo": (DpoCommand, "post_train"),
    "kto": (KtoCommand, "post_train"),
    "grpo": (GrpoCommand, "post_train"),
    "distill": (DistillCommand, "post_train"),
    "data": (DataCommand, "data"),
    "verify": (VerifyCommand, "verify"),
    "plan": (PlanCommand, "plan"),
    "report": (ReportCommand, "report"),
    "export": (ExportCommand, "export"),
    "generate": (GenerateCommand, "generate"),
    "eval": (EvalCommand, "evaluate"),
}
