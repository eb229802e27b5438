"""`moe-parallel generate`: print a model's answers, with no server."""

import torch

from moe_parallel.cli.args import Parsed
from moe_parallel.cli.terminal import printable
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.errors import logger, warn
from moe_parallel.inference.generate import generate_answers
from moe_parallel.inference.subject import find_subject
from moe_parallel.options.commands import GenerateCommand
from moe_parallel.options.parallel import inference_config
from moe_parallel.train.launch.same_run import agree_on_options


def run(parsed: Parsed[GenerateCommand], device: torch.device) -> None:
    """Generate the answers. Rank 0 prints them, and nothing else, to standard output."""
    command = agree_on_options(parsed.options)
    options = command.run
    subject = find_subject(command.subject, options.model, options.lora, options.layout.expert_degree)
    apply_tf32(options.kernels.tf32, device)
    config = inference_config(options)
    for answer in generate_answers(subject, command.prompts, options.data.tokenizer, options.data.seed, config, device):
        if get_rank() == 0:
            print(printable(answer.text), flush=True)
        if answer.stop is None:
            warn(f"The model has not stopped within {answer.length:,} tokens. --max_new_tokens allows more.")
        else:
            logger.info(f"Stopped at {answer.stop} after {answer.length:,} tokens.")
