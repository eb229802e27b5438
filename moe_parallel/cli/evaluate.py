"""`moe-parallel eval`: a model's loss on data, as training reports it."""

import json
import math
from datetime import datetime

import torch

from moe_parallel.cli.inference import find_subject, load_subject
from moe_parallel.cli.options import EvalOptions
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, spelled_as
from moe_parallel.models.attention import packing_unsupported_reason
from moe_parallel.models.wrappers import unwrap
from moe_parallel.train.data import DataReader, configured_tokenizer, evaluation_loader
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.same_run import agree_on_options


@spelled_as("flags")
def show_loss(options: EvalOptions, device: torch.device) -> None:
    """On eval_data_path, or else on what eval_fraction holds out of data_path, or else on all of that."""
    options = agree_on_options(options)
    if not (options.eval_data_path or options.data_path):
        raise UsageError("eval needs examples. Give --data_path or --eval_data_path.")
    subject = find_subject(options)
    with raise_on_all_ranks():
        tokenizer = configured_tokenizer(options, subject.tokenizer)
    reader = DataReader(options, subject.configs, tokenizer, gather_objects(datetime.now())[0], device)
    examples = reader.read_evaluation()

    model = load_subject(subject, options, device)
    loss = evaluate(model, evaluation_loader(options, examples, packing_unsupported_reason(unwrap(model))), device)
    if not loss < math.log(torch.finfo(torch.float64).max):
        raise UsageError(f"The loss is {loss}. Check the weights, and try --load_model_dtype float32.")
    if get_rank() == 0:
        counts = {"examples": len(examples), "targets": int(examples.targets.sum())}
        print(json.dumps({"eval_loss": loss, "perplexity": math.exp(loss), **counts}), flush=True)
