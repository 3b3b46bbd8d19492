"""From files to batches: the corpus, the tokenizer, the token cache and the windows."""

import codecs
import itertools
import json
import types

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from lm_support import articles

from wikitext_lm import token_cache
from wikitext_lm.batches import TrainingBatches, evaluation_batches, evaluation_windows
from wikitext_lm.corpus import SPLITS, DemoText, find_files
from wikitext_lm.errors import UserError
from wikitext_lm.token_cache import Tokens, load_tokens
from wikitext_lm.tokenizer import Tokenizer

BYTES = Tokenizer.load("bytes")
TEXT = " \n = Café = \n \n Goals ; A \n = Assists ; P = \n \n = = Part = = \n \n = Next = \n \n The end . \n"
ROWS = [line if line.strip() else "" for line in TEXT.splitlines(keepends=True)]
JOINED = "\n\n".join(ROWS)


def merging_tokenizer():
    """Merges within words and within runs of white space, as GPT-2's does."""
    definition = json.loads(BYTES.definition)
    merges = [("Ċ", "Ċ"), ("Ġ", "Ċ"), ("Ġ", "="), ("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r")]
    definition["model"]["merges"] = merges
    definition["model"]["vocab"] |= {a + b: 256 + i for i, (a, b) in enumerate(merges)}
    return Tokenizer(json.dumps(definition))


def tokens_of(folder, content=None, tokenizer=BYTES, name="wiki.test.raw"):
    if content is not None:
        (folder / name).write_bytes(content)
    return load_tokens(find_files("test", folder), tokenizer, folder / "cache")


def parquet(rows, column="text"):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({column: rows}), sink)
    return sink.getvalue().to_pybytes()


SAME_TEXT = {
    "clean": ("wiki.test.raw", TEXT.encode()),
    "tokens": ("wiki.test.tokens", TEXT.encode()),
    "crlf": ("wiki.test.raw", TEXT.replace("\n", "\r\n").encode()),
    "cr": ("wiki.test.raw", TEXT.replace("\n", "\r").encode()),
    "bom": ("wiki.test.raw", TEXT.encode("utf-8-sig")),
    "utf-16-le": ("wiki.test.raw", codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le")),
    "utf-16-be": ("wiki.test.raw", codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")),
    "no-final-newline": ("wiki.test.raw", TEXT[:-1].encode()),
    "parquet": ("test-00000-of-00001.parquet", parquet(ROWS)),
    "parquet-crlf": ("test.parquet", parquet([row.replace("\n", "\r\n") for row in ROWS])),
    "parquet-bare-rows": ("test.parquet", parquet([row[:-1] or None for row in ROWS])),
}


@pytest.mark.parametrize("form", SAME_TEXT)
def test_the_same_text_gives_the_same_tokens(tmp_path, form):
    name, content = SAME_TEXT[form]
    tokens = tokens_of(tmp_path, content, name=name)
    assert tokens.ids.tolist() == list(JOINED.encode())
    assert tokens.words == len(TEXT.split()) + TEXT.count("\n")
    assert tokens.article_starts.tolist() == [JOINED.encode().index(b" = Next")]


BAD_TEXT = {
    "latin-1": ("wiki.test.raw", TEXT.encode("latin-1"), "raw, line 2, is not UTF-8.* byte 0xe9"),
    "unmarked-utf-16": ("wiki.test.raw", TEXT.encode("utf-16-le"), "line 1, is not UTF-8"),
    "cut-utf-16": ("wiki.test.raw", TEXT.encode("utf-16")[:-1], "not whole UTF-16"),
    "empty": ("wiki.test.raw", b"", "too little text"),
    "blank": ("wiki.test.raw", b" \n \n \n", "too little text"),
    "no-split": ("wiki.valid.raw", b"text", "has no test split"),
    "cut-parquet": ("test.parquet", parquet(ROWS)[:-20], "not a whole parquet file"),
    "other-column": ("test.parquet", parquet(ROWS, "body"), r"columns \['body'\]"),
    "lost-shard": ("test-00000-of-00002.parquet", parquet(ROWS), "1 of the 2 test shards"),
}


@pytest.mark.parametrize("form", BAD_TEXT)
def test_bad_text_is_refused_and_leaves_no_cache_entry(tmp_path, form):
    name, content, message = BAD_TEXT[form]
    with pytest.raises(UserError, match=message):
        tokens_of(tmp_path, content, name=name)
    assert not any(path.is_dir() for path in tmp_path.glob("cache/*"))


@pytest.mark.parametrize("title", [" = B =", " = B =  \t", "= B ="])
def test_spaces_around_a_title_do_not_hide_it(tmp_path, title):
    assert tokens_of(tmp_path, f"a\n\n{title}\n\nb\n".encode()).article_starts.tolist() == [6]


def test_two_kinds_of_one_split_are_not_chosen_between(tmp_path):
    (tmp_path / "wiki.test.tokens").write_text("text")
    with pytest.raises(UserError, match=r"both wiki\.test\.raw and wiki\.test\.tokens"):
        tokens_of(tmp_path, b"text")


def test_the_hubs_shards_are_read_in_order(tmp_path, monkeypatch):
    def download(repository, name, *, repo_type, revision):
        assert (repository, repo_type, len(revision)) == ("Salesforce/wikitext", "dataset", 40)
        shard = [f"wikitext-103-raw-v1/train-0000{i}-of-00002.parquet" for i in (0, 1)].index(name)
        (tmp_path / f"{shard}.parquet").write_bytes(parquet(ROWS[4:] if shard else ROWS[:4]))
        return str(tmp_path / f"{shard}.parquet")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_tokens(find_files("train", None), BYTES, None).ids.tolist() == list(JOINED.encode())


def test_an_unreachable_hub_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"could not download Salesforce/wikitext.*--data_dir"):
        find_files("test", None)
    with pytest.raises(UserError, match=r"tokenizer\.json could not be downloaded"):
        Tokenizer.load("openai-community/gpt2")


def test_the_demos_splits_share_no_paragraph():
    splits = [set(DemoText(split).rows(lambda _: None)) - {""} for split in SPLITS]
    assert all(len(rows) > 50 for rows in splits)
    assert not any(a & b for a, b in itertools.combinations(splits, 2))


@pytest.mark.parametrize("indent", [" ", ""])
def test_pieces_give_the_tokens_of_the_whole_text(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(token_cache, "_PIECE_CHARACTERS", 7)
    tokenizer, text = merging_tokenizer(), articles(40).replace("\n ", "\n" + indent)
    joined = "\n\n".join(line if line.strip() else "" for line in text.splitlines(keepends=True))
    tokens = tokens_of(tmp_path, text.encode(), tokenizer)
    assert tokens.ids.tolist() == tokenizer.encode([joined])[0].tolist()
    assert tokenizer.decode(tokens.ids.tolist()) == joined
    assert len(tokens.ids) < len(joined)


def test_the_cache_is_keyed_on_text_and_tokenizer(tmp_path, monkeypatch):
    first = tokens_of(tmp_path, b"the river")
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "encode")
        again = tokens_of(tmp_path, b"the river")
    assert isinstance(again.ids, np.memmap)
    assert again.digest == first.digest
    assert len(tokens_of(tmp_path, tokenizer=merging_tokenizer()).ids) < len(first.ids)
    assert bytes(tokens_of(tmp_path, b"the rover").ids.tolist()) == b"the rover\n"


def test_format_1_of_the_cache(tmp_path):
    tokens_of(tmp_path, b"ab")
    [entry] = (path for path in tmp_path.glob("cache/*") if path.is_dir())
    assert entry.name == "v1-6ff90a8a3d628126be558261"
    assert (entry / "tokens.bin").read_bytes() == b"a\0b\0\n\0"
    index = json.loads((entry / "index.json").read_text())
    assert index.keys() == {"format_version", "dtype", "count", "words", "digest", "article_starts"}


@pytest.mark.parametrize(
    ("name", "kept"), [("tokens.bin", 0), ("tokens.bin", 5), ("tokens.bin", 6), ("index.json", 9)]
)
def test_a_cut_off_cache_is_refused(tmp_path, name, kept):
    tokens_of(tmp_path, TEXT.encode())
    [path] = tmp_path.glob(f"cache/*/{name}")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{path.parent} is cut off"):
        tokens_of(tmp_path)


def test_any_flipped_bit_of_the_cache_is_noticed(tmp_path):
    tokens_of(tmp_path, TEXT.encode())
    rng = np.random.default_rng(0)
    for path in sorted(tmp_path.glob("cache/*/*")):
        whole = path.read_bytes()
        for position in rng.integers(len(whole), size=40):
            damaged = bytearray(whole)
            damaged[position] ^= 1 << rng.integers(8)
            path.write_bytes(damaged)
            with pytest.raises(UserError, match=path.parent.name):
                tokens_of(tmp_path)
        path.write_bytes(whole)


@pytest.fixture
def unlisted_entry(tmp_path):
    """As written before there was a list of checksums."""
    tokens_of(tmp_path, TEXT.encode())
    [index] = tmp_path.glob("cache/*/index.json")
    (index.parent / "SHA256SUMS").unlink(missing_ok=True)
    assert tokens_of(tmp_path).ids.tolist() == list(JOINED.encode())
    return index.parent


def test_zeroed_tokens_are_noticed_in_an_older_cache_too(tmp_path, unlisted_entry):
    (unlisted_entry / "tokens.bin").write_bytes(bytes(2 * len(JOINED.encode())))
    with pytest.raises(UserError, match=r"tokens\.bin does not match its checksum"):
        tokens_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([], r"holds \[\]; expected an object"),
        ({"dtype": "pear"}, "dtype is 'pear'; expected '<u2'"),
        ({"dtype": ">u2"}, "dtype is '>u2'; expected '<u2'"),
        ({"words": "9"}, "words is '9'; expected int"),
        ({"words": 0}, "does not describe these tokens"),
        ({"article_starts": None}, "article_starts is None"),
        ({"article_starts": [2**70]}, "article_starts is"),
        ({"article_starts": [9, 3]}, "does not describe these tokens"),
        ({"format_version": "1"}, r"format_version is '1'; expected a positive integer, such as 1\.$"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_an_index_of_the_wrong_shape_is_refused(tmp_path, unlisted_entry, changes, message):
    path = unlisted_entry / "index.json"
    path.write_text(json.dumps(changes and json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        tokens_of(tmp_path)


def test_a_run_of_blank_lines_is_searched_once(tmp_path, monkeypatch):
    pattern, searched = token_cache._END_OF_WORD, []

    def search(text, start):
        searched.append(max(0, len(text) - start))
        return pattern.search(text, start)

    monkeypatch.setattr(token_cache, "_PIECE_CHARACTERS", 7)
    monkeypatch.setattr(token_cache, "_END_OF_WORD", types.SimpleNamespace(search=search))
    tokens = tokens_of(tmp_path, b"a\n" + b"\n" * 1000 + b"b\n")
    assert bytes(tokens.ids.tolist()) == b"a\n" + b"\n\n" * 1001 + b"b\n"
    assert sum(searched) <= len(tokens.ids)


def counting(count, article_starts=()):
    return Tokens("numbers", np.arange(count), np.array(article_starts, int), count, "")


def test_an_epoch_visits_each_window_once_and_depends_on_the_step_alone():
    def batches(seed=0):
        return TrainingBatches(counting(105), (2, 3, 8), seed=seed, pack_articles=False)

    in_order = [batches()[step] for step in range(4)]
    epochs = np.stack([batch.inputs for batch in in_order]).reshape(2, 96)
    for epoch in epochs:
        np.testing.assert_array_equal(np.sort(epoch), epoch.min() + np.arange(96))
    assert not np.array_equal(*epochs)
    np.testing.assert_array_equal(in_order[3].targets, in_order[3].inputs + 1)
    shared = batches()
    for step in (3, 0, 2):
        np.testing.assert_array_equal(shared[step].inputs, in_order[step].inputs)
    assert not np.array_equal(batches(seed=1)[0].inputs, in_order[0].inputs)


def test_packing_keeps_articles_apart():
    batch = TrainingBatches(counting(7, [2, 5]), (1, 6), seed=0, pack_articles=True)[0]
    assert batch.segment_ids.tolist() == [[0, 0, 1, 1, 1, 2]]
    assert batch.targets[batch.scored].tolist() == [1, 3, 4, 6]


def test_evaluation_scores_each_target_once_with_the_most_context():
    for count, seq_len, stride in itertools.product(range(2, 20), (2, 5, 8), (1, 2, 5, 8)):
        if stride > seq_len:
            continue
        windows = evaluation_windows(count, seq_len, stride)
        scored = []
        for batch in evaluation_batches(np.arange(count), windows, (3, seq_len)):
            for row, column in np.argwhere(batch.scored):
                assert batch.inputs[row, column] + 1 == batch.targets[row, column]
                scored.append((batch.targets[row, column], batch.inputs[row, 0]))
        # Each target with the first window that holds both it and the token before it.
        begins = {t: [b for b in range(0, t, stride) if t < b + seq_len] for t in range(count)}
        assert scored == [(target, found[0]) for target, found in begins.items() if found]
