"""Chat templates written for these tests, each with the habits of one family of published templates."""
# ruff: noqa: E501

HEADERS = r"""{{- bos_token }}
{%- if date is not defined %}{% set date = '1 Jan 2030' %}{% endif %}
{%- set preamble = '' %}
{%- if messages[0].role == 'system' %}
    {%- set preamble = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
[system] {{ date }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool|tojson(indent=4) }}
    {% endfor %}
{% endif %}
{{ preamble + eos_token }}
{% for turn in messages %}
[{{ turn.role }}]
    {% if 'tool_calls' in turn %}
        {% if turn.tool_calls|length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
        {{- {'name': turn.tool_calls[0].function.name, 'with': turn.tool_calls[0].function.arguments}|tojson }}
    {% else %}
        {{- turn.content|trim + eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]
{% endif %}
"""

ALTERNATING = r"""
{%- set spoken = messages|rejectattr('role', 'in', ['system', 'tool'])|rejectattr('tool_calls', 'defined')|list %}
{%- for turn in spoken if (turn.role == 'user') != (spoken.index(turn) is even) %}
  {{- raise_exception('Speakers must take turns, and "' ~ turn.role ~ '" did not.') }}
{%- endfor %}
{%- set questions = messages|selectattr('role', 'equalto', 'user')|list %}
{{- bos_token }}
{%- for turn in messages %}
  {%- if tools and turn == questions[-1] %}<tools>{{ tools|map(attribute='function')|list|tojson }}{% endif %}
  {%- for call in turn.tool_calls %}
    {%- if call.id|length != 9 %}{{ raise_exception('An id has nine letters.') }}{% endif %}
    {{- (call.function|tojson)[:-1] + ', "id": "' + call.id + '"}' }}
  {%- else %}
    {{- '<' + turn.role[0]|upper + '> ' + turn.content + (eos_token if turn.role == 'assistant' else '') }}
  {%- endfor %}
{%- endfor %}"""

REASONING = r"""{%- macro text_of(content) %}
    {%- if content is string %}{{ content }}
    {%- elif content is iterable and content is not mapping %}
        {%- for part in content if part.type == 'text' %}{{ part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{%- set state = namespace(question=-1) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role == 'user' %}{% set state.question = messages|length - loop.index %}{% break %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ tool|tojson(ensure_ascii=False) ~ '\n' }}{% endfor %}
{%- for turn in messages %}
    {%- set pieces = text_of(turn.content).split('</think>') %}
    {%- if turn.role != 'tool' or loop.previtem.role != 'tool' %}{{ '<|' ~ turn.role ~ '|>\n' }}{% endif %}
    {%- if loop.index0 > state.question and pieces|length > 1 %}
        {{- '<think>' + pieces[0].removeprefix('<think>').strip('\n') + '</think>' }}
    {%- endif %}
    {%- generation %}{{ pieces[-1].lstrip('\n') }}{% endgeneration %}
    {%- for call in turn.tool_calls|default([], true) %}
        {%- for key, value in call.function.arguments|items %}
            {{- '<%s.%s>'|format(call.function.name, key) ~ (value|tojson|safe if value is mapping else value|string) }}
        {%- endfor %}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}"""

TYPED = r"""{%- macro type_of(schema) -%}
  {%- if schema.enum -%}{{ schema.enum|map('tojson')|join(' | ') }}
  {%- elif schema.type == 'array' -%}{{ type_of(schema['items']) }}[]
  {%- elif schema.properties -%}
    {%- set fields %}
      {% for name, field in schema.properties|dictsort %}
{{ name }}{{ '?' if name not in schema.get('required', []) }}: {{ type_of(field) }}{{ ' = {}'.format(field.default) if 'default' in field }},
      {% endfor %}
    {% endset -%}
    {{ '{\n' + fields|indent(2, true) + '}' }}
  {%- else -%}{{ schema.type|default('any')|upper }}
  {%- endif -%}
{%- endmacro -%}
{% for tool in tools if tool.type == 'function' %}
{{ tool.function.name }}({{ type_of(tool.function.parameters) }}) // {{ tool.function.description|e }}
{% endfor %}
{% for document in documents or [] %}{{ loop.index0 }}. {{ document }}
{% endfor %}
{% for turn in messages %}<｜{{ turn.role|title }}｜>{{ turn.content or turn.tool_calls }}{% endfor %}"""

STYLES = {"headers": HEADERS, "alternating": ALTERNATING, "reasoning": REASONING, "typed": TYPED}
