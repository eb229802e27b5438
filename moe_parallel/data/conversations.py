"""Conversations as OpenAI, ShareGPT and Alpaca write them, turned into the messages that chat templates take."""

import ast
import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from moe_parallel.data.rows import BrokenRow, check_size, plain_name
from moe_parallel.messages import either

MAX_TURNS = 4096

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_KEYS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
_SWITCHES = ("weight", "train", "training", "loss")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[bool]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools and the like


def conversation(turns: list[Any], fields: dict[str, Any], keys: dict[str, str], context: int = 0) -> Conversation:
    """The first `context` turns are not trained. `keys` maps a message's own names to role and content."""
    if len(turns) > MAX_TURNS:
        raise BrokenRow(f"the conversation has more than {MAX_TURNS:,} turns. Split it.")
    read = [_message(turn, number, keys) for number, turn in enumerate(turns, 1)]
    messages = [message for message, _ in read]
    trained = [wanted and position >= context for position, (_, wanted) in enumerate(read)]
    if fields.get("system") and (system := text_of(fields["system"], "system")).strip():
        if not messages or messages[0]["role"] != "system":
            messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
        elif messages[0]["content"] != system:
            raise BrokenRow("the system column and the first turn are different system messages. Keep one.")

    variables = dict(structure(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict))
    if documents := _objects(fields.get("documents"), "documents", required=False):
        variables["documents"] = documents
    if tools := _objects(fields.get("tools") or fields.get("functions"), "tools"):
        variables["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, trained, variables)


def exchange(question: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def text_of(value: Any, name: str) -> str:
    if type(value) in (int, float, bool) and value == value:
        return json.dumps(value)
    if not isinstance(value, str):
        raise BrokenRow(f"{name} is a {type(value).__name__} ({str(value)[:20]}), not text. Give it as one string.")
    return value


def structure(value: Any, name: str, kind: type) -> Any:
    """A list or an object, which a table's cell holds as JSON or as Python wrote it."""
    for parse in (json.loads, ast.literal_eval):
        # Python's parser takes a hundred times the memory of its input.
        if isinstance(value, str) and (parse is json.loads or len(value) < 2**20):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                # numpy prints an array of objects with a line break for each comma.
                value = parse(value if parse is json.loads else value.replace("}\n {", "}, {"))
            check_size(value)
    if kind is list and isinstance(value, dict):
        return [value]
    if not isinstance(value, kind):
        wanted = "list" if kind is list else "object"
        raise BrokenRow(f"{name} is not a JSON {wanted}, but {str(value)[:30]!r}. Give it as one.")
    return value


def _objects(value: Any, name: str, required: bool = True) -> list[dict[str, Any]]:
    try:
        return [structure(item, f"an entry of {name}", dict) for item in structure(value or [], name, list)]
    except BrokenRow:
        if required:
            raise
        return []


def _message(turn: Any, number: int, keys: dict[str, str]) -> tuple[Message, bool]:
    names = ((plain_name(key), value) for key, value in structure(turn, f"turn {number}", dict).items())
    given = {keys.get(key) or _KEYS.get(key, key): value for key, value in names if value is not None}
    if "role" not in given:
        raise BrokenRow(f"turn {number} has no role. Map its keys with --columns role=KEY,content=KEY.")
    if (name := plain_name(given["role"])) not in _ROLE_OF:
        raise BrokenRow(f"turn {number} has the role {str(given['role'])[:30]!r}. Use {either(_ROLES)}.")
    if given.get("train_detail"):
        raise BrokenRow(f"turn {number} has train_detail, and a turn is trained whole or not at all. Use weight.")
    calls = given.pop("content", None) if name == "function_call" else None
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        thought, _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
        given["reasoning_content"] = thought.strip()
    calls = _objects(calls or given.get("tool_calls") or given.get("function_call"), "tool_calls")
    content, thought = _content(given.get("content", ""), number, _ROLE_OF[name] == "tool")
    thought = text_of(given.get("reasoning_content", ""), f"the reasoning of turn {number}") or thought
    if "content" not in given and not (calls or thought):
        raise BrokenRow(f"turn {number} has no content. Add it, or map its key with --columns content=KEY.")

    message: Message = {"role": _ROLE_OF[name], "content": content}
    message |= {key: given[key] for key in ("name", "tool_call_id") if key in given}
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    if thought:
        message["reasoning_content"] = thought
    switch = next((given[key] for key in _SWITCHES if key in given), 1)
    if str(switch).lower() not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BrokenRow(f"turn {number} has the weight {str(switch)[:30]}. Use 0 to leave a turn untrained, or 1.")
    return message, message["role"] == "assistant" and str(switch).lower()[0] in "1t"


def _content(content: Any, number: int, from_tool: bool) -> tuple[str, str]:
    """Return the text and the reasoning."""
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content)
    if isinstance(content, dict | list) and from_tool and not (content and is_parts):
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not isinstance(content, list):
        return text_of(content, f"turn {number}"), ""
    text, thought = [], []
    for part in content:
        part = part if isinstance(part, dict) else {"type": "text", "text": part}
        kind = plain_name(part.get("type", "text"))
        if any(part.get(key) in (0, False) for key in _SWITCHES):
            raise BrokenRow(f"a part of turn {number} is not to be trained, and a turn is trained whole. Split it.")
        value = next((part[key] for key in ("text", kind, "value", "content") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text", "refusal"):
            text.append(text_of(value, f"a part of turn {number}"))
        elif kind in ("thinking", "reasoning"):
            thought.append(text_of(value, f"a part of turn {number}"))
        else:
            raise BrokenRow(f"turn {number} has a part of type {kind[:30]}, and only text is trained. Remove it.")
    return "".join(text), "".join(thought)


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = structure(call.get("function", call), f"a tool call of turn {number}", dict)
    if not isinstance(function.get("name"), str):
        raise BrokenRow(f"a tool call of turn {number} has no name. Give its function's name and arguments.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = structure(arguments, f"the arguments value of a tool call in turn {number}", dict)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
