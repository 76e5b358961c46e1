# %% [markdown]
# **1. From GPUs to a model.** You have `gpus` GPUs for `days` days, and each of them really
# achieves `flops` FLOPs a second. Return the $N$ and $D$ that use up that budget, with `ratio`
# tokens for each parameter.

# %% tags=["judge"]
# The judge of exercise 1
def judge_shape(answer, seed=None):
    rng = np.random.default_rng(seed)
    for N, ratio, gpus in [(70e9, 20, 1000), (rng.uniform(1e8, 1e10), rng.uniform(5, 500), 8)]:
        days = 6 * N * (ratio * N) / (gpus * 4e14) / (24 * 3600)  # what that model would take
        d2l.expect("(N, D)", answer(gpus, days, 4e14, ratio), (N, ratio * N))


# %% tags=["exercise"]
def model_for(gpus, days, flops, ratio):
    raise NotImplementedError


d2l.check(model_for, judge_shape)

# %% [markdown] tags=["solution"]
# With $D = rN$, the compute is $6rN^2$, so $N = \sqrt{C / 6r}$. The thousand GPUs of the chapter's
# first sentence, at $4 \times 10^{14}$ FLOPs a second for 30 days, give $10^{24}$ FLOPs. At 20
# tokens for each parameter, that is a model of 93 billion parameters. Because of the square root, a
# hundred times the GPUs buy only ten times the model.


# %% tags=["solution", "nbval-check-output"]
def model_for(gpus, days, flops, ratio):
    compute = gpus * days * 86_400 * flops
    N = (compute / (6 * ratio)) ** 0.5
    return N, ratio * N


d2l.check(model_for, judge_shape, strict=True)

# %% tags=["hidden"]
d2l.expect("(N, D)", model_for(1, 1, 600 / 86_400, 4), (5, 20))

# %% tags=["mistakes"]
MISTAKES = {
    "counts only the forward pass": ("6 * ratio", "2 * ratio"),
    "takes days for hours": ("86_400", "3600"),
}

# %% [markdown]
# **2. The price of a smaller model.** You want the loss that a compute-optimal run reaches with
# `budget`, but from a model that is `fraction` times the best size. By what factor must the
# training compute grow? Return `np.inf` if no amount of text is enough. `law` is in the chapter's
# units, and you may use `predict`, `best_size` and `best_loss`.


# %% tags=["judge"]
# The judge of exercise 2
def judge_price(answer, seed=None):
    rng = np.random.default_rng(seed)
    for fraction in (1, 0.5, rng.uniform(0.3, 0.9), 2):
        its_law, budget = np.array([1.4, 0.3, 0.5, 0.3, 0.4]), 10 ** rng.uniform(10, 14)
        factor, N = answer(its_law, budget, fraction), fraction * best_size(its_law, budget)
        assert np.ndim(factor) == 0 and factor and factor > 0, "it should return a positive number"
        reached = predict(its_law, N, factor * budget / (6 * N))
        d2l.expect(f"at {fraction:.2f} of the size, the loss", reached, best_loss(its_law, budget))
    assert answer(its_law, budget, 0.05) == np.inf, "a twentieth of the size can never get there"


# %% tags=["exercise"]
def extra_compute(law, budget, fraction):
    raise NotImplementedError


d2l.check(extra_compute, judge_price)

# %% [markdown] tags=["solution"]
# Take $E$ and the smaller model's own part away from the target. What is left is all that the
# data's part may be, and we solve that for $D$. With the judge's law, half the size costs only
# about a third more compute. But the price then climbs steeply. Below about a fifth of the size,
# the model's part alone is too large, and no amount of text will do.


# %% tags=["solution", "nbval-check-output"]
def extra_compute(law, budget, fraction):
    B, beta = law[3:]
    N = fraction * best_size(law, budget)
    room = best_loss(law, budget) - predict(law, N, np.inf)
    if room <= 0:
        return np.inf
    D = 1e6 * (B / room) ** (1 / beta)
    return 6 * N * D / budget


d2l.check(extra_compute, judge_price, strict=True)

# %% tags=["hidden"]
d2l.expect("the factor", extra_compute(np.array([2, 1, 1, 1, 1]), 1e12, 2 / 3), 4 / 3)

# %% tags=["mistakes"]
MISTAKES = {
    "forgets the unit of D": ("1e6 * ", ""),
    "always finds enough text": ("return np.inf", "return 1e9"),
}

# %% [markdown]
# **3. A tempting shortcut.** To save compute, a colleague trains each size just once, on the
# largest budget. For the smaller budgets, they use the loss that the run had reached when it had
# spent that much. What goes wrong? Our schedule holds the learning rate, and only then lowers it.
# How could they use that, and saved copies of the model, to get fair points for much less than
# separate runs would cost?

# %% [markdown] tags=["solution"]
# The points on the way have a high learning rate, and so they carry the noise that a decay would
# have removed. They are all too high, while the end points are not. The loss then seems to fall
# faster with data than it really does, and the fit promises too much from longer runs.
#
# While the learning rate is held, though, a long run and a short one do the same thing, provided
# that they have the same warm-up and learning rate. So you can make one long run for each size,
# save checkpoints on the way, and start a separate decay from each checkpoint. Only the decays are
# extra work. The lab of chapter 04 made three models in just this way.

# %% [markdown]
# **4. Lab: plan a run that you can afford only once.** You are in charge of a large run with
# `budget` FLOPs. Beforehand, you may spend **2%** of that on all your experiments together. The
# judge stops you if you spend more. Choose the size of the model, and say what loss it will reach.
#
# Real runs of this size would take weeks, so the judge *simulates* them. `experiment(N, D)` returns
# the loss of a tuned run, and charges you $6ND$. Behind it is a smooth law that is *not quite* of
# the chapter's form, just as the real one is not. Each loss has a random error of about 0.1%. The
# best ratio of tokens to parameters is somewhere between 3 and 300. There is a catch, as in life: a
# model with fewer than ten million parameters does not follow the law, and does worse than it
# predicts.
#
# Return `(N, loss)`. Your size must be within a factor of 1.5 of the best one, and your loss within
# 6% of what that size really gets. The budget is about $10^{21}$ FLOPs. You may use `fit`, which
# takes a DataFrame with the columns `N`, `D` and `loss`, and `predict` and `best_size`.
#
# Think about the design before you write it. Is it better to make a few large experiments or many
# small ones? What can you learn if they all have the same ratio of tokens to parameters?


# %% tags=["judge"]
# The judge of exercise 4
def try_one_world(answer, rng):
    alpha, beta, budget = *rng.uniform(0.28, 0.42, 2), 1e21 * rng.uniform(0.5, 2)
    ideal = np.sqrt(budget / (6 * 10 ** rng.uniform(0.6, 2.4)))  # the world is built around it
    floor, model_part, spent = rng.uniform(1.2, 2.2), rng.uniform(0.2, 0.3), []
    blend = rng.uniform(0.9, 1.1)  # at 1, the two parts would simply add up

    def true_loss(N, D):
        data_part = model_part * (alpha / beta) ** (1 / blend) * (budget / (6 * ideal * D)) ** beta
        loss = floor + np.linalg.norm([model_part * (ideal / N) ** alpha, data_part], blend)
        return loss * max(1, 1e7 / N) ** 0.1

    def experiment(N, D):
        assert N > 0 and D > 0, "an experiment needs a positive N and D"
        spent.append(6 * float(N) * float(D) / budget)
        assert sum(spent) <= 0.02001, f"experiment {len(spent)} takes it past 2% of the budget"
        return true_loss(N, D) * (1 + rng.normal(0, 0.001))

    got = answer(experiment, budget)
    assert np.shape(got) == (2,), "it should return the size and the predicted loss"
    N, loss = got
    assert 1 / 1.5 < N / ideal < 1.5, f"its model is {N / ideal:.2g} times the best size"
    d2l.expect("its predicted loss", loss, true_loss(N, budget / (6 * N)), rtol=0.06)


def judge_campaign(answer, seed=None):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        try_one_world(answer, rng)


# %% tags=["exercise", "lab"]
def campaign(experiment, budget):
    raise NotImplementedError


d2l.check(campaign, judge_campaign)

# %% [markdown] tags=["solution"]
# A good design spreads out in two directions. It needs many **budgets**, far apart, to find the
# exponents and $E$. And it needs very different **ratios** of tokens to parameters. If $N$ and $D$
# always grow together, then the fit cannot tell which of them lowered the loss, and it has no way
# to find the best size.
#
# Budgets that fall by a fixed factor are cheap, because their sum is only a small multiple of the
# largest. We scale them so that they fit into the 2%, and leave out the models that would be too
# small to follow the law.
#
# The size comes out well. The loss can be off by a few percent, which is far more than the noise:
# the fitted form is slightly wrong, and we extrapolate it a long way. Section 4 met the same thing.


# %% tags=["solution", "nbval-check-output"]
def campaign(experiment, budget):
    shares = 0.5 ** np.arange(16)  # each budget is half of the one before
    ratios = np.geomspace(1, 1000, 7)  # tokens for each parameter
    budgets = 0.02 * budget * shares / (shares.sum() * len(ratios))

    rows = []
    for compute in budgets:
        for ratio in ratios:
            N = np.sqrt(compute / (6 * ratio))
            if N >= 1e7:
                rows.append({"N": N, "D": ratio * N, "loss": experiment(N, ratio * N)})

    fitted = fit(pd.DataFrame(rows))
    N = best_size(fitted, budget)
    return N, predict(fitted, N, budget / (6 * N))


d2l.check(campaign, judge_campaign, strict=True)

# %% tags=["hidden"]
judge_campaign(campaign, seed=31_337)

# %% tags=["mistakes"]
MISTAKES = {
    "overspends": ("shares.sum() * len(ratios)", "len(ratios)"),
    "trusts tiny models": ("N >= 1e7", "True"),
    "assumes 20 tokens a parameter": ("best_size(fitted, budget)", "np.sqrt(budget / 120)"),
    "reports an experiment": ("predict(fitted, N, budget / (6 * N))", 'rows[0]["loss"]'),
}
