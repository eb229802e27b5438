"""`moe-parallel verify`: compare real steps with plain transformers, and print the verdicts."""

import torch
import torch.distributed as dist

from moe_parallel.cli.args import Parsed
from moe_parallel.errors import UsageError, logger, some
from moe_parallel.options.commands import VerifyCommand
from moe_parallel.verify.judge import Verdict
from moe_parallel.verify.run import verify


def run(parsed: Parsed[VerifyCommand], device: torch.device) -> None:
    command = parsed.options
    show_verdicts(verify(command.run, device, command.shrink, command.steps))


def show_verdicts(verdicts: list[Verdict]) -> None:
    """Print the table on rank 0, and raise on all ranks if any verdict fails."""
    width = max(len(verdict.name) for verdict in verdicts) + 2
    lines = [f"{'':{width}}worst error  allowed"]
    lines += [f"{v.name:{width}}{v.error:11.1e}  {v.allowed:7.1e}  {v.word}" for v in verdicts]
    if dist.get_rank() == 0:
        print("\n".join(lines), flush=True)
    dist.barrier()
    if all(verdict.word != "MISMATCH" for verdict in verdicts) and not all(verdict.passes for verdict in verdicts):
        raise UsageError(
            "The reference itself is too noisy, or not finite, so this run cannot be judged against it. Verify again "
            "with --load_model_dtype float32 --mixed_precision no."
        )
    if wrong := [verdict.name for verdict in verdicts if verdict.word == "MISMATCH"]:
        raise UsageError(
            f"This run does not match one process in {some(wrong, 5)}: it differs from plain transformers. Do not "
            "train with these flags. To find the cause, verify again with --experts_backend grouped_mm, with "
            "--torch_compile False, or with fewer kinds of parallelism."
        )
    logger.info("This run matches one process of plain transformers.")
