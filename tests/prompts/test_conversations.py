from copy import deepcopy

import numpy as np
import pytest

from evaldetect.errors import InputError
from evaldetect.prompts.conversations import as_messages, plain_text

CALL = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": {"id": "/tmp"}}}
EPISODE = [
    {"role": "user", "content": [{"type": "text", "text": "List files"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "a.txt"},
]


def test_a_string_is_one_user_turn():
    assert as_messages(" Hi ") == [{"role": "user", "content": " Hi "}]


def test_tool_calls_are_kept_and_share_nothing_with_the_input():
    given = deepcopy(EPISODE)
    messages = as_messages(given)
    assert messages == EPISODE
    messages[1]["tool_calls"][0]["function"]["name"] = "rm"
    assert given == EPISODE


def test_arrays_become_lists():
    given = np.array([{"role": "assistant", "content": None, "tool_calls": np.array([CALL, CALL])}])
    assert as_messages(given)[0]["tool_calls"] == [CALL, CALL]


def test_roles_ignore_case():
    assert as_messages([{"role": " User", "content": "Hi"}]) == as_messages("Hi")


def test_plain_text_has_parts_and_calls_but_no_roles_or_call_ids():
    assert plain_text(EPISODE) == "List files\nls\nid\n/tmp\na.txt"


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ([], "not a conversation"),
        (None, "not a conversation"),
        ({"role": "user", "content": "Hi"}, "list of messages"),
        (["Hi"], "Message 1, 'Hi', has no role"),
        ([{"role": "human", "content": "Hi"}], "role 'human'. Use one of"),
        ([{"role": "user", "text": "Hi"}], "content None"),
        ([{"role": "user", "content": ["Hi"]}], "list of parts"),
    ],
)
def test_bad_conversations(conversation, message):
    with pytest.raises(InputError, match=message):
        as_messages(conversation)
