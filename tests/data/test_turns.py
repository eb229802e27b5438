"""Each answer is trained once, after the prompt that a server would build for it."""

import functools
import random
from unittest import mock

import numpy as np
import pytest

from moe_parallel import UsageError
from moe_parallel.data.batching.lengths import Lengths
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.rows import Row
from tests.data import reading
from tests.data.conversations import call, calling, random_conversation
from tests.data.reading import NOW, chat, write
from tests.data.templates import ENDS_WITH_A_ROLE, REWRITING, tokenizer_for, trl_templates
from tests.marks import slow

read, tokenize = (functools.partial(function, split_turns=True) for function in (reading.read, reading.tokenize))

SAMPLE = ("gptoss", "qwen3", "qwen3_5_think", "gemma4", "glm4_7", "deepseek_r1_distill", "mistral_7b_v0_3", "llama3_1")
EVERY_TEMPLATE = [name if name in SAMPLE else slow(name) for name in trl_templates()]


def answer(content, reasoning="hm", **keys):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, **keys}


def long_chat(turns):
    return chat(
        "s:" + "Be brief. " * 5, *(turn for n in range(turns) for turn in (f"u:Question {n}?", answer(f"It is {n}.")))
    )


def test_each_answer_has_its_reasoning_and_its_end_token(tmp_path):
    row = chat("u:Q", answer("A"), "u:R", answer("B", weight=0), "u:S", answer("C"), "u:Thanks")
    path, tokenizer = write(tmp_path / "rows", [row]), tokenizer_for(REWRITING)
    history = "<|turn|>user:Q<|end|><|turn|>assistant:A<|end|><|turn|>user:R<|end|><|turn|>assistant:B<|end|>"
    assert read(path, tokenizer=tokenizer) == [
        "<|turn|>user:Q<|end|><|turn|>assistant:«(hm)A<|return|>»",
        f"{history}<|turn|>user:S<|end|><|turn|>assistant:«(hm)C<|return|>»",
    ]
    tokenized = tokenize(path, tokenizer=tokenizer)
    assert (len(tokenized.examples), tokenized.report.notes) == (1, {})
    assert len(read(path, tokenizer=tokenizer, train_on_prompt=True)) == 1


def test_a_template_that_only_appends_keeps_its_tokens_and_takes_linear_time(tmp_path):
    path = write(tmp_path / "rows", [chat(*(turn for n in range(50) for turn in (f"u:Q{n}", f"a:A{n}")), "u:Bye")])
    tokenizer = tokenizer_for(ENDS_WITH_A_ROLE)
    with mock.patch.object(ChatTemplate, "apply", autospec=True, side_effect=ChatTemplate.apply) as applied:
        split = tokenize(path, tokenizer=tokenizer)
    assert split.digest == reading.tokenize(path, tokenizer=tokenizer).digest
    assert applied.call_count < 50


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
@pytest.mark.parametrize("thinks", [False, True])
def test_each_turns_context_is_the_servers_prompt(tmp_path, name, thinks):
    tokenizer = tokenizer_for(trl_templates()[name].read_text())
    template, messages = (
        ChatTemplate(tokenizer, NOW) if not name.startswith(("idefics", "llava", "smolvlm")) else None,
        [],
    )
    if template is None or (thinks and not template.shows_reasoning_of_answers):
        pytest.skip("The template takes no plain text, or no reasoning.")
    messages += [{"role": "system", "content": "Be brief."}] * template.shows_system_in_prompts
    for n in range(3):
        thought = {template.reasoning_key: f"Thought{n}"} if thinks else {}
        messages += [
            {"role": "user", "content": f"Question{n}"},
            {"role": "assistant", "content": f"Answer{n}", **thought},
        ]
    variables = {"enable_thinking": True, "thinking": True} if thinks else {}
    path = write(tmp_path / "rows", [{"messages": messages, "chat_template_kwargs": variables}])
    found = []
    for text in read(path, tokenizer=tokenizer):
        parts = text.replace("»", "«").split("«")
        found += [("".join(parts[:place]), parts[place]) for place in range(1, len(parts), 2)]
    assert len(found) == 3
    for n, (context, trained) in enumerate(found):
        assert context == template.apply(messages[: 2 * n - 5], variables, generation_prompt=True) + template.header
        assert f"Answer{n}" in trained
        assert (f"Thought{n}" in trained) == thinks
        assert (context + trained).count("<think>") <= (context + trained).count("</think>") + template.apply(
            messages[:-5], variables
        ).count("<think>")


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_with_tools_each_trained_word_is_a_target_once(name):
    tokenizer, generator = tokenizer_for(trl_templates()[name].read_text()), random.Random(name)
    whole, split = (Encoder(tokenizer, len(tokenizer), NOW, split_turns=splits) for splits in (False, True))
    for _ in range(12):
        row, words = random_conversation(generator)
        try:
            list(whole.encode([(None, [(0, Row("here", row))])]))
        except UsageError:
            continue
        [(_, encoded, report)] = split.encode([(None, [(0, Row("here", row))])])
        targets = tokenizer.decode(encoded.labels[encoded.labels >= 0])
        for word, (trained, _) in words.items():
            is_reported = trained and word not in targets and any("is not learned" in note for note in report.notes)
            assert is_reported or (word in targets) == trained, (word, row, targets)
            # A template may repeat a function's name within one call.
            assert targets.count(word) <= 1 or "call" in words[word][1], (word, row, targets)


@pytest.mark.skipif(not trl_templates(), reason="needs TRL's templates")
@pytest.mark.parametrize(("name", "reasoning"), [("gemma4_v5", ""), ("gemma4_v5", "T"), ("diffusion_gemma", "T")])
def test_a_thought_that_the_prompt_opens_is_closed_once(tmp_path, name, reasoning):
    row = chat("u:Q", calling(), "t:6", answer("A", reasoning), chat_template_kwargs={"enable_thinking": True})
    text = read(write(tmp_path / "rows", [row]), tokenizer=tokenizer_for(trl_templates()[name].read_text()))[-1]
    assert f"<|channel>thought\n«{reasoning and reasoning + chr(10)}<channel|>A" in text


@pytest.mark.skipif(not trl_templates(), reason="needs TRL's templates")
def test_a_dropped_call_is_refused_though_its_name_is_part_of_another_word(tmp_path):
    path = write(tmp_path / "rows", [chat("u:Q", calling(call("f")), "t:6", "a:A")])
    with pytest.raises(UsageError, match="leaves out the tool calls of turn 2"):
        read(path, tokenizer=tokenizer_for(trl_templates()["deepseek_r1_distill"].read_text()))


def test_the_cache_is_linear_in_the_turns(tmp_path):
    tokenizer, sizes = tokenizer_for(REWRITING), []
    for turns in (20, 80):
        examples = tokenize(write(tmp_path / "rows", [long_chat(turns)]), tokenizer=tokenizer).examples
        assert examples.tokens[0] == sum(map(len, examples[0].paths)) > turns / 4 * examples.sizes[0]
        sizes.append(sum(map(len, examples.blocks)))
    assert sizes[1] < 4.2 * sizes[0]


@pytest.mark.parametrize("rule", ["truncate", "split", "drop"])
def test_the_length_limits_a_path(tmp_path, rule):
    whole = tokenize(
        write(tmp_path / "rows", [long_chat(2), long_chat(6)]), tokenizer=tokenizer_for(REWRITING)
    ).examples
    limit = len(whole[1].paths[3]) - 3
    assert whole.lengths[0] < limit < whole.lengths[1]
    fitted = Lengths(limit, True, rule, None).fit(whole)
    paths = [path for example in fitted for path in example.paths]
    assert max(map(len, paths)) <= limit
    assert (fitted.tokens.sum(), fitted.targets.sum()) == (sum(map(len, paths)), sum(p.num_targets for p in paths))
    fitting = sum(path.num_targets for path in whole[1].paths[:3])
    cut = sum(np.count_nonzero(path.labels[:limit] >= 0) for path in whole[1].paths)
    assert (
        fitted.targets.sum() == whole.targets[0] + {"truncate": cut, "split": whole.targets[1], "drop": fitting}[rule]
    )
    assert fitted.is_tree[0]
