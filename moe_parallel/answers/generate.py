"""Generating in batches, with different prompts on each data-parallel rank."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from moe_parallel.answers.batches import Limits, deal_batches, limits_of
from moe_parallel.data.chat.reasoning import opened_thought, without_thought
from moe_parallel.data.chat.stop_tokens import find_stop_tokens
from moe_parallel.data.examples import ImageRef
from moe_parallel.data.images.processor import Images
from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.experts.module import sharded_experts
from moe_parallel.export.configs import stop_tokens_of
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.parallel.fsdp import staying_gathered
from moe_parallel.progress import working_on
from moe_parallel.state import get_state

_ROUNDS_IN_A_WINDOW = 8  # whose prompts are sorted by length together
_TOKENS_OF_A_TAG = 32
_MEMORY_SHARE = 1 / 3  # of what is free, which the gathered weights may take


class Prompt(NamedTuple):
    input_ids: np.ndarray
    images: tuple[ImageRef, ...] = ()


class Answer(NamedTuple):
    text: str  # with its special tokens, which show its reasoning and its tool calls
    length: int  # in tokens
    stop: str | None  # the token that ended it, or None if it reached the limit
    final: str  # without its reasoning, and so empty if it reached the limit while reasoning


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0
    seed: int = 0
    batch_size: int | None = None  # of a rank. By default the free memory decides.


@dataclass(frozen=True)
class Generator:
    """Answers prompts with a sharded model in evaluation mode. All ranks call each method with the same prompts."""

    model: Model
    tokenizer: PreTrainedTokenizerBase
    images: Images | None
    sampling: Sampling

    def answer_all(self, prompts: Sequence[Prompt]) -> Iterator[Answer]:
        """Yield the answer to each prompt, in order, on all ranks. They come a few batches at a time."""
        replicas = self._share()[1]
        with self._gathered_if_there_is_room(), working_on("Generating", len(prompts), "answers") as task:
            limits = limits_of(self.model, self.sampling.max_new_tokens, self.sampling.batch_size, len(prompts))
            size = _ROUNDS_IN_A_WINDOW * replicas * limits.prompts
            for start in range(0, len(prompts), size):
                answers: dict[int, Answer] = {}
                for found in self._answer_window(prompts[start : start + size], start, limits):
                    answers |= found
                    task.done += len(found)
                yield from (answers[index] for index in sorted(answers))

    def answer_live(self, prompt: Prompt, turn: int, streamer: Any) -> Answer:
        """Return the answer to one prompt. Rank 0 passes a `streamer` of transformers, which gets each new token."""
        with self._gathered_if_there_is_room():
            own = self._generate([prompt] if self._share()[0] == 0 else [], turn, streamer)
        return gather_objects(own)[0][0]

    def _answer_window(self, prompts: Sequence[Prompt], start: int, limits: Limits) -> Iterator[dict[int, Answer]]:
        """Yield each round's answers, by their index among the `prompts`."""
        replica, replicas = self._share()
        for batches in deal_batches([len(prompt.input_ids) for prompt in prompts], replicas, limits):
            indices = batches[replica]
            answers = self._generate([prompts[index] for index in indices], start + min(indices, default=0))
            yield dict(itertools.chain.from_iterable(gather_objects(list(zip(indices, answers, strict=True)))))

    @torch.no_grad()
    def _generate(self, prompts: Sequence[Prompt], number: int, streamer: Any = None) -> list[Answer]:
        """Answer this rank's batch. `number` tells its random numbers from those of other batches."""
        sampling, stops = self.sampling, self.stop_tokens()
        # A rank with no prompt still has to serve its experts and its shards to the others.
        inputs = self._inputs(prompts or [Prompt(np.zeros(2, np.int32))])
        how = {"do_sample": True, "temperature": sampling.temperature} if sampling.temperature else {"do_sample": False}
        torch.manual_seed((sampling.seed + number * 2**20) % 2**63)
        sequences = self.model.generate(
            **inputs,
            **how,
            max_new_tokens=sampling.max_new_tokens if prompts else 1,
            eos_token_id=stops or None,
            pad_token_id=next(iter(stops), 0),
            use_cache=True,
            streamer=streamer,
        )
        generated = sequences[:, inputs["input_ids"].size(1) :].tolist()
        return [self._as_answer(prompt, tokens, stops) for prompt, tokens in zip(prompts, generated, strict=False)]

    def _as_answer(self, prompt: Prompt, tokens: list[int], stops: list[int]) -> Answer:
        length = next((position for position, token in enumerate(tokens) if token in stops), len(tokens))
        text, stop = self._decode(tokens[:length]), self._decode([tokens[length]]) if length < len(tokens) else None
        # A chat template may end the prompt with the tag that opens the reasoning.
        opened = None if stop else opened_thought(self._decode(prompt.input_ids[-_TOKENS_OF_A_TAG:].tolist()))
        return Answer(text, length, stop, without_thought(opened[0] + text if opened else text))

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _inputs(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """Pad the prompts on the left, and add their images' pixels."""
        longest = max(len(prompt.input_ids) for prompt in prompts)
        padding = [longest - len(prompt.input_ids) for prompt in prompts]
        # A prompt is padded with its own first token, because a repetition penalty also counts masked tokens.
        rows = [np.pad(prompt.input_ids, (count, 0), "edge") for prompt, count in zip(prompts, padding, strict=True)]
        inputs = {"input_ids": torch.from_numpy(np.stack(rows)).long()}
        inputs["attention_mask"] = (torch.arange(longest) >= torch.tensor(padding)[:, None]).long()
        if self.images:
            inputs |= self.images.inputs_for(
                [each for prompt in prompts for each in prompt.images], inputs["input_ids"]
            )
        return {name: value.to(get_state(self.model).device) for name, value in inputs.items()}

    def stop_tokens(self) -> list[int]:
        base = unwrap(self.model)
        of_model = stop_tokens_of(base.generation_config) or stop_tokens_of(base.config)
        return list(dict.fromkeys([*find_stop_tokens(self.tokenizer), *of_model]))

    def _share(self) -> tuple[int, int]:
        """Return which of the data-parallel replicas this rank belongs to, and how many there are."""
        return get_state(self.model).layout.batch_share(dist.get_rank(), dist.get_world_size())

    def _gathered_if_there_is_room(self) -> contextlib.AbstractContextManager[None]:
        """Keep the weights unsharded if they fit. Otherwise FSDP2 all-gathers every layer again for each token."""
        model, state = self.model, get_state(self.model)
        experts = {parameter for module in sharded_experts(model) for parameter in module.parameters()}
        size = sum(p.numel() // (state.layout.expert or 1) if p in experts else p.numel() for p in model.parameters())
        fits = size * state.compute_dtype.itemsize < _MEMORY_SHARE * free_memory(state.device)
        return staying_gathered(model) if all(gather_objects(fits)) else contextlib.nullcontext()
