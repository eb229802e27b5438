"""`moe-parallel eval`: print a model's loss on data and the scores of its answers, beside those of its base."""

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_parallel.answers.scores import find_metrics
from moe_parallel.cli.args import Parsed
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.errors import UsageError, logger, warn
from moe_parallel.inference.answer_file import check_output_file, warn_of_unfinished, with_answer, write_rows
from moe_parallel.inference.evaluate import Evaluation, Scoring, evaluate_subject
from moe_parallel.inference.subject import Subject, base_of, find_subject
from moe_parallel.options.commands import EvalCommand, SubjectOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.parallel import inference_config
from moe_parallel.train.launch.same_run import agree_on_options


def run(parsed: Parsed[EvalCommand], device: torch.device) -> None:
    """Print the figures as one line of JSON on standard output, and as a table on standard error."""
    command = agree_on_options(parsed.options)
    options, output_file = command.run, command.answers.output_file
    if not (options.data.eval_data_path or options.data.data_path):
        raise UsageError("eval needs examples. Give --data_path or --eval_data_path.")
    with raise_on_all_ranks():
        metrics = find_metrics(command.metrics, "--metric")
    check_output_file(output_file, options.data)
    subject = find_subject(command.subject, options.model, options.lora, options.layout.expert_degree)
    named = None
    if command.compare_with not in (None, "none"):
        model = dataclasses.replace(options.model, model_name_or_path=command.compare_with, model_revision=None)
        named = find_subject(SubjectOptions(), model, LoraOptions(), options.layout.expert_degree)

    apply_tf32(options.kernels.tf32, device)
    evaluate = functools.partial(
        evaluate_subject,
        options=options.data,
        batches=options.batches,
        parallel=inference_config(options),
        device=device,
        scoring=Scoring(metrics, command.answers) if metrics else None,
    )
    own, base = evaluate(subject), None
    if named:
        base = evaluate(named)
    elif metrics and command.compare_with is None:
        base = _evaluate_base(subject, evaluate)

    warn_of_unfinished(each.answer for each in own.answers)
    if base:
        warn_of_unfinished((each.answer for each in base.answers), "The base model")
    if output_file:
        write_rows(_rows(own, base), output_file)
    if metrics or base:
        logger.info(_table({"base": base, "tuned": own} if base else {"model": own}))
    if get_rank() == 0:
        print(json.dumps(own.figures | ({"base": base.figures} if base else {})), flush=True)


def _evaluate_base(subject: Subject, evaluate: Callable[[Subject], Evaluation]) -> Evaluation | None:
    """Evaluate the model that the subject was trained from. Its failure must not lose the subject's own figures."""
    try:
        return evaluate(base) if (base := base_of(subject)) else None
    except UsageError as error:
        warn(f"The base model is not scored. {error}")
        return None


def _rows(own: Evaluation, base: Evaluation | None) -> Iterator[dict[str, Any]]:
    of_base: dict[str, list[dict[str, Any]]] = defaultdict(list)  # a row may have several questions
    for each in base.answers if base else ():
        of_base[each.question.place].append(with_answer({}, each.answer, scores=each.scores))
    for each in own.answers:
        beside = {"base": others.pop(0)} if (others := of_base[each.question.place]) else {}
        yield with_answer(each.question.row, each.answer, scores=each.scores, **beside)


def _table(columns: dict[str, Evaluation]) -> str:
    names = [name for name in next(iter(columns.values())).figures if name.startswith("eval_")]
    width = max(map(len, names))
    lines = [" " * width + "".join(f"{title:>10}" for title in columns)]
    for name in names:
        cells = (f"{column.figures.get(name, float('nan')):10.4f}" for column in columns.values())
        lines.append(f"{name:{width}}{''.join(cells)}")
    return "\n".join(lines)
