"""Converting an assistant's reasoning from the forms that data sets use to the form that a chat template reads.

A "thought" is the reasoning of one turn.
"""

import re
from typing import Any

from moe_parallel.data.rows import BrokenRow

Message = dict[str, Any]

REASONING = "reasoning_content"
# On a message whose reasoning came in a turn of its own that is not to be trained. No template reads it.
REASONING_IS_CONTEXT = "reasoning_is_context"

# What opens and what closes a thought at the start of an answer. The last is Harmony's, up to the final channel's text.
_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_TAGGED = [re.compile(rf"(?s)\s*{re.escape(start)}(.*?){re.escape(end)}\s*") for start, end in _TAGS]
_TAGGED.append(re.compile(r"(?s)((?:(?!<think>).)*?)\n</think>\s*"))  # where the prompt has opened the thought


def split_thought(content: str) -> tuple[str, str] | None:
    """Return the thought and the answer, if the text starts with a thought in tags."""
    patterns = _TAGGED if "</think>" in content else _TAGGED[1:-1]
    found = next(filter(None, (pattern.match(content) for pattern in patterns)), None)
    return (found[1].strip(), content[found.end() :]) if found else None


def opened_thought(prompt: str) -> tuple[str, str] | None:
    """Return the opening and the closing tag of the thought that a prompt opens at its end, if it opens one."""
    return next((tags for tags in _TAGS if prompt.rstrip().endswith(tags[0])), None)


def ends_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(end for _, end in _TAGS))


def is_only_a_thought(message: Message) -> bool:
    if message["role"] != "assistant" or message.keys() & {"tool_calls", "tool_responses"}:
        return False
    thought, answer = split_thought(message["content"]) or (message.get(REASONING), message["content"])
    return bool(thought) and not answer.strip()


def has_thought(message: Message) -> bool:
    return REASONING in message or split_thought(message["content"]) is not None


def with_thought(thought: Message, answer: Message) -> Message:
    """Join a turn that is only a thought with the assistant's turn after it."""
    if REASONING in thought:
        return answer | {REASONING: "\n\n".join(filter(None, [thought[REASONING], answer.get(REASONING)]))}
    return answer | {"content": thought["content"] + answer["content"]}


def with_reasoning_key(message: Message, keeps_think_tags: bool) -> Message:
    """Move a thought in tags out of an assistant's content."""
    content = message["content"]
    if message["role"] != "assistant" or not (parts := split_thought(content)):
        return message
    thought, answer = parts
    if REASONING in message:
        if thought not in ("", message[REASONING].strip()):
            raise BrokenRow(
                "a turn has reasoning under a key of its own, and different reasoning in tags in its content. Keep one."
            )
        return message | {"content": answer}
    if keeps_think_tags and "</think>" in content.removesuffix(answer):
        return message
    return message | {"content": answer} | ({REASONING: thought} if thought else {})


def with_think_tags(message: Message) -> Message:
    """Move a message's reasoning into its content, for a template that looks for `<think>` there and reads no key."""
    if REASONING not in message:
        return message
    rest = {key: value for key, value in message.items() if key != REASONING}
    return rest | {"content": f"<think>\n{message[REASONING]}\n</think>\n\n{message['content']}"}


def without_thought(answer: str) -> str:
    """Return what follows the reasoning in a generated answer. The result is empty if the reasoning never ends."""
    closings = [*(end for _, end in _TAGS[:-1]), "<|channel|>final<|message|>"]
    ends = [answer.rindex(closing) + len(closing) for closing in closings if closing in answer]
    if ends:
        return answer[max(ends) :].strip()
    is_open = any(answer.lstrip().startswith(start) for start, _ in _TAGS[:-1])
    before, call, after = answer.partition("<|end|><|start|>assistant")  # Harmony's tool call, after its analysis
    return "" if is_open or (before.startswith(_TAGS[-1][0]) and not call) else (after or answer).strip()
