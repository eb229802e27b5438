"""A model's loss on data, as training reports it."""

import dataclasses
import gc
import math
from datetime import datetime

import torch

from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger
from moe_parallel.export.serving.description import describe_losses
from moe_parallel.inference.subject import Subject, find_subject, load_subject
from moe_parallel.lora.fit import with_towers
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.options.commands import ConvertOptions, SubjectOptions
from moe_parallel.options.data import DataOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.parallel import inference_config
from moe_parallel.options.run import Options
from moe_parallel.train.data.batching import evaluation_loaders
from moe_parallel.train.data.images import check_images, images_of, require_layout_for_images
from moe_parallel.train.data.reader import DataReader
from moe_parallel.train.data.tokenizer import unchanged_vocabulary
from moe_parallel.train.evaluation import evaluate


def evaluate_subject(
    subject: Subject, options: DataOptions, batches: BatchOptions, parallel: ParallelConfig, device: torch.device
) -> dict[str, float]:
    """Return the metrics on eval_data_path, or else on what eval_fraction holds out, or else on all of data_path."""
    spec = subject.spec
    with raise_on_all_ranks():
        tokenizer = unchanged_vocabulary(options.tokenizer, subject.tokenizer, spec.trusts_code)
        config = spec.read_config()
        images = images_of(options.images, spec.source or spec.configs, config, tokenizer)
    now, vocab_size = gather_objects(datetime.now())[0], vocabulary_size(config, spec.new_tokens)
    sets = DataReader(options, vocab_size, tokenizer, now, device, images, config).read_evaluation()
    with raise_on_all_ranks():
        check_images(options, list(sets.values()))
    if any(examples.has_images for examples in sets.values()):
        require_layout_for_images(parallel, config)
        subject = dataclasses.replace(subject, spec=with_towers(spec))

    model = load_subject(subject, parallel, device)
    metrics = evaluate(model, evaluation_loaders(sets, options, batches, model, images), device)
    if not (loss := metrics["eval_loss"]) < math.log(torch.finfo(torch.float64).max):
        raise UsageError(f"The loss is {loss}. Check the weights, and try --load_model_dtype float32.")
    targets = sum(int(examples.targets.sum()) for examples in sets.values())
    return {**metrics, "perplexity": math.exp(loss), "examples": sum(map(len, sets.values())), "targets": targets}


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
        losses.append(evaluate_subject(subject, options.data, BatchOptions(), config, device)["eval_loss"])
        gc.collect()  # a sharded model's hooks refer to it
    logger.info(describe_losses(*losses))
