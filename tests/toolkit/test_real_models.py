"""`train` on a CNN with BatchNorm and dropout, from each framework's own loader."""

import json

import numpy as np
import pytest

from tests.cnn import CLASSIFIERS, assert_same, fit, truth, with_a_state
from tools.course import ROOT

TARGET = 0.9
RESUME = """
import importlib, json, sys
sys.path.append({root!r})
import numpy as np
from tests.cnn import CLASSIFIERS, fit, with_a_state
d2l = importlib.import_module({adapter!r})
net = with_a_state(d2l, CLASSIFIERS[{track!r}](d2l))
net.load(".")
history = d2l.History()
history.load_state_dict(json.load(open("history.json")))
fit(d2l, net, epochs=10, target={target}, record_every=250, history=history)
json.dump(history.state_dict(), open("history.json", "w"))
np.savez("weights.npz", *net.weights())
"""


@pytest.fixture
def new(d2l, track):
    return lambda **options: CLASSIFIERS[track](d2l, **options)


def test_a_cnn_trains_to_a_target_across_a_restart(d2l, track, new, fresh, tmp_path):
    whole = with_a_state(d2l, new())
    one_run = fit(d2l, whole, epochs=10, target=TARGET, record_every=250)
    *earlier, last = one_run.metrics["validation loss"]
    assert one_run.status == "reached" and last <= TARGET < min(earlier)
    assert one_run.metrics["validation accuracy"][-1] > 0.6

    first = with_a_state(d2l, new())
    history = fit(d2l, first, steps=19, record_every=250)  # three batches into the second epoch
    assert history.steps[-1] == 19 < one_run.steps[-1]
    first.save(tmp_path)
    (tmp_path / "history.json").write_text(json.dumps(history.state_dict()))
    assert (
        fresh(RESUME.format(root=str(ROOT), adapter=d2l.__name__, track=track, target=TARGET)) == ""
    )

    history.load_state_dict(json.loads((tmp_path / "history.json").read_text()))
    assert_same(np.load(tmp_path / "weights.npz").values(), whole.weights())
    assert history.status == "reached"
    assert history.steps == sorted({*one_run.steps, 19})
    assert history.metrics["validation loss"][-1] == pytest.approx(last)
    panels = history.plot().figure.axes
    assert [(ax.get_xlabel(), ax.get_ylabel(), len(ax.lines)) for ax in panels] == [
        ("epochs", "loss", 2),
        ("epochs", "accuracy", 2),
    ]


def test_resuming_in_the_same_process_is_exact(d2l, new):
    whole = with_a_state(d2l, new(n=100))
    fit(d2l, whole, epochs=3, validation=None, metrics=None, record_every=10**6)
    net, history = with_a_state(d2l, new(n=100)), d2l.History()
    for steps in [3, 4, 5, 8, 12]:  # an epoch has four
        fit(d2l, net, steps=steps, validation=None, record_every=10**6, history=history)
        np.random.rand()  # whatever the reader does between runs
    assert history.epochs[-1] == 3
    assert_same(net.weights(), whole.weights())


@pytest.mark.parametrize("named", [True, False])
def test_evaluation_is_true_and_leaves_no_trace(d2l, new, named):
    runs = []
    for record_every in (10**6, 64):
        net = new(n=100)
        history = fit(
            d2l, net, epochs=2, record_every=record_every, model=net.model if named else None
        )
        runs.append(net.weights())
    assert_same(*runs)
    found = {name: values[-1] for name, values in history.curves().items()}
    want = (*truth(d2l, net, net.loader), *truth(d2l, net, net.validation))
    assert list(found) == ["loss", "training accuracy", "validation loss", "validation accuracy"]
    assert list(found.values()) == pytest.approx(want, rel=1e-5)


def test_the_weights_are_those_of_a_plain_loop(d2l, new):
    net = new(n=100)
    fit(d2l, net, epochs=2, model=None, record_every=100)
    ours, plain = net.weights(), new(n=100)
    for _ in range(2):
        for X, y in plain.loader:
            plain.step(X, y)
    assert_same(ours, plain.weights())


def test_a_model_of_the_wrong_kind_is_named(d2l, new):
    with pytest.raises(TypeError, match="or a list of them, not a dict"):
        fit(d2l, new(n=32), model={})


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize("form", ["named", "found", "compiled"])
def test_pytorch_modes_are_put_back_even_after_an_error(d2l, new, form):
    import torch

    net = new(n=100)
    layers = net.model
    layers[4].eval()  # frozen on purpose
    if form == "compiled":
        net.model = torch.compile(layers, backend="eager")
    model = net.model if form == "named" else None
    history = fit(d2l, net, model=model)
    assert layers[1].num_batches_tracked == history.steps[-1] == 4
    with pytest.raises(ZeroDivisionError):
        fit(d2l, net, model=model, metrics={"broken": lambda X, y: 1 / 0})
    assert [layer.training for layer in layers] == [True, True, True, True, False, True]


@pytest.mark.parametrize("track", ["pytorch"])
@pytest.mark.parametrize(
    ("loader", "stop"),
    [("Batches", 2), ("Batches", 4), ("augmented", 4), ("own generator", 4), ("workers", 8)],
)
def test_pytorch_resumes_from_one_file_that_loads_by_default(d2l, new, tmp_path, loader, stop):
    import torch

    def make():
        net = new(n=100)
        data, options = net.loader.dataset, {"batch_size": 32, "shuffle": True}

        def noisy(rows):
            X, y = torch.utils.data.default_collate(rows)
            return X + torch.randn_like(X) / 10, y

        options |= {
            "augmented": {"collate_fn": noisy},
            "own generator": {"generator": torch.Generator().manual_seed(1)},
            "workers": {"num_workers": 1},
        }.get(loader, {})
        net.loader = torch.utils.data.DataLoader(data, **options)
        if loader == "Batches":
            net.loader = d2l.Batches(*data.tensors, batch_size=32)
        return net

    plain = make()
    for _ in range(3):
        for batch in plain.loader:
            plain.step(*batch)
    first = make()
    torch.save(fit(d2l, first, steps=stop, validation=None).state_dict(), tmp_path / "h.pt")
    first.save(tmp_path)
    second, history = make(), d2l.History()
    second.load(tmp_path)
    history.load_state_dict(torch.load(tmp_path / "h.pt"))
    fit(d2l, second, epochs=3, history=history, record_every=100)
    assert_same(second.weights(), plain.weights())


@pytest.mark.parametrize("track", ["tensorflow"])
def test_an_endless_dataset_needs_steps(d2l, new):
    net = new(n=100)
    net.loader = net.loader.repeat()
    with pytest.raises(ValueError, match="give steps="):
        fit(d2l, net)
    with pytest.raises(ValueError, match="validation repeats for ever"):
        fit(d2l, net, steps=3, validation=net.loader)
    assert fit(d2l, net, steps=6, validation=None, record_every=10**6).steps == [0, 6]


def test_tensors_are_copies_on_the_device_asked_for(d2l):
    values = np.array([[1.5, 2.0]])
    tensor = d2l.to_tensor(values, device=d2l.try_gpu())
    ((batch,),) = d2l.Batches(values, batch_size=1, device=d2l.try_gpu())
    exact = d2l.to_tensor(values, dtype=None)
    values[:] = 0
    assert type(tensor) is type(batch) is not np.ndarray
    assert [d2l.to_numpy(t).tolist() for t in (tensor, batch, exact)] == [[[1.5, 2.0]]] * 3
    kinds = [d2l.to_numpy(t).dtype for t in (tensor, exact, d2l.to_tensor(np.int64([1])))]
    assert kinds == [np.float32, np.float64, np.int64]
    assert d2l.to_numpy(d2l.to_tensor(2.5)).tolist() == 2.5


@pytest.mark.parametrize("track", ["pytorch"])
def test_batches_reach_another_device(d2l):
    ((X, y),) = d2l.Batches(np.ones((2, 3)), np.arange(2), batch_size=2, device="meta")
    assert X.device.type == y.device.type == "meta"


@pytest.mark.parametrize("track", ["pytorch"])
def test_the_reference_pages_example_runs_as_it_says(track, fresh, tmp_path):
    page = (ROOT / "docs/reference.md").read_text("utf-8").partition("## Training")[2]
    script = page.partition("```python")[2].partition("```")[0]
    first, second = (fresh(script) for _ in range(2))
    assert "not reached in 200 steps" in first
    assert "validation accuracy" in second and second.splitlines()[-1].split()[0] == "reached"
    assert (tmp_path / "curves.png").exists()
