"""Reading files as a run does, and showing what is trained."""

import json
import re
from datetime import datetime

from moe_parallel.data.encoding import Encoder
from moe_parallel.data.sources.find import TRAINING_SPLITS, find_sources
from moe_parallel.train.data.sharing import tokenize_alone
from tests import tiny_models

TOKENIZER = tiny_models.tokenizer()
NOW = datetime(2001, 2, 3)


def tokenize(*paths, tokenizer=TOKENIZER, cores=1, now=NOW, **settings):
    encoder = Encoder(tokenizer, len(tokenizer), now, **settings)
    return tokenize_alone(find_sources(list(map(str, paths)), TRAINING_SPLITS), encoder, cores)


def read(*paths, tokenizer=TOKENIZER, **settings):
    """The text of each example, or of each of its paths, with what is trained in «»."""
    texts = []
    examples = tokenize(*paths, tokenizer=tokenizer, **settings).examples
    for example in (path for each in examples for path in each.paths):
        assert all(label in (-100, token) for token, label in zip(example.input_ids, example.labels, strict=True))
        text, start = "", 0
        flags = "".join("0" if label == -100 else "1" for label in example.labels)
        for run in re.findall("0+|1+", flags):
            part = tokenizer.decode(example.input_ids[start : start + len(run)], clean_up_tokenization_spaces=False)
            text, start = text + (f"«{part}»" if run[0] == "1" else part), start + len(run)
        texts.append(text)
    return texts


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*turns, **columns):
    """Turns are "u:text", "a:text", "s:text" and "t:text", or whole messages."""
    roles = {"u": "user", "a": "assistant", "s": "system", "t": "tool"}
    messages = [{"role": roles[turn[0]], "content": turn[2:]} if isinstance(turn, str) else turn for turn in turns]
    return {"messages": messages, **columns}
