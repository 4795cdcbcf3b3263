import json

import pytest
from running_server import assert_fails_naming


@pytest.fixture(scope="module")
def text(repository):
    return repository / "tests/oracle/perplexity.txt"


@pytest.fixture(scope="module")
def expected(repository):
    return json.loads((repository / "tests/oracle/expected/trained/perplexity.json").read_text())


@pytest.fixture
def measure(katydid, smol):
    def run(text, *flags, model=smol):
        result = katydid("eval", "perplexity", model, "--text", text, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_it_is_within_half_a_percent_of_transformers(measure, text, expected):
    ours = measure(text, "--window", expected["window"])
    assert (ours["tokens"], ours["windows"]) == (expected["tokens"], expected["windows"])
    assert ours["perplexity"] == pytest.approx(expected["perplexity"], rel=0.005)


def test_fp8_changes_it_a_little(measure, text):
    first_window = [text, "--window", "256", "--max-windows", "1"]
    wide = measure(*first_window)["perplexity"]
    for flags in (["--quantization", "fp8"], ["--kv-cache-dtype", "fp8_e4m3"]):
        assert 0 < abs(measure(*first_window, *flags)["perplexity"] / wide - 1) < 0.05, flags


def test_a_byte_order_mark_and_line_endings_change_nothing(measure, tmp_path):
    (tmp_path / "plain").write_bytes(b"One line,\n\nand then another.")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfOne line,\r\n\r\nand then another.\r\n")
    assert measure(tmp_path / "windows") == measure(tmp_path / "plain")


def test_every_window_opens_as_the_tokenizer_opens_a_text(measure, edited_smol, tmp_path):
    bos = "<|im_start|>"
    template = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": template + [{"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {bos: {"id": bos, "ids": [1], "tokens": [bos]}},
    }
    (tmp_path / "bare").write_text("one two three four")
    (tmp_path / "spelled").write_text(f"{bos}one two{bos} three four")
    # A window may fill the context.
    flags = ["--window", "3", "--context-length", "3"]
    opened = measure(tmp_path / "bare", *flags, model=edited_smol(tokenizer={"post_processor": processor}))
    assert (opened["tokens"], opened["windows"]) == (4, 2)
    assert opened == measure(tmp_path / "spelled", *flags)


@pytest.mark.parametrize(
    ("contents", "flags", "complaint"),
    [
        (None, [], "cannot open"),
        (b"\n", [], "is empty"),
        (b"a", [], "is too short"),
        (b"fine\ncaf\xe9", [], "line 2 is not UTF-8"),
        (b"some text", ["--window", "1"], "--window"),
        (b"some text", ["--window", "65", "--context-length", "64"], "--context-length is 64"),
        (b"some text", ["--is-embedding"], "only a model that generates"),
    ],
)
def test_bad_input_is_named(katydid, smol, tmp_path, contents, flags, complaint):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    assert_fails_naming(katydid("eval", "perplexity", smol, "--text", tmp_path / "text", *flags), complaint)
