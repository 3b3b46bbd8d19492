"""A user's own file, from its bytes to packed batches."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from wikitext_lm import token_cache
from wikitext_lm.batches import evaluation_batches, evaluation_windows
from wikitext_lm.documents import DocumentFile
from wikitext_lm.errors import UserError
from wikitext_lm.token_cache import load_tokens
from wikitext_lm.tokenizer import Tokenizer

BYTES = Tokenizer.load("bytes")
DOCUMENTS = [" Café\n\n = Title = \n\n", "two\r\nlines\u2028", "x"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
PLAIN = "\nOne line.  \n\n\n = Title = \n\n\tCafé\n"


def tokens_of(path, content, tokenizer=BYTES):
    if isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.table({"text": content}), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_tokens(DocumentFile(path), tokenizer, path.parent / "cache")


SAME_DOCUMENTS = {
    "clean.jsonl": LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "bom.JSONL": LINES.encode("utf-8-sig"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "utf-16.json": LINES.encode("utf-16"),
    "blank-lines.ndjson": "\n" + LINES.replace("\n", "\n \n\n"),
    "no-final-newline.jsonl": LINES[:-1],
    "empty-text.jsonl": '{"text": ""}\n' + LINES,
    "rows.parquet": ["", *DOCUMENTS],
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_each_record_is_a_document_as_written(tmp_path, name):
    tokens = tokens_of(tmp_path / name, SAME_DOCUMENTS[name])
    documents = [bytes(ids.tolist()).decode() for ids in np.split(tokens.ids, tokens.article_starts)]
    assert documents == [text + "\0" for text in DOCUMENTS]


@pytest.mark.parametrize(
    "content", [PLAIN, PLAIN.replace("\n", "\r\n"), PLAIN.encode("utf-8-sig")], ids=["clean", "crlf", "bom"]
)
def test_plain_text_is_one_document_as_written(tmp_path, content):
    tokens = tokens_of(tmp_path / "wiki.train.raw", content)
    assert bytes(tokens.ids.tolist()).decode() == PLAIN + "\0"
    assert not tokens.article_starts.size
    assert tokens.words == len(PLAIN.split()) + PLAIN.count("\n") + 1


BAD_FILES = {
    "cut.jsonl": (LINES + '\n{"text": "a', "line 5, is not JSON"),
    "array.json": ('[{"text": "a"}]', r"line 1, holds \[.*one object on each line"),
    "indented.json": ('{\n "text": "a"\n}', "line 1, is not JSON"),
    "deep.jsonl": ("[" * 10**6, "line 1, is not JSON"),
    "chat.jsonl": (LINES + '{"messages": []}', r"line 4, has the fields \['messages'\]"),
    "number.jsonl": ('{"text": 5}', "line 1: text is 5; expected a string"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: text holds .*half a character"),
    "null.parquet": (["a", None], "row 2: text is None"),
    "latin-1.txt": (PLAIN.encode("latin-1"), "line 7, is not UTF-8"),
    "table.csv": ("text\na\n", "save it as JSON Lines"),
    "empty.txt": ("", "too little text"),
    "blank.jsonl": ("\n\n", "too little text"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=message):
        tokens_of(tmp_path / name, content)
    assert not any(path.is_dir() for path in tmp_path.glob("cache/*"))


def test_the_cache_tells_kinds_of_file_and_end_tokens_apart(tmp_path):
    as_records = tokens_of(tmp_path / "a.jsonl", LINES)
    assert len(tokens_of(tmp_path / "a.txt", LINES).ids) > len(as_records.ids)
    assert tokens_of(tmp_path / "a.jsonl", LINES, Tokenizer.load("bytes", "!")).ids[-1] == ord("!")


def definition(merges=(), special=(), **changes):
    changed = json.loads(BYTES.definition) | changes
    tokens = [*map("".join, merges), *special]
    changed["model"]["merges"] = merges
    changed["model"]["vocab"] |= {token: 256 + i for i, token in enumerate(tokens)}
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    changed["added_tokens"] = [{"id": 256 + tokens.index(x), "content": x} | switches for x in special]
    return json.dumps(changed)


MERGES = [("Ċ", "Ċ"), (".", "ĊĊ"), (".", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "the")]
BYTE_LEVEL = json.loads(BYTES.definition)["pre_tokenizer"]
SPLIT = {"type": "Split", "pattern": {"Regex": r" ?\w+|\.\n*|\s"}, "behavior": "Isolated", "invert": False}
STYLES = {
    "gpt2": {},
    "stop-joins-newlines": {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT, BYTE_LEVEL | {"use_regex": False}]}
    },
    "space-in-front": {"normalizer": {"type": "Prepend", "prepend": " "}},
}


@pytest.mark.parametrize("style", STYLES)
def test_a_long_document_is_cut_without_changing_a_token(tmp_path, monkeypatch, style):
    monkeypatch.setattr(token_cache, "_PIECE_CHARACTERS", 20)
    tokenizer = Tokenizer(definition(MERGES, ["<end>"], **STYLES[style]))
    text = "".join(np.random.default_rng(0).choice([" the", "the", ".", "\n", "\n\n", " ", "<end>"], 2000))
    expected = [*tokenizer.encode([text])[0], tokenizer.end_id()]

    assert tokens_of(tmp_path / "a.txt", text, tokenizer).ids.tolist() == expected
    assert tokens_of(tmp_path / "a.parquet", [text, text], tokenizer).ids.tolist() == 2 * expected
    pieces = token_cache._document_pieces([text.splitlines(keepends=True)], tokenizer)
    assert max(len(piece.text) for piece in pieces) < 300


@pytest.mark.parametrize(
    ("special", "settings", "flag", "expected"),
    [
        (["<a>"], None, None, 256),
        (["<a>", "<b>"], {"eos_token": "<b>"}, None, 257),
        (["<a>", "<b>"], {"eos_token": {"content": "<b>"}}, None, 257),
        (["<a>", "<b>"], {"eos_token": "<b>"}, "<a>", 256),
        (["<a>", "<b>"], {}, None, r"Pass --eos_token.*\['<a>', '<b>'\]"),
        (["<a>"], None, "<c>", "eos_token is '<c>'; expected a token"),
        (["<a>"], [], None, "tokenizer_config.json is not a whole JSON object"),
    ],
)
def test_the_end_token_is_found_or_asked_for(tmp_path, special, settings, flag, expected):
    (tmp_path / "tokenizer.json").write_text(definition(special=special))
    if settings is not None:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            Tokenizer.load(tmp_path, flag).end_id()
    else:
        assert Tokenizer.load(tmp_path, flag).end_id() == expected


def test_evaluation_keeps_documents_apart():
    [batch] = evaluation_batches(np.arange(8), evaluation_windows(8, 5, 4), (3, 5), np.array([2, 6]))
    assert batch.targets[batch.scored].tolist() == [1, 3, 4, 5, 7]
    assert batch.segment_ids[:2, :3].tolist() == [[0, 0, 1], [1, 1, 2]]
