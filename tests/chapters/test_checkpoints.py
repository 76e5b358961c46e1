"""Chapter 15's own code carries weights between frameworks, and opens released checkpoints."""

from d2l_local import frameworks
from d2l_local.data.fashion_mnist import load_fashion_mnist

import numpy as np
import pytest
import safetensors.numpy

from tools.course import ROOT, chapter_sources
from tools.sources import assemble, code_cells


def chapter(track):
    names = {}
    for cell in code_cells(assemble(chapter_sources(chapter="15")[0], track), "setup"):
        exec(cell.source, names)
    names["scratch"].cleanup()
    return names


def test_weights_trained_here_predict_alike_in_all_three(d2l, track, tmp_path):
    if reasons := [why for name in frameworks.TRACKS if (why := frameworks.why_missing(name))]:
        pytest.skip(reasons[0])
    images, labels = load_fashion_mnist()[1]
    X, here = images[:200].reshape(-1, 784), chapter(track)
    run = here["new_run"]()
    for _ in range(5):
        run.step(*map(d2l.Batches.to_tensor, (X, labels[:200])), lr=0.01)
    safetensors.numpy.save_file(here["get_arrays"](run.model), tmp_path / "w.safetensors")
    want = d2l.to_numpy(run.predict(d2l.Batches.to_tensor(X)))
    assert np.mean(want.argmax(axis=1) == labels[:200]) > 0.4  # untrained, it is about 0.1

    for other in set(frameworks.TRACKS) - {track}:
        there = chapter(other)
        twin = there["new_run"]()
        there["set_arrays"](twin.model, safetensors.numpy.load_file(tmp_path / "w.safetensors"))
        d2l.expect(other, twin.predict(there["d2l"].Batches.to_tensor(X)), want, atol=1e-4)


def test_a_checkpoint_of_format_version_1_resumes_in_its_own_order(d2l, track):
    names, released = {}, ROOT / "tests/released" / f"checkpoint.{track}.zip"
    for cell in code_cells(assemble(chapter_sources(chapter="15")[0], track)):
        marks = ("def write_parts", "def restore", "def load_batches", "def train(path, crash_at")
        if "setup" in cell.metadata.get("tags", []) or any(m in cell.source for m in marks):
            exec(cell.source, names)
    names["scratch"].cleanup()

    run = names["new_run"]()
    counters = names["restore"](released, run)
    assert counters == {"step": 28, "schedule": 28, "place in the data": 28}
    (images, labels), _ = load_fashion_mnist()
    scores = d2l.to_numpy(run.predict(d2l.to_tensor(images[:500].reshape(-1, 784))))
    assert np.mean(scores.argmax(axis=1) == labels[:500]) > 0.55  # untrained, it is about 0.1

    rest = [d2l.to_numpy(y) for _, y in names["load_batches"](counters["place in the data"])]
    order = np.random.default_rng([0, 1]).permutation(2000)
    np.testing.assert_array_equal(np.concatenate(rest), labels[order[800:]])
    assert list(names["train"](released, saving=False)) == list(range(29, 61))
