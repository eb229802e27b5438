"""`moe-parallel eval`: print a model's loss on data, as training reports it."""

import json

import torch

from moe_parallel.cli.args import Parsed
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.errors import UsageError
from moe_parallel.inference.evaluate import evaluate_subject
from moe_parallel.inference.subject import find_subject
from moe_parallel.options.commands import EvalCommand
from moe_parallel.options.parallel import inference_config
from moe_parallel.train.launch.same_run import agree_on_options


def run(parsed: Parsed[EvalCommand], device: torch.device) -> None:
    command = agree_on_options(parsed.options)
    options = command.run
    if not (options.data.eval_data_path or options.data.data_path):
        raise UsageError("eval needs examples. Give --data_path or --eval_data_path.")
    subject = find_subject(command.subject, options.model, options.lora, options.layout.expert_degree)
    apply_tf32(options.kernels.tf32, device)
    metrics = evaluate_subject(subject, options.data, options.batches, inference_config(options), device)
    if get_rank() == 0:
        print(json.dumps(metrics), flush=True)
