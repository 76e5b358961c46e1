"""The ladder, the record, and what was recorded of them."""

import importlib
from dataclasses import replace
from functools import cache, partial

from d2l_local.data.files import load_recorded
from d2l_local.data.text import Vocabulary, load_austen
from d2l_local.frameworks import TRACKS

import numpy as np
import pytest

from speedrun.plan import Settings, earlier, encode, learning_rate, ngram_rows
from speedrun.rungs import ladder, rungs_of
from tools.course import NOTEBOOKS
from tools.marking.submission import course_setup
from tools.speedrun.scorer import TARGET, check_causal, score, scored_windows

RECORD = ladder()["record"]


@cache
def austen():
    text, validation = load_austen()
    vocabulary = Vocabulary(text, validation)
    X, y = scored_windows(vocabulary.encode(validation))
    return text[:200_000], vocabulary.characters, X[:64], y[:64]


def after_four_steps(track, settings):
    module = importlib.import_module(f"speedrun.{track}.ladder")
    text, alphabet, _, _ = austen()
    weights, _ = next(module.train_rung(text, alphabet, 5, replace(settings, steps=4)))
    return partial(module.predict_rung, weights, s=settings)


# What NumPy's seed 5 gives in PyTorch. The other two frameworks must agree with it.
@pytest.mark.parametrize(
    ("settings", "loss"),
    [(Settings(layers=1, width=32, batch=4, lr=0.01), 3.31120), (RECORD, 2.76478)],
    ids=["no switch", "every switch"],
)
def test_one_seed_gives_one_causal_model_in_every_framework(d2l, track, settings, loss):
    _, alphabet, X, y = austen()
    model = after_four_steps(track, settings)
    assert score(model, X, y, len(alphabet)) == pytest.approx(loss, abs=2e-4)
    check_causal(model, X, len(alphabet))


def test_the_record_is_the_top_of_the_ladder(d2l, track):
    record = importlib.import_module(f"speedrun.{track}.record")
    text, alphabet, X, _ = austen()
    weights, tokens = next(record.train(text, alphabet, 5, steps=4))
    assert tokens == 4 * 16 * 64
    assert record.train.__defaults__ == (RECORD.steps,)
    expected = after_four_steps(track, RECORD)(X)
    np.testing.assert_allclose(record.predict(weights, X), expected, atol=2e-3)


def test_the_chapter_climbs_the_ladder_that_was_recorded(d2l, track):
    chapter = {"__name__": __name__}
    for code in course_setup(NOTEBOOKS / "src/23_speedrun.py", track):
        exec(code, chapter)
    shown = {name: vars(settings) for name, settings in chapter["RUNGS"].items()}
    assert shown == {name: vars(settings) for name, settings in ladder().items()}


@pytest.mark.parametrize("framework", TRACKS)
def test_the_recorded_runs_are_whole_and_belong_to_these_rungs(framework):
    runs, rungs = load_recorded("23_ladder", framework=framework), rungs_of(framework)
    assert set(runs["rung"]) == set(rungs) and (runs["loss"] <= TARGET).all()
    for name, tokens in zip(runs["rung"], runs["tokens"], strict=True):
        planned = rungs[name].steps * rungs[name].batch * 64
        assert tokens > planned if name == "baseline" else planned <= tokens < 1.2 * planned
    for name in ("baseline", "record"):
        assert list(runs["seed"][runs["rung"] == name]) == [1, 2, 3]


def test_the_baseline_is_the_usual_first_attempt():
    s = ladder()["baseline"]
    assert (s.layers, s.width, s.heads, s.batch) == (4, 128, 4, 32)
    assert not (s.muon or s.rotary or s.neighbours or s.ngrams or s.compiled)
    assert {learning_rate(step, s) for step in (1, 500, 5000)} == {3e-4}


def test_the_schedule_rises_holds_and_falls_to_a_floor():
    s = Settings(schedule=True, lr=1, steps=100)
    rates = [learning_rate(step, s) for step in (5, 25, 50, 75, 100, 300)]
    assert rates == pytest.approx([0.2, 1, 1, 0.5, 0.05, 0.05])


def test_encoding_agrees_with_the_vocabulary_in_any_script():
    text = "Anne 说：“好”😀\n"
    vocabulary = Vocabulary(text, "xyz")
    assert encode(text, vocabulary.characters).tolist() == vocabulary.encode(text).tolist()


def test_an_ngram_has_one_row_wherever_it_stands():
    X = np.array([[7, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 7], [9, 9, 9, 3, 4, 5]])
    rows = ngram_rows(X, 131_071)
    assert (rows[0, 5] == rows[1, 4]).all()
    assert (rows[0, 5] == rows[2, 5]).tolist() == [True, True, False, False]
    assert earlier(X[:1], 2).tolist() == [[0, 0, 8, 2, 3, 4]]
