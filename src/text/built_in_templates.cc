#include "text/built_in_templates.h"

namespace katydid {
namespace {

// A reply opens with <think> where the model is to reason, and with </think> where it is not. Reasoning is
// kept only since the last user message, so that it lasts through a round of tool calls.
constexpr std::string_view kDeepseekV32 = R"jinja(
{%- set reasons = thinking if thinking is defined else enable_thinking is defined and enable_thinking -%}
{%- set turns = namespace(last_user=-1, opening=0) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {%- set turns.last_user = loop.index0 -%}
  {%- elif message.role in ['system', 'developer'] and turns.opening == loop.index0 -%}
    {%- set turns.opening = loop.index -%}
  {%- endif -%}
{%- endfor -%}

{%- macro open_reply(index, reasoning) -%}
  {%- set previous = messages[index - 1].role if index > 0 else '' -%}
  {{- '\n\n' if previous == 'tool' else '<｜Assistant｜>' -}}
  {{- '<think>' if reasoning else '</think>' -}}
{%- endmacro -%}

{{- '<｜begin▁of▁sentence｜>' -}}
{{- messages[:turns.opening] | map(attribute='content') | join('\n\n') -}}
{%- if tools -%}
  {{- '\n\n## Tools\n\n' -}}
  {{- 'The functions listed below are at your disposal. To call one or more, end your reply with a block of ' -}}
  {{- 'this form:\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="$FUNCTION_NAME">\n' -}}
  {{- '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n' -}}
  {{- '...\n</｜DSML｜invoke>\n...\n</｜DSML｜function_calls>\n\n' -}}
  {{- 'Give a string as it is, with no quotes or escapes, and mark it string="true". Give any other value as ' -}}
  {{- 'JSON, and mark it string="false".\n\n' -}}
  {{- 'What the functions return comes back between <function_results> and </function_results>. When thinking ' -}}
  {{- 'is on, reason about it between <think> and </think> before you go on.\n\n' -}}
  {{- 'The functions, in JSONSchema format:\n<functions>\n' -}}
  {%- for tool in tools -%}
    {{- (tool.function if tool.function is defined else tool) | tojson ~ '\n' -}}
  {%- endfor -%}
  {{- '</functions>\n' -}}
{%- endif -%}

{%- for message in messages -%}
  {%- if message.role in ['system', 'developer'] -%}
    {{- message.content if loop.index > turns.opening else '' -}}
  {%- elif message.role == 'user' -%}
    {{- open_reply(loop.index0, false) if not loop.first and loop.previtem.role in ['user', 'tool'] else '' -}}
    {{- '<｜User｜>' + message.content -}}
  {%- elif message.role == 'tool' -%}
    {{- '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' else '' -}}
    {{- '\n<result>' + message.content + '</result>' -}}
    {{- '\n</function_results>' if loop.last or loop.nextitem.role != 'tool' else '' -}}
  {%- elif message.role == 'assistant' -%}
    {%- set reasoning = reasons and loop.index0 > turns.last_user -%}
    {{- open_reply(loop.index0, reasoning) -}}
    {{- (message.reasoning_content or '') + '</think>' if reasoning else '' -}}
    {{- message.content or '' -}}
    {%- if message.tool_calls -%}
      {{- '\n\n<｜DSML｜function_calls>\n' -}}
      {%- for call in message.tool_calls -%}
        {%- set arguments = call.function.arguments or {} -%}
        {{- '<｜DSML｜invoke name="' + call.function.name + '">\n' -}}
        {%- if arguments is mapping -%}
          {%- for name, value in arguments.items() -%}
            {{- '<｜DSML｜parameter name="' + name + '" string="' -}}
            {{- 'true">' + value if value is string else 'false">' + value | tojson -}}
            {{- '</｜DSML｜parameter>' + ('' if loop.last else '\n') -}}
          {%- endfor -%}
        {%- else -%}
          {{- arguments -}}
        {%- endif -%}
        {{- '\n</｜DSML｜invoke>\n' -}}
      {%- endfor -%}
      {{- '</｜DSML｜function_calls>' -}}
    {%- endif -%}
    {{- '<｜end▁of▁sentence｜>' -}}
  {%- else -%}
    {{- raise_exception('DeepSeek-V3.2 knows no role ' + message.role) -}}
  {%- endif -%}
{%- endfor -%}
{{- open_reply(messages | length, reasons) if add_generation_prompt else '' -}}
)jinja";

}  // namespace

std::string_view built_in_template(std::string_view architecture) {
  return architecture == "DeepseekV32ForCausalLM" ? kDeepseekV32 : "";
}

}  // namespace katydid
