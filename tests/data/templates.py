"""Chat templates that behave as those of well-known models do, in the special tokens of ``marking``."""

_EACH = "{% for m in messages %}"
_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
_ALTERNATION = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)
_LAST_QUESTION = (
    "{% set at = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set at.question = loop.index %}{% endif %}{% endfor %}"
)

#: It applies tojson to the arguments, and knows no reasoning.
QWEN_2_5 = _TOOLS + _EACH + "<|{{ m.role }}|>{{ m.content or '' }}" + _CALLS + "<|end|>{% endfor %}" + _PROMPT

#: It keeps reasoning only after the last question, and gives a last answer an empty thought.
QWEN_3 = (
    _TOOLS + _LAST_QUESTION + _EACH + "<|{{ m.role }}|>{% set parts = (m.content or '').split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}"
    "{% if m.role == 'assistant' and loop.index > at.question and (thought or loop.last) %}"
    "<think> {{ thought }} </think>{% endif %}{{ parts[-1] }}" + _CALLS + "<|end|>{% endfor %}" + _PROMPT
)

#: It trims each text, and writes either a message's first call or its text.
LLAMA_3 = (
    "<s>" + _TOOLS + _EACH + "<|{{ m.role }}|>{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}"
    "{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}" + _PROMPT
)

#: It checks the order of roles, puts the tools before the last question, and the system prompt into an open one.
MISTRAL = (
    "<s>"
    + _ALTERNATION
    + _LAST_QUESTION
    + _EACH
    + "{% if m.role == 'user' %}{{ tools | tojson if tools and loop.index == at.question }}"
    "[{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% elif m.role == 'tool' %}<|tool|>{{ m.content }}"
    "{% elif m.role == 'assistant' %} {{ m.content or '' }}" + _CALLS + "</s>{% endif %}{% endfor %}"
)

#: It checks the order of roles, and knows neither tools nor a system prompt, which it passes over.
GEMMA = (
    _ALTERNATION
    + "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}"
    + _PROMPT
)

#: It cuts the reasoning from every answer, and opens a thought in the prompt. A call needs a null and a string.
DEEPSEEK_R1 = (
    _EACH + "<|{{ m.role }}|>{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ c.function.name + '(' + c.function.arguments + ')' }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)

#: Reasoning has a field, only a last answer has it, and a last answer ends in another token than an earlier one.
GPT_OSS = (
    _TOOLS + _EACH + "<|{{ m.role }}|>{% set is_final = loop.last and m.role == 'assistant' %}"
    "{{ 'analysis:' ~ m.thinking ~ ';' if m.thinking and is_final }}{{ '' + m.content }}"
    + _CALLS
    + "{{ '</s>' if is_final and not m.tool_calls else '<|end|>' }}{% endfor %}"
    + _PROMPT
)

#: Nothing ends a turn, so the model stops at the next header.
GLM = _TOOLS + _EACH + "<|{{ m.role }}|>{{ m.content or '' }}" + _CALLS + "{% endfor %}" + _PROMPT

ALL = {name: template for name, template in dict(vars()).items() if name.isupper() and not name.startswith("_")}
