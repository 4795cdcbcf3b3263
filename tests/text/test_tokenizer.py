"""Compares token ids and decoded text with the `tokenizers` library and with transformers."""

import functools
import json
import random
import subprocess
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

REAL_TOKENIZERS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "FacebookAI/roberta-base",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-multilingual-cased",
]

SAMPLE = (
    "the|quick|Brown|FOX|it's|I'LL|we'Ve|'ſ|don’t|camelCaseHTTPServer|total=1234567!!! it's...|3.14159|0x1F|"
    "def f(x):\n    return x|a/b/\n|größe|İstanbul|ΟΔΟΣ|e\u0301|a\u0323\u0307|a\u0307\u0323|Привет мир|"
    "مرحبا ٣٤|שלום|नमस्ते|สวัสดี|你好，世界。|こんにちはカタカナ|한국어|\u1112\u1161\u11ab|가\u11a7|ﬁ½²Ⅷ|Ａｂ１|"
    "🦩 鱻 𝄞|👩\u200d👩\u200d👧|🇩🇪|❤\ufe0f|\ufffd|\ufeff|\u200b|\u180e|\x00|\x1c|\x7f|▁|▁▁|Ġ|<0x0A>|<|$+^`~|"
    "ǅ|Ⓐ"
)
PHRASES = SAMPLE.split("|")
SPACES = ["", "", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\x85", "\u3000"]
BLOCKS = [(0, 0x7F), (0x80, 0x52F), (0x590, 0xEFF), (0x1E00, 0x30FF), (0x4E00, 0xD7FF), (0x1F300, 0x1FAFF)]
EVERY_CHARACTER = [chr(code) for code in range(0x32400) if not 0xD800 <= code < 0xE000]


@functools.cache
def mixed_texts(count, tokens=(), only_old_characters=False):
    """Seeded strings in many scripts, with `tokens` and parts of them scattered in."""
    generator = random.Random(count)

    def fragment():
        draw = generator.random()
        if draw < 0.1 and tokens:
            return generator.choice(tokens)[: generator.choice([None, None, None, -1])]
        if draw < 0.65:
            return generator.choice(PHRASES)
        if draw < 0.95:
            first, last = generator.choice(BLOCKS)
            letters = [chr(generator.randint(first, last)) for _ in range(generator.randint(1, 5))]
        else:
            letters = [generator.choice(EVERY_CHARACTER)]
        return "".join(filter(is_old, letters) if only_old_characters else letters)

    def text():
        parts = [fragment() + generator.choice(SPACES) for _ in range(generator.randint(0, 8))]
        return generator.choice(SPACES) + "".join(parts)

    return [text() for _ in range(count)]


def is_old(character):
    """Punctuation, StripAccents, Lowercase and scripts follow another Unicode version in `tokenizers`."""
    return unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) != "Cn"


@pytest.fixture
def probe(build_dir):
    def run(folder, texts=(), ids=(), pairs=()):
        request = json.dumps({"texts": texts, "ids": ids, "pairs": pairs})
        command = [build_dir / "tokenizer-probe", folder]
        result = subprocess.run(command, input=request, capture_output=True, encoding="utf-8", check=False)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def compare(probe, tmp_path):
    """compare(reference, texts) checks the ids of the texts, and the text of those and of random ids."""

    def run(reference, texts, folder=None):
        if folder is None:
            folder = tmp_path
            reference.save(str(folder / "tokenizer.json"))
            reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
        ids = [reference.encode(text, add_special_tokens=i % 2 == 1).ids for i, text in enumerate(texts)]
        size = reference.get_vocab_size()
        generator = random.Random(0)
        # Broken runs of fallback bytes are decoded differently on purpose: see TokenDecoder.
        broken = {reference.token_to_id(f"<0x{byte:02X}>") for byte in range(128, 256)}
        draws = [generator.choices(range(size + 20), k=6) for _ in range(len(texts) // 10)]
        sequences = ids[1:] + [[token for token in draw if token not in broken] for draw in draws]
        reply = probe(folder, texts, sequences)
        assert reply["size"] == size
        for text, ours, theirs in zip(texts, reply["ids"], ids, strict=True):
            assert ours == theirs, ascii(text[:200])
        for index, (sequence, ours) in enumerate(zip(sequences, reply["texts"], strict=True)):
            assert ours == reference.decode(sequence, skip_special_tokens=index % 2 == 1), sequence[:50]

    return run


def contents_of_added_tokens(tokenizer):
    return tuple(token.content for token in tokenizer.get_added_tokens_decoder().values())


@pytest.mark.parametrize("name", REAL_TOKENIZERS)
def test_real_tokenizer(name, hub_model, compare):
    folder = hub_model(name, weights=False)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    compare(reference, mixed_texts(10_000, contents_of_added_tokens(reference)), folder)


@pytest.mark.parametrize("name", ["cross-encoder/ms-marco-MiniLM-L6-v2", "FacebookAI/roberta-base"])
def test_pairs_with_types_and_truncation(name, hub_model, probe):
    folder = hub_model(name, weights=False)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = mixed_texts(600)
    pairs = [(texts[i], texts[-i], 8 + i % 60) for i in range(len(texts))]
    for (first, second, limit), ours in zip(pairs, probe(folder, pairs=pairs)["pairs"], strict=True):
        # Told of a limit, `encode` stops early in each text, and so loses track of which is the longer.
        reference.no_truncation()
        whole = [reference.encode(text, add_special_tokens=False) for text in (first, second)]
        reference.enable_truncation(limit)
        theirs = reference.post_process(*whole)
        assert ours == [theirs.ids, theirs.type_ids.count(0)], ascii((first, second, limit))


@pytest.mark.parametrize("options", [{}, {"lowercase": False}, {"clean_text": False, "strip_accents": False}])
def test_bert_classes_of_every_character(options, compare):
    """Whether a character is dropped, is a space or stands alone shows in the ids of `a?a`."""
    reference = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}))
    reference.normalizer = normalizers.BertNormalizer(**options)
    reference.pre_tokenizer = pre.BertPreTokenizer()
    reference.decoder = decoders.WordPiece()
    compare(reference, [" ".join(f"a{letter}a" for letter in EVERY_CHARACTER)])


def split(expression, behavior="isolated", invert=False):
    return pre.Split(Regex(expression), behavior, invert)


def bytes_after(*steps):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def words_with_digits(digits):
    contractions = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    return rf"{contractions}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{BLANKS}"


BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER, LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?|\p{{N}}{{1,3}}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
)
WITH_MARKS = rf"{ENDING}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + BLANKS,
]
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
BOS = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
BYTE_LEVEL = {"decoder": decoders.ByteLevel(), "post_processor": processors.ByteLevel()}
FALLBACK = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
SENTENCE_PIECE = {
    "model": FALLBACK,
    "post_processor": BOS,
    "decoder": decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    ),
}
FAMILIES = {
    "llama2": SENTENCE_PIECE
    | {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
    "mistral": SENTENCE_PIECE | {"pre_tokenizer": pre.Metaspace(prepend_scheme="first", split=False)},
    "llama3": BYTE_LEVEL
    | {
        "model": {"ignore_merges": True},
        "pre_tokenizer": bytes_after(split(words_with_digits(r"\p{N}{1,3}"))),
        "post_processor": processors.Sequence([processors.ByteLevel(), BOS]),
    },
    "tekken": BYTE_LEVEL
    | {"model": {"ignore_merges": True}, "pre_tokenizer": bytes_after(split(TEKKEN)), "post_processor": BOS},
    "qwen": BYTE_LEVEL
    | {"normalizer": normalizers.NFC(), "pre_tokenizer": bytes_after(split(words_with_digits(r"\p{N}")))},
    "qwen3_5": BYTE_LEVEL
    | {"normalizer": normalizers.NFC(), "pre_tokenizer": bytes_after(split(WITH_MARKS))},
    "gpt_oss": BYTE_LEVEL | {"model": {"ignore_merges": True}, "pre_tokenizer": bytes_after(split(O200K))},
    "phi4": BYTE_LEVEL | {"pre_tokenizer": bytes_after(split(O200K, "removed", invert=True))},
    "gemma3": SENTENCE_PIECE
    | {
        "normalizer": normalizers.Replace(" ", "▁"),
        "pre_tokenizer": pre.Split(" ", "merged_with_previous"),
        "decoder": decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]),
    },
    "deepseek": BYTE_LEVEL
    | {"normalizer": normalizers.Sequence([]), "pre_tokenizer": bytes_after(*map(split, DEEPSEEK))},
    "glm": BYTE_LEVEL
    | {
        "model": {"ignore_merges": True},
        "pre_tokenizer": bytes_after(split(words_with_digits(r"\p{N}{1,3}"))),
        "post_processor": processors.TemplateProcessing(
            single="frame $A </s>",
            special_tokens=[{"id": "frame", "ids": [0, 1], "tokens": ["<unk>", "<s>"]}, ("</s>", 2)],
        ),
    },
    "falcon": BYTE_LEVEL
    | {
        "pre_tokenizer": pre.Sequence(
            [pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits(), split("[0-9][0-9][0-9]")]
        )
    },
}

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
FIRST = pre.Metaspace(prepend_scheme="first")
STEPS = {
    **{
        f"split-{behavior}-{invert}-{expression}": {"pre_tokenizer": split(expression, behavior, invert)}
        for behavior in BEHAVIORS
        for invert in (False, True)
        for expression in (r"[\se]", r"\d*")
    },
    **{
        f"metaspace-{scheme}-{cut}": {
            "model": FALLBACK,
            "pre_tokenizer": pre.Metaspace(prepend_scheme=scheme, split=cut),
            "decoder": decoders.Metaspace(prepend_scheme=scheme),
        }
        for scheme in ("always", "first", "never")
        for cut in (False, True)
    },
    **{
        name: {"normalizer": getattr(normalizers, name)(), "model": FALLBACK, "pre_tokenizer": FIRST}
        for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Strip", "StripAccents", "ByteLevel")
    },
    "replace": {"normalizer": normalizers.Replace(Regex(r"\s+"), "-"), "pre_tokenizer": FIRST},
    "strip-right": {"normalizer": normalizers.Strip(left=False), "model": FALLBACK},
    "first-after-split": {"pre_tokenizer": pre.Sequence([pre.WhitespaceSplit(), FIRST])},
    "prefix-space": BYTE_LEVEL | {"pre_tokenizer": pre.Sequence([pre.Digits(True), pre.ByteLevel(True)])},
    "split-string": {"pre_tokenizer": pre.Split(".", "merged_with_previous")},
    "delimiter": {"pre_tokenizer": pre.CharDelimiterSplit("e"), "decoder": decoders.Strip("t", 1, 0)},
    "whitespace": {"pre_tokenizer": pre.Whitespace(), "model": {"unk_token": "<unk>"}},
    "fused-unknown": {"pre_tokenizer": pre.Punctuation(), "model": {"unk_token": "<unk>", "fuse_unk": True}},
    "bert-frame": {"post_processor": processors.BertProcessing(("</s>", 2), ("<s>", 1))},
}

ADDED_TOKENS = [
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both é>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("<s>more", normalized=False),
    AddedToken("quick", single_word=True),
    AddedToken("Ünïcode token"),
    AddedToken("<｜User｜>", normalized=False),
    AddedToken("\n\n", normalized=False),
]


def train(pipeline):
    options = pipeline.get("model", {})
    tokenizer = Tokenizer(models.BPE(**options))
    for stage, step in pipeline.items():
        if stage != "model":
            setattr(tokenizer, stage, step)
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre.ByteLevel.alphabet(),
        limit_alphabet=400,
        show_progress=False,
    )
    tokenizer.train_from_iterator(mixed_texts(300), trainer)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    # "Brown" is a token that no merge makes, which only ignore_merges can reach.
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if options.get("byte_fallback") else []
    for token in ["Brown", *fallback]:
        vocabulary.setdefault(token, len(vocabulary))
    saved["model"]["merges"] = [pair for pair in saved["model"]["merges"] if "".join(pair) != "Brown"]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_family_pipeline(name, compare):
    reference = train(FAMILIES[name])
    compare(reference, mixed_texts(10_000, contents_of_added_tokens(reference), name == "falcon"))


@pytest.mark.parametrize("name", STEPS)
def test_step(name, compare):
    reference = train(STEPS[name])
    compare(reference, mixed_texts(600, contents_of_added_tokens(reference), only_old_characters=True))


def marking(expression):
    """A tokenizer whose ids show just where `expression` matches."""
    tokenizer = Tokenizer(models.BPE({"?": 0, "\U000f0000": 1}, [], unk_token="?"))
    tokenizer.normalizer = normalizers.Replace(Regex(expression), "\U000f0000")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


@pytest.mark.parametrize(
    "expression",
    [r"\p{L}", r"\p{N}", r"\p{M}", r"\p{P}", r"\p{S}", UPPER, LOWER, r"\s", r"[^\S]", r"\w", r"[\w]", r"\D"],
)
def test_class_of_every_character(expression, compare):
    compare(marking(expression), ["".join(EVERY_CHARACTER)])


@pytest.mark.parametrize(
    "expression",
    [
        r"^\s|\s$",
        r"\b",
        r"\B.",
        r"(?m:\s.)",
        r"\s.",
        r"\h{,2}",
        r"[^(\s|[.,!?…。])]+",
        r"[]a-]|{|[\x{41}-\u0046]",
        r"\p{Han}+|\p{^L}\P{N}",
        r"[^\r\n\p{L}]?+\p{L}++",
    ],
)
def test_regex_dialect(expression, compare):
    compare(marking(expression), mixed_texts(600, only_old_characters=True))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_form_of_every_character(form, compare):
    reference = train(
        BYTE_LEVEL | {"normalizer": getattr(normalizers, form)(), "pre_tokenizer": bytes_after()}
    )
    texts = [
        f"{letter}a\u0345{letter}\u0334{unicodedata.normalize('NFD', letter)}"
        for letter in EVERY_CHARACTER
        if not unicodedata.name(letter, "").startswith("CJK UNIFIED")
    ]
    compare(reference, ["".join(texts[start : start + 100]) for start in range(0, len(texts), 100)])


@pytest.mark.parametrize("name", ["llama2", "llama3", "tekken", "qwen", "deepseek"])
def test_long_runs(name, compare):
    runs = [unit * 20_000 for unit in (" ", "the", "A", "7", "\n", " \n", "!", "鱻", "\u0307\u0323")]
    compare(train(FAMILIES[name]), [run + "x" for run in runs])


def test_older_file_format(compare, tmp_path):
    saved = json.loads(train(STEPS["metaspace-always-True"]).to_str())
    del saved["model"]["type"], saved["model"]["ignore_merges"]
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    metaspace = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    saved["pre_tokenizer"] = saved["decoder"] = metaspace
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    compare(Tokenizer.from_str(json.dumps(saved)), mixed_texts(600), tmp_path)


def entry(content, **flags):
    return {"content": content, "normalized": False, "special": False} | flags


CONFIGS = {
    "named": {"tokenizer_config.json": {"bos_token": "<s>", "eos_token": "the", "pad_token": "<new>"}},
    "ignored": {
        "tokenizer_config.json": {
            "bos_token": None,
            "eos_token": {"__type": "AddedToken", "content": "</s>", "lstrip": True},
            "add_bos_token": False,
            "add_eos_token": True,
            "clean_up_tokenization_spaces": True,
        }
    },
    "decoder": {
        "tokenizer_config.json": {
            "eos_token": "<new>",
            "added_tokens_decoder": {
                "9001": entry("<newer>", special=True),
                "9000": entry("<new>", special=True, lstrip=True),
                "1": entry("<s>", special=True, rstrip=True),
            },
        },
        "special_tokens_map.json": {"eos_token": "</s>"},
    },
    "map": {
        "tokenizer_config.json": {"eos_token": "<s>"},
        "special_tokens_map.json": {"eos_token": "</s>", "pad_token": entry("<new>", rstrip=True)},
    },
    "bare list": {
        "tokenizer_config.json": {"pad_token": "<newer>"},
        "added_tokens.json": {"<newer>": 9001, "<new>": 9000},
    },
    "stale bare list": {
        "tokenizer_config.json": {"added_tokens_decoder": {}},
        "added_tokens.json": {"<new>": 9000},
    },
    "extra": {"tokenizer_config.json": {"additional_special_tokens": ["<newer>"], "image_token": "<new>"}},
    "split": {"tokenizer_config.json": {"split_special_tokens": True}},
}


@pytest.fixture
def compare_with_transformers(probe):
    from transformers import AutoTokenizer

    def run(folder, texts):
        reference = AutoTokenizer.from_pretrained(folder)
        ids = [reference.encode(text, add_special_tokens=i % 2 == 1) for i, text in enumerate(texts)]
        reply = probe(folder, texts, ids)
        assert reply["ids"] == ids
        assert reply["texts"] == [reference.decode(one, i % 2 == 1) for i, one in enumerate(ids)]
        assert reply["size"] == len(reference)
        expected = [-1 if id is None else id for id in (reference.bos_token_id, reference.eos_token_id)]
        assert [reply["bos"], reply["eos"]] == expected

    return run


@pytest.mark.parametrize("name", CONFIGS)
def test_config_files(name, compare_with_transformers, tmp_path):
    train(FAMILIES["llama3"]).save(str(tmp_path / "tokenizer.json"))
    for file, contents in CONFIGS[name].items():
        tokenizer_class = {"tokenizer_class": "PreTrainedTokenizerFast"} if "config" in file else {}
        (tmp_path / file).write_text(json.dumps(contents | tokenizer_class))
    compare_with_transformers(tmp_path, mixed_texts(600, (*SPECIAL_TOKENS, "<new>", "<newer>", " .")))


@pytest.mark.parametrize("name", REAL_TOKENIZERS[:3])
def test_real_config_files(name, hub_model, compare_with_transformers):
    texts = [f"It 's {token} here , 123 ." for token in ("<|endoftext|>", "<|im_end|>", "</s>", "<s>")]
    compare_with_transformers(hub_model(name, weights=False), texts * 2)
