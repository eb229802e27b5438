"""Conversations as OpenAI, ShareGPT and Alpaca write them, turned into the messages that chat templates take."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moe_parallel.data.chat.reasoning import (
    REASONING,
    REASONING_IS_CONTEXT,
    Message,
    has_thought,
    is_only_a_thought,
    with_thought,
)
from moe_parallel.data.rows import BrokenRow, UnsupportedRow, plain_name, printable
from moe_parallel.data.values import objects, structure, text_of
from moe_parallel.errors import either

MAX_TURNS = 4096
IMAGE_SLOT = "\ufdef"  # stands for an image in a turn's text. Unicode keeps it for such use.
# LLaVA sets its placeholder off from the question by a line break, which is no part of that.
IMAGE_PLACEHOLDER = re.compile(r"<image>\n?|\n<image>\Z")

# A turn with such a role has a tool call as its content.
_CALLING_ROLES = ("function_call", "tool_call")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "tool_result", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}
_KEYS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
# Each says whether a turn is trained, but for `masked`, which says that it is not.
_SWITCHES: tuple[str, ...] = ("weight", "train", "training", "trainable", "masked")
_SWITCHES += ("loss", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale")
_READ_ON_ANY_TURN = {"role", "content", "name", "tool_call_id", "train_detail", *_SWITCHES}
_READ_ON_ASSISTANTS = {*_READ_ON_ANY_TURN, "reasoning_content", "tool_calls", "function_call", "tool_responses"}
_CHANNELS = ("analysis", "commentary", "final")  # of Harmony
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "video", "audio", "file")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "source", "value")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "input")
_READ_ON_CALLS = {"id", "index", "type", "function", "name", *_ARGUMENT_KEYS, *_SWITCHES}
_READ_ON_PARTS = {"type", "text", "value", "content", *_SWITCHES}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[bool]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools and the like
    ignored_keys: frozenset[str] = frozenset()  # of its turns
    images: tuple[Any, ...] = ()  # what the row gives for each slot, or None where a column has that


class _Turn(NamedTuple):
    message: Message
    switched_off_by: set[str]
    ignored_keys: set[str]
    continues: bool = False  # it is a call in a turn of its own, which belongs to the assistant's turn before it
    images: tuple[Any, ...] = ()
    is_preamble: bool = False  # Harmony's commentary, which leads a call


class _Content(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    ignored_keys: frozenset[str] = frozenset()  # of its parts
    images: tuple[Any, ...] = ()


def conversation(turns: list[Any], fields: dict[str, Any], keys: dict[str, str], context: int = 0) -> Conversation:
    """Build a `Conversation` from a row's turns and its other fields.

    The first `context` turns are not trained. `keys` maps the data's own message keys to "role" and "content".
    """
    if len(turns) > MAX_TURNS:
        raise BrokenRow(f"the conversation has more than {MAX_TURNS:,} turns. Split it.")
    messages: list[Message] = []
    trained: list[bool] = []
    read = [
        (number, _read_turn(piece, number, keys))
        for number, turn in enumerate(turns, 1)
        for piece in _results_apart(structure(turn, f"turn {number}", dict))
    ]
    follows_preamble = False
    for number, turn in read:
        is_trained = turn.message["role"] == "assistant" and not turn.switched_off_by and number > context
        if follows_preamble and turn.message.keys() != {"role", "content", "tool_calls"}:
            raise BrokenRow(f"turn {number - 1} is commentary, and no tool call follows it. Join it to the answer.")
        continues, follows_preamble = turn.continues or follows_preamble, turn.is_preamble
        if continues and messages and messages[-1]["role"] == "assistant" and trained[-1] == is_trained:
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *turn.message["tool_calls"]]
        elif messages and _is_thought_of(messages[-1], turn.message):
            if trained[-1] and not is_trained:
                raise BrokenRow(
                    f"turn {number} is not trained, but its reasoning in the turn before it is. Train both or neither."
                )
            is_context = {REASONING_IS_CONTEXT: True} if is_trained and not trained[-1] else {}
            messages[-1], trained[-1] = with_thought(messages[-1], turn.message) | is_context, is_trained
        else:
            messages.append(turn.message)
            trained.append(is_trained)
    if fields.get("system") and (system := text_of(fields["system"], "system")).strip():
        if not messages or messages[0]["role"] != "system":
            messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
        elif messages[0]["content"] != system:
            raise BrokenRow("the system column and the first turn are different system messages. Keep one.")

    ignored = frozenset(key for _, turn in read for key in turn.ignored_keys)
    return Conversation(
        messages,
        trained,
        _variables(fields),
        ignored,
        tuple(image for _, turn in read for image in turn.images),
    )


def _is_thought_of(earlier: Message, message: Message) -> bool:
    """Whether `earlier` holds only the reasoning of the assistant's `message`, written as a turn of its own."""
    if message["role"] != "assistant" or not is_only_a_thought(earlier):
        return False
    return not has_thought(message) or (REASONING in earlier and REASONING in message)


def exchange(question: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def as_tool_turns(original: Conversation) -> Conversation:
    """Split each turn with `tool_responses` into the call, the tools' results and the answer.

    Gemma writes all three as one turn. Other templates take separate turns.
    """
    messages: list[Message] = []
    trained: list[bool] = []
    for message, is_trained in zip(original.messages, original.trained, strict=True):
        turns = [message]
        if "tool_responses" in message:
            calls = message.get("tool_calls", [])
            calling = {key: value for key, value in message.items() if key != "tool_responses"} | {"content": ""}
            turns = [calling] if calls or "reasoning_content" in message else []
            for number, response in enumerate(message["tool_responses"]):
                call = calls[number] if number < len(calls) else {}
                result = {"role": "tool", "content": _result_text(response.get("response", response), "tool_responses")}
                names = {"name": response.get("name"), "tool_call_id": call.get("id")}
                turns.append(result | {key: value for key, value in names.items() if value})
            if message["content"]:
                turns.append({"role": "assistant", "content": message["content"]})
        messages += turns
        trained += [is_trained and turn["role"] == "assistant" for turn in turns]
    return dataclasses.replace(original, messages=messages, trained=trained)


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = dict(structure(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict))
    if documents := objects(fields.get("documents"), "documents", required=False):
        variables["documents"] = documents
    if tools := objects(fields.get("tools") or fields.get("functions"), "tools"):
        variables["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return variables


def _results_apart(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Split tool results into turns of their own. Anthropic's format stores them as parts of a user's turn."""
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    results = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
    if not results:
        return [turn]
    turns = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
        | {key: value for key, value in part.items() if key not in ("type", "tool_use_id", "content", "role")}
        for part in results
    ]
    others = [part for part in parts if part not in results]
    return [*turns, {**turn, "content": others}] if others else turns


def _read_turn(turn: dict[str, Any], number: int, keys: dict[str, str]) -> _Turn:
    given: dict[str, Any] = {}
    ignored = set()
    for key, value in turn.items():
        if value is not None:
            name = keys.get(plain_name(key)) or _KEYS.get(plain_name(key), plain_name(key))
            if given.get(name, value) != value:
                ignored.add(f"a second {name}")
            given[name] = value
    if "role" not in given:
        raise BrokenRow(f"turn {number} has no role. Map its keys with --columns role=KEY,content=KEY.")
    if (alias := plain_name(given["role"])) not in _ROLE_OF:
        raise BrokenRow(f"turn {number} has the role {str(given['role'])[:30]!r}. Use {either(ROLES)}.")
    if given.get("train_detail"):
        raise BrokenRow(
            f"turn {number} has train_detail, but a turn is trained whole or not at all. Use the key weight instead."
        )
    role = _ROLE_OF[alias]
    leading = (given.pop("images", None) or given.pop("image", None) or []) if role != "assistant" else []
    leading = leading if isinstance(leading, list) else [leading]
    if media := [key for key in ("images", "image", "videos", "audio") if given.get(key)]:
        raise refers_to_media(f"turn {number} has {media[0]}")
    read = _READ_ON_ASSISTANTS if role == "assistant" else _READ_ON_ANY_TURN
    is_harmony = given.get("channel") in _CHANNELS or str(given.get("recipient")).startswith("functions.")
    read = read | {"channel", "recipient"} if is_harmony and role == "assistant" else read
    ignored |= _unread_keys(given, read)
    given = {key: value for key, value in given.items() if key in read}

    content = _calls_as_content(given) if alias in _CALLING_ROLES else _content(given.get("content", ""), number, role)
    content = _by_channel(content, given)
    calls = [*content.calls, *objects(given.get("tool_calls") or given.get("function_call"), "tool_calls")]
    ignored |= content.ignored_keys | {key for call in calls for key in _unread_keys_of_call(call)}
    if given.get("tool_calls") and given.get("function_call"):
        ignored.add("a function_call beside tool_calls")
    beside = text_of(given.get("reasoning_content", ""), f"the reasoning of turn {number}")
    if beside and content.reasoning and beside != content.reasoning:
        ignored.add("a second reasoning_content")
    reasoning, responses = beside or content.reasoning, objects(given.get("tool_responses"), "tool_responses")
    if "content" not in given and not (calls or reasoning or responses):
        raise BrokenRow(f"turn {number} has no content. Add it, or map its key with --columns content=KEY.")

    text, places = IMAGE_PLACEHOLDER.subn(IMAGE_SLOT, content.text)
    if content.images or places != len(leading):
        text = IMAGE_SLOT * len(leading) + content.text
    message: Message = {"role": role, "content": text}
    message |= {key: given[key] for key in ("name", "tool_call_id") if key in given}
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    if reasoning:
        message["reasoning_content"] = reasoning
    if responses:
        message["tool_responses"] = responses
    continues = alias == "tool_call" and message.keys() == {"role", "content", "tool_calls"}
    switches = _switched_off_by(given, f"turn {number}") if role == "assistant" else set()
    return _Turn(
        message,
        switches,
        ignored,
        continues,
        (*leading, *content.images),
        given.get("channel") == "commentary" and not calls,
    )


def _by_channel(content: _Content, given: dict[str, Any]) -> _Content:
    """Reinterpret a Harmony message's text as reasoning or as a tool call, if its channel or recipient says so.

    Harmony writes the reasoning and each tool call as a message of its own.
    """
    if (recipient := str(given.get("recipient") or "all")) not in ("all", "user", "assistant"):
        call = {"name": recipient.removeprefix("functions."), "arguments": content.text}
        return content._replace(text="", calls=(*content.calls, call))
    if given.get("channel") == "analysis":
        return content._replace(text="", reasoning=content.reasoning + content.text)
    return content


def _unread_keys(given: dict[str, Any], read: set[str]) -> set[str]:
    return {printable(key) for key, value in given.items() if key not in read and value not in (None, "", [], {})}


def _unread_keys_of_call(call: dict[str, Any]) -> set[str]:
    levels = [call, call["function"]] if isinstance(call.get("function"), dict) else [call]
    return {f"a tool call's {key}" for level in levels for key in _unread_keys(level, _READ_ON_CALLS)}


def _switched_off_by(given: dict[str, Any], name: str) -> set[str]:
    keys = set()
    for key in _SWITCHES:
        if (value := given.get(key)) in (None, ""):
            continue
        if str(value).lower() not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise BrokenRow(
                f"{name} has the {key} {str(value)[:30]}. A turn is trained whole or not at all, so use 1 or 0."
            )
        if (str(value).lower()[0] in "1t") == (key == "masked"):
            keys.add(key)
    return keys


def _calls_as_content(given: dict[str, Any]) -> _Content:
    calls, reasoning = given.get("content"), ""
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        reasoning, _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
    return _Content(reasoning=reasoning.strip(), calls=tuple(objects(calls, "tool_calls")))


def _content(content: Any, number: int, role: str) -> _Content:
    kinds = [isinstance(part, dict) and part.get("type") for part in content] if isinstance(content, list) else []
    if role == "tool" and not (set(map(str, kinds)) == {"text"} or any(kind in _IMAGE_PARTS for kind in kinds)):
        return _Content(_result_text(content, f"turn {number}"))
    if not isinstance(content, list):
        return _Content(text_of(content, f"turn {number}"))
    text, reasoning, images, name = [], [], [], f"a part of turn {number}"
    calls: list[dict[str, Any]] = []
    ignored: set[str] = set()
    for part in content:
        part = part if isinstance(part, dict) else {"type": "text", "text": part}
        kind = plain_name(part.get("type") or next((key for key in (*_MEDIA, "image_url") if part.get(key)), "text"))
        if kind in _IMAGE_PARTS and role != "assistant":
            text.append(IMAGE_SLOT)
            images.append(next((part[key] for key in _IMAGE_KEYS if part.get(key)), None))
            continue
        if role == "assistant" and _switched_off_by(part, name):
            raise BrokenRow(
                f"{name} is marked as not to be trained, but a turn is trained whole or not at all. Split the turn."
            )
        value = next((part[key] for key in ("text", kind, "value", "content") if part.get(key) is not None), None)
        if kind not in _CALL_PARTS:
            ignored |= {f"a part's {key}" for key in _unread_keys(part, {kind, *_READ_ON_PARTS})}
        if kind in _TEXT_PARTS:
            text.append(text_of(value, name))
        elif kind in ("thinking", "reasoning") and role == "assistant":
            reasoning.append(text_of(value, name))
        elif kind in _CALL_PARTS and role == "assistant":
            calls += [part] if value is None else objects(value, f"the tool call of turn {number}")
        elif any(medium in kind for medium in _MEDIA):
            raise refers_to_media(f"turn {number} has a part of type {kind[:30]}")
        else:
            raise BrokenRow(f"turn {number}, the {role}'s, has a part of type {kind[:30]}. Give it as text.")
    return _Content("".join(text), "".join(reasoning), tuple(calls), frozenset(ignored), tuple(images))


def _result_text(result: Any, name: str) -> str:
    if isinstance(result, dict | list) or result is None:
        return json.dumps(result, ensure_ascii=False, default=str)
    return text_of(result, name)


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = structure(call.get("function", call), f"a tool call of turn {number}", dict)
    if not isinstance(function.get("name"), str):
        raise BrokenRow(f"a tool call of turn {number} has no name. Give its function's name and arguments.")
    if _switched_off_by(call, name := f"a tool call of turn {number}"):
        raise BrokenRow(
            f"{name} is marked as not to be trained, but a turn is trained whole or not at all. Split the turn."
        )
    given = [function[key] for key in _ARGUMENT_KEYS if function.get(key)]
    arguments = structure(given[0] if given else {}, f"the arguments value of a tool call in turn {number}", dict)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def refers_to_media(evidence: str) -> UnsupportedRow:
    return UnsupportedRow(
        f"{evidence}, so the data refers to images or other media in a way that this script cannot train on. Images "
        "are supported in a conversation's user turns and tool results, for a model with a vision tower. For other "
        "cases, see examples/vision.py."
    )
