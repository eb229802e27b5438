"""Recognizing a row's shape (its data format) by its columns, and reading it as a conversation, a text or tokens."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_parallel.data.chat.conversations import Conversation, conversation, exchange, refers_to_media
from moe_parallel.data.examples import IGNORE, Tokens
from moe_parallel.data.images.slots import with_column
from moe_parallel.data.rows import BrokenRow, UnsupportedRow, is_blank, is_empty, plain_name, printable
from moe_parallel.data.values import objects, structure, text_of
from moe_parallel.errors import UsageError, either, some

DEFAULT_RESPONSE_TEMPLATE = "### Response"

Fields = dict[str, Any]


@dataclass(frozen=True)
class Text:
    text: str
    start: int  # of what is trained


Content = Conversation | Text | list[Tokens]


class Shaped(NamedTuple):
    shape: str
    content: Content
    unused_columns: list[str]
    has_media: bool  # in a column, to which the text does not refer


class Shapes:
    def __init__(
        self,
        columns: dict[str, str] | None,
        response_template: str | None,
        train_on_prompt: bool,
        alpaca_prompt: bool = False,
        takes_images: bool = False,
        as_before: bool = False,
    ) -> None:
        """Set up the column mapping and the options for reading rows.

        `columns` maps some of our column names to the file's. The reverse order works where it is unambiguous.
        `as_before` reads the columns as release 0.2.0 did, for a run begun by that release.
        """
        self.as_before = as_before
        self.response_template, self.train_on_prompt = response_template, train_on_prompt
        self.alpaca_prompt, self.takes_images = alpaca_prompt, takes_images
        self.columns: dict[str, str] = {}
        self.keys: dict[str, str] = {}
        for ours, theirs in (map(plain_name, pair) for pair in (columns or {}).items()):
            ours, theirs = (ours, theirs) if ours in _KNOWN else (theirs, ours)
            if ours not in _KNOWN:
                raise UsageError(
                    f"--columns {theirs}={ours} names no column that moe-parallel reads. Map your column to "
                    f"{either(sorted(_KNOWN))}."
                )
            if ours in ("role", "content"):
                self.keys[theirs] = ours
            else:
                self.columns[ours] = theirs

    def rate_header(self, cells: list[str]) -> int:
        """Rate a possible header: 2 if its columns make a shape or preference data, 1 for a lone text, and else 0."""
        fields = self._renamed(dict.fromkeys(cells, "x"))
        if {"instruction", "instances"} <= fields.keys() or {"chosen", "rejected"} <= fields.keys():
            return 2
        return max((1 if shape in _WEAK else 2 for shape in self._fitting(fields)), default=0)

    def rate_prompts_header(self, cells: list[str]) -> int:
        """Rate a possible header as `rate_header` does, in a file whose rows need no answers."""
        has_request = (
            not self._renamed(dict.fromkeys(cells, "x")).keys().isdisjoint(("prompt", "question", "instruction"))
        )
        return max(self.rate_header(cells), min(len(cells), 2) * has_request)

    def read(self, row: Fields) -> list[Shaped]:
        """Return the row's contents: none if every column is empty, one for each of its `instances`, or else one."""
        if is_blank(row):
            return []
        named = _named(row)
        if len(named) < len(row) and (twice := _KNOWN & {n for n, c in Counter(map(plain_name, row)).items() if c > 1}):
            raise BrokenRow(f"two columns are named {min(twice)}. Rename one.")
        fields = self._renamed(named)
        if fields.get("instruction") is None or fields.get("output") is not None or not fields.get("instances"):
            return [self._read_one(named)]
        if not (instances := objects(named.pop("instances"), "instances")):
            raise BrokenRow("instances is empty. Fill it in, or remove the row.")
        return [self._read_one(named | {plain_name(key): value for key, value in each.items()}) for each in instances]

    def fields_of(self, row: Fields) -> Fields:
        """Return the row's values under our names for its columns."""
        return self._renamed(_named(row))

    def has_answer(self, fields: Fields) -> bool:
        """Whether these columns hold more than a request, or are a whole conversation."""
        fitting = self._fitting(column for column, value in fields.items() if value is not None)
        return any(shape not in _WEAK for shape in fitting) or "instances" in fields

    def _read_one(self, named: Fields) -> Shaped:
        fields = self._renamed(named)
        if fields.get("instruction", "") is None and fields.get("input"):
            fields["instruction"] = ""
        fitting = self._fitting(column for column, value in fields.items() if value is not None)
        # A text often stands beside the columns that it was made from. It must not stand in for an empty one.
        shapes = [shape for shape in fitting if shape not in _WEAK]
        preferences = preference_columns(fields)
        if preferences and not shapes:
            raise _preference_data(preferences, fields)
        media = [column for column in _MEDIA_COLUMNS if not is_empty(fields.get(column))]
        if media and not fitting and not self.takes_images:
            raise refers_to_media(f"the row has {media[0]} and no recognized text columns")
        if not shapes:
            self._refuse_empty_columns(fields, fitting)
        shapes = ["input_ids"] if "input_ids" in shapes else shapes or fitting
        if len(shapes) != 1:
            raise BrokenRow(self._unclear(named, shapes))
        _refuse_rejected_answer(fields, has_answer=shapes[0] not in (*_WEAK, "input_ids"))
        needed, optional, read = _SHAPES[shapes[0]]
        content = read(self, fields)
        if preferences and isinstance(content, Conversation) and not _ends_with_an_answer(content):
            raise _preference_data(preferences, fields)
        if isinstance(content, Conversation) and self.takes_images:
            column = next((column for column in media if column.startswith("image")), None)
            if column or content.images:
                content = with_column(content, _listed_images(fields[column], column) if column else [])
                media, optional = [other for other in media if other != column], (*optional, column or "")
        elif isinstance(content, Conversation) and content.images:
            raise refers_to_media("a turn has an image, and this run takes no images")
        if media and (placeholder := _MEDIA_PLACEHOLDER.search(_all_text(content))):
            raise refers_to_media(f"the row has {media[0]} and the text has {placeholder[0]}")
        has_objects = not (self.as_before or is_empty(fields.get("objects")))
        if has_objects and (box := _BOX_PLACEHOLDER.search(_all_text(content))):
            raise UnsupportedRow(
                f"the text has {box[0]}, which stands for an entry of the column objects. Write the names and the "
                "boxes into the text, in the format that the model knows."
            )
        unused = [printable(column) for column in fields if column and column not in (*needed, *optional)]
        return Shaped(shapes[0], content, unused, bool(media))

    def _refuse_empty_columns(self, fields: Fields, fitting: list[str]) -> None:
        """Refuse, by name, an empty column that leaves the row with no shape, or only with a lone text."""
        for shape in self._fitting(fields):
            empty = [column for column in _SHAPES[shape][0] if fields[column] is None]
            if empty and (not fitting or (len(empty) == 1 < len(_SHAPES[shape][0]) and "output" not in fitting)):
                raise BrokenRow(f"{self.columns.get(empty[0], empty[0])} is empty. Fill it in, or remove the row.")

    def _renamed(self, named: Fields) -> Fields:
        taken = {*self.columns, *self.columns.values()}
        kept = {column: value for column, value in named.items() if column not in taken}
        # A query beside the columns of another shape is only what those were made from.
        has_shape = "query" in kept and any(shape not in _WEAK for shape in self._fitting({*kept, *self.columns}))
        for beside, theirs, ours in (
            _USUAL_NAMES if has_shape or self.as_before else (*_NAMES_OF_A_QUERY, *_USUAL_NAMES)
        ):
            if theirs in kept and ours not in {*kept, *self.columns} and beside in {*kept, *self.columns}:
                kept[ours] = kept.pop(theirs)
        return kept | {ours: named[theirs] for ours, theirs in self.columns.items() if theirs in named}

    def _fitting(self, columns: Iterable[str]) -> list[str]:
        """Return the shapes whose required columns are all present.

        If --columns maps a required column, only the shapes that require a mapped column count.
        """
        present, mapped = set(columns), _REQUIRED.intersection(self.columns)
        return [
            shape
            for shape, (needed, *_) in _SHAPES.items()
            if present.issuperset(needed) and (not mapped or mapped.intersection(needed))
        ]

    def _unclear(self, named: Fields, shapes: list[str]) -> str:
        found = f"the columns are {some(map(printable, named), 12)}"
        if shapes:
            choices = (f"--columns {_SHAPES[shape][0][0]}={_SHAPES[shape][0][0]}" for shape in shapes)
            return f"{found}, which could be read as {either(shapes)}. Choose with {either(choices)}."
        if absent := [theirs for theirs in self.columns.values() if theirs not in named]:
            return (
                f"{found}, without the {some(absent)} that --columns names. Write each mapping as OURS=YOURS, with "
                "your file's column on the right."
            )
        known = either("/".join(needed) for needed, *_ in _SHAPES.values())
        return (
            f"{found}, which match no known data format. Name them {known}, or map them, as in --columns "
            "question=YOURS,answer=YOURS."
        )


def _named(row: Fields) -> Fields:
    # pandas writes NaN for an absent value.
    return {plain_name(column): None if value != value else value for column, value in row.items()}


def _listed_images(value: Any, column: str) -> list[Any]:
    """Return a column's images as a list. A table's cell may hold that list as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        return structure(value, column, list)
    return value if isinstance(value, list) else [value]


def preference_columns(fields: Fields) -> list[str]:
    """Return the columns of the chosen and the rejected answer, or an empty list if the row has no such pair."""
    for column in fields:
        for preferred, other in _PREFERENCE_WORDS:
            partner = re.sub(rf"(?<![^_]){preferred}(?![^_])", other, column)
            if partner != column and partner in fields and not (fields[column] is fields[partner] is None):
                return [column, partner]
    return []


def _preference_data(columns: list[str], fields: Fields) -> UnsupportedRow:
    chosen, shown = fields[columns[0]], list(map(printable, columns))
    advice = ""
    if isinstance(chosen, list) and len(chosen) > 1:
        ours = "messages"
    elif isinstance(chosen, str) and fields.get("question"):
        ours = "answer"
    else:
        ours = "completion" if chosen and fields.get("prompt") else ""
    if ours:
        advice = f" To imitate the chosen answers alone, map them, as in --columns {ours}={shown[0]}."
    return UnsupportedRow(
        f"the row has {' and '.join(shown)}, so this is preference data. Train on it with moe-parallel dpo.{advice}"
    )


def _refuse_rejected_answer(fields: Fields, has_answer: bool) -> None:
    """Refuse a row whose `label` or `kto_tag` marks its answer as rejected.

    Beside a lone text, a table's "0" or "False" is the name of a class, and is accepted.
    """
    for column in ("label", "kto_tag"):
        if isinstance(label := fields.get(column), str | int | float):
            word = str(label).strip().lower()
            if label is False or (has_answer and word in ("false", "0", "0.0")):
                raise UnsupportedRow(
                    f"its {column} is {word}, which marks a rejected answer, so this is preference data. Train on it "
                    f"with moe-parallel kto, or remove those rows. Rename {column} if it means "
                    "something else."
                )


def _ends_with_an_answer(content: Conversation) -> bool:
    return bool(content.messages) and content.messages[-1]["role"] == "assistant"


def _all_text(content: Content) -> str:
    if isinstance(content, Conversation):
        return "".join(message["content"] for message in content.messages)
    return content.text if isinstance(content, Text) else ""


def _pretokenized(shapes: Shapes, fields: Fields) -> list[Tokens]:
    names = ("input_ids", *_BESIDE_TOKENS)
    columns = {name: _numbers(fields[name], name) for name in names if fields.get(name) is not None}
    input_ids = columns["input_ids"]
    for name, values in columns.items():
        if len(values) != len(input_ids):
            raise BrokenRow(f"there are {len(input_ids)} input_ids and {len(values)} {name}. Give one for each token.")
    labels = columns.get("labels", input_ids)
    for mask in filter(None, map(columns.get, _LOSS_MASKS)):
        labels = [label if kept else IGNORE for label, kept in zip(labels, mask, strict=True)]
    labels = input_ids if shapes.train_on_prompt else labels

    # A row that is packed already comes apart, so that its examples stay isolated.
    starts = {place for place, position in enumerate(columns.get("position_ids", ())) if position == 0}
    numbers = columns.get("attention_mask", [])
    starts |= {place + 1 for place, pair in enumerate(itertools.pairwise(numbers)) if 0 < pair[0] < pair[1]}
    if fields.get("seq_lengths") is not None:
        starts = set(itertools.accumulate(_numbers(fields["seq_lengths"], "seq_lengths"), initial=0))
    edges = sorted({0, len(input_ids), *(start for start in starts if 0 < start < len(input_ids))})
    seen = columns.get("attention_mask") or [1] * len(input_ids)
    parts = [[place for place in range(*edge) if seen[place]] for edge in itertools.pairwise(edges)]
    if not any(parts):
        raise BrokenRow("the row has no tokens. Remove it.")
    return [Tokens([input_ids[at] for at in part], [labels[at] for at in part]) for part in parts if part]


def _numbers(value: Any, name: str) -> list[int]:
    values = structure(value, name, list)
    if not set(map(type, values)) <= {int, bool if "mask" in name else int}:
        raise BrokenRow(f"{name} is not a list of whole numbers. Give one flat list for each row.")
    return values


def _messages(column: str) -> Callable[[Shapes, Fields], Conversation]:
    def read(shapes: Shapes, fields: Fields) -> Conversation:
        turns = structure(fields[column], column, list)
        if isinstance(lists := fields[column], dict) and all(isinstance(values, list) for values in lists.values()):
            # Older releases of `datasets` store a list of objects as an object of lists.
            turns = [dict(zip(lists, values, strict=True)) for values in itertools.zip_longest(*lists.values())]
        return conversation(turns, fields, shapes.keys)

    return read


def _completion(shapes: Shapes, fields: Fields) -> Content:
    prompt, completion = (as_turns(fields[column]) for column in ("prompt", "completion"))
    if prompt is None and completion is None:
        if fields.get("system"):
            raise BrokenRow(
                "a prompt and a completion are joined with no chat template, which leaves out the system column. "
                "Use --columns question=prompt,answer=completion."
            )
        text = text_of(fields["prompt"], "prompt")
        return Text(text + text_of(fields["completion"], "completion"), len(text))
    user, assistant = exchange(fields["prompt"], fields["completion"])
    prompt, completion = prompt or [user], completion or [assistant]
    return conversation(prompt + completion, fields, shapes.keys, context=len(prompt))


def as_turns(value: Any) -> list[Any] | None:
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", value):
        with contextlib.suppress(BrokenRow):
            turns = structure(value, "", list)
            return turns if all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in turns) else None
    return value if isinstance(value, list) else None


def _question(shapes: Shapes, fields: Fields) -> Conversation:
    last = exchange(*(text_of(fields[name], name) for name in ("question", "answer")))
    return conversation(last if shapes.as_before else _history(fields) + last, fields, {})


def _alpaca(shapes: Shapes, fields: Fields) -> Content:
    if shapes.alpaca_prompt:
        return _in_alpacas_prompt(fields)
    parts = [text_of(fields[name], name) for name in ("instruction", "input") if fields.get(name) is not None]
    last = exchange("\n".join(filter(None, parts)), text_of(fields["output"], "output"))
    return conversation(_history(fields) + last, fields, {})


def _history(fields: Fields) -> list[Any]:
    history = structure(fields.get("history") or [], "history", list)
    if all(isinstance(turn, dict) for turn in history):
        return history
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BrokenRow("history is not a list of pairs. Write it as [[question, answer], ...].")
    return [turn for pair in history for turn in exchange(*pair)]


def _in_alpacas_prompt(fields: Fields) -> Text:
    if more := [name for name in ("history", *BESIDE_TURNS) if not is_empty(fields.get(name))]:
        raise BrokenRow(f"the row has {more[0]}, for which Alpaca's prompt has no place. Leave --alpaca_prompt out.")
    parts = {name: text_of(fields[name], name) for name in ("instruction", "input") if fields.get(name) is not None}
    prompt = (_ALPACA_WITH_INPUT if parts.get("input") else _ALPACA).format(**parts)
    return Text(prompt + text_of(fields["output"], "output"), len(prompt))


def _output(shapes: Shapes, fields: Fields) -> Text:
    text, marker = text_of(fields["output"], "output"), shapes.response_template or DEFAULT_RESPONSE_TEMPLATE
    if marker not in text and fields.get("input"):
        raise BrokenRow(
            f"the row has an input, and an output with no {marker!r}. Use --columns question=input,answer=output "
            "for the chat template, or --columns prompt=input,completion=output to join them as they are."
        )
    return _marked(text, None if shapes.train_on_prompt else marker)


def _text(shapes: Shapes, fields: Fields) -> Text:
    return _marked(text_of(fields["text"], "text"), None if shapes.train_on_prompt else shapes.response_template)


def _marked(text: str, marker: str | None) -> Text:
    """Return the text, trained from after the last `marker`, or trained whole if `marker` is None.

    The marker is searched for in the text, so it does not matter how it is tokenized in context.
    """
    if marker is None:
        return Text(text, 0)
    # A shell hands over the two characters \n.
    if found := next((m for m in (marker, marker.replace("\\n", "\n")) if m in text), None):
        return Text(text, text.rindex(found) + len(found))
    raise BrokenRow(
        f"the text has no {marker!r} to show where the response starts. Set --response_template, or --train_on_prompt."
    )


# The format that Stanford Alpaca defined. A model that is tuned on it has to be prompted with just these words.
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n"
)
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
_PREFERENCE_WORDS = (("chosen", "rejected"), ("preferred", "non_preferred"))
_MEDIA_COLUMNS = tuple(
    f"{medium}{ending}" for medium in ("image", "video", "audio") for ending in ("", "s", "_url", "_urls", "_path")
)
_MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)[\w ]{0,12}\|?>")
_BOX_PLACEHOLDER = re.compile("<bbox>|<ref-object>")  # as ms-swift writes them
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BESIDE_TOKENS = ("labels", "attention_mask", *_LOSS_MASKS, "position_ids")
BESIDE_TURNS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
# The columns that each shape needs, those that it may have, and its reader.
_SHAPES: dict[str, tuple[tuple[str, ...], tuple[str, ...], Callable[[Shapes, Fields], Content]]] = {
    "input_ids": (("input_ids",), (*_BESIDE_TOKENS, "seq_lengths"), _pretokenized),
    "OpenAI messages": (("messages",), BESIDE_TURNS, _messages("messages")),
    "ShareGPT": (("conversations",), BESIDE_TURNS, _messages("conversations")),
    "prompt/completion": (("prompt", "completion"), BESIDE_TURNS, _completion),
    "question/answer": (("question", "answer"), ("history", *BESIDE_TURNS), _question),
    "Alpaca": (("instruction", "output"), ("input", "history", *BESIDE_TURNS), _alpaca),
    "output": (("output",), (), _output),
    "text": (("text",), (), _text),
}
_WEAK = ("output", "text")
_REQUIRED = {column for needed, *_ in _SHAPES.values() for column in needed}
_KNOWN = {*_REQUIRED, "input", "system", "history", "tools", "labels", "role", "content", "images", "image"}
_KNOWN |= {"chosen", "rejected", "label"}
# Beside the first column, the second stands for the third.
_NAMES_OF_A_QUERY = (("response", "query", "question"), ("answer", "query", "question"))
_USUAL_NAMES = (
    ("question", "response", "answer"),
    ("question", "system_prompt", "system"),
    ("instruction", "response", "output"),
    ("instruction", "context", "input"),
)
