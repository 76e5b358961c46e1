"""Austen, a reader's own text, tokens and windows."""

import codecs
import unicodedata

from d2l_local.data.text import Vocabulary, load_austen, load_text, text_batches

import numpy as np
import pytest

from tests.numpy_model import train

TEXT = "学而时习之，不亦说乎？\nCafé 😀 naïve.\n" * 5


def test_austen_is_whole_and_persuasion_is_held_out():
    training, validation = load_austen()
    assert (len(training), len(validation)) == (3_557_741, 466_854)
    assert len(Vocabulary(training, validation)) == 81
    assert "Kellynch" in validation and "Kellynch" not in training
    assert all(name in training for name in ("Dashwood", "Darcy", "Bertram", "Knightley", "Tilney"))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r").encode("utf-16-be"),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_a_file_gives_the_same_text_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    training, validation = load_text(tmp_path / "a.txt", validation=0.2)
    assert (training + validation, len(validation)) == (TEXT, len(TEXT) // 5)


@pytest.mark.parametrize(
    ("encoding", "line"),
    [("utf-8-sig", "é"), ("latin-1", "déjà"), ("cp936", "雨"), ("utf_16", "雨"), ("cp437", "é")],
)
def test_pythons_names_for_encodings(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_text(f"{line}\n" * 20, encoding=encoding)
    assert "".join(load_text(tmp_path / "a.txt", encoding=encoding)) == f"{line}\n" * 20


@pytest.mark.parametrize("word", ["THE", "THIS"])
@pytest.mark.parametrize("books", [1, 2])
def test_project_gutenbergs_header_and_licence_are_left_out(tmp_path, word, books):
    marks = [f"*** {end} OF {word} PROJECT GUTENBERG EBOOK RAIN ***\n" for end in ("START", "END")]
    saved = f"Title: Rain\n{marks[0]}{TEXT}{marks[1]}The licence.\n" * books
    (tmp_path / "a.txt").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert "".join(load_text(tmp_path / "a.txt")) == TEXT * books


def test_one_bad_byte_is_placed(tmp_path):
    (tmp_path / "a.txt").write_bytes("雨下了\n".encode() * 700 + b"the ferry\xe9 left")
    with pytest.raises(ValueError, match=r"line 701, at 'the ferry\?'"):
        load_text(tmp_path / "a.txt")


def test_an_older_encoding_is_asked_for_and_then_read(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode("gb18030"))
    with pytest.raises(ValueError, match=r"a\.txt is not utf-8 text.*encoding='gb18030'"):
        load_text(tmp_path / "a.txt")
    assert "".join(load_text(tmp_path / "a.txt", encoding="gb18030")) == TEXT


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        (b"", {}, "0 characters"),
        ("plain".encode("utf-16-le"), {}, "zero bytes"),
        (b"some text", {"validation": 10}, "between 0 and 1"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, saved, options, message):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path / "a.txt", **options)


def test_tokens_go_there_and_back_or_are_refused():
    vocabulary = Vocabulary(TEXT, "z")
    assert vocabulary.decode(vocabulary.encode(TEXT + "z")) == TEXT + "z"
    assert Vocabulary("cab").encode("abc").tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="'Q' is not in the vocabulary"):
        vocabulary.encode("Q")
    for tokens in ([-1], [len(vocabulary)], [0.5], [[0]]):
        with pytest.raises(ValueError, match="one sequence of tokens"):
            vocabulary.decode(tokens)


def test_an_epoch_predicts_each_token_once_in_a_seeded_order():
    def epoch(**options):
        return [
            np.concatenate(p)
            for p in zip(*text_batches(np.arange(103), 5, 3, **options), strict=True)
        ]

    X, y = epoch(seed=1)
    assert sorted(y.flat) == list(range(1, 101)) and (y == X + 1).all() and (np.diff(X) == 1).all()
    assert (epoch(seed=1)[0] == X).all() and (epoch(seed=2)[0] != X).any()
    assert epoch(windows=4, order="sequential")[0][:, 0].tolist() == [0, 25, 50, 75]
    with pytest.raises(ValueError, match="needs 6 tokens, not 5"):
        text_batches(np.arange(5), 5, 3)
    with pytest.raises(TypeError, match=r"vocabulary\.encode"):
        text_batches(TEXT, 5, 3)


def test_train_reads_only_a_sample_of_a_long_text_to_draw_a_point():
    read = []
    batches = text_batches(np.arange(500_000), 64, 4000, seed=0)
    history = train(lambda X, y: None, batches, lambda X, y: read.append(y.size) or 1.0, quiet=True)
    assert sum(read) == 8192 * len(history.loss)
