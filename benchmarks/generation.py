"""The time that `moe-parallel generate` takes for a file of prompts, in batches and one prompt at a time.

    torchrun --nproc_per_node 2 benchmarks/generation.py MODEL DATA.jsonl [PROMPTS [NEW_TOKENS]]

Both ways run on the same sharded model, so loading is not timed. It also counts the answers that are the same.
"""

import sys
import time

import torch

from moe_parallel.answers.generate import Generator, Sampling
from moe_parallel.errors import logger
from moe_parallel.inference.inputs import Inputs
from moe_parallel.inference.subject import find_subject
from moe_parallel.options.commands import SubjectOptions
from moe_parallel.options.parallel import inference_config
from moe_parallel.options.run import Options
from moe_parallel.train.launch.ranks import run_rank


def compare(device: torch.device, name: str, data_path: str, count: str = "64", new_tokens: str = "32") -> None:
    options = Options.of(model_name_or_path=name, data_path=(f"{data_path}[:{count}]",))
    subject = find_subject(SubjectOptions(), options.model, options.lora, None)
    inputs = Inputs.of(subject, options.data)
    assert inputs.tokenizer is not None
    prompts = [question.prompt for question in inputs.question_reader(options.data, None).read_data_path()]
    model = inputs.load(subject, False, inference_config(options), device)
    generator = Generator(model, inputs.tokenizer, None, Sampling(max_new_tokens=int(new_tokens)))

    start = time.perf_counter()
    together = list(generator.answer_all(prompts))
    in_batches = time.perf_counter() - start
    alone = [answer for prompt in prompts for answer in generator.answer_all([prompt])]
    one_by_one = time.perf_counter() - start - in_batches
    same = sum(first == second for first, second in zip(together, alone, strict=True))
    logger.info(
        f"{len(prompts)} prompts take {in_batches:.1f} s in batches and {one_by_one:.1f} s one at a time, which is "
        f"{one_by_one / in_batches:.1f} times as long. {same} answers are the same."
    )


if __name__ == "__main__":
    run_rank(lambda device: compare(device, *sys.argv[1:]))
