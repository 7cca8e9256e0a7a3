import json

import pytest

from specbench.errors import InputError
from tests.workloads.helpers import PIECES, assistant, jsonl, load, save, tiny_tokenizer, user

TOOLS = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
THOUGHT = "{{ m.reasoning_content or '' }}"
TEMPLATE = (
    TOOLS
    + "{% for m in messages %}{{ m.role }}:"
    + THOUGHT
    + "{{ m.content }}"
    + CALLS
    + "<end>\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WITH_JSON = [*PIECES, *'{}",']
FUNCTION = {"name": "f", "parameters": {"userId": {}}}
CALL = {"name": "f", "arguments": '{"userId": 7}'}
CALL_TEXT = '{"name": "f", "arguments": {"userId": 7}}'
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": CALL}]}
REQUEST = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [user("Q"), CALLING, {"role": "tool", "tool_call_id": "c", "content": "R"}],
}
OLDER_REQUEST = {
    "functions": [FUNCTION],
    "messages": [
        user("Q"),
        {"role": "assistant", "function_call": CALL},
        {"role": "function", "name": "f", "content": "R"},
    ],
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return tiny_tokenizer(tmp_path_factory.mktemp("agent"), TEMPLATE, WITH_JSON)


def text(ids):
    return "".join(WITH_JSON[id] for id in ids).replace("▁", " ").strip(" ")


@pytest.mark.parametrize("body", [REQUEST, OLDER_REQUEST, {key: json.dumps(REQUEST[key]) for key in REQUEST}])
def test_tools_and_calls_reach_the_template_with_their_own_spelling(tmp_path, agent, body):
    (request,) = load(save(tmp_path, jsonl({"request": body})), agent).requests
    (named,) = load(save(tmp_path, jsonl({"log": body})), agent, prompt_column="log.messages").requests
    assert named.prompt_ids.tolist() == request.prompt_ids.tolist()
    turns = f"user:Q<end>\n\nassistant:{CALL_TEXT}<end>\n\ntool:R<end>\n\nassistant:"
    assert text(request.prompt_ids).replace("<end> ", "<end>") == json.dumps(FUNCTION) + turns


@pytest.mark.parametrize(
    ("message", "reason", "expected"),
    [
        (CALLING, "tool_calls", CALL_TEXT + "<end>"),
        (assistant("A") | {"reasoning_content": "Hm."}, "stop", "Hm.A<end>"),
        (assistant("") | {"reasoning": "Hm."}, "length", "Hm."),
    ],
)
def test_an_answers_calls_and_reasoning_are_replayed(tmp_path, agent, message, reason, expected):
    row = {"body": REQUEST, "response": {"choices": [{"message": message, "finish_reason": reason}]}}
    workload = load(save(tmp_path, jsonl(row)), agent, replay=True)
    assert (text(workload.requests[0].response_ids), workload.retokenized) == (expected, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TOOLS, "", "holds tools, which the chat template .* leaves out"),
        (CALLS, "", "holds tool calls, which"),
        ("in messages", "in messages if m.role != 'tool'", "holds tool results, which"),
        ("m.content }}", "m.content if not m.tool_calls }}", "holds text beside a tool call, which"),
        (THOUGHT, "", "holds reasoning, which"),
        ("%}assistant:{%", "%}assistant:think{%", "not write this answer as a continuation"),
    ],
)
def test_what_a_template_would_drop_is_refused(tmp_path, old, new, message):
    tokenizer = tiny_tokenizer(tmp_path / "tokenizer", TEMPLATE.replace(old, new), WITH_JSON)
    row = REQUEST | {"response": CALLING | {"content": "A", "reasoning_content": "Hm."}}
    with pytest.raises(InputError, match=f"line 1: .*{message}.*`prompt_ids`"):
        load(save(tmp_path, jsonl(row)), tokenizer, replay=True)


def test_tools_need_a_template_and_count_in_the_hash(tmp_path, agent):
    path = save(tmp_path, jsonl(REQUEST))
    with pytest.raises(InputError, match="holds tools, which only a chat template"):
        load(path, agent, chat_template=False)
    assert load(path, agent).sha256 != load(save(tmp_path, jsonl(REQUEST | {"tools": []})), agent).sha256
