# %% [markdown]
# **1. A bounded straight-through.** In a *binary* network each weight is used as $+1$ or $-1$. With
# `elementwise`, build an operation that returns the sign of $x$ (which will not be zero), and
# passes the gradient through only where $|x| < 1$. Tensors have `abs` and arithmetic, and `relu`
# and `rounded` are at hand, as is your framework.

# %% tags=["judge"]
# The judge of exercise 1
def judge_binarise(answer, seed=None):
    rng = np.random.default_rng(seed)
    signs, v = rng.permutation([-1, 1] * 8), np.float32(rng.uniform(1, 5, 16))
    for where, low, high, passed in [("inside", 0.01, 0.99, v), ("outside", 1.01, 9, 0 * v)]:
        x = np.float32(signs * rng.uniform(low, high, 16))
        d2l.expect(f"{where} the bounds, the value", answer(tensor(x)), signs)
        d2l.expect(f"{where} the bounds, the gradient", vjp(answer, [x], v)[0], passed)


# %% tags=["exercise"]
def binarise(x):
    raise NotImplementedError


d2l.check(binarise, judge_binarise)

# %% [markdown] tags=["solution"]
# The slope is 1 inside the interval and 0 outside, which is the slope of clipping. The bound stops
# a weight from growing without limit, when that no longer changes its sign. Here `room` is positive
# inside the interval, and exactly 0 outside it. Dividing it by itself gives the 1 or the 0, and the
# tiny number only prevents $0 / 0$. Your framework's `sign` and `where` would do as well.


# %% tags=["solution", "nbval-check-output"]
def binarise(x):
    def inside(x):
        room = relu(1 - abs(x))
        return room / (room + 1e-20)

    return elementwise(lambda x: x / abs(x), inside)(x)


d2l.check(binarise, judge_binarise, strict=True)

# %% tags=["hidden"]
x, v = np.float32([[-3, -0.001], [0.999, 1.001]]), np.float32([[1, -2], [3, 4]])
d2l.expect("the value for a matrix", binarise(tensor(x)), [[-1, -1], [1, 1]])
d2l.expect("the gradient for a matrix", vjp(binarise, [x], v)[0], [[0, -2], [3, 0]])

# %% tags=["mistakes"]
MISTAKES = {
    "has no bound": ("abs(x), inside)", "abs(x), lambda x: 1)"),
    "rounds": ("lambda x: x / abs(x)", "rounded"),
}

# %% [markdown]
# **2. Softmax, backwards.** Each row of `P` is the softmax of a row of scores:
# $p_i = e^{z_i} / \sum_j e^{z_j}$. Given `P` and `V` as NumPy arrays, return the gradient for the
# scores, without forming a Jacobian.


# %% tags=["judge"]
# The judge of exercise 2
def judge_softmax(answer, seed=None):
    def softmax(Z):
        powers = np.exp(d2l.to_numpy(Z))
        return powers / powers.sum(axis=1, keepdims=True)

    Z, V = np.random.default_rng(seed).normal(size=(2, 3, 4))
    want = differences(softmax, [Z], V, 1e-5)[0]
    d2l.expect("the gradient", answer(softmax(Z), V), want, atol=1e-8)


# %% tags=["exercise"]
def softmax_backward(P, V):
    raise NotImplementedError


d2l.check(softmax_backward, judge_softmax)

# %% [markdown] tags=["solution"]
# Since $\partial p_i / \partial z_j = p_i (\delta_{ij} - p_j)$, where $\delta_{ij}$ is 1 if $i = j$
# and otherwise 0, the gradient for $z_j$ is $p_j (v_j - \sum_i v_i p_i)$. It needs only the
# *output*, so that is what to save. With $V$ all ones it is zero, so a check that used such a $V$
# would pass a backward function that returned zeros.


# %% tags=["solution", "nbval-check-output"]
def softmax_backward(P, V):
    return P * (V - (V * P).sum(axis=1, keepdims=True))


d2l.check(softmax_backward, judge_softmax, strict=True)

# %% tags=["hidden"]
P, V = np.array([[0.5, 0.5], [0.25, 0.75]]), np.array([[1.0, 1.0], [4.0, 0.0]])
d2l.expect(
    "for a square batch, the gradient", softmax_backward(P, V), [[0, 0], [0.75, -0.75]], atol=1e-8
)

# %% tags=["mistakes"]
MISTAKES = {
    "keeps only the diagonal": ("P * (V - (V * P).sum(axis=1, keepdims=True))", "P * (1 - P) * V"),
    "sums over the batch": ("axis=1", "axis=0"),
}

# %% [markdown]
# **3. A check that gives false alarms.** A colleague checks a correct ReLU network with a million
# weights. The check takes hours, and then fails on a few of them. Explain both, and suggest
# something better.

# %% [markdown] tags=["solution"]
# It makes two million forward passes. And in so many nudges, a few carry some unit across ReLU's
# corner, where a difference is not a derivative. Check a tiny network. Or nudge all the weights,
# $\theta$, at once, along a random unit vector $u$, and compare
# $(f(\theta + hu) - f(\theta - hu)) / 2h$ with $g^\top u$, where $g$ is the gradient from the
# backward pass. That takes two passes, and almost any bug will show.

# %% [markdown]
# **4. Lab: a loss that never holds its scores.** The last layer of a language model gives a score
# to every word in its vocabulary, at every position. That table is often the largest activation in
# the whole network, and it exists only to be reduced to one number. So fuse the layer with its
# loss.
#
# Here is the composed version, in NumPy. `H` has a row for each position, `W` has a column for each
# word, and `y` holds the right words. Write `fused_loss(H, W, y)`, which returns the mean
# cross-entropy, its gradient for `H`, and its gradient for `W`.
#
# The judge gives you about 2,000 positions and 2,000 words, so the whole table would take 32 MB.
# Your peak must be at most **6 MB**. Some scores are in the thousands, so beware of overflow. Work
# on a block of rows at a time. For the gradient, write one position's loss as
# $\log \sum_j e^{z_j} - z_y$, where $z$ is its row of scores. On a tiny case, you can compare your
# gradients with `differences(lambda H, W: plain_loss(H, W, y), [H, W], 1.0, 1e-5)`.


# %%
def plain_loss(H, W, y):
    from scipy.special import log_softmax

    scores = d2l.to_numpy(H) @ d2l.to_numpy(W)
    return -log_softmax(scores, axis=1)[np.arange(len(y)), y].mean()


# %% tags=["judge"]
# The judge of exercise 4
import tracemalloc


def judge_fused_loss(answer, seed=None):
    rng = np.random.default_rng(seed)
    for positions, words, scale in [
        (7, 5, 1),
        (9, 6, 500),
        (int(rng.integers(1900, 2100)), 2000, 1),
    ]:
        H, W = rng.normal(0, scale, (positions, 16)), rng.normal(size=(16, words))
        y = rng.integers(words, size=positions)
        tracemalloc.start()
        try:
            with np.errstate(all="ignore"):
                got, peak = answer(H, W, y), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert isinstance(got, tuple | list) and len(got) == 3, "it should return three things"
        assert peak <= 6e6, f"its peak is {peak / 1e6:.0f} MB"
        case = f"with {positions} positions and scores of about {4 * scale}"
        d2l.expect(f"{case}, the loss", got[0], plain_loss(H, W, y), rtol=1e-9)
        for i, name in enumerate("HW"):
            nudges = [np.zeros_like(H), np.zeros_like(W)]
            step = 1e-5 / scale if name == "W" else 1e-5  # so that the scores move equally little
            nudges[i] = step * rng.normal(size=nudges[i].shape)
            assert np.shape(got[1 + i]) == nudges[i].shape, f"{name}'s gradient has another shape"
            up, down = (plain_loss(H + s * nudges[0], W + s * nudges[1], y) for s in (1, -1))
            what = f"{case}, the change in the loss that your gradient for {name} predicts"
            d2l.expect(what, (got[1 + i] * nudges[i]).sum(), (up - down) / 2, rtol=1e-4, atol=1e-11)


# %% tags=["exercise", "lab"]
def fused_loss(H, W, y):
    raise NotImplementedError


d2l.check(fused_loss, judge_fused_loss)

# %% [markdown] tags=["solution"]
# One position's loss is $\log \sum_j e^{z_j} - z_y$, where $z$ is its row of scores. Its gradient
# for $z$ is the row of probabilities, minus 1 at the right word. That needs nothing from any other
# row. So we can take a few rows at a time, get their share of the loss *and* of both gradients, and
# throw their scores away.
#
# Subtracting each row's largest score changes no probability, and makes every power at most 1, so
# nothing overflows. Each block of rows fills its own rows of `H`'s gradient, but all the blocks
# *add* into `W`'s, since they all used `W`.
#
# This works because the loss comes last, so the gradient that arrives from above is known in
# advance: it is 1. [Chapter 18](18_attention_in_tiles.ipynb) plays a similar trick in the middle of
# a network.


# %% tags=["solution", "nbval-check-output"]
def fused_loss(H, W, y):
    total, for_H, for_W = 0.0, np.empty_like(H), np.zeros_like(W)
    block = 64
    for start in range(0, len(y), block):
        rows = slice(start, start + block)
        scores = H[rows] @ W
        scores -= scores.max(axis=1, keepdims=True)
        right = np.arange(len(scores)), y[rows]
        powers = np.exp(scores)
        sums = powers.sum(axis=1)
        total += (np.log(sums) - scores[right]).sum()

        for_scores = powers / sums[:, None]
        for_scores[right] -= 1
        for_scores /= len(y)
        for_H[rows] = for_scores @ W.T
        for_W += H[rows].T @ for_scores
    return total / len(y), for_H, for_W


d2l.check(fused_loss, judge_fused_loss, strict=True)

# %% tags=["hidden"]
loss, for_H, for_W = fused_loss(np.ones((1, 1)), np.zeros((1, 2)), np.array([1]))
d2l.expect("the loss of one position with two equal scores", loss, np.log(2))
d2l.expect("its gradient for W", for_W, [[0.5, -0.5]])

# %% tags=["mistakes"]
MISTAKES = {
    "holds the whole table": ("block = 64", "block = len(y)"),
    "overflows": ("scores -= scores.max(axis=1, keepdims=True)", "pass"),
    "keeps only the last block's gradient": ("for_W += H", "for_W = H"),
    "divides by the block's size": ("for_scores /= len(y)", "for_scores /= len(scores)"),
}
