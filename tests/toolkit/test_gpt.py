"""One seed gives one GPT in every framework, and it is the one that chapter 17 describes."""

import importlib.util

from d2l_local.models.gpt import gpt

import numpy as np
import pytest
from scipy.special import erf, softmax

from tools.course import chapter_sources
from tools.sources import assemble, code_cells

SHAPE = (81, 32, 2, 4, 16)


def chapter(track, number="17"):
    names = {}
    for cell in code_cells(assemble(*chapter_sources(chapter=number), track), "setup"):
        exec(cell.source, names)
    return names


def numpy_scores(matrices, tokens, layers, heads):
    """One window, a position and a head at a time, in double precision."""

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    x = matrices["tokens"][tokens].astype(float) + matrices["positions"][: len(tokens)]
    for block in (f"blocks.{i}." for i in range(layers)):
        q, k, v = np.split(norm(x) @ matrices[block + "attention.qkv"].T, 3, axis=1)
        found = np.zeros_like(x)
        for head in np.split(np.arange(x.shape[1]), heads):
            for i in range(len(x)):
                weights = softmax(k[: i + 1, head] @ q[i, head] / len(head) ** 0.5)
                found[i, head] = weights @ v[: i + 1, head]
        x = x + found @ matrices[block + "attention.mix"].T
        wide = norm(x) @ matrices[block + "widen"].T
        x = x + wide * (1 + erf(wide / 2**0.5)) / 2 @ matrices[block + "narrow"].T
    return norm(x) @ matrices["scores"].T


@pytest.mark.parametrize("length", [1, 7, 16])
def test_the_scores_are_those_of_a_plain_numpy_version(d2l, track, length):
    tokens, model = np.random.default_rng(0).integers(81, size=(3, length)), d2l.gpt(*SHAPE, seed=4)
    want = [numpy_scores(gpt(*SHAPE, seed=4), window, 2, 4) for window in tokens]
    d2l.expect("the scores", model(d2l.to_tensor(tokens)), want, atol=1e-5)
    if track == "mxnet":
        model.hybridize()
        d2l.expect("the hybridized scores", model(d2l.to_tensor(tokens)), want, atol=1e-5)


def curve(track):
    """The loss before each of 20 steps of chapter 17's Adam."""
    names = chapter(track)
    d2l = names["d2l"]
    model = d2l.gpt(*SHAPE, seed=3)
    step, _ = names["make_step"](model)
    batches = d2l.text_batches(names["training_tokens"], 16, 8, seed=3)
    history = d2l.train(
        lambda X, y: step(X, y, 0.003),
        batches,
        lambda X, y: names["mean_loss"](model, X, y),
        steps=20,
        eval_batches=[next(iter(d2l.text_batches(names["validation_tokens"], 16, 32, seed=0)))],
        record_every=8,
        quiet=True,
    )
    return history.loss


@pytest.mark.parametrize("track", ["mxnet", "tensorflow"])
def test_twenty_steps_agree_with_pytorchs(track):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    theirs, want = curve(track), curve("pytorch")
    assert len(want) == 21 and want[-1] < want[0] - 0.5
    np.testing.assert_allclose(theirs, want, rtol=0, atol=1e-4)


RUNS = {
    "07": "fit_gpt('Adam', 512, np.full(2, 0.003), 0)",
    "19": "run('AdamW', 0.01, steps=4)",
    "20": "run(2e8, 16, 0.01)",
}


@pytest.mark.parametrize("number", RUNS)
@pytest.mark.parametrize("track", ["mxnet", "tensorflow"])
def test_a_chapters_first_steps_agree_with_pytorchs(track, number, monkeypatch):
    """These chapters compare whole runs with recorded ones, which the quick size cannot."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    for module in ("torch", track):
        monkeypatch.setattr(importlib.import_module(f"d2l_local.{module}"), "QUICK", True)
    theirs, want = (eval(RUNS[number], chapter(name, number)).loss for name in (track, "pytorch"))
    assert want[-1] < want[0]
    np.testing.assert_allclose(theirs, want, rtol=0, atol=1e-4)


def test_it_learns_a_readers_chinese_text(d2l, track, tmp_path):
    (tmp_path / "论语.txt").write_text(
        "学而时习之，不亦说乎？有朋自远方来，不亦乐乎？\n" * 200, "utf-16"
    )
    texts, names = d2l.load_text(tmp_path / "论语.txt"), chapter(track)
    vocabulary = d2l.Vocabulary(*texts)
    training, validation = (d2l.text_batches(vocabulary.encode(t), 7, 16, seed=0) for t in texts)
    model = d2l.gpt(len(vocabulary), 16, 1, 2, 7, seed=0)
    step, _ = names["make_step"](model)
    history = d2l.train(
        lambda X, y: step(X, y, 0.02),
        training,
        lambda X, y: names["mean_loss"](model, X, y),
        steps=200,
        target=0.3,
        validation=validation,
        quiet=True,
    )
    assert history.status == "reached"
    scores = d2l.to_numpy(model(d2l.to_tensor(vocabulary.encode("学而时习")[None])))
    assert vocabulary.decode(scores[0].argmax(axis=1)) == "而时习之"


def test_impossible_sizes_are_named(d2l):
    with pytest.raises(ValueError, match="3 do not divide 32"):
        d2l.gpt(81, 32, heads=3)
    with pytest.raises(ValueError, match="17 tokens are more than the context of 16"):
        d2l.gpt(*SHAPE)(d2l.to_tensor(np.zeros((1, 17), int)))
