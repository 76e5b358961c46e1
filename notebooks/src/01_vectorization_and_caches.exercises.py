# %% [markdown]
# **1. Count the traffic.** `product_in_blocks` multiplies two $n \times n$ matrices. Suppose that
# nothing stays in a cache between blocks: each block reads its rows of $B$ and its columns of $C$,
# and writes its part of $A$. How many numbers are moved in all? Assume that `height` and `width`
# divide $n$.

# %% tags=["judge"]
# The judge of exercise 1
def judge_traffic(answer, seed=None):
    rng = np.random.default_rng(seed)
    known = {(4, 4, 4): 48, (4, 1, 1): 144, (4, 4, 1): 96, (4, 1, 4): 96, (256, 32, 64): 851_968}
    for case, count in known.items():
        d2l.expect(f"numbers_moved{case}", answer(*case), count, rtol=0)
    for case, count in known.items():
        zoom = int(rng.integers(2, 100))  # the same blocks, with every side this many times as long
        zoomed = tuple(zoom * side for side in case)
        d2l.expect(f"numbers_moved{zoomed}", answer(*zoomed), count * zoom**2, rtol=0)


# %% tags=["exercise"]
def numbers_moved(n, height, width):
    raise NotImplementedError


d2l.check(numbers_moved, judge_traffic)

# %% [markdown] tags=["solution"]
# With blocks of height $h$ and width $w$ there are $n^2 / (hw)$ blocks. Each reads $hn + nw$
# numbers and writes $hw$. The total is $n^3 (1/h + 1/w) + n^2$.
#
# Going from elements to columns only halves the traffic, since every column still reads all of $B$.
# For a given block area, $1/h + 1/w$ is least when $h = w$, which is why tiles are square. In the
# table, a column and a $16 \times 16$ tile both hold 256 elements.


# %% tags=["solution", "nbval-check-output"]
def numbers_moved(n, height, width):
    blocks = (n // height) * (n // width)
    return blocks * (height * n + n * width + height * width)


d2l.check(numbers_moved, judge_traffic, strict=True)
d2l.Table(
    {"block": f"{h} x {w}", "FLOP per byte": 2 * 256**3 / (4 * numbers_moved(256, h, w))}
    for h, w in [(1, 1), (256, 1), (16, 16), (64, 64), (256, 64), (256, 256)]
)

# %% tags=["hidden"]
d2l.expect("numbers_moved(1, 1, 1)", numbers_moved(1, 1, 1), 3, rtol=0)
d2l.expect("numbers_moved(30, 5, 2)", numbers_moved(30, 5, 2), 19_800, rtol=0)

# %% tags=["mistakes"]
MISTAKES = {
    "forgets the writes": (" + height * width)", ")"),
    "takes every block to be square": ("n * width", "n * height"),
}

# %% [markdown]
# **2. Remove the loops.** You have $m$ points in the rows of $U$, and $p$ points in the rows of
# $V$, each with $d$ coordinates. Both are tensors. Return the $m \times p$ matrix of their squared
# distances, $\|u_i - v_j\|^2$, without a Python loop. Try to let one matrix product do most of the
# work: what do you get if you multiply out the square?

# %% tags=["judge"]
# The judge of exercise 2
import sys


def lines_run(function, *arguments):
    """How many lines of this notebook's Python a call runs."""
    events, before = [], sys.gettrace()

    def trace(frame, event, _):
        if frame.f_globals is function.__globals__:
            events.append(event)
            return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return events.count("line")


def judge_distances(answer, seed=None):
    rng, lines = np.random.default_rng(seed), []
    for m, p, d in [(5, 4, 3), (9, 12, 7)]:
        U, V = rng.normal(size=(m, d)), rng.normal(size=(p, d))
        want = [[((u - v) ** 2).sum() for v in V] for u in U]
        tensors = d2l.to_tensor(U), d2l.to_tensor(V)
        d2l.expect(f"the result for {m} and {p} points", answer(*tensors), want, atol=1e-4)
        lines.append(lines_run(answer, *tensors))
    assert lines[0] == lines[1], "it has a Python loop: larger inputs run more lines of your code"


# %% tags=["exercise"]
def squared_distances(U, V):
    raise NotImplementedError


d2l.check(squared_distances, judge_distances)

# %% [markdown] tags=["solution"]
# Expand the square: $\|u - v\|^2 = \|u\|^2 - 2\, u \cdot v + \|v\|^2$. All the middle terms
# together are the product $UV^\top$. Subtracting every pair by broadcasting has no loop either, but
# it writes and rereads $mpd$ numbers for a few FLOPs each, so it sits at the foot of the roofline.
# The price of the product is rounding: the distance between two nearly equal points can come out
# slightly negative.


# %% tags=["pytorch", "solution"]
def squared_distances(U, V):
    return (U * U).sum(dim=1, keepdim=True) - 2 * U @ V.T + (V * V).sum(dim=1)


def by_broadcasting(U, V):
    return ((U[:, None] - V) ** 2).sum(dim=2)


# %% tags=["mxnet", "solution"]
def squared_distances(U, V):
    return (U * U).sum(axis=1, keepdims=True) - 2 * U @ V.T + (V * V).sum(axis=1)


def by_broadcasting(U, V):
    return mx.np.square(mx.np.expand_dims(U, 1) - V).sum(axis=2)


# %% tags=["tensorflow", "solution"]
def squared_distances(U, V):
    u_norms, v_norms = tf.reduce_sum(U * U, axis=1), tf.reduce_sum(V * V, axis=1)
    return u_norms[:, None] - 2 * tf.matmul(U, V, transpose_b=True) + v_norms


def by_broadcasting(U, V):
    return tf.reduce_sum(tf.square(U[:, None] - V), axis=2)


# %% tags=["solution"]
d2l.check(squared_distances, judge_distances, strict=True)
d2l.check(by_broadcasting, judge_distances, strict=True)
U, V = random_matrix(200, 200), random_matrix(200, 200)
versions = {
    "one product": lambda: squared_distances(U, V),
    "broadcasting": lambda: by_broadcasting(U, V),
}
d2l.compare(versions, budget=4 * BUDGET)

# %% tags=["hidden"]
one, three = d2l.to_tensor([[1.0, 2.0]]), d2l.to_tensor([[1.0, 2.0], [4.0, 6.0], [0.0, 0.0]])
d2l.expect("the result for a single point", squared_distances(one, three), [[0, 25, 5]], atol=1e-4)

# %% tags=["mistakes"]
MISTAKES = {
    "drops the factor of 2": ("- 2 *", "-"),
    "has a loop": ("    return", "    for _ in U:\n        pass\n    return"),
}

# %% [markdown]
# **3. Reach the ridge.** Return the smallest batch at which a dense layer of the given width has an
# intensity of at least `ridge`, or `None` if no batch is large enough. Use the exact $I(b)$.


# %% tags=["judge"]
# The judge of exercise 3
def judge_ridge(answer, seed=None):
    rng = np.random.default_rng(seed)
    cases = [(4096, 5), (4096, 150), (1024, 150), (512, 150)]
    cases += [(int(rng.integers(64, 4096)), rng.uniform(2, 500)) for _ in range(8)]
    for width, ridge in cases:
        b, case = answer(width, ridge), f"at width {width} and ridge {ridge:g}"
        if intensity(10**15, width) < ridge:
            assert b is None, f"{case}, no batch is large enough, and you gave {b}"
            continue
        assert b is not None and b == int(b) >= 1, f"{case}, a whole batch will do, not {b}"
        assert intensity(int(b), width) >= ridge, f"{case}, a batch of {b} falls short"
        assert intensity(int(b) - 1, width) < ridge, f"{case}, less than {b} would do"


# %% tags=["exercise"]
def batch_for_ridge(width, ridge):
    raise NotImplementedError


d2l.check(batch_for_ridge, judge_ridge)

# %% [markdown] tags=["solution"]
# The intensity simplifies to $I(b) = bd / (2d + 4b)$. Setting $I(b) \ge R$ gives
# $b \ge 2dR / (d - 4R)$. As $b$ grows, $I(b)$ approaches $d/4$ and never reaches it, because the
# inputs and outputs have to be moved too. A narrow layer on a machine with a high ridge waits for
# memory at *every* batch size.

# %% tags=["solution", "nbval-check-output"]
import math


def batch_for_ridge(width, ridge):
    if width <= 4 * ridge:
        return None
    return math.ceil(2 * width * ridge / (width - 4 * ridge))


d2l.check(batch_for_ridge, judge_ridge, strict=True)

# %% tags=["hidden"]
d2l.expect("the batch for a ridge of 0.25", batch_for_ridge(1024, 0.25), 1, rtol=0)
d2l.expect("the batch at width 607 and ridge 150", batch_for_ridge(607, 150), 26_015, rtol=0)

# %% tags=["mistakes"]
MISTAKES = {
    "rounds down": ("ceil", "floor"),
    "leaves out the traffic of the inputs and outputs": (" - 4 * ridge))", "))"),
    "always finds a batch": ("return None", "return 1"),
}

# %% [markdown]
# **4. Too good to be true.** A friend times one product of two $4096 \times 4096$ matrices on a GPU
# that is rated at 20,000 GFLOPS, and reports 50 µs. What speed does that imply? What happened, and
# what is the shortest time that is really possible?

# %% [markdown] tags=["solution"]
# The product takes $2 \cdot 4096^3 \approx 1.4 \cdot 10^{11}$ FLOPs. In 50 µs that would be 2.7
# million GFLOPS, or 137 times the GPU's rating. Your friend timed the queueing of the product, and
# did not wait for it. Even at the rated speed it takes 6.9 ms. Turn every timing into a speed and
# hold it against the peak: it is the quickest way to catch a missing wait.

# %% [markdown]
# **5. Lab: speed up a real classifier.** Here is a program that recognises clothes without any
# training. It has 10,000 small pictures whose labels it knows, each as a row of 784 pixels. To
# label a new picture, it finds the five known pictures that are nearest to it, and lets them vote.
# A tie goes to the lowest label. The method is called **k nearest neighbours**.
#
# It works, and it is slow. Write a version that gives the same labels, in NumPy. There are two
# rules, which pull in opposite directions:
#
# - For 500 new pictures, Python may execute a line of your code at most **400 times** in all. A
#   line in a loop counts each time that it runs, so you cannot loop over the pictures one by one.
# - It may use at most **16 MB** of extra memory at any moment. The table of all the distances takes
#   20 MB, and so you cannot do everything at once either.
#
# Start from exercise 2, and look up `np.argpartition` and `np.einsum`. Remember that even
# `known ** 2` makes a new array, of 31 MB. When the check passes, time both versions with
# `d2l.benchmark`. Work out your speed in GFLOPS, counting $2 \cdot 784$ FLOPs for each pair of
# pictures.

# %%
(known, known_labels), (unknown, unknown_labels) = d2l.load_fashion_mnist()
known, unknown = known.reshape(-1, 784), unknown.reshape(-1, 784)


def slow_classify(pictures, known, labels):
    answers = []
    for picture in pictures:
        distances = ((known - picture) ** 2).sum(axis=1)
        nearest = np.argsort(distances)[:5]
        answers.append(np.bincount(labels[nearest]).argmax())
    return np.array(answers)


# %% tags=["judge"]
# The judge of exercise 5
import tracemalloc


def judge_classifier(answer, seed=None):
    rng = np.random.default_rng(seed)
    pictures = unknown[rng.permutation(len(unknown))[:500]]
    labels = rng.permutation(10)[known_labels]
    tracemalloc.start()
    try:
        got = answer(pictures, known, labels)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
    assert np.shape(got) == (500,), "it should return one label for each picture"
    assert megabytes <= 16, f"it uses {megabytes:.0f} MB"
    lines = lines_run(answer, pictures, known, labels)
    assert lines <= 400, f"it runs {lines:,} lines of Python"
    sample = np.arange(9, 500, 10)
    wrong = np.sum(np.asarray(got)[sample] != slow_classify(pictures[sample], known, labels))
    # Rounding can swap two neighbours that are almost equally near.
    assert wrong <= 1, f"{wrong} of the 50 labels that were checked differ from the slow version's"


# %% tags=["exercise", "lab"]
def fast_classify(pictures, known, labels):
    raise NotImplementedError


d2l.check(fast_classify, judge_classifier)

# %% [markdown] tags=["solution"]
# The slow version is memory-bound. For every picture it reads all 31 MB of the known ones, and then
# writes and rereads arrays of the same size, for just a few FLOPs on each number.
#
# The cure is a batch. Exercise 2 turns the distances into one matrix product, which fetches each
# known picture once and uses it for the whole batch. A picture's own squared length adds the same
# amount to all its distances, so it cannot change which are nearest, and we leave it out.
#
# Batches of 64 are large enough to be fast, and their table of distances takes only 2.6 MB. The
# memory limit and the limit on lines leave a wide range of batch sizes between them, just as they
# do when you train a network.


# %% tags=["solution", "nbval-check-output"]
def fast_classify(pictures, known, labels):
    squared_lengths = np.einsum("ij,ij->i", known, known)  # makes no copy of `known`
    answers = []
    for start in range(0, len(pictures), 64):
        batch = pictures[start : start + 64]
        distances = squared_lengths - 2 * (batch @ known.T)
        nearest = np.argpartition(distances, 4, axis=1)[:, :5]
        their_labels = labels[nearest]  # (pictures, 5)
        votes = (their_labels[:, :, None] == np.arange(10)).sum(axis=1)  # (pictures, 10)
        answers.append(votes.argmax(axis=1))
        del nearest  # a slice keeps the whole of its array alive
    return np.concatenate(answers)


d2l.check(fast_classify, judge_classifier, strict=True)

# %% tags=["solution"]
slow = d2l.benchmark(lambda: slow_classify(unknown[:5], known, known_labels)).median / 5
fast = d2l.benchmark(lambda: fast_classify(unknown[:500], known, known_labels)).median / 500
accuracy = np.mean(fast_classify(unknown, known, known_labels) == unknown_labels)
print(f"It is {slow / fast:.0f} times as fast, at {2 * known.size / fast / 1e9:.0f} GFLOPS.")
print(f"It labels {accuracy:.0%} of the new pictures correctly.")

# %% tags=["hidden"]
few = unknown[:3], known[:200], known_labels[:200]
d2l.expect("the labels from 200 known pictures", fast_classify(*few), slow_classify(*few), rtol=0)

# %% tags=["mistakes"]
MISTAKES = {
    "takes one picture at a time": ("64", "1"),
    "takes them all at once": ("64", "500"),
    "squares the whole array": ('np.einsum("ij,ij->i", known, known)', "(known**2).sum(axis=1)"),
    "drops the factor of 2": ("- 2 *", "-"),
}
