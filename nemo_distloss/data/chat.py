"""Reads messages, and writes a conversation as text through the tokenizer's chat template."""

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from nemo_distloss.data.records import Record

Message = dict[str, str]
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if loop.last and message.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def read_messages(record: Record, value: object, name: str, role: str) -> list[Message]:
    """A string is one message by ``role``."""
    if isinstance(value, str):
        return [{"role": role, "content": record.text(value, name)}]
    messages = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            raise record.error(f"{name} must be a string, a message or a list of messages, got {str(value)[:60]}")
        message = Record(item, record.source, record.line)
        speaker = record.text(message.require("role", "from"), f"a role in {name}").strip().lower()
        if speaker not in _ROLES:
            raise record.error(f"{name} has the role {speaker!r}, which is none of {', '.join(_ROLES)}")
        content = record.text(message.require("content", "value"), f"a message in {name}")
        messages.append({"role": _ROLES[speaker], "content": content})
    return messages


def render(
    record: Record, tokenizer: PreTrainedTokenizerBase, context: list[Message], replies: list[list[Message]]
) -> tuple[str, list[str]]:
    """The text of the prompt, and the text that each reply adds to it."""
    options = {"tokenize": False, "chat_template": None if tokenizer.chat_template else PLAIN_TEMPLATE}
    try:
        start = tokenizer.apply_chat_template(context, add_generation_prompt=True, **options)
        wholes = [tokenizer.apply_chat_template(context + reply, **options) for reply in replies]
    except TemplateError as error:
        raise record.error(f"the chat template refuses this conversation: {error}") from None
    if not all(whole.startswith(start) for whole in wholes):
        raise record.error(
            "the chat template writes the prompt differently once it is answered, so it cannot be masked"
        )
    return start, [whole[len(start) :] for whole in wholes]
