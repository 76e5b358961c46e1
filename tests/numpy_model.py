"""Linear regression in float64, for the tests to train and to compare against."""

from functools import partial

from d2l_local.core import train as core
from d2l_local.core.evaluation import means
from d2l_local.hooks import Hooks
from d2l_local.seeding import initial_weights

import numpy as np

train = partial(core.train, hooks=Hooks)


def evaluate(loss, batches):
    return means({"loss": loss}, batches)[0]["loss"]


class Model:
    def __init__(self, width, lr):
        self.w, self.bias, self.lr = initial_weights(width).astype(float), 0.0, lr

    def errors(self, X, y):
        return X.astype(float) @ self.w + self.bias - y

    def loss(self, X, y):
        return self.errors(X, y) ** 2 / 2

    def step(self, X, y):
        errors = self.errors(X, y)
        self.w = self.w - self.lr * errors @ X / len(y)
        self.bias -= self.lr * np.mean(errors)
