"""Reads the chat template that ``data.chat_template`` names."""

import json
import re

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from nemo_distloss.data.files.text import blocks, existing_file


def read_chat_template(name: str) -> str:
    """A Jinja file's text, or the ``chat_template`` of a JSON file such as ``tokenizer_config.json``."""
    path = existing_file(name)
    template = "".join(blocks(path))
    if path.suffix.lower() == ".json":
        try:
            template = json.loads(template)["chat_template"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} is not a JSON object with a 'chat_template'") from None
    if not isinstance(template, str) or "messages" not in template:
        raise ValueError(f"{path} does not hold one chat template: a Jinja text that writes 'messages'")
    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno} of the chat template: {error.message}") from None
    return re.sub(r"%}\s+\Z", "%}\n", template)  # an editor's empty lines at the end would follow every prompt
