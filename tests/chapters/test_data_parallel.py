"""Chapter 14's MXNet worker, with the race in its first step forced."""

import pytest

from tools.course import chapter_sources
from tools.sources import assemble, code_cells

HELD_UP = """
import time


def held_up():
    class Pause(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            time.sleep(2)

    class PauseProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Pause()

    def slow_broadcast(store, key, value, out):
        store.init(key, value)
        if key == 1:  # while this reads the weights, the pull cannot write to them
            mx.nd.Custom(value.as_nd_ndarray(), op_type="pause")
        store.pull(key, out)

    mx.operator.register("pause")(PauseProp)
    mx.kv.KVStore.broadcast = slow_broadcast
    (store, model, trainer), (X, y) = join(), load_data()
    parallel_step(model, trainer, X[store.rank : 64 : 2], y[store.rank : 64 : 2], 64)
    return weights_of(model)


model = new_model()
plain_step(model)(*(array[:64] for array in load_data()))
for weights in d2l.launch(held_up):
    d2l.expect("a worker's weights", weights, weights_of(model), rtol=0, atol=1e-6)
print("agreed")
"""


@pytest.mark.parametrize("track", ["mxnet"])
def test_the_starting_weights_arrive_before_any_gradient_is_sent(fresh, track):
    cells = [cell.source for cell in code_cells(assemble(chapter_sources(chapter="14")[0], track))]
    needed = ("def load_data", "def plain_step", "def join")
    code = [*cells[:2], *(c for c in cells if any(mark in c for mark in needed)), HELD_UP]
    assert fresh("\n".join(code)).endswith("agreed\n")
