import json
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ane import models, transformers_client
from jax_ane.models.tokenizers import templates

WORDS = ["ab", " a", "bc", " ab", "abc", "é", " é", " ", "a", "b", "c"]


def llama2c_file(words=WORDS):
    pieces = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    records = (struct.pack("<fI", -max(i - 259, 0), len(p.encode())) + p.encode() for i, p in enumerate(pieces))
    return struct.pack("<I", 6) + b"".join(records)


def encode_as_run_c_does(text, data):
    pieces, scores, offset = [], [], 4
    while offset < len(data):
        score, length = struct.unpack_from("<fI", data, offset)
        pieces.append(data[offset + 8 : offset + 8 + length].decode())
        scores.append(score)
        offset += 8 + length
    vocab = {piece: i for i, piece in enumerate(pieces)}
    characters = text and " " + text
    ids = [i for c in characters for i in ([vocab[c]] if c in vocab else [byte + 3 for byte in c.encode()])]
    while joins := [
        (scores[joined], -at, joined)
        for at in range(len(ids) - 1)
        if (joined := vocab.get(pieces[ids[at]] + pieces[ids[at + 1]]))
    ]:
        _, at, joined = max(joins)
        ids[-at : 2 - at] = [joined]
    return ids


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama2c") / "tok.bin"
    path.write_bytes(llama2c_file())
    return models.load_tokenizer(path)


@given(st.text("abc é\n🙂", max_size=20))
def test_a_llama2c_tokenizer_splits_as_run_c_does(pieces, text):
    assert pieces.encode(text) == encode_as_run_c_does(text, llama2c_file())
    assert pieces.decode(pieces.encode(text)) == text


def test_tok512_splits_shakespeare_as_run_c_does(shared_data):
    path, text = shared_data("stories260K/tok512.bin"), shared_data("tinyshakespeare.txt").read_text()[:600]
    tokenizer = models.load_tokenizer(path)
    assert tokenizer.encode(text) == encode_as_run_c_does(text, path.read_bytes())
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.stop_ids) == (512, 1, 2, {1, 2})


@given(st.text("abc é\n\0東🙂", max_size=12), st.integers(0, 12))
def test_a_stream_yields_whole_characters_and_loses_none(pieces, text, cut):
    for tokenizer in (models.byte_tokenizer(), pieces):
        ids, before = tokenizer.encode(text), tokenizer.encode(text[:cut])
        if ids[: len(before)] == before:
            assert "".join(tokenizer.stream(ids[len(before) :], after=before)) == text[cut:]


def test_a_stream_is_lazy_and_survives_stray_bytes(pieces):
    ids = iter([0xC3, 0xA9, 0xFF, 0x21, 0xF0, 0x9F])
    stream = models.byte_tokenizer().stream(ids)
    assert next(stream) == "é" and next(stream) == "\ufffd!" and next(ids) == 0xF0
    assert list(stream) == ["\ufffd"]
    assert "".join(pieces.stream([3 + 0x0A, 3 + 0xE2, 259])) == "\n\ufffdab"
    assert "".join(pieces.stream(pieces.encode("ab"), after=[pieces.bos_id])) == "ab"


def test_a_saved_tokenizer_comes_back(pieces, tmp_path_factory):
    for tokenizer in (models.byte_tokenizer(), pieces):
        tokenizer.save(folder := tmp_path_factory.mktemp("saved"))
        loaded = models.load_tokenizer(folder)
        assert loaded == tokenizer and type(loaded) is type(tokenizer)
        assert (loaded.stop_ids, loaded.llama2c_bytes) == (tokenizer.stop_ids, tokenizer.llama2c_bytes)
    assert pieces != models.byte_tokenizer()
    assert models.load_tokenizer(tmp_path_factory.mktemp("empty")) is None


def test_truncation_in_the_file_never_cuts_text(pieces, tmp_path):
    pieces.save(tmp_path)
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec = json.loads((tmp_path / "tokenizer.json").read_bytes()) | {"truncation": truncation}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8-sig")
    assert models.load_tokenizer(tmp_path / "tokenizer.json").encode("c c c c") == pieces.encode("c c c c")


def test_chat_templates(pieces, tmp_path):
    def render(template):
        (tmp_path / "chat_template.jinja").write_text(template, newline="\r\n")
        return models.load_tokenizer(tmp_path).render_chat([{"role": "user", "content": "é"}], True)

    pieces.save(tmp_path)
    loop = "{% for m in messages %}\n{% generation %}{{ m.content | tojson }}{% endgeneration %}{% endfor %}"
    assert render("{{ bos_token }}" + loop + "{% if add_generation_prompt %}:\n{% endif %}") == '<s>"é":\n'
    with pytest.raises(ValueError, match="chat template failed: Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match="unsafe"):
        render("{{ messages.append(1) }}")
    with pytest.raises(ValueError, match="no chat template"):
        pieces.render_chat([])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tok.bin", llama2c_file()[:-1], "truncated"),
        ("tok.bin", b"", "truncated"),
        ("tok.bin", llama2c_file()[:17], "has 1 tokens"),
        ("tok.bin", b"Some text that is no tokenizer.", "not a llama2.c tokenizer"),
        ("tokenizer.json", b'{"model": ', "line 1"),
        ("tokenizer.json", b'{"model": {}}', "does not describe a tokenizer"),
    ],
    ids=range(6),
)
def test_a_damaged_tokenizer_is_named(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        models.load_tokenizer(tmp_path / name)


def test_a_template_renders_an_empty_chat():
    assert models.byte_tokenizer().with_chat_template("{{ messages | length }}").render_chat([]) == "0"


@pytest.mark.slow
def test_a_runaway_template_is_stopped_and_named(monkeypatch):
    """The cases share helper processes, each of which takes a second to start."""
    with_template = models.byte_tokenizer().with_chat_template

    def assert_stopped(template, cause):
        with pytest.raises(ValueError, match=f"chat template .*{cause}"):
            _ = with_template(template).stop_ids  # Plain `generate` needs these.

    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    transformers_client.release()
    with monkeypatch.context() as patch:
        patch.setattr(templates, "_MOST_SECONDS", 0.2)
        assert_stopped(loop, "runs for over")
    assert_stopped("{{ 'x' * (5 * 10**6 + messages | length) }}", "builds a text")
    assert with_template("fine").render_chat([]) == "fine"
    monkeypatch.setattr(templates, "_MOST_BYTES", 2**28)
    assert_stopped("{% set text = 'x' * (2**28 + messages | length) %}" + loop, "of memory")


def test_template_variables_are_saved_and_can_be_overridden(tmp_path):
    tokenizer = models.byte_tokenizer().with_chat_template("{{ a }}{{ b }}")
    tokenizer.with_template_variables({"a": 1, "b": 2}).save(tmp_path)
    assert models.load_tokenizer(tmp_path).render_chat([], variables={"b": 3}) == "13"


@pytest.mark.slow
def test_a_published_tokenizer_loads_without_transformers_in_this_process(tmp_path, monkeypatch):
    """There, transformers would import PyTorch."""
    models.byte_tokenizer().save(tmp_path)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setitem(sys.modules, "transformers", None)
    tokenizer = models.load_tokenizer(tmp_path)
    assert tokenizer.encode("a<end>") == [97, 256] and tokenizer.eos_id == 256, "transformers has added the token"

    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"split_special_tokens": True}))
    assert models.load_tokenizer(tmp_path).encode("a<end>") == list(b"a<end>")


@pytest.mark.slow
def test_forked_processes_do_not_share_a_helper():
    program = """
import multiprocessing
from jax_ane import models

def render(n):
    return models.byte_tokenizer().with_chat_template("{{ n }}").render_chat([], variables={"n": n})

render(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(render, range(400), chunksize=1) == list(map(str, range(400)))
assert render(7) == "7"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
