"""Placing a conversation's images, which are either parts of its turns or placeholders for a column of images."""

import dataclasses
import itertools
import re
from typing import Any, NamedTuple

from moe_parallel.data.chat import render as chat
from moe_parallel.data.chat.conversations import IMAGE_PLACEHOLDER, IMAGE_SLOT, Conversation, refers_to_media
from moe_parallel.data.chat.masks import Span
from moe_parallel.data.chat.template import ANSWER, ChatTemplate, unsuited
from moe_parallel.data.rows import BrokenRow

_SLOT_OR_PLACEHOLDER = re.compile(f"{IMAGE_SLOT}|{IMAGE_PLACEHOLDER.pattern}")
_ANY_PLACEHOLDER = re.compile(r"<\|?image[\w ]{0,12}\|?>")


class ImageStyle(NamedTuple):
    """How a chat template writes an image."""

    text: str  # with the image token in it once
    trims: bool  # the texts beside it

    @classmethod
    def of(cls, template: ChatTemplate, image_token: str, by_default: str) -> "ImageStyle":
        parts = [{"type": "text", "text": "Qx5a "}, {"type": "image"}, {"type": "text", "text": " Qx5b"}]
        try:
            found = re.search(
                "(?s)Qx5a( ?)(.*?) ?Qx5b", template.apply([{"role": "user", "content": parts}, ANSWER], {})
            )
        except BrokenRow:  # it takes only texts
            found = None
        return cls(found[2], not found[1]) if found and found[2].count(image_token) == 1 else cls(by_default, False)


def with_column(conversation: Conversation, of_column: list[Any]) -> Conversation:
    """Assign a column's images to the image parts that name no image, and to the `<image>` placeholders.

    If the conversation has no image parts and no placeholders, the images go at the start of the user's first turn.
    """
    messages, own, images = conversation.messages, iter(conversation.images), list[Any]()

    def fill(match: re.Match[str]) -> str:
        images.append(next(own, None) if match[0] == IMAGE_SLOT else None)
        return IMAGE_SLOT

    pattern = _SLOT_OR_PLACEHOLDER if of_column else re.compile(IMAGE_SLOT)
    messages = [m if m["role"] == "assistant" else m | {"content": pattern.sub(fill, m["content"])} for m in messages]
    is_left_over = images.count(None) < len(of_column)
    if is_left_over and any(_ANY_PLACEHOLDER.search(m["content"]) for m in messages if m["role"] == "assistant"):
        raise refers_to_media("an assistant's turn has an image's placeholder")
    if not images:
        if (first := next((n for n, message in enumerate(messages) if message["role"] == "user"), None)) is None:
            raise BrokenRow("the row has images, but no user turn to put them in. Add one.")
        messages[first] = messages[first] | {"content": IMAGE_SLOT * len(of_column) + messages[first]["content"]}
        images = [None] * len(of_column)
    if of_column and None not in images:
        raise BrokenRow("the turns contain their own images, and a column has images too. Remove one of the two.")
    if (empty := sum(image is None for image in images)) != len(of_column):
        raise BrokenRow(
            f"the turns have {empty} places for an image, and the images column has {len(of_column)}. Give one image "
            "for each place."
        )
    given = iter(of_column)
    filled = tuple(next(given) if image is None else image for image in images)
    conversation = dataclasses.replace(conversation, messages=messages, images=filled)
    if left := placeholder_in(conversation):
        raise BrokenRow(
            f"the row has the placeholder {left}, but no image for it. Write <image> once for each image of a column."
        )
    return conversation


def placeholder_in(conversation: Conversation) -> str | None:
    """Return the first text in a user's turn or a tool's result that looks like an image placeholder, or None."""
    roles = ("user", "tool") if conversation.images else ("user",)  # a tool may well return SVG
    found = _ANY_PLACEHOLDER.search("".join(m["content"] for m in conversation.messages if m["role"] in roles))
    return found[0] if found else None


def render_with_images(
    template: ChatTemplate, conversation: Conversation, style: ImageStyle, as_before: bool, split_turns: bool
) -> list[tuple[chat.Rendered, int]]:
    """Render a conversation with images, and replace each image slot with what the template writes for an image.

    The turns are rendered as plain texts, so that their trained spans can be found. Return each path, and how many of
    the images it has.
    """
    conversation = _trimmed(conversation, style)
    paths = chat.render(template, conversation, as_before, split_turns)
    counts = [path.text.count(IMAGE_SLOT) for path in paths]
    slots = list(itertools.accumulate(message["content"].count(IMAGE_SLOT) for message in conversation.messages))
    for path, count in zip(paths, counts, strict=True):
        last = max((span.turn for span in path.spans), default=-1)
        # A path ends with its last trained turn, or else is the whole conversation.
        if count not in (len(conversation.images), *(slots[last : last + 1] if split_turns else ())):
            raise unsuited("leaves out an image, or repeats one")
    return [(_with_image_text(path, style), count) for path, count in zip(paths, counts, strict=True)]


def prompt_with_images(template: ChatTemplate, conversation: Conversation, style: ImageStyle) -> str:
    """Return the conversation's generation prompt, with what the template writes for each of its images."""
    return chat.served_prompt(template, _trimmed(conversation, style)).replace(IMAGE_SLOT, style.text)


def _trimmed(conversation: Conversation, style: ImageStyle) -> Conversation:
    """Remove the white space beside each image, if the template would."""
    if not style.trims:
        return conversation
    beside = re.compile(rf"\s*{IMAGE_SLOT}\s*")
    messages = [message | {"content": beside.sub(IMAGE_SLOT, message["content"])} for message in conversation.messages]
    return dataclasses.replace(conversation, messages=messages)


def _with_image_text(path: chat.Rendered, style: ImageStyle) -> chat.Rendered:
    def moved(place: int) -> int:
        return place + path.text.count(IMAGE_SLOT, 0, place) * (len(style.text) - 1)

    spans = [Span(moved(span.start), moved(span.end), span.turn) for span in path.spans]
    return chat.Rendered(path.text.replace(IMAGE_SLOT, style.text), spans, path.notes)
