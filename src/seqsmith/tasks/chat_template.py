"""Turns conversations into tokens with a model's chat template. Only the template can write a control token."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NoReturn

from seqsmith.text.conversations import Conversation, asking, from_pair, is_answer
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

# For a model that has no template: `PROMPT => ANSWER`. The arrow is one token in most vocabularies, and the spaces
# around it keep every tokenizer from merging it with the text.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ ' => ' + message.content + eos_token }}"
    "{% else %}{{ (message.role + ': ' if message.role != 'user' else '') + message.content }}"
    "{{ '\\n' if not loop.last and loop.nextitem.role != 'assistant' else '' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ ' =>' }}{% endif %}"
)
# Neither can occur in text, because each is half of a character.
_ESCAPE, _SLOT = "\ud800", "\ud801"
_TODAY = date(2024, 7, 26)  # for a template that asks. The true date would make each day's tokens different.


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _compiled(source: str) -> Any:
    """Compile a template as transformers does. It comes with a model from anywhere, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
    # Some templates mark their answers with a tag of transformers' own. Here the answers are found without it.
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return jinja.from_string(source)


@lru_cache(maxsize=2)
def chat_template(source: str | None, vocab: Vocabulary) -> "ChatTemplate":
    return ChatTemplate(source or PLAIN_TEMPLATE, vocab)


class ChatTemplate:
    def __init__(self, source: str, vocab: Vocabulary) -> None:
        self._source, self._vocab = source, vocab
        self._markers = {vocab.piece(token): token for token in vocab.controls if len(vocab.piece(token)) > 1}
        patterns = {name: re.escape(name) for name in sorted(self._markers, key=len, reverse=True)}
        self._in_text = re.compile(f"(?={'|'.join(patterns.values())})(.)", re.DOTALL)
        self._space_after_markers = True  # whether text after a marker begins as a whole text does
        if isinstance(vocab, TokenizerVocabulary):
            self._space_after_markers = getattr(vocab.tokenizer.pre_tokenizer, "prepend_scheme", None) != "first"
            for added in vocab.tokenizer.get_added_tokens_decoder().values():
                if added.content in patterns:  # A marker may absorb the white space beside it.
                    patterns[added.content] = r"\s*" * added.lstrip + patterns[added.content] + r"\s*" * added.rstrip
        self._text_tokens = lru_cache(maxsize=64)(self._encode_text)  # A template's own text is in every example.
        self._marker = re.compile(f"({'|'.join(patterns.values())})")

    @cached_property
    def _template(self) -> Any:
        return _compiled(self._source)

    def _render(self, conversation: Conversation, turns: int | None = None) -> str:
        """Return the whole conversation, or its first `turns` messages and what invites the answer to them."""
        vocab, messages = self._vocab, conversation["messages"][:turns]
        tokens = {"bos_token": vocab.piece(vocab.bos), "eos_token": vocab.piece(vocab.eos)}
        tools, invited = conversation.get("tools"), turns is not None
        try:
            if (tools or any(one.get("tool_calls") for one in messages)) and "tool" not in self._source:
                _refuse("it has no way to write tools")
            return self._template.render(tokens, messages=messages, tools=tools, add_generation_prompt=invited)
        except Exception as error:  # A template is a program, and may fail in any way.
            begins = next((one["content"] for one in messages if one["role"] == "user"), "").replace(_SLOT, "")
            where = f" on the conversation that begins {begins[:60]!r}" if len(begins) > 1 else ""
            raise UserError(f"the model's chat template fails{where}: {error}") from None

    def _escaped(self, value: Any) -> Any:
        """Break up the names of control tokens in the user's text, so that they are not found in the rendered text."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self._in_text.sub(rf"\1{_ESCAPE}", value) if isinstance(value, str) else value

    def _encode_text(self, text: str, follows: bool) -> list[int]:
        return self._vocab.encode_after(text) if follows else self._vocab.encode([text])[0]

    def _encode(self, parts: Sequence[str]) -> list[list[int]]:
        """Encode each part of a rendered text. None shares a token with the next, as a prompt cannot with an answer."""
        encoded, follows = [], False
        for part in parts:
            encoded.append(tokens := list[int]())
            for place, text in enumerate(self._marker.split(part)):
                if place % 2:
                    tokens.append(self._markers[text if text in self._markers else text.strip()])
                    follows = not self._space_after_markers
                elif text:
                    tokens += self._text_tokens(text.replace(_ESCAPE, ""), follows)
                    follows = True
        return encoded

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """What the template writes between the invitation to answer and the answer, and the marker that ends it."""
        conversation = from_pair("a", _SLOT)
        before, _, after = self._render(conversation).partition(_SLOT)
        if not (end := self._marker.search(after)):
            raise UserError(
                "the model's chat template puts no control token after an answer, so the model could not learn to "
                "stop. Give another in --model.chat-template."
            )
        invitation = self._render(conversation, 1)
        return before.removeprefix(invitation) if before.startswith(invitation) else "", end[0].strip()

    @property
    def stop(self) -> int:
        """The token that ends an answer."""
        return self._markers[self._around_answer[1]]

    @property
    def spaces_answers(self) -> bool:
        return self._around_answer[0].endswith(" ")

    def _parts(self, conversation: Conversation, stops: re.Pattern[str]) -> list[str]:
        """Return the rendered conversation in parts: what is given, the first answer, what is given next, and so on."""
        text, messages, bounds = self._render(conversation), conversation["messages"], [0]
        for turn, message in enumerate(messages):
            if not is_answer(message):
                continue
            if not text.startswith(given := self._render(conversation, turn)):
                # The template writes the turns so far differently once more have followed.
                slotted = [*messages[:turn], {"role": "assistant", "content": _SLOT}, *messages[turn + 1 :]]
                given = self._render(conversation | {"messages": slotted}).partition(_SLOT)[0].rstrip(" ")
            if len(given) < bounds[-1] or not text.startswith(given) or not (end := stops.search(text, len(given))):
                raise UserError(f"the answer {message['content'][:60]!r} is not found in what the chat template writes")
            bounds += [len(given), end.end()]
        return [text[start:end] for start, end in pairwise(bounds)]

    def encode(self, conversations: Sequence[Conversation], stops: Sequence[int]) -> list[list[list[int]]]:
        """Return each conversation's tokens, in parts that are given and answered in turn. `stops` end an answer."""
        ends = re.compile("|".join(re.escape(self._vocab.piece(token)) for token in stops))
        return [self._encode(self._parts(self._escaped(one), ends)) for one in conversations]

    def prompts(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        """Return the tokens after which the model writes its next answer."""
        return [self._encode([self._render(self._escaped(one), len(one["messages"]))])[0] for one in conversations]

    def frame(self, instruction: str) -> tuple[list[int], list[int]]:
        """Return the tokens before and after a prompt, up to the first word of its answer."""
        before, _, after = self._render(asking(self._escaped(instruction) + _SLOT), 1).partition(_SLOT)
        prefix, _, suffix = self._encode([before, "a", after + self._around_answer[0].rstrip(" ")])
        return prefix, suffix
