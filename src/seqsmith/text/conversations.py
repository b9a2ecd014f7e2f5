"""Conversations as data sets write them, and as the two texts of a pair, in which they travel to the model."""

import json
from typing import Any

Message = dict[str, Any]
Conversation = dict[str, Any]  # its `messages`, and the `tools` that may be called in it, if there are any

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_SPEAKERS = ("user", "assistant")
_TURNS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
_PACKED, _BETWEEN_ANSWERS = '\0{"messages"', "\0"


def is_answer(message: Message) -> bool:
    """Return whether a message is trained on. A `weight` of 0 makes an assistant's message mere context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def asking(prompt: str) -> Conversation:
    return {"messages": [{"role": "user", "content": prompt}]}


def _message(given: Any) -> Message:
    """Return a message in the form that chat templates take. It may be in OpenAI's form or in ShareGPT's."""
    if not isinstance(given, dict):
        raise ValueError("a message must have a role and a content")
    message = {key: value for key, value in given.items() if value is not None}  # Parquet gives each message every key.
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", ""))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if (role := str(role).strip().lower()) not in _ROLES:
        raise ValueError(f"a message's role must be system, user, assistant or tool, not {role}")
    if not isinstance(content, str | int | float):  # An answer that is a label may have been saved as a number.
        raise ValueError("a message's content must be text")
    return {"role": _ROLES[role], "content": str(content).replace("\r\n", "\n").strip()} | message


def _messages(given: Any, role: str) -> list[Message]:
    """Return a list of messages, or a text as the one message of this role."""
    return list(map(_message, given if isinstance(given, list) else [{"role": role, "content": given}]))


def _fields(record: Any) -> dict[str, Any]:
    """Return a record's fields by their names in lower case, since a spreadsheet's header may have capitals."""
    return {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def _keys(record: dict[str, Any]) -> tuple[str, ...]:
    """Return the field that holds a record's messages, or the two that hold its prompt and its answer."""
    listed: list[tuple[str, ...]] = [(key,) for key in _TURNS if isinstance(record.get(key), list)]
    return next(iter(listed or [pair for pair in _PAIRS if record.keys() >= set(pair)]), ())


def is_conversation(record: Any) -> bool:
    return bool(_keys(_fields(record)))


def conversation_in(record: Any) -> Conversation:
    """Return the conversation, or the prompt and its answer, that a record holds. Anything else is a ValueError."""
    if not (keys := _keys(record := _fields(record))):
        raise ValueError("a record must have `messages`, or a `prompt`")
    given = record[keys[0]]
    if keys[0] == "instruction" and (material := record.get("input") or record.get("context")):
        given = f"{given}\n\n{material}"
    messages = _messages(given, "user")
    if len(keys) == 2:
        context = [message | {"weight": 0} if is_answer(message) else message for message in messages]
        messages = context + _messages(record[keys[1]], "assistant")
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages = _messages(record["system"], "system") + messages
    tools = json.loads(tools) if isinstance(tools := record.get("tools") or None, str) else tools
    return {"messages": messages} | ({"tools": tools} if tools else {})


def question_in(prompt: Any, system: str | None = None) -> Conversation:
    """Return what is to be answered, of a text, a list of messages or a record. An answer at its end is left out."""
    if isinstance(prompt, dict):
        record = {"completion": "", "output": ""} | prompt
    else:
        record = {"messages": prompt} if isinstance(prompt, list) else asking(prompt)
    conversation = conversation_in(record | ({"system": system} if system else {}))
    while conversation["messages"] and conversation["messages"][-1]["role"] == "assistant":
        conversation["messages"].pop()
    return conversation


def as_pair(conversation: Conversation) -> tuple[str, str]:
    """Return all that is given, and all that is answered. One prompt and its answer are just those two texts.

    So held-out examples are told apart by what they ask, and bits per byte count the answers, as for any pair.
    """
    messages = [dict(message) for message in conversation["messages"]]
    while messages and not is_answer(messages[-1]):
        messages.pop()
    if messages and is_answer(messages[0]):  # a greeting, which answers nothing
        messages[0]["weight"] = 0
    turns = list(filter(is_answer, messages))
    if not turns or not all(one["content"] or one.get("tool_calls") for one in messages if one["role"] in _SPEAKERS):
        return "", ""
    answers = [
        turn.pop("content") if turn["content"] else json.dumps(turn["tool_calls"], default=str) for turn in turns
    ]
    given = conversation | {"messages": messages}
    if given == {"messages": [*asking(messages[0]["content"])["messages"], {"role": "assistant"}]}:
        return messages[0]["content"], answers[0]
    joined = _BETWEEN_ANSWERS.join(answer.replace(_BETWEEN_ANSWERS, "") for answer in answers)
    return "\0" + json.dumps(given, ensure_ascii=False, default=str), joined


def from_pair(given: str, answered: str) -> Conversation:
    """Undo `as_pair`."""
    if not given.startswith(_PACKED):
        return {"messages": [*asking(given)["messages"], {"role": "assistant", "content": answered}]}
    conversation = json.loads(given[1:])
    for message, answer in zip(
        filter(is_answer, conversation["messages"]), answered.split(_BETWEEN_ANSWERS), strict=True
    ):
        message.setdefault("content", answer)
    return conversation
