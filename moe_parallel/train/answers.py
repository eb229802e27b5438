"""Evaluating a model by its own answers to the evaluation data: their scores, and a few of them to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean
from typing import Any, NamedTuple

from moe_parallel.answers.generate import Answer, Generator, Sampling
from moe_parallel.answers.scores import Metric
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import from_rank_zero, get_rank
from moe_parallel.files.names import SAMPLES
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.output import EvaluationOptions
from moe_parallel.train.data.questions import Question, QuestionReader
from moe_parallel.train.data.reader import Data

_SHOWN_CHARACTERS = 2000  # of a prompt's end


class Scored(NamedTuple):
    question: Question
    answer: Answer
    scores: Mapping[str, float]  # by metric. Only rank 0 has them.

    def as_sample(self) -> dict[str, Any]:
        texts = {"prompt": self.question.request[-_SHOWN_CHARACTERS:], "expected": self.question.expected}
        return texts | {"generated": self.answer.text, "finished": self.answer.stop is not None, **self.scores}


def answer_and_score(generator: Generator, questions: Sequence[Question], metrics: Sequence[Metric]) -> list[Scored]:
    """Generate each question's answer, and score it without its reasoning. All ranks call it."""
    answers = generator.answer_all([question.prompt for question in questions])
    found = [Scored(question, answer, {}) for question, answer in zip(questions, answers, strict=True)]
    with raise_on_all_ranks():
        if get_rank() == 0:
            found = [each._replace(scores=_scores_of(each, metrics)) for each in found]
    return found


def _scores_of(scored: Scored, metrics: Sequence[Metric]) -> dict[str, float]:
    question, final = scored.question, scored.answer.final
    return {metric.name: metric.score(final, question.expected, question.row, question.place) for metric in metrics}


def mean_scores(scored: Sequence[Scored]) -> dict[str, float]:
    """Return each metric's mean, and the share of the answers that did not stop. All ranks call it."""
    means = {f"eval_{name}": fmean(each.scores[name] for each in scored) for name in scored[0].scores}
    return from_rank_zero(means | {"eval_unfinished": fmean(each.answer.stop is None for each in scored)})


@dataclass(frozen=True)
class AnswerEvaluator:
    """What --eval_metric and --eval_samples add to each evaluation of a training run. All ranks call its methods."""

    generator: Generator
    questions: Sequence[Question]
    metrics: Sequence[Metric]
    samples: int

    @classmethod
    def of(
        cls, model: Model, data: Data, options: EvaluationOptions, metrics: Sequence[Metric], now: datetime
    ) -> "AnswerEvaluator | None":
        if not (metrics or options.eval_samples):
            return None
        reader = QuestionReader(
            options=data.options,
            tokenizer=data.tokenizer,
            images=data.images,
            vocab_size=data.vocab_size,
            context=context_length(unwrap(model).config),
            now=now,
            metrics=metrics,
        )
        questions = reader.read_evaluation(data.held_out, None if metrics else options.eval_samples)
        assert data.tokenizer is not None
        sampling = Sampling(max_new_tokens=options.eval_max_new_tokens)
        return cls(Generator(model, data.tokenizer, data.images, sampling), questions, metrics, options.eval_samples)

    @property
    def metric_names(self) -> list[str]:
        return [f"eval_{metric.name}" for metric in self.metrics]

    def evaluate(self) -> dict[str, Any]:
        scored = answer_and_score(self.generator, self.questions, self.metrics)
        samples = [each.as_sample() for each in scored[: self.samples]]
        return mean_scores(scored) | ({SAMPLES: samples} if samples else {})
