# %% [markdown]
# **1. Tune the heavy ball.** Return the `(lr, beta)` that converge fastest when the curvatures run
# from `flattest` to `steepest`. Hint: the two roots in section 3 add up to
# $1 + \beta - \eta\lambda$. They are equal, so that a direction is critically damped, when that sum
# is $2\sqrt\beta$, and again when it is $-2\sqrt\beta$, where the path changes sign at every step.
# Put the flattest direction at the first of these, and the steepest at the second.

# %% tags=["judge"]
# The judge of exercise 1
def judge_tuning(answer, seed=None):
    rng = np.random.default_rng(seed)
    best_factors = {25: 0.6667, 7: 0.4514, 1500: 0.9497}  # for each condition number
    for flattest in (1.0, rng.uniform(0.01, 10)):
        for condition, best in best_factors.items():
            ends = [flattest, flattest * condition]
            settings = answer(*ends)
            assert np.shape(settings) == (2,), "it should return two numbers, (lr, beta)"
            got = predicted_factor(heavy_ball, *settings, ends)
            assert got < best + 1e-3, (
                f"for curvatures from {ends[0]:g} to {ends[1]:g}, each of your steps multiplies "
                f"the error by {got:.4f}, and {best} is possible"
            )


# %% tags=["exercise"]
def tune(flattest, steepest):
    raise NotImplementedError


d2l.check(tune, judge_tuning)

# %% [markdown] tags=["solution"]
# A direction has the convergence factor $\sqrt\beta$ as long as $1 + \beta - \eta\lambda$ lies
# between $-2\sqrt\beta$ and $2\sqrt\beta$. We want the smallest $\beta$ for which every curvature
# fits into that range, so we put the flattest on one edge, and the steepest on the other:
#
# $$\eta\lambda_\text{min} = (1 - \sqrt\beta)^2, \qquad \eta\lambda_\text{max} = (1 + \sqrt\beta)^2 .$$
#
# Take the square root of each equation. Adding the two gives
# $\sqrt\eta = 2/(\sqrt{\lambda_\text{min}} + \sqrt{\lambda_\text{max}})$. Dividing one by the other
# gives $\sqrt\kappa = (1 + \sqrt\beta)/(1 - \sqrt\beta)$, and so
# $\sqrt\beta = (\sqrt\kappa - 1)/(\sqrt\kappa + 1)$.
#
# For our valley, this learning rate would make plain gradient descent blow up. Momentum raises the
# limit from $2/\lambda_\text{max}$ to $2(1 + \beta)/\lambda_\text{max}$.


# %% tags=["solution", "nbval-check-output"]
def tune(flattest, steepest):
    low, high = flattest**0.5, steepest**0.5
    return (2 / (high + low)) ** 2, ((high - low) / (high + low)) ** 2


d2l.check(tune, judge_tuning, strict=True)
lr, beta = tune(*curvatures.tolist())
factor = measured_factor(descend(heavy_ball, valley, start, [lr] * 150, beta=beta))
d2l.expect("the measured factor", factor, 2 / 3, atol=0.01)
print(f"learning rate {lr:.3f}, momentum {beta:.3f}: a measured factor of {factor:.2f}")

# %% tags=["hidden"]
for ends, best in [([3.0, 3.0], 0), ([0.5, 162.0], 17 / 19)]:
    got = predicted_factor(heavy_ball, *tune(*ends), ends)
    d2l.expect(f"the convergence factor for {ends}", got, best, atol=1e-3)

# %% tags=["mistakes"]
MISTAKES = {
    "keeps gradient descent's learning rate": (
        "(2 / (high + low)) ** 2",
        "2 / (flattest + steepest)",
    ),
    "forgets to square beta": ("((high - low) / (high + low)) ** 2", "(high - low) / (high + low)"),
}

# %% [markdown]
# **2. Reconcile the two forms.** Write an update rule that stores the last *step* in its state, as
# section 6's `rate_inside` does, and yet follows `heavy_ball` exactly under any schedule of
# positive learning rates. You may keep other numbers in `state` as well.


# %% tags=["judge"]
# The judge of exercise 2
def judge_corrected(answer, seed=None):
    rng = np.random.default_rng(seed)
    schedules = {
        "a constant learning rate": [0.02] * 30,
        "warm-up and cosine decay": three_schedules(0.02, 30)["warm-up, cosine"].tolist(),
        "random learning rates": rng.uniform(0.002, 0.03, 30).tolist(),
    }
    for name, rates in schedules.items():
        want = descend(heavy_ball, valley, start, rates, beta=0.8)
        got = descend(answer, valley, start, rates, beta=0.8)
        d2l.expect(f"with {name}, the path", got, want, atol=1e-4)
    state, theta = defaultdict(float), start
    for lr in rates[:3]:
        before, theta = theta, answer(theta, valley(theta), state, lr)
    step = np.abs(to_numpy(theta - before))  # stored with either sign
    kept = any(np.allclose(np.abs(to_numpy(v)), step, atol=1e-5) for v in state.values())
    assert kept, "its state does not hold the last step"


# %% tags=["exercise"]
def corrected(theta, grad, state, lr, beta=0.9):
    raise NotImplementedError


d2l.check(corrected, judge_corrected)

# %% [markdown] tags=["solution"]
# The two forms agree if $u = \eta v$ at every step. The stored $u$ was made with the *previous*
# learning rate. So we remember that too, and before using $u$, we multiply it by the new learning
# rate over the old one. At the first step there is no old learning rate, and $u$ is zero anyway.


# %% tags=["solution", "nbval-check-output"]
def corrected(theta, grad, state, lr, beta=0.9):
    change = lr / state["lr"] if state["lr"] else 1
    state["u"] = beta * change * state["u"] + lr * grad
    state["lr"] = lr
    return theta - state["u"]


d2l.check(corrected, judge_corrected, strict=True)

# %% tags=["hidden"]
rates = step_schedule(0.03, 20).tolist()
got, want = (descend(rule, valley, start, rates, beta=0.5) for rule in (corrected, heavy_ball))
d2l.expect("with a step schedule and beta = 0.5, the path", got, want, atol=1e-4)

# %% tags=["mistakes"]
MISTAKES = {
    "does not rescale": ("beta * change", "beta"),
    "rescales the wrong way": ('lr / state["lr"]', 'state["lr"] / lr'),
    "is the heavy ball": (
        "    change =",
        "    return heavy_ball(theta, grad, state, lr, beta)\n    change =",
    ),
}

# %% [markdown]
# **3. Turn up the momentum.** A run with $\eta = 0.1$, $\beta = 0.9$ and a batch of 128 ends at an
# acceptable noise floor. You raise $\beta$ to 0.99. What happens to the floor? Give two ways to
# restore it, and the cost of each.

# %% [markdown] tags=["solution"]
# The effective learning rate, $\eta / (1 - \beta)$, goes from 1 to 10, so the floor rises tenfold.
#
# One remedy is to cut $\eta$ to 0.01. That restores the effective learning rate, and with it the
# old speed along very flat directions, so you have gained nothing there. Meanwhile any swinging
# takes ten times as long to fade. The other remedy is to raise the batch size to 1,280. That keeps
# the longer steps, at ten times the work for each.
#
# So more momentum pays when curvature is the obstacle, and the batch is large enough that noise is
# not.


# %% [markdown]
# **4. Lab: rescue a run.** A colleague is training section 8's network, and it goes badly. Their
# data has a fault that they cannot mend: about one batch in 50 comes from a broken camera, with its
# pixels 100 times too large. They can afford only 400 gradients, and plain SGD gets nowhere near a
# good model.
#
# Write the training loop. It is given the first `theta`, and a function `gradient(theta)` that
# draws a new batch each time that it is called. Return parameters with a validation loss of at most
# **0.45**. You may use any function from this chapter.
#
# Start by recording the norm of each gradient in a short run, and plot the norms. Then add one
# remedy at a time, and note what each is worth. To experiment, make a gradient function of your own
# with `faulty_gradient(np.random.default_rng(0))`. Keep `theta` as a tensor.


# %%
def faulty_gradient(rng):
    def gradient(theta):
        rows = rng.integers(len(images), size=32)
        brightness = 100 if rng.random() < 0.02 else 1
        return network_gradient(
            theta, d2l.to_tensor(brightness * images[rows]), d2l.to_tensor(labels[rows])
        )

    return gradient


def validation_loss(theta):
    return float(network_loss(theta, d2l.to_tensor(held_images), d2l.to_tensor(held_labels)))


# %% tags=["judge"]
# The judge of exercise 4
def judge_rescue(answer, seed=None):
    rng = np.random.default_rng(seed)
    draw, calls = faulty_gradient(rng), []

    def gradient(theta):
        calls.append(1)
        assert len(calls) <= 400, "it asks for more than 400 gradients"
        return draw(theta)

    theta = answer(first_theta(rng.integers(1000)), gradient)
    assert getattr(theta, "shape", None) == (50_890,), "it should return the trained theta"
    assert calls, "it should train with the gradients that it is given"
    loss = validation_loss(theta)
    assert loss <= 0.45, f"its validation loss is {loss:.3f}"


# %% tags=["exercise", "lab"]
def rescue(theta, gradient):
    raise NotImplementedError


d2l.check(rescue, judge_rescue)

# %% [markdown] tags=["solution"]
# The plot of the norms shows ordinary gradients of about 1 or 2, and rare spikes that are a hundred
# times as large. One spike undoes many good steps, and momentum would go on applying it. So the
# first remedy is to **clip**, at about the ordinary norm, and to do so *before* the gradient enters
# the velocity.
#
# With the spikes tamed, the second remedy is a **decay**, which removes the noise floor at the end.
# We use momentum too, as most people would. Since these batches are simply wrong, you could also
# skip any step whose gradient is far above the usual norm. Large training runs often do both.


# %% tags=["solution", "nbval-check-output"]
def rescue(theta, gradient):
    peak, limit = 0.06, 2.0
    rates = np.append(hold_schedule(peak, 160), decay(peak, 240))
    state = defaultdict(float)
    for lr in rates.tolist():
        grad = clip(gradient(theta), limit)
        theta = nesterov(theta, grad, state, lr)
    return theta


d2l.check(rescue, judge_rescue, strict=True)

# %% [markdown] tags=["solution"]
# Here is what each remedy is worth. We take one away at a time, and give each version the best of
# three learning rates.


# %% tags=["solution"]
def attempt(peak, limit=2.0, beta=0.9, decays=True):
    theta, state = first_theta(SEED), defaultdict(float)
    gradient = faulty_gradient(np.random.default_rng(SEED))
    rates = (
        np.append(hold_schedule(peak, 160), decay(peak, 240))
        if decays
        else hold_schedule(peak, 400)
    )
    for lr in rates.tolist():
        theta = nesterov(theta, clip(gradient(theta), limit), state, lr, beta)
    return validation_loss(theta)


versions = {
    "everything": (0.06, {}),
    "no clipping": (0.0005, {"limit": 1e9}),
    "no decay": (0.03, {"decays": False}),
    "no momentum": (0.6, {"beta": 0}),
}
for name, (peak, options) in d2l.progress(versions.items(), "trying"):
    print(f"{name}: {np.nanmin([attempt(peak * f, **options) for f in NEARBY]):.3f}")

# %% [markdown] tags=["solution"]
# Clipping is essential, and the decay is worth a good deal. Momentum adds nothing here, once the
# learning rate is tuned. With batches of only 32, the obstacle is noise, and section 4 showed that
# momentum does not cure that.

# %% tags=["hidden"]
moved = rescue(first_theta(0), lambda theta: 0 * theta)
d2l.expect("with gradients of zero, theta", moved, first_theta(0), atol=0.05)

# %% tags=["mistakes"]
MISTAKES = {
    "does not clip": ("clip(gradient(theta), limit)", "gradient(theta)"),
    "never decays": ("decay(peak, 240)", "np.full(240, peak)"),
    "takes too many steps": ("240", "241"),
}
