"""A loader is asked for its state. Without one it starts a whole epoch, and the reader is told."""

import copy
import json
import os
import pickle
import signal
from importlib import import_module

import numpy as np
import pytest

from tests.cnn import CLASSIFIERS, assert_same, fit, with_a_state

AGAIN = "This loader cannot return to its place, so its epoch starts again.\n"


class Reader:
    """Trains on nothing, and notes the examples."""

    def __init__(self, d2l):
        self.d2l, self.seen = d2l, []

    def step(self, X):
        self.seen += self.d2l.to_numpy(X).tolist()

    def __call__(self, loader, saved=None, **options):
        history, self.seen = self.d2l.History(), []
        if saved is not None:
            history.load_state_dict(json.loads(json.dumps(saved.state_dict())))
        return self.d2l.train(self.step, loader, len, history=history, plot=False, **options)


@pytest.fixture
def read(d2l):
    return Reader(d2l)


class Stateful:
    """A loader with a state of its own, which shuffles in private."""

    def __init__(self):
        self.state, self.loaded = {"epoch": -1, "at": 40}, False

    def __iter__(self):
        if not self.loaded:
            self.state = {"epoch": self.state["epoch"] + 1, "at": 0}
        self.loaded, order = False, np.random.default_rng(self.state["epoch"]).permutation(40)
        while (at := self.state["at"]) < 40:
            self.state["at"] += 4
            yield order[at : at + 4]

    def state_dict(self):
        return dict(self.state) | {"fresh": self.state["epoch"] < 0}

    def load_state_dict(self, state):
        self.state, self.loaded = dict(state), not state["fresh"]


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize("stop", [3, 10, 14])
def test_a_loader_with_a_state_goes_on_exactly(read, stop, capsys):
    first, seen = read(Stateful(), steps=stop), read.seen
    read(Stateful(), first, epochs=3)
    plain = Stateful()
    assert seen + read.seen == [x for _ in range(3) for batch in plain for x in batch]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("track", ["tensorflow"])
@pytest.mark.parametrize("stop", [3, 10, 14])
@pytest.mark.parametrize("form", ["plain", "peeked at", "taken from", "filtered", "repeated"])
def test_tf_data_goes_on_from_its_checkpoint(d2l, read, stop, form, capsys):
    import tensorflow as tf

    def pipeline():
        d2l.set_seed(0)
        data = tf.data.Dataset.range(40).shuffle(40)
        data = data.filter(lambda x: x >= 0) if form == "filtered" else data
        return (data.repeat(3) if form == "repeated" else data).batch(4).prefetch(2)

    first, seen = read(data := pipeline(), steps=stop), read.seen
    data = pipeline()
    if form == "peeked at":
        next(iter(data))
    read(data, first, steps=30, eval_batches=data.take(2) if form == "taken from" else None)
    epochs = np.reshape(seen + read.seen, (3, 40))
    assert (np.sort(epochs) == np.arange(40)).all() and len(np.unique(epochs, axis=0)) == 3
    if form != "taken from":  # which shares the shuffle's seeds
        plain = pipeline()
        assert (
            epochs.ravel().tolist() == [x for _ in range(3) for b in plain for x in b.numpy()][:120]
        )
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("track", ["tensorflow"])
def test_a_cache_is_not_saved_with_the_history(read):
    import tensorflow as tf

    first = read(tf.data.Dataset.range(40).cache().batch(4))
    read(tf.data.Dataset.range(100, 140).cache().batch(4), first, epochs=2)
    assert read.seen == list(range(100, 140)) and first.place.order == {}


def stateless(d2l, track):
    if track == "pytorch":
        from torch.utils.data import DataLoader

        return DataLoader(range(40), 4, shuffle=True, num_workers=1, persistent_workers=True)
    if track == "mxnet":
        from mxnet.gluon.data import DataLoader

        return DataLoader(np.arange(40), 4, shuffle=True)
    import tensorflow as tf

    spec = tf.TensorSpec((), tf.int64)
    rows = tf.data.Dataset.from_generator(lambda: np.random.permutation(40), output_signature=spec)
    return rows.batch(4)


@pytest.mark.parametrize("evaluated", [False, True])
def test_any_other_loader_starts_a_whole_epoch(d2l, track, read, evaluated, capsys):
    loader = stateless(d2l, track)
    options = {"eval_batches": loader if evaluated else None, "record_every": 8}
    first = read(loader, steps=13, **options)
    assert sorted(read.seen[:40]) == list(range(40))
    history = read(loader, first, epochs=2, **options)
    assert sorted(read.seen) == list(range(40)) and capsys.readouterr().out == AGAIN
    assert history.epochs == sorted(history.epochs) and history.epochs[-1] == 2
    with pytest.warns(UserWarning, match="starts again"):
        read(loader, first, epochs=2, quiet=True)


@pytest.mark.parametrize("track", ["pytorch"])
def test_workers_that_stop_has_killed_are_not_used_again(d2l, track, read):
    loader = stateless(d2l, track)
    read(loader, steps=3)
    (worker,) = loader._iterator._workers
    os.kill(worker.pid, signal.SIGINT)
    worker.join()
    read(loader)
    assert sorted(read.seen) == list(range(40))


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_is_told_the_epoch(read, batched):
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

    def loader(epoch=0):
        sampler = DistributedSampler(range(24), num_replicas=2, rank=0)
        sampler.set_epoch(epoch)
        if batched:
            return DataLoader(range(24), batch_sampler=BatchSampler(sampler, 4, False))
        return DataLoader(range(24), 4, sampler=sampler)

    want = [x for epoch in range(3) for batch in loader(epoch) for x in batch.tolist()]
    first, seen = read(loader(), epochs=2), read.seen
    read(loader(), first, epochs=3)
    assert seen + read.seen == want
    for same in [loader()] * 2:
        read(same, epochs=3)
        assert read.seen == want
    read(loader(epoch=2))  # the reader's own number is kept
    assert read.seen == want[24:]


@pytest.mark.parametrize("kind", ["Batches", "native"])
@pytest.mark.parametrize("save", [copy.deepcopy, lambda h: pickle.loads(pickle.dumps(h))])
def test_a_state_from_after_epoch_gives_the_run_that_never_stopped(d2l, track, read, kind, save):
    def loader():
        d2l.set_seed(0)
        if kind == "Batches":
            return d2l.Batches(np.arange(40), batch_size=4)
        if track != "tensorflow":
            return stateless(d2l, track)
        return import_module("tensorflow").data.Dataset.range(40).shuffle(40).batch(4)

    saved = []
    read(loader(), epochs=3, after_epoch=lambda _, history: saved.append(save(history)))
    whole = read.seen
    read(loader(), saved[0], epochs=3)
    assert read.seen == whole[40:]


@pytest.mark.parametrize("track", ["mxnet"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_mxnets_dropout_is_seldom_seeded_and_still_resumes(d2l, track, hybrid, monkeypatch):
    import mxnet as mx

    def network():
        net = CLASSIFIERS[track](d2l, n=100)
        net.model.hybridize(hybrid)
        return with_a_state(d2l, net)

    whole, seeds, seed = network(), [], mx.npx.random.seed
    monkeypatch.setattr(mx.npx.random, "seed", lambda n: (seeds.append(n), seed(n)))
    fit(d2l, whole, steps=70, validation=None)
    assert len(seeds) == 2
    net, history = network(), d2l.History()
    for steps in (5, 64, 67, 70):
        fit(d2l, net, steps=steps, validation=None, history=history)
        mx.np.random.uniform(size=9)  # whatever the reader does between runs
    assert_same(net.weights(), whole.weights())
