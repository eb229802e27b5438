"""The tokenizer and the image processor with which `eval` and `generate` read data for a model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from moe_parallel.answers.generate import Sampling
from moe_parallel.answers.scores import Metric
from moe_parallel.config import ParallelConfig
from moe_parallel.data.images.processor import Images
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import from_rank_zero
from moe_parallel.inference.subject import Subject, load_subject
from moe_parallel.lora.fit import with_towers
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.models.wrappers import Model
from moe_parallel.options.commands import AnswerOptions
from moe_parallel.options.data import DataOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.train.data.images import images_of, require_layout_for_images
from moe_parallel.train.data.questions import QuestionReader
from moe_parallel.train.data.tokenizer import unchanged_vocabulary


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """How a subject reads text and images."""

    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    images: Images | None
    vocab_size: int
    now: datetime  # which a chat template may insert, and on which the ranks agree

    @classmethod
    def of(cls, subject: Subject, options: DataOptions) -> "Inputs":
        spec = subject.spec
        with raise_on_all_ranks():
            tokenizer = unchanged_vocabulary(options.tokenizer, subject.tokenizer, spec.trusts_code)
            config = spec.read_config()
            images = images_of(options.images, spec.source or spec.configs, config, tokenizer)
        size, now = vocabulary_size(config, spec.new_tokens), from_rank_zero(datetime.now())
        return cls(config=config, tokenizer=tokenizer, images=images, vocab_size=size, now=now)

    def question_reader(
        self, options: DataOptions, system_prompt: str | None, metrics: Sequence[Metric] = ()
    ) -> QuestionReader:
        return QuestionReader(
            options=options,
            tokenizer=self.tokenizer,
            images=self.images,
            vocab_size=self.vocab_size,
            context=context_length(self.config),
            now=self.now,
            system_prompt=system_prompt,
            metrics=metrics,
        )

    def load(self, subject: Subject, has_images: bool, parallel: ParallelConfig, device: torch.device) -> Model:
        """Load the subject, with its vision tower if the data `has_images`."""
        if has_images:
            require_layout_for_images(parallel, self.config)
            subject = dataclasses.replace(subject, spec=with_towers(subject.spec))
        return load_subject(subject, parallel, device)


def sampling_of(answers: AnswerOptions, data: DataOptions, batches: BatchOptions) -> Sampling:
    return Sampling(
        max_new_tokens=answers.max_new_tokens,
        temperature=answers.temperature,
        seed=data.seed,
        batch_size=batches.per_device_eval_batch_size,
    )
