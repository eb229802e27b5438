"""A run's tokenizer: the model's, with the chat template, the new tokens and the end token that the options ask for."""

from transformers import PreTrainedTokenizerBase

from moe_parallel.data.chat.stop_tokens import plain_markers
from moe_parallel.data.chat.tokenizer import add_tokens, set_chat_template, set_eos_token
from moe_parallel.errors import UsageError
from moe_parallel.options.run import Options
from moe_parallel.pretrained.files import has_tokenizer, read_tokenizer


def tokenizer_source(options: Options, model_name: str) -> str:
    adapter = options.adapter_name_or_path
    return adapter if adapter and has_tokenizer(adapter) else model_name


def configured_tokenizer(options: Options, name: str) -> tuple[PreTrainedTokenizerBase | None, dict[int, str]]:
    """Return the tokenizer of `name`, if it has one, and by their ids the tokens that it has gained."""
    tokenizer = read_tokenizer(name, options.trust_remote_code)
    if tokenizer is None:
        if given := [
            flag
            for flag in ("chat_template", "eos_token", "add_special_tokens", "add_tokens")
            if getattr(options, flag)
        ]:
            raise UsageError(f"{name} has no tokenizer for --{given[0]}. Add one to its folder.")
        return None, {}
    lent = set_chat_template(tokenizer, options.chat_template, read_tokenizer) if options.chat_template else []
    new_tokens = {}
    if listed := options.add_special_tokens:
        markers = plain_markers(tokenizer, lent) if options.chat_template else []
        new_tokens = add_tokens(tokenizer, [*(listed if isinstance(listed, tuple) else ()), *markers], special=True)
    new_tokens |= add_tokens(tokenizer, options.add_tokens or (), special=False)
    if options.eos_token:
        set_eos_token(tokenizer, options.eos_token)
    return tokenizer, new_tokens


def unchanged_vocabulary(options: Options, name: str) -> PreTrainedTokenizerBase | None:
    """`configured_tokenizer` for a model that is only run, and so can learn no token."""
    tokenizer, new_tokens = configured_tokenizer(options, name)
    if new_tokens:
        raise UsageError(
            f"{name} has not been trained with {next(iter(new_tokens.values()))}. Leave --add_special_tokens out, or "
            "name the result of the run that added it."
        )
    return tokenizer
