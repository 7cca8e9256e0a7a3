"""Conversations, tool calls and API responses, brought into the form that chat templates take."""

import json
import reprlib
from typing import Any

from specbench.decode.requests import Tokens
from specbench.errors import InputError
from specbench.workloads.records import plain_name
from specbench.workloads.values import as_ids, as_list, as_object, as_text, field, is_blank, wrong

Message = dict[str, Any]  # a `role` and a `content`; around tools also `tool_calls`, `tool_call_id`, `name`
Response = str | Tokens | Message  # a message only if it holds more than text

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}


def role_of(key: str, message: Any) -> str:
    role = field(message, "role", "from")
    if role is None:
        raise wrong(key, message, 'messages such as {"role": "user", "content": "Hello"}')
    if not isinstance(role, str) or plain_name(role) not in ROLES:
        raise wrong("role", role, "system, user, assistant or tool")
    return ROLES[plain_name(role)]


def as_message(message: Any, role: str) -> Message:
    calls = [_as_call(call) for call in _listed(message, "tool_calls", "function_call")]
    content = field(message, "content", "value")
    parts = content if isinstance(content, list) else [] if calls and content is None else [content]
    extra: Message = _texts(message, "tool_call_id", "name") if role == "tool" else {}
    extra |= {"tool_calls": calls} if calls else {}
    return {"role": role, "content": "".join(map(_part_text, parts)), **extra}


def as_answer(message: Any) -> str | Message:
    """The model wrote its reasoning too, so a replay must not leave that out."""
    answer = as_message(message, "assistant")
    if not is_blank(reasoning := field(message, "reasoning_content", "reasoning")):
        answer["reasoning_content"] = as_text("reasoning_content", reasoning)
    return answer["content"] if answer.keys() == {"role", "content"} else answer


def as_tools(body: Any) -> tuple[dict[str, Any], ...]:
    tools = _listed(body, "tools", "functions")
    if not all(isinstance(tool, dict) for tool in tools):
        return ()  # an extra column, such as a list of names
    if tools and is_blank(field(body, "tools")):
        tools = [{"type": "function", "function": function} for function in tools]
    for tool in tools:
        as_text("tools: name", field(field(tool, "function") or tool, "name"))
    return tuple(_plain_json("tools", tools))


def as_response(key: str, value: Any) -> tuple[Response, Any]:
    """The response, and the finish reason if `value` is an API's response that states one."""
    if isinstance(value, str) and '"finish_reason"' in value and _is_completion(as_object(value)):
        value = as_object(value)
    value = as_object(field(value, "body")) or value
    reason = None
    answers = field(value, "choices", "output") if isinstance(value, dict) else value
    if isinstance(answers, list) and answers and isinstance(answers[0], dict):
        # The Responses API lists the model's reasoning as an item, but withholds its text.
        answers = [each for each in answers if field(each, "type") != "reasoning"] or answers
        if len(answers) > 1:
            raise InputError(f"`{key}` holds {len(answers)} answers; give each a row of its own.")
        reason = field(answers[0], "finish_reason")
        value = field(answers[0], "message", "text")
        value = answers[0] if value is None else value
    if isinstance(value, list):
        return as_ids(key, value), reason
    if not isinstance(value, dict):
        return as_text(key, value), reason
    if field(value, "content", "value", "tool_calls", "function_call") is None:
        raise InputError(f"`{key}` holds no answer, but {json.dumps([*value])[:80]}; remove failed requests.")
    return as_answer(value), reason


def _is_completion(value: Any) -> bool:
    """Logs and tables often hold the API's object as JSON text. A model's own JSON must stay text."""
    choices = field(field(value, "body") or value, "choices")
    return isinstance(choices, list) and any(field(choice, "finish_reason") for choice in choices)


def _listed(holder: Any, key: str, older_key: str) -> list[Any]:
    value: Any = next((each for name in (key, older_key) if not is_blank(each := field(holder, name))), [])
    if isinstance(value, str) and value.lstrip().startswith("["):
        return as_list(key, value)
    return value if isinstance(value, list) else [as_object(value)] if as_object(value) else []


def _as_call(call: Any) -> dict[str, Any]:
    """The API gives the arguments as JSON text, and templates expect an object."""
    function = field(call, "function") or call
    name, given = as_text("tool_calls: name", field(function, "name")), field(function, "arguments")
    arguments = {} if is_blank(given) else as_object(given)
    if arguments is None:
        raise wrong("arguments", given, "a JSON object")
    function = {"name": name, "arguments": _plain_json("arguments", arguments)}
    return {**_texts(call, "id"), "type": "function", "function": function}


def _texts(holder: Any, *keys: str) -> dict[str, str]:
    return {key: as_text(key, value) for key in keys if (value := field(holder, key)) is not None}


def _plain_json(key: str, value: Any) -> Any:
    try:
        as_text(key, json.dumps(value, ensure_ascii=False))
    except (TypeError, RecursionError):
        raise InputError(f"`{key}` gives a key twice, or holds what JSON cannot; mend it.") from None
    return value


def _part_text(part: Any) -> str:
    if isinstance(part, dict) and field(part, "text") is None:
        raise InputError(f"`content` has a part of type {reprlib.repr(field(part, 'type'))}; give text only.")
    return as_text("content", field(part, "text") if isinstance(part, dict) else part)
