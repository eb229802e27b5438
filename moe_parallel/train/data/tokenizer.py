"""A run's tokenizer: the model's, with the chat template, the new tokens and the end token that the options ask for."""

from transformers import PreTrainedTokenizerBase

from moe_parallel.data.chat.stop_tokens import plain_markers
from moe_parallel.data.chat.tokenizer import add_tokens, set_chat_template, set_eos_token
from moe_parallel.errors import UsageError
from moe_parallel.options.data import TokenizerOptions
from moe_parallel.pretrained.files import has_tokenizer, read_tokenizer
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec


def tokenizer_source(spec: ModelSpec) -> Repo:
    """Return the adapter's files if they have a tokenizer, and else the model's."""
    return spec.adapter.weights.repo if spec.adapter and has_tokenizer(spec.adapter.weights.repo) else spec.configs


def configured_tokenizer(
    options: TokenizerOptions, repo: Repo, trusts_code: bool
) -> tuple[PreTrainedTokenizerBase | None, dict[int, str]]:
    """Return the tokenizer of `repo` with the options applied, or None, and the added tokens by id."""
    tokenizer = read_tokenizer(repo, trusts_code)
    if tokenizer is None:
        if given := next(iter(options.given()), None):
            raise UsageError(f"{repo} has no tokenizer for --{given}. Add one to its folder.")
        return None, {}

    def read_lender(name: str) -> PreTrainedTokenizerBase | None:
        return read_tokenizer(repo if name == repo.name else Repo(name).pinned("tokenizer_config.json"))

    lent = set_chat_template(tokenizer, options.chat_template, read_lender) if options.chat_template else []
    new_tokens = {}
    if listed := options.add_special_tokens:
        markers = plain_markers(tokenizer, lent) if options.chat_template else []
        new_tokens = add_tokens(tokenizer, [*(listed if isinstance(listed, tuple) else ()), *markers], special=True)
    new_tokens |= add_tokens(tokenizer, options.add_tokens or (), special=False)
    if options.eos_token:
        set_eos_token(tokenizer, options.eos_token)
    return tokenizer, new_tokens


def unchanged_vocabulary(options: TokenizerOptions, repo: Repo, trusts_code: bool) -> PreTrainedTokenizerBase | None:
    """Return the configured tokenizer of a model that is only run, and so cannot learn new tokens."""
    tokenizer, new_tokens = configured_tokenizer(options, repo, trusts_code)
    if new_tokens:
        raise UsageError(
            f"{repo} has not been trained with {next(iter(new_tokens.values()))}. Leave --add_special_tokens out, or "
            "name the result of the run that added it."
        )
    return tokenizer
