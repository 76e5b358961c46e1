"""The recipes of chapters 21 and 22 on two workers. `make check` runs them only alone."""

import re

import pytest

from tools.course import chapter_sources
from tools.sources import assemble, code_cells


def run_recipe(code, track):
    """Give it what its framework's own launcher would, but on loopback."""
    import json
    import os
    from functools import partial

    if track == "pytorch":
        import torch.distributed as dist

        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        meeting = os.environ["INIT_METHOD"]
        dist.init_process_group = partial(dist.init_process_group, init_method=meeting, **place)
    if track == "tensorflow":
        addresses = json.loads(os.environ.pop("TF_CONFIG"))["cluster"]["worker"]
        os.environ |= {"DTENSOR_JOBS": ",".join(addresses), "DTENSOR_JOB_NAME": "worker"}
        os.environ["DTENSOR_CLIENT_ID"] = os.environ["RANK"]
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("chapter", ["21", "22"])
@pytest.mark.usefixtures("warm")
def test_two_workers_end_with_the_loss_of_one(d2l, track, chapter, fresh, capsys, monkeypatch):
    code = code_cells(assemble(chapter_sources(chapter=chapter)[0], track), "recipe")[0].source
    (alone,) = re.findall(r"rank 0 of 1: .* loss (\S+)", fresh(code))
    monkeypatch.setenv("DMLC_NUM_SERVER", "2")
    d2l.launch(run_recipe, code=code, track=track, timeout=300)
    losses = dict(re.findall(r"rank (\d) of 2: .* loss (\S+)", capsys.readouterr().out))
    assert sorted(losses) == ["0", "1"]
    assert list(map(float, losses.values())) == pytest.approx([float(alone)] * 2, abs=0.0011)
