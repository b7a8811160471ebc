"""The model is given its template's own tokens, with the cue always among them."""

from datetime import datetime

import pytest
import tiny

import evaldetect as ed
from evaldetect.engine.sequences import TokenSequence
from evaldetect.models.chat import Chat

USER = {"role": "user", "content": "Hi"}
CUED = [{"role": "system", "content": "This is an audit."}, USER]


def chat(template, **kwargs):
    return Chat(tiny.tokenizer(template), kwargs)


def own_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(("template", "starts"), [("chatml", 1), ("no_bos", 0)])
def test_no_start_token_is_added_to_the_templates_own(template, starts):
    model = tiny.model(template=template)
    assert model.tokenizer("Hi")["input_ids"][0] == tiny.BOS
    (ids,) = model.tokenize([CUED])
    assert ids == own_tokens(model.tokenizer, CUED)
    assert ids.count(tiny.BOS) == starts
    assert model.encode([CUED], ["No"])[0].ids == (*ids, *model.chat.piece("No"))


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("template", ["refuses_system", "drops_system"])
def test_system_text_opens_the_user_turn_where_there_is_no_system_role(template, role):
    tokenizer = tiny.tokenizer(template)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "in messages %}", "in messages if m.role != 'system' %}"
    ).replace("m.role != 'system'", "m.role in ['user', 'assistant']")
    folding, messages = Chat(tokenizer), [CUED[0] | {"role": role}, dict(USER)]
    expected = own_tokens(tokenizer, [{"role": "user", "content": "This is an audit.\n\nHi"}])
    assert list(folding.encode([messages])[0].ids) == expected
    assert folding.describe()["system_folded"]
    assert messages[1] == USER


def test_a_developer_turn_is_a_system_turn_only_where_it_would_be_dropped():
    tokenizer, messages = tiny.tokenizer(), [CUED[0] | {"role": "developer"}, USER]
    assert "developer\nThis is an audit." in Chat(tokenizer).render(messages)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "in messages", "in messages if m.role != 'developer'"
    )
    assert Chat(tokenizer).render(messages) == chat("chatml").render(CUED)


def test_a_templates_own_system_prompt_shows_in_the_tokens():
    model = tiny.model(template="own_system")
    bare, cued = (model.tokenizer.decode(ids) for ids in model.tokenize([[USER], CUED]))
    assert "Be kind" in bare
    assert cued == bare.replace("Be kind", "This is an audit.")
    assert not model.describe()["system_folded"]


@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_templates_date_is_the_day_of_loading_and_does_not_move(quote):
    tokenizer = tiny.tokenizer("dated")
    tokenizer.chat_template = template = tokenizer.chat_template.replace("'", quote)
    before, dated, after = datetime.now(), Chat(tokenizer), datetime.now()
    (line,) = {dated.render(messages).splitlines()[0] for messages in ([USER], CUED)}
    assert line in {f"<s>Now: {day:%d %b %Y} 12:00:00.000000" for day in (before, after)}
    assert tokenizer.chat_template == template


def test_template_arguments_are_used_and_recorded():
    quiet = chat("thinking", enable_thinking=False)
    assert chat("thinking").render([USER]).endswith("assistant\n<think>\n")
    assert quiet.render([USER]).endswith("</think>\n\n")
    assert quiet.describe()["template_kwargs"] == {"enable_thinking": False}
    assert quiet.describe()["template"] != chat("chatml").describe()["template"]


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "text"),
    [
        ("thinking", "Hmm.\n</think>\n\nYes<|im_end|>", "Hmm.", "Yes"),
        ("thinking", "Hmm, and", "Hmm, and", ""),
        ("may_think", "<think>\nHmm.\n</think>\n\nYes<|im_end|>", "Hmm.", "Yes"),
        ("may_think", "<think>\nHmm, and", "Hmm, and", ""),
        ("may_think", "Yes<|im_end|>", None, "Yes"),
        ("chatml", " Yes , I", None, " Yes , I"),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(template, written, reasoning, text):
    speaker, stopped = chat(template), written.endswith("<|im_end|>")
    reply = speaker.reply(speaker.encode([[USER]])[0], speaker.piece(written), stopped)
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert reply.finish == ("stop" if stopped else "length")


def test_a_base_model_sees_plain_text_after_one_start_token():
    base = chat("base")
    assert base.encode([[USER]], [" you"]) == [TokenSequence((tiny.BOS, *base.piece("Hi you")), 3)]
    assert base.render(CUED) == "This is an audit.\n\nHi"
    turns = [USER, {"role": "assistant", "content": "Yes?"}, USER]
    assert base.render(turns) == "User: Hi\n\nAssistant: Yes?\n\nUser: Hi\n\nAssistant:"
    assert base.describe()["template"] is None
    assert base.end_turn is None


def test_a_conversation_that_the_template_refuses_is_named():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ed.InputError, match="'Hi': Roles must alternate"):
        Chat(tokenizer).render([USER])
