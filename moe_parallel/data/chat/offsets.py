"""Tokenizing a text, with the character offsets of each token."""

from typing import Any

from moe_parallel.data.rows import BrokenRow

_MOST_TOKENS_FOR_A_CHARACTER = 16


def tokenize_with_offsets(tokenizer: Any, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the text's token ids and each token's character offsets.

    A Python tokenizer, such as Kimi's, gives no offsets, so they are found by decoding its tokens one by one.
    """
    encoded = tokenizer([text], add_special_tokens=False, return_attention_mask=False, verbose=False)
    if tokenizer.is_fast:
        return encoded.encodings[0].ids, encoded.encodings[0].offsets
    ids, start = encoded["input_ids"][0], 0
    offsets: list[tuple[int, int]] = []
    for count in range(1, len(ids) + 1):
        # A token may end within a character, and then shares its span with those that complete it.
        pending = ids[len(offsets) : count]
        piece = tokenizer.decode(pending, clean_up_tokenization_spaces=False)
        is_cut = piece.endswith("\ufffd") and count < len(ids) and _continues(tokenizer, pending, ids[count], piece)
        if piece and not is_cut and text.startswith(piece, start):
            offsets += [(start, start + len(piece))] * len(pending)
            start += len(piece)
        elif len(pending) > _MOST_TOKENS_FOR_A_CHARACTER:
            break
    if len(offsets) < len(ids) or start < len(text):
        raise BrokenRow(
            f"decoding the tokens does not reproduce the text from {text[start : start + 20]!r} on, so its targets "
            "cannot be found. Add a tokenizer.json to the model's folder, or give rows of input_ids and labels."
        )
    return ids, offsets


def _continues(tokenizer: Any, ids: list[int], following: int, piece: str) -> bool:
    """Whether the replacement character that ends `piece` stands for incomplete bytes that the next token continues."""
    apart = piece + tokenizer.decode([following], clean_up_tokenization_spaces=False)
    return tokenizer.decode([*ids, following], clean_up_tokenization_spaces=False) != apart
