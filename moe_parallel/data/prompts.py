"""Reading a row as a prompt and what follows it: its own answer, a labelled answer, or a chosen and a rejected one."""

import dataclasses
import os
from typing import Any, NamedTuple

from moe_parallel.data.chat.conversations import ROLES, Conversation, exchange
from moe_parallel.data.chat.reasoning import Message
from moe_parallel.data.examples import IGNORE, Tokens
from moe_parallel.data.rows import BrokenRow, UnsupportedRow, is_blank, printable
from moe_parallel.data.shapes import BESIDE_TURNS, Content, Fields, Shapes, Text, as_turns, preference_columns
from moe_parallel.data.values import structure, text_of
from moe_parallel.errors import some

# Each column that can hold a request alone, and the column of its answer.
_ANSWER_COLUMNS = {"prompt": "completion", "question": "answer", "query": "answer", "instruction": "output"}
_OF_TURNS = ("messages", "conversations", "conversation")
_LABELS = ("label", "kto_tag")
_PLACEHOLDER = "\ufdee"  # stands for an answer that the row lacks. Unicode keeps it for such use.

Prompt = Conversation | str | list[int]
Answer = list[Message] | str | list[int]


class Asked(NamedTuple):
    prompt: Prompt
    answers: list[Answer]  # none, the row's own, or the chosen and the rejected one
    has_media: bool = False  # in a column, which is left out


def read_prompts(shapes: Shapes, row: Fields) -> list[Asked]:
    """Return each of a row's prompts, with its last answer if it has one. It takes any row that training takes."""
    if is_blank(row):
        return []
    fields = shapes.fields_of(row)
    row = {name: value for name, value in row.items() if name not in {*_LABELS, shapes.columns.get("label")}}
    request = next((name for name in _ANSWER_COLUMNS if fields.get(name) is not None), None)
    if request and not shapes.has_answer(fields):
        column = _ANSWER_COLUMNS[request]
        row = row | {shapes.columns.get(column, column): _PLACEHOLDER}
    found = []
    for shaped in shapes.read(row):
        parts = map(_split_tokens, shaped.content) if isinstance(shaped.content, list) else [_split(shaped.content)]
        found += [part._replace(has_media=shaped.has_media) for part in parts]
    return found


def _split(content: Conversation | Text) -> Asked:
    if isinstance(content, Text):
        prompt, answer = content.text[: content.start or None], content.text[content.start :]
        return Asked(prompt, [answer] if content.start and answer != _PLACEHOLDER else [])
    if not content.messages or content.messages[-1]["role"] != "assistant":
        return Asked(_first_turns(content, len(content.messages)), [])
    answer_turns = content.messages[-1:]
    return Asked(_first_turns(content, -1), [] if answer_turns[0]["content"] == _PLACEHOLDER else [answer_turns])


def _split_tokens(tokens: Tokens) -> Asked:
    """Split tokens before their last run of targets."""
    is_target = [label != IGNORE for label in tokens.labels]
    starts = [place for place in range(1, len(is_target)) if is_target[place] and not is_target[place - 1]]
    if not starts:
        return Asked(tokens.input_ids, [])
    return Asked(tokens.input_ids[: starts[-1]], [[label for label in tokens.labels[starts[-1] :] if label != IGNORE]])


def _first_turns(content: Conversation, count: int) -> Conversation:
    if not content.messages[:count]:
        raise BrokenRow("the conversation has no turn before its answer. Add the request, or remove the row.")
    return dataclasses.replace(content, messages=content.messages[:count], trained=content.trained[:count])


def has_pair(shapes: Shapes, row: Fields) -> bool:
    return bool(preference_columns(shapes.fields_of(row)))


def read_pair(shapes: Shapes, row: Fields) -> Asked:
    """Return a row's prompt with its chosen and its rejected answer. Each may also hold the whole exchange."""
    fields = shapes.fields_of(row)
    if not (columns := preference_columns(fields)):
        raise UnsupportedRow(
            f"the columns are {some(map(printable, fields), 12)}, with no chosen and rejected answer. Name two columns "
            "chosen and rejected, or map yours, as in --columns chosen=YOURS,rejected=YOURS."
        )
    for column in (column for column in columns if fields[column] is None):
        raise BrokenRow(f"{printable(column)} is empty. Fill it in, or remove the row.")
    plain = Shapes({ours: theirs for theirs, ours in shapes.keys.items()}, None, False, shapes.alpaca_prompt)
    chosen, rejected = (plain.read(_with_answer(fields, fields[column], column))[0] for column in columns)
    return _apart(chosen.content, rejected.content)._replace(has_media=chosen.has_media)


def _with_answer(fields: Fields, answer: Any, column: str) -> Fields:
    """Return a row in a format that training accepts, with the given one of the pair's two answers."""
    kept = {
        name: value for name, value in fields.items() if name in (*BESIDE_TURNS, "history", "input", "image", "images")
    }
    turns = [answer] if isinstance(answer, dict) else as_turns(answer)
    context = next((name for name in _OF_TURNS if fields.get(name) is not None), None)
    request = next((name for name in _ANSWER_COLUMNS if fields.get(name) is not None), None)
    if turns and (not (context or request) or (len(turns) > 1 and not _is_answer(turns[0]))):
        return kept | {"messages": turns}
    if context:
        last = turns or exchange("", text_of(answer, column))[1:]
        return kept | {"messages": [*structure(fields[context], context, list), *last]}
    if request and turns:
        question = fields[request]
        if request == "instruction":
            question = "\n".join(text_of(fields[name], name) for name in (request, "input") if fields.get(name))
        return kept | {"prompt": question, "completion": turns}
    if request == "prompt" and fields.get("system") and not as_turns(fields[request]):
        return kept | {"question": fields[request], "answer": answer}
    return kept | ({request: fields[request], _ANSWER_COLUMNS[request]: answer} if request else {"text": answer})


def _is_answer(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role", turn.get("from")) in ROLES["assistant"]


def _apart(chosen: Content, rejected: Content) -> Asked:
    """Split two exchanges where they start to differ."""
    if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        both = chosen.messages, rejected.messages
        most = min(map(len, both)) - 1
        shared = next((number for number in range(most) if both[0][number] != both[1][number]), most)
        if any(turns[shared]["role"] != "assistant" for turns in both):
            raise BrokenRow(
                f"the chosen and rejected conversations first differ at turn {shared + 1}, which is not an answer. "
                "Give both the same prompt."
            )
        return Asked(_first_turns(chosen, shared), [turns[shared:] for turns in both])
    if not (isinstance(chosen, Text) and isinstance(rejected, Text)):
        raise BrokenRow("one answer is a text, and the other a list of turns. Write both in the same form.")
    prompt = chosen.text[: chosen.start] or os.path.commonprefix([chosen.text, rejected.text]).removesuffix(" ")  # noqa: RUF071
    if not prompt:
        raise BrokenRow("the row has no prompt, and its answers have no common prefix. Add a column named prompt.")
    return Asked(prompt, [each.text[len(prompt) :] for each in (chosen, rejected)])


def read_label(shapes: Shapes, row: Fields) -> bool:
    """Return whether a row's answer is labelled as a good one."""
    fields = shapes.fields_of(row)
    label = next((fields[name] for name in _LABELS if fields.get(name) is not None), None)
    if label is None:
        raise UnsupportedRow(
            f"the columns are {some(map(printable, fields), 12)}, with no label, and no chosen and rejected answer. "
            "Add a label of true or false, or map it, as in --columns label=YOURS."
        )
    if (word := str(label).strip().lower()) not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise BrokenRow(f"its label is {printable(label)}. Write true for a good answer, and false for a bad one.")
    return word in ("true", "1", "1.0")
