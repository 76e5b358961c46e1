# %% [markdown]
# **1. Split by group.** Several rows may belong to one patient, given by the array `groups`. Return
# a Boolean array that marks the held-out rows. It must hold out a fraction `share` of the *groups*,
# rounded to the nearest, and never part of one. Choose them with `rng`, a NumPy generator.

# %% tags=["judge"]
# The judge of exercise 1
def judge_split(answer, seed=None):
    rng = np.random.default_rng(seed)
    for count, share, want in [(20, 0.25, 5), (39, 0.3, 12)]:
        patients = rng.choice(1000, count, replace=False)
        groups = rng.permutation(np.repeat(patients, rng.integers(1, 20, count)))
        splits = [np.asarray(answer(groups.copy(), share, child)) for child in rng.spawn(4)]
        for held in splits:
            assert held.dtype == bool and held.shape == groups.shape, "give a Boolean for each row"
            assert not set(groups[held]) & set(groups[~held]), "a group has rows on both sides"
            found = len(set(groups[held]))
            assert found == want, f"for a share of {share}, it holds out {found} groups of {count}"
        assert np.ptp(np.int8(splits), axis=0).any(), "it is the same whatever `rng` it is given"


# %% tags=["exercise"]
def held_out_rows(groups, share, rng):
    raise NotImplementedError


d2l.check(held_out_rows, judge_split)

# %% [markdown] tags=["solution"]
# Choose among the groups, and let the rows follow. With a split by rows, the model could recognise
# a patient that it had trained on, and the score would say little about new patients.


# %% tags=["solution", "nbval-check-output"]
def held_out_rows(groups, share, rng):
    names = np.unique(groups)
    return np.isin(groups, rng.choice(names, round(share * len(names)), replace=False))


d2l.check(held_out_rows, judge_split, strict=True)

# %% tags=["hidden"]
groups = np.array(list("abcdefghij") * 3)
first, second = (held_out_rows(groups, 0.5, np.random.default_rng(3)) for _ in range(2))
assert np.sum(first) == 15, "with names for groups, it does not hold out half of them"
assert np.array_equal(first, second), "one seed gives two different splits"

# %% tags=["mistakes"]
MISTAKES = {
    "holds out too many": (", replace=False", " + 2, replace=False"),
    "ignores rng": ("rng.choice(names,", "np.random.default_rng(0).choice(names,"),
    "rounds down": ("round(", "int("),
}

# %% [markdown]
# **2. Back to real units.** Your reader does not know what a loss of 0.1 means. Given our
# regression loss and the target column's standard deviation on the training rows, return the
# root-mean-square error in that column's own units.


# %% tags=["judge"]
# The judge of exercise 2
def judge_error(answer, seed=None):
    rng = np.random.default_rng(seed)
    for errors, std in [
        (np.array([3.0, -1.0, 4.0]), 6.9),
        (rng.normal(size=9), rng.uniform(1, 50)),
    ]:
        loss = np.mean((errors / std) ** 2) / 2
        what = f"the error for a loss of {loss:g} and a standard deviation of {std:g}"
        d2l.expect(what, answer(loss, std), np.sqrt(np.mean(errors**2)))


# %% tags=["exercise"]
def real_error(loss, std):
    raise NotImplementedError


d2l.check(real_error, judge_error)

# %% [markdown] tags=["solution"]
# Undo the half, the square and the scaling, in that order. The airfoil's target column has a
# standard deviation of 6.9 dB, so a loss of 0.1 is an error of about 3 dB.


# %% tags=["solution", "nbval-check-output"]
def real_error(loss, std):
    return std * np.sqrt(2 * loss)


d2l.check(real_error, judge_error, strict=True)

# %% tags=["hidden"]
d2l.expect("the error of always predicting the mean", real_error(0.5, 0.02), 0.02)
d2l.expect("the error at a loss of zero", real_error(0.0, 3.0), 0)

# %% tags=["mistakes"]
MISTAKES = {
    "forgets the half": ("2 * loss", "loss"),
    "stays in standard units": ("std * np", "np"),
}

# %% [markdown]
# **3. Does the advice travel?** You move the same model and data to a GPU. Which of this chapter's
# measurements must you repeat, and which way will the advice move?

# %% [markdown] tags=["solution"]
# Keep the target and the noise scale, which belong to the problem. Repeat the timings, which belong
# to the machine. A GPU makes many more examples free, so the candidates get larger. Tune those new
# sizes, and race again. For a network as small as ours, the GPU may well be slower at every batch
# size that is worth having.

# %% [markdown]
# **4. Lab: a search on a budget.** Our `tune` walks along one line of learning rates. With several
# settings to choose, you may have dozens of candidates, and no time to train them all to the end.
#
# Write `search(count, train)`, which picks one of `count` candidates, numbered from 0. `train(i,
# steps)` trains candidate `i` for that many *more* steps, and returns its validation loss. That
# loss is noisy, and less so after a longer call. Return the number of your choice.
#
# The judge gives you 64 simulated candidates, and a budget of **4,000 steps** in all. It scores
# your choice by the loss that it would have after 1,000 steps. Over 300 searches, that must be
# within **0.02** of the best candidate's on average.
#
# Try sharing the budget equally first, and see how it does. As in real life, some candidates start
# fast and level off, and others start slowly and end well. Which of them deserve more steps?


# %% tags=["judge"]
# The judge of exercise 4
def judge_search(answer, seed=None):
    rng, regrets = np.random.default_rng(seed), []
    for _ in range(300):
        floors, paces, done = rng.uniform(0.2, 1, 64), rng.uniform(3, 30, 64), np.zeros(64)

        def loss(steps, floors=floors, paces=paces):
            return floors + paces / (paces + steps)

        def train(i, steps, done=done, loss=loss):
            assert steps >= 1, "each call must train for at least one step"
            done[i] += steps
            return loss(done[i])[i] + rng.normal(0, 0.15 / steps**0.5)

        choice = answer(64, train)
        assert done.sum() <= 4000, f"it uses {done.sum():,.0f} steps"
        assert choice in range(64), f"it should return a candidate's number, and not {choice}"
        regrets.append(loss(1000)[int(choice)] - loss(1000).min())
    assert np.mean(regrets) <= 0.02, (
        f"on average its choice is {np.mean(regrets):.3f} from the best"
    )


# %% tags=["exercise", "lab"]
def search(count, train):
    raise NotImplementedError


d2l.check(search, judge_search)

# %% [markdown] tags=["solution"]
# With equal shares, each candidate gets 62 steps. Most of those go to candidates that were plainly
# hopeless after 10, and the good ones are still too young to tell apart.
#
# So we work in rounds. Each round has the same budget, and shares it among the survivors. Then we
# drop the worse half. There are six rounds, and in each the survivors get twice as many steps as in
# the last. This is called **successive halving**, and it is the heart of the popular method
# Hyperband.
#
# It can still drop a slow starter that would have won. And like any winner, its choice should be
# confirmed on new seeds.


# %% tags=["solution", "nbval-check-output"]
def search(count, train):
    survivors = list(range(count))
    rounds = int(np.ceil(np.log2(count)))
    while len(survivors) > 1:
        steps = 4000 // rounds // len(survivors)
        losses = {i: train(i, steps) for i in survivors}
        ranked = sorted(survivors, key=losses.get)
        survivors = ranked[: len(ranked) // 2]
    return survivors[0]


d2l.check(search, judge_search, strict=True)

# %% tags=["hidden"]
judge_search(search, seed=5_150)

# %% tags=["mistakes"]
MISTAKES = {
    "decides after the first round": ("ranked[: len(ranked) // 2]", "ranked[:1]"),
    "spends the whole budget in every round": ("4000 // rounds //", "4000 //"),
    "keeps the worse half": ("ranked[: len(ranked) // 2]", "ranked[len(ranked) // 2 :]"),
}
