# %% [markdown]
# **1. Where to cut.** A pipeline runs at the pace of its slowest stage, and real layers are not all
# alike: with a large vocabulary, the ending can cost as much as several blocks. Given each layer's
# time, cut the layers into `p` stages of consecutive layers, none of them empty, so that the
# slowest stage is as fast as it can be. Return the number of layers in each stage. There are at
# most 12 layers.

# %% tags=["judge"]
# The judge of exercise 1
def judge_cuts(answer, seed=None):
    rng = np.random.default_rng(seed)
    cases = [([1, 1, 1, 1], 1), ([5, 1, 1], 3), ([1, 1, 1, 1, 1, 9], 3), ([3, 3, 1, 5, 1], 2)]
    cases += [(rng.uniform(1, 9, 10).round(2).tolist(), p) for p in (2, 3, 4, 5, 6)]
    for times, p in cases:
        got = answer(list(times), p)
        assert np.shape(got) == (p,), "it should return one number for each stage"
        assert min(got) >= 1 and sum(got) == len(times), f"{got} does not share out the layers"
        slowest = max(map(sum, np.split(times, np.cumsum(got)[:-1].astype(int))))
        stages, filled = 1, 0  # how many stages would it take to be any faster than that?
        for seconds in times:
            filled += seconds
            if filled > slowest - 0.001:
                stages, filled = stages + 1, seconds
        best = stages > p or max(times) > slowest - 0.001
        assert best, f"for {times}, its {got} has a stage of {slowest:.2f}. That can be beaten."


# %% tags=["exercise"]
def layers_in_each_stage(times, p):
    raise NotImplementedError


d2l.check(layers_in_each_stage, judge_cuts)

# %% [markdown] tags=["solution"]
# With so few layers we can try every choice of $p - 1$ cuts. For hundreds of layers, guess the
# slowest stage's time, fill each stage up to that, and adjust the guess by bisection. Real runs do
# this too: they often give the first and last stages fewer blocks, to make room for the embeddings
# and the ending.


# %% tags=["solution", "nbval-check-output"]
def layers_in_each_stage(times, p):
    def slowest(cuts):
        return max(stage.sum() for stage in np.split(np.array(times), cuts))

    best = min(itertools.combinations(range(1, len(times)), p - 1), key=slowest)
    return np.diff([0, *best, len(times)]).tolist()


d2l.check(layers_in_each_stage, judge_cuts, strict=True)

# %% tags=["hidden"]
d2l.expect("the stages", layers_in_each_stage([2, 2, 2, 2, 2, 7], 3)[-1], 1)
d2l.expect("the stages", layers_in_each_stage([5, 1, 1], 3), [1, 1, 1])

# %% tags=["mistakes"]
MISTAKES = {
    "balances the numbers of layers": ("stage.sum()", "len(stage)"),
    "looks at the fastest stage": ("return max(", "return min("),
}

# %% [markdown]
# **2. A slow stage.** The formula for the bubble assumes equal stages. Now stage `s` takes
# `forward[s]` seconds for a micro-batch's forward pass, and `backward[s]` for its backward pass.
# Messages take no time. Return the time of a step with `m` micro-batches, under GPipe: every stage
# does all its forward passes, and then all its backward passes.


# %% tags=["judge"]
# The judge of exercise 2
def judge_step(answer, seed=None):
    known = [  # forward, backward, m, and the step's time
        ([1, 1, 1], [2, 2, 2], 4, 18),
        ([1, 3], [2, 6], 1, 12),
        ([1, 3, 1], [2, 6, 2], 5, 51),
        ([4, 1], [1, 5], 3, 29),
    ]
    for unit in (1, np.random.default_rng(seed).uniform(0.01, 10)):
        for forward, backward, m, want in known:
            case = [unit * t for t in forward], [unit * t for t in backward], m
            d2l.expect(f"for {case}, the time", answer(*case), unit * want)


# %% tags=["exercise"]
def gpipe_seconds(forward, backward, m):
    raise NotImplementedError


d2l.check(gpipe_seconds, judge_step)

# %% [markdown] tags=["solution"]
# The first micro-batch has to pass through every stage. After it, the others come out at the pace
# of the slowest stage, one for each of its passes. Then the same happens on the way back. So with
# many micro-batches, only the slowest stage matters. One stage that is 20% slower than the rest
# wastes about as much as a bubble of 0.2, and more micro-batches do not cure it.


# %% tags=["solution", "nbval-check-output"]
def gpipe_seconds(forward, backward, m):
    one_way = sum(forward) + (m - 1) * max(forward)
    way_back = sum(backward) + (m - 1) * max(backward)
    return one_way + way_back


d2l.check(gpipe_seconds, judge_step, strict=True)

# %% tags=["hidden"]
d2l.expect("the time with one stage", gpipe_seconds([2], [3], 6), 30)

# %% tags=["mistakes"]
MISTAKES = {
    "counts a micro-batch twice": ("(m - 1) * max(forward)", "m * max(forward)"),
    "uses the average stage": ("max(backward)", "np.mean(backward)"),
}

# %% [markdown]
# **3. Random numbers.** In data parallelism, every worker needs different examples. What do
# tensor-parallel workers need? And if the model has dropout in two places, on the attention
# weights and after `leave`, should the workers' masks be the same or different?

# %% [markdown] tags=["solution"]
# They need the *same* examples, since each computes a part of the same sums. After `leave`, every
# worker holds a copy of the same activation, and the copies must stay equal, so the masks there
# must be the same. The attention weights belong to different heads on different workers. An
# unsplit model would draw independent masks for them, so there the masks should differ. Each worker
# therefore needs two random generators: one with a shared seed, and one with a seed of its own.

# %% [markdown]
# **4. Lab: split the loss.** We let every worker repeat the ending. In a real model that is very
# costly: 8,000 tokens and a vocabulary of 128,000 make a billion scores. So the last matrix is cut
# by columns, and each worker has the scores for its own equal, consecutive slice of the vocabulary.
# Gathering them would undo the saving. Compute the cross-entropy, and its gradient, without doing
# that.
#
# `scores` is this worker's NumPy array, with a row for each token. `targets` holds each token's
# right answer, as a position in the *whole* vocabulary. Return the mean loss, which every worker
# must know, and its gradient with respect to this worker's `scores`.
#
# The judge runs your function on every worker at once, in threads. `me` has `rank`, `k`, and
# `me.all_reduce(array, how)`, where `how` is `"sum"` or `"max"`. You may all-reduce at most three
# numbers for each token.
#
# Recall that a token's loss is $\log \sum_j e^{z_j} - z_y$, where $z_j$ is the score of word $j$,
# and $y$ is the target. Its gradient is the softmax of the scores, minus 1 at the target. For the
# mean loss, divide that by the number of tokens. Some of the judge's scores are in the thousands,
# so $e^{z_j}$ would overflow. [Chapter 18](18_attention_in_tiles.ipynb) had the same problem.

# %% tags=["judge"]
# The judge of exercise 4
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError

from scipy.special import log_softmax


def losses_of_workers(answer, slices, targets):
    k, counts = len(slices), np.zeros(len(slices))
    barrier, posted = Barrier(k, timeout=5), {}

    def call(rank):
        def all_reduce(array, how):
            posted[rank] = np.array(array, float)
            counts[rank] += np.size(array)
            barrier.wait()
            result = {"sum": np.sum, "max": np.max}[how]([posted[i] for i in range(k)], axis=0)
            barrier.wait()
            return result

        me = SimpleNamespace(rank=rank, k=k, all_reduce=all_reduce)
        with np.errstate(all="ignore"):  # an overflow shows in the result
            return answer(me, slices[rank].copy(), targets.copy())

    with ThreadPoolExecutor(k) as pool:
        calls = [pool.submit(call, rank) for rank in range(k)]
    for error in (done.exception() for done in calls):
        if error and not isinstance(error, BrokenBarrierError):
            raise error
    assert not barrier.broken, "the workers did not all make the same calls"
    assert counts.max() <= 3 * len(targets), (
        f"it sends {counts.max() / len(targets):g} numbers a token"
    )
    return [done.result() for done in calls]


# %% tags=["judge"]
# The judge of exercise 4, continued
def judge_loss(answer, seed=None):
    rng = np.random.default_rng(seed)
    for k, size in [(1, 1), (2, 1), (4, 1), (3, 2000)]:
        scores, targets = size * rng.normal(size=(30, 24)), rng.integers(24, size=30)
        right = np.eye(24)[targets]
        loss = -np.sum(right * log_softmax(scores, axis=1)) / 30
        gradients = np.split((np.exp(log_softmax(scores, axis=1)) - right) / 30, k, axis=1)
        results = losses_of_workers(answer, np.split(scores, k, axis=1), targets)
        for rank, got in enumerate(results):
            case = f"with {k} workers and scores of about {size}, rank {rank}'s"
            assert isinstance(got, tuple) and len(got) == 2, "return the loss and the gradient"
            d2l.expect(f"{case} loss", got[0], loss)
            d2l.expect(f"{case} gradient", got[1], gradients[rank], atol=1e-7)


# %% tags=["exercise", "lab"]
def split_cross_entropy(me, scores, targets):
    raise NotImplementedError


d2l.check(split_cross_entropy, judge_loss)

# %% [markdown] tags=["solution"]
# A token's loss needs three things from the whole vocabulary, and each is one number. The first is
# the largest score, which we subtract from all of them so that nothing overflows. The second is the
# sum of the exponentials. The third is the target's score. Only one worker has that, so the others
# contribute zero to a sum.
#
# The gradient then needs no communication at all. For 8,000 tokens, each worker all-reduces 24,000
# numbers, where gathering the scores would have moved a billion.


# %% tags=["solution", "nbval-check-output"]
def split_cross_entropy(me, scores, targets):
    tokens, size = scores.shape
    largest = me.all_reduce(scores.max(axis=1), "max")
    shifted = scores - largest[:, None]
    exponentials = np.exp(shifted)
    totals = me.all_reduce(exponentials.sum(axis=1), "sum")

    my_words = me.rank * size + np.arange(size)
    is_target = my_words == targets[:, None]  # a row is all False if another worker has it
    target_scores = me.all_reduce((shifted * is_target).sum(axis=1), "sum")

    loss = np.mean(np.log(totals) - target_scores)
    gradient = (exponentials / totals[:, None] - is_target) / tokens
    return loss, gradient


d2l.check(split_cross_entropy, judge_loss, strict=True)

# %% tags=["hidden"]
judge_loss(split_cross_entropy, seed=31_337)

# %% tags=["mistakes"]
MISTAKES = {
    "subtracts its own largest score": (
        'me.all_reduce(scores.max(axis=1), "max")',
        "scores.max(axis=1)",
    ),
    "subtracts nothing": ("scores - largest[:, None]", "scores"),
    "forgets where its slice starts": ("me.rank * size + ", ""),
    "sends every score": (
        'me.all_reduce(exponentials.sum(axis=1), "sum")',
        'me.all_reduce(exponentials, "sum").sum(axis=1)',
    ),
}
