"""A model's answers to prompts, with no server."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from moe_parallel.config import ParallelConfig
from moe_parallel.data.chat.stop_tokens import find_stop_tokens
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.rows import BrokenRow
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError
from moe_parallel.experts.module import sharded_experts
from moe_parallel.export.configs import stop_tokens_of
from moe_parallel.inference.subject import Subject, load_subject
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.commands import PromptOptions
from moe_parallel.options.data import TokenizerOptions
from moe_parallel.parallel.fsdp import keep_unsharded
from moe_parallel.planner.memory_plan import usable_bytes
from moe_parallel.state import get_state
from moe_parallel.train.data.tokenizer import unchanged_vocabulary


class Answer(NamedTuple):
    text: str  # with its special tokens, which show its reasoning and its tool calls
    length: int  # in tokens
    stop: str | None  # the token that has ended it, or None if it was cut off


def generate_answers(
    subject: Subject,
    options: PromptOptions,
    tokenizer_options: TokenizerOptions,
    seed: int,
    config: ParallelConfig,
    device: torch.device,
) -> Iterator[Answer]:
    """Yield the answer to each prompt. All ranks call it, and get the same answers."""
    with raise_on_all_ranks():
        if (tokenizer := unchanged_vocabulary(tokenizer_options, subject.tokenizer, subject.spec.trusts_code)) is None:
            raise UsageError(f"{subject.tokenizer} has no tokenizer to read a prompt with. Add one to its folder.")
        prompts = [_encode(prompt, tokenizer, options) for prompt in options.prompt or ()]
    # A template may insert the time of day.
    prompts = gather_objects(prompts)[0]
    model = load_subject(subject, config, device)
    _stay_gathered_if_there_is_room(model, device)

    base = unwrap(model)
    stops = list(
        dict.fromkeys(
            [*find_stop_tokens(tokenizer), *(stop_tokens_of(base.generation_config) or stop_tokens_of(base.config))]
        )
    )
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
    for prompt in prompts:
        torch.manual_seed(seed)
        ids = torch.tensor([prompt], device=device)
        with torch.no_grad():
            answer = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=options.max_new_tokens,
                eos_token_id=stops or None,
                pad_token_id=next(iter(stops), 0),
                use_cache=True,
                **sampling,
            )[0, len(prompt) :].tolist()
        length = next((position for position, token in enumerate(answer) if token in stops), len(answer))
        stop = tokenizer.decode(answer[length]) if length < len(answer) else None
        yield Answer(tokenizer.decode(answer[:length]), length, stop)


def _encode(prompt: str, tokenizer: PreTrainedTokenizerBase, options: PromptOptions) -> list[int]:
    if not (options.use_chat_template and tokenizer.chat_template):
        if options.system_prompt:
            raise UsageError("--system_prompt needs a chat template. Give --chat_template, or put it into the prompt.")
        return tokenizer(prompt)["input_ids"]
    turns = {"system": options.system_prompt, "user": prompt}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content]
    template = ChatTemplate(tokenizer, datetime.now())
    try:
        text = template.apply(messages, {}, generation_prompt=True) + template.header
    except BrokenRow as error:
        raise UsageError(f"On this prompt, {error.cause} Try without --system_prompt.") from error
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _stay_gathered_if_there_is_room(model: Model, device: torch.device) -> None:
    """Keep the weights unsharded if they fit. Otherwise FSDP2 all-gathers every layer again for each token."""
    state = get_state(model)
    experts = {parameter for module in sharded_experts(model) for parameter in module.parameters()}
    gathered = sum(p.numel() // (state.layout.expert or 1) if p in experts else p.numel() for p in model.parameters())
    if gathered * state.compute_dtype.itemsize < usable_bytes(model, device) / 3:
        keep_unsharded(model)
