"""A tiny model whose tokens are bytes, and a server on which it says what a test wants."""

import contextlib
import itertools
import json

from running_server import serving, wait_until
from tokenizers import BertWordPieceTokenizer, Tokenizer, decoders, models

SPECIAL = ["</s>", "<pad>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 4096,
    "eos_token_id": 256,
}

# How each family writes the function `f` of a call.
AS_JSON = "{{ f.arguments | tojson }}"
EACH = "{% for key, value in f.arguments.items() %}"
STYLES = {
    "qwen": '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + AS_JSON + "}\n</tool_call>",
    "qwen3_coder": "<tool_call>\n<function={{ f.name }}>\n"
    + EACH
    + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama3": '{"name": "{{ f.name }}", "parameters": ' + AS_JSON + "}",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]" + AS_JSON,
    "deepseekv3": "<\uff5ctool▁call▁begin\uff5c>function<\uff5ctool▁sep\uff5c>{{ f.name }}\n```json\n"
    + AS_JSON
    + "\n```<\uff5ctool▁call▁end\uff5c>",
    "deepseekv31": "<\uff5ctool▁call▁begin\uff5c>{{ f.name }}<\uff5ctool▁sep\uff5c>"
    + AS_JSON
    + "<\uff5ctool▁call▁end\uff5c>",
    "deepseekv32": '<\uff5cDSML\uff5cinvoke name="{{ f.name }}">'
    + EACH
    + '<\uff5cDSML\uff5cparameter name="{{ key }}" string="{{ (value is string) | lower }}">{{ value }}'
    + "</\uff5cDSML\uff5cparameter>{% endfor %}</\uff5cDSML\uff5cinvoke>",
    "glm45": "<tool_call>{{ f.name }}"
    + EACH
    + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
}


def chat_template(style, opening="<think>"):
    return (
        "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + STYLES[style] + "{% endfor %};"
        "{% endfor %}{% if add_generation_prompt %}assistant:"
        "{% if enable_thinking %}" + opening + "{% endif %}{% endif %}"
    )


def write_model(folder, template, words=(), special=(), **config):
    """Each of `words` and `special` becomes one token."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([*SPECIAL, *special])
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"vocab_size": tokenizer.get_vocab_size()} | config)
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def word_piece_tokenizer():
    tokens = ["[UNK]", "[CLS]", "[SEP]", "the", "t", "##e", "##ee", "'", "s", "o", "鱻"]
    return BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)}).to_str()


def write_encoder(folder, architecture):
    write_model(folder, None, architectures=[architecture], model_type="bert", id2label={0: "fit"})
    (folder / "tokenizer.json").write_text(word_piece_tokenizer())


@contextlib.contextmanager
def serving_script(build_dir, folder, template, reasoning="auto", calls="auto", key="", **model):
    """A running server with `tokenizer`, and with `say(text)`, which sets the reply to the next request."""
    tokenizer = write_model(folder, template, **model)
    serials = itertools.count()

    def say(reply):
        # The engine runs on for a moment after a stop string has ended a reply.
        wait_until(lambda: server.metric("num_running_reqs") == 0)
        tokens = tokenizer.encode(reply + "</s>").ids
        (folder / "reply").write_text(" ".join(map(str, [next(serials), *tokens])))

    with serving(build_dir / "scripted-server", folder, reasoning, calls, key) as server:
        server.tokenizer, server.say = tokenizer, say
        yield server
