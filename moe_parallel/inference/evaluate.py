"""`moe-parallel eval`: a model's loss on data, as training reports it."""

import json
import math
from datetime import datetime

import torch

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, spelled_as
from moe_parallel.inference.subject import find_subject, load_subject
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.options.commands import EvalOptions
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.own_code import uses_own_code
from moe_parallel.train.data.batching import evaluation_loaders
from moe_parallel.train.data.images import check_images, images_of
from moe_parallel.train.data.reader import DataReader
from moe_parallel.train.data.tokenizer import unchanged_vocabulary
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.launch.same_run import agree_on_options


@spelled_as("flags")
def show_loss(options: EvalOptions, device: torch.device) -> None:
    """On eval_data_path, or else on what eval_fraction holds out of data_path, or else on all of that."""
    options = agree_on_options(options)
    if not (options.eval_data_path or options.data_path):
        raise UsageError("eval needs examples. Give --data_path or --eval_data_path.")
    subject = find_subject(options)
    with raise_on_all_ranks():
        tokenizer = unchanged_vocabulary(options, subject.tokenizer)
        config = read_config(subject.configs, uses_own_code(subject.configs, options.trust_remote_code))
        images = images_of(options, subject.base or subject.configs, config, tokenizer)
    vocab_size = vocabulary_size(config, subject.adapter.new_tokens if subject.adapter else ())
    now = gather_objects(datetime.now())[0]
    sets = DataReader(options, vocab_size, tokenizer, now, device, images, config).read_evaluation()
    with raise_on_all_ranks():
        check_images(options, config, list(sets.values()))
    if any(examples.has_images for examples in sets.values()):
        subject = subject.with_tower()

    model = load_subject(subject, options, device)
    metrics = evaluate(model, evaluation_loaders(options, sets, model, images), device)
    if not (loss := metrics["eval_loss"]) < math.log(torch.finfo(torch.float64).max):
        raise UsageError(f"The loss is {loss}. Check the weights, and try --load_model_dtype float32.")
    if get_rank() == 0:
        targets = sum(int(examples.targets.sum()) for examples in sets.values())
        counts = {"examples": sum(map(len, sets.values())), "targets": targets}
        print(json.dumps({**metrics, "perplexity": math.exp(loss), **counts}), flush=True)
