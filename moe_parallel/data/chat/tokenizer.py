"""Giving a tokenizer the chat template, the new tokens and the end token that a run asks for."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from moe_parallel.errors import UsageError, either

# For models that come with no template.
BUILT_IN_TEMPLATES = {
    "alpaca": (
        "{{ bos_token or '' }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ m.content + '\\n\\n' }}"
        "{% elif m.role == 'assistant' %}{{ '### Response:\\n' + m.content + eos_token + '\\n\\n' }}"
        "{% else %}{{ '### Instruction:\\n' + m.content + '\\n\\n' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}


def set_chat_template(
    tokenizer: PreTrainedTokenizerBase, template: str, read_tokenizer: Callable[[str], Any]
) -> list[str]:
    """Set the tokenizer's chat template from Jinja text, a built-in name, a file, or another model.

    If `template` names a model, return that model's added tokens, which include the template's control tokens.
    """
    lender = None
    if "{{" in template or "{%" in template:
        tokenizer.chat_template = template
    elif template in BUILT_IN_TEMPLATES:
        tokenizer.chat_template = BUILT_IN_TEMPLATES[template]
    elif os.path.isfile(path := Path(template).expanduser()):  # noqa: PTH113
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"--chat_template {template} cannot be read ({error}). Save it as UTF-8.") from error
    else:
        is_model = os.path.isdir(path) or (template.count("/") == 1 and path.suffix not in (".jinja", ".j2", ".txt"))  # noqa: PTH112
        lender = read_tokenizer(template) if is_model else None
        tokenizer.chat_template = getattr(lender, "chat_template", None)
    if not tokenizer.chat_template:
        raise UsageError(
            f"--chat_template {template} gives no template. Give a Jinja file, Jinja text, a model that has a "
            f"template, {either(BUILT_IN_TEMPLATES)}."
        )
    return [] if lender is None else list(lender.get_added_vocab())


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], special: bool) -> dict[int, str]:
    """Add the tokens that the vocabulary lacks to the tokenizer, and return them by their new ids."""
    known, flag = tokenizer.get_vocab() if tokens else {}, "--add_special_tokens" if special else "--add_tokens"
    if blank := [token for token in tokens if not token.strip()]:
        raise UsageError(f"{flag} has {blank[0]!r}, which is only white space. Leave it out.")
    if joined := [token for token in tokens if re.search(r"[>\]], ?[<\[]", token)]:
        raise UsageError(
            f"{flag} has {joined[0]!r}, which would be one token. Separate tokens with spaces, not with commas."
        )
    new = [token for token in dict.fromkeys(tokens) if token not in known]
    if new and special:
        tokenizer.add_special_tokens({"extra_special_tokens": new}, replace_extra_special_tokens=False)
    elif new:
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    return dict(zip(tokenizer.convert_tokens_to_ids(new), new, strict=True))


def set_eos_token(tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    count = len(tokenizer.encode(token, add_special_tokens=False))
    if token not in tokenizer.get_vocab():
        raise UsageError(
            f"--eos_token {token!r} is not one token of the model's vocabulary: it is split into {count}. Use a single "
            f"token, such as {either(map(repr, tokenizer.all_special_tokens[:4] or ['.']))}, or name it in "
            "--add_special_tokens too."
        )
    tokenizer.eos_token = token
