"""`moe-parallel dpo`, `kto`, `grpo` and `distill`: train a model on this rank with one of TRL's methods."""

import torch

from moe_parallel.cli.args import Parsed, config_files
from moe_parallel.options.commands import MethodCommand
from moe_parallel.post_training import run as training


def run(parsed: Parsed[MethodCommand], device: torch.device) -> None:
    training.run(parsed.options, device, config_files(parsed.words), parsed.words, parsed.tool_defaults)
