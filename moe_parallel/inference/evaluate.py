"""A model's loss on data, as training reports it, and the scores of its answers."""

import dataclasses
import gc
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from moe_parallel.answers.generate import Generator
from moe_parallel.answers.scores import Metric
from moe_parallel.config import ParallelConfig
from moe_parallel.data.stored import Examples
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.errors import UsageError, logger
from moe_parallel.export.serving.description import describe_losses
from moe_parallel.inference.inputs import Inputs, sampling_of
from moe_parallel.inference.subject import Subject, find_subject
from moe_parallel.options.commands import AnswerOptions, ConvertOptions, SubjectOptions
from moe_parallel.options.data import DataOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.parallel import inference_config
from moe_parallel.options.run import Options
from moe_parallel.train.answers import Scored, answer_and_score, mean_scores
from moe_parallel.train.data.batching import evaluation_loaders
from moe_parallel.train.data.images import check_images
from moe_parallel.train.data.reader import DataReader
from moe_parallel.train.evaluation import evaluate


class Scoring(NamedTuple):
    """How to generate and score answers."""

    metrics: Sequence[Metric]
    answers: AnswerOptions


class Evaluation(NamedTuple):
    figures: dict[str, float]
    answers: list[Scored]


def evaluate_subject(
    subject: Subject,
    options: DataOptions,
    batches: BatchOptions,
    parallel: ParallelConfig,
    device: torch.device,
    scoring: Scoring | None = None,
) -> Evaluation:
    """Evaluate on eval_data_path, or else on what eval_fraction holds out, or else on all of data_path."""
    gc.collect()  # a model that was evaluated before is kept alive by its own hooks
    inputs, questions, answers = Inputs.of(subject, options), [], []
    reader = DataReader(options, inputs.vocab_size, inputs.tokenizer, inputs.now, device, inputs.images, inputs.config)
    sets, held_out, why_no_loss = dict[str, Examples](), None, None
    try:
        sets, held_out = reader.read_evaluation()
    except UsageError as error:
        # Preference pairs and prompts with no answer have no loss, but the answers to them can be scored.
        if scoring is None or (options.eval_fraction and not options.eval_data_path):
            raise
        why_no_loss = error
    if scoring:
        asker = inputs.question_reader(options, scoring.answers.system_prompt, scoring.metrics)
        questions = asker.read_evaluation(held_out)
    if why_no_loss:
        logger.info(f"Only the answers are scored. There is no loss, because train refuses this data: {why_no_loss}")
    else:
        with raise_on_all_ranks():
            check_images(options, list(sets.values()))

    has_images = any(each.has_images for each in sets.values()) or any(each.prompt.images for each in questions)
    model = inputs.load(subject, has_images, parallel, device)
    figures: dict[str, float] = {"examples": len(questions)}
    if sets:
        figures = evaluate(model, evaluation_loaders(sets, options, batches, model, inputs.images), device)
        if not (loss := figures["eval_loss"]) < math.log(torch.finfo(torch.float64).max):
            raise UsageError(f"The loss is {loss}. Check the weights, and try --load_model_dtype float32.")
        targets = sum(int(examples.targets.sum()) for examples in sets.values())
        figures |= {"perplexity": math.exp(loss), "examples": sum(map(len, sets.values())), "targets": targets}
    if scoring:
        assert inputs.tokenizer is not None
        generator = Generator(model, inputs.tokenizer, inputs.images, sampling_of(scoring.answers, options, batches))
        answers = answer_and_score(generator, questions, scoring.metrics)
        figures |= mean_scores(answers)
    return Evaluation(figures, answers)


def report_export_losses(options: ConvertOptions, device: torch.device) -> None:
    """Log the loss of a model that `export` has written, beside those of its base and of what it was made from."""
    named = SubjectOptions(checkpoint=options.checkpoint, adapter=options.adapter)
    trained = find_subject(named, options.model, LoraOptions(allow_other_base=options.allow_other_base), None)
    base = Subject(title="the base", spec=dataclasses.replace(trained.spec, adapter=None), tokenizer=trained.tokenizer)
    written = ModelOptions(model_name_or_path=options.output_dir, trust_remote_code=options.model.trust_remote_code)
    exported = find_subject(SubjectOptions(), written, LoraOptions(), None)
    stored = trained.trained or trained.spec.adapter
    as_trained = stored.quantization.method if stored and stored.quantization else "auto"
    losses = []
    for subject, method in ((base, as_trained), (trained, as_trained), (exported, "auto")):
        config = inference_config(Options.of(quantize_experts=method))
        losses.append(evaluate_subject(subject, options.data, BatchOptions(), config, device).figures["eval_loss"])
    logger.info(describe_losses(*losses))
