"""Small chat templates, one for each way in which real ones treat tools."""

from tests.tiny import CHAT_TEMPLATE


def _template(call, check=""):
    return (
        "{% for tool in tools or [] %}tool: {{ tool.function.name }}\n{% endfor %}"
        "{% for message in messages %}" + check + "{{ message.role }}:\n{{ message.content }}"
        "{% for call in message.tool_calls or [] %}{% set name = call.function.name %}"
        "{% set arguments = call.function.arguments %}" + call + "{% endfor %}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


IGNORES_TOOLS = CHAT_TEMPLATE
IGNORES_CALLS = _template("")
TAGGED = _template('<call>\n{"name": "{{ name }}", "arguments": {{ arguments|tojson }}}\n</call>')
BARE_JSON = _template('{"name": "{{ name }}", "parameters": {{ arguments|tojson }}}')
MARKERS = _template("<item_1>{{ name }}<item_2>{{ arguments|tojson }}")
NOT_JSON = _template(
    "<call {{ name }}>{% for key in arguments %}{{ key }}={{ arguments[key] }}{% endfor %}</call>"
)
SHORT_IDS = _template(
    '[CALLS] [{"name": "{{ name }}", "arguments": {{ arguments|tojson }}, "id": "{{ call.id }}"}]',
    check="{% for id in (message.tool_calls or [])|map(attribute='id')|list"
    " + ([message.tool_call_id] if message.role == 'tool' else []) %}"
    "{% if id|length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
    "{% if message.role == 'tool' %}({{ id }}) {% endif %}{% endfor %}",
)
