"""Conversations with tool calls, fixed and random."""


def call(name="tide", **arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content="", **keys):
    return {"role": "assistant", "content": content, "tool_calls": list(calls) or [call()], **keys}


def random_conversation(generator):
    """Return a row, and for each word that is planted in it, whether it is to be trained and what it is part of."""
    words = {}

    def word(part, trained=False):
        words[text := f"Word{len(words)}q"] = trained, part
        return text

    def reply(calls):
        trained = generator.random() > 0.2
        turn = {"role": "assistant", "content": "", **({} if trained else {"weight": 0})}
        if not calls or generator.random() < 0.4:
            turn["content"] = word("text", trained)
        if (draw := generator.random()) < 0.25:
            turn["reasoning_content"] = word("reasoning", trained)
        elif draw < 0.35 and turn["content"]:
            turn["content"] = f"<think>\n{word('reasoning', trained)}\n</think>\n\n{turn['content']}"
        names = generator.choices(["tide", "wind"], k=calls)
        calls = [call(name, at=word("call", trained)) | {"id": f"call{len(words):05d}"} for name in names]
        return turn | ({"tool_calls": calls} if calls else {})

    uses_tools = generator.random() < 0.7
    turns = [{"role": "system", "content": word("system")}] if generator.random() < 0.5 else []
    for _ in range(generator.choice([1, 1, 2, 3])):
        turns.append({"role": "user", "content": word("user")})
        for _ in range(generator.choice([0, 1, 1, 2]) if uses_tools else 0):
            turns.append(turn := reply(calls=generator.choice([1, 1, 2])))
            if (draw := generator.random()) < 0.25:
                holder = turn if draw < 0.15 else reply(calls=0)
                turns += [] if holder is turn else [holder]
                names = [each["function"]["name"] for each in turn["tool_calls"]]
                holder["tool_responses"] = [{"name": name, "response": {word("result"): 6}} for name in names]
                continue
            for each in turn["tool_calls"]:
                result = word("result") if generator.random() < 0.8 else ""
                turns.append(
                    {"role": "tool", "content": result, "tool_call_id": each["id"], "name": each["function"]["name"]}
                )
        if turns[-1]["role"] == "user" or generator.random() < 0.8:
            turns.append(reply(calls=0))
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
    offered = ("tide", "wind") if uses_tools else ()
    tools = [{"name": name, "description": word("tools"), "parameters": parameters} for name in offered]
    return {"messages": turns, "tools": tools}, words
