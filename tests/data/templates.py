"""Small chat templates with the habits of released ones, and tokenizers for those that TRL ships."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# Like Gemma 4's: a turn holds its calls, then their results, and then its words.
RESULTS_INSIDE = """{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}:
{%- for call in m.tool_calls %}<|call|>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{%- set results = namespace(seen=false, open=false) %}
{%- for other in messages %}
{%- if other is sameas m %}{% set results.open = m.tool_calls is defined %}
{%- elif other.role != 'tool' %}{% set results.open = false %}
{%- elif results.open %}{% set results.seen = true %}<|result|>({{ other.content }})<|/|>{% endif %}
{%- endfor %}
{%- for r in m.tool_responses %}{% set results.seen = true %}<|result|>{{ r.name }}({{ r.response }})<|/|>{% endfor %}
{{- m.content }}{{ '<|result|>' if m.tool_calls and not results.seen else '<|end|>' }}
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""
# Like GLM's: a turn ends with the next one's role token.
ENDS_WITH_A_ROLE = """{% for m in messages %}
{{- {'user': '<|user|>', 'assistant': '<|assistant|>', 'tool': '<|observation|>'}[m.role] }}{{ m.content }}
{%- for call in m.tool_calls %}<|call|>{{ call.function.name }}<|/|>{% endfor %}
{%- endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""
# Like GPT-OSS's: one call a turn and no words beside it, a result under its call's name, and reasoning as `thinking`.
FIRST_CALL_ONLY = """{% set last = namespace(name='') %}{% for m in messages %}
{%- if m.role == 'tool' %}<|turn|>{{ last.name }}:{{ m.content }}<|end|>
{%- elif m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}<|turn|>assistant:to={{ last.name }}<|call|>
{%- else %}<|turn|>{{ m.role }}:{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""
# Like GPT-OSS's: only the last turn has its reasoning and the token that stops the model.
REWRITING = """{% for m in messages %}<|turn|>{{ m.role }}:
{%- if m.role == 'assistant' and loop.last %}({{ m.reasoning_content }}){{ m.content }}<|return|>
{%- else %}{{ m.content }}<|end|>{% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""

_CONTROL_TOKENS = r'<\|[\w"/]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</s>'


def tokenizer_for(template):
    """Bytes, and what looks like a control token in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<bos>", "<eos>", *re.findall(_CONTROL_TOKENS, template)}))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<bos>", eos_token="<eos>")


def trl_templates():
    """By name. There are none without TRL."""
    spec = importlib.util.find_spec("trl")
    return {path.stem: path for path in sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja"))} if spec else {}
