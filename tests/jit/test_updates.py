"""Generated stories of training, told with `jit` and without."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.models import RNN, Dropout, Embedding, Linear, Module


class Net(Module):
    def __init__(self):
        self.embedding, self.rnn = Embedding(5, 2, dtype=float), RNN(2, 3, dtype=float)
        self.dropout, self.head = Dropout(0.25), Linear(3, 5, dtype=float)

    def forward(self, tokens):
        return self.head(self.dropout(self.rnn(self.embedding(tokens))[0]))


class Trainer:
    def __init__(self, decorator):
        mg.manual_seed(0)
        self.net = net = Net()
        self.heads = net.head, Linear(3, 5, dtype=float)
        self.weights = weights = net.parameters() + self.heads[1].parameters()
        self.optimizer = optimizer = mg.optim.AdamW(weights, lr=0.05)
        self.losses = []
        self.save()

        @decorator
        def update(tokens, targets):
            optimizer.zero_grad()
            loss = mg.cross_entropy(net(tokens), targets)
            loss.backward()
            mg.optim.clip_grad_norm(weights, 0.5)
            optimizer.step()
            return loss

        self.update = update

    def save(self):
        self.saved = self.net.state_dict(), self.optimizer.state_dict()

    def train(self, batches, seed):
        mg.manual_seed(seed)
        for batch in batches:
            self.losses.append(self.update(*batch).item())
        self.losses.append(mg.random.uniform().item())


class Stories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.both = self.jitted, self.plain = Trainer(mg.jit), Trainer(mg.eager())
        self.shape, self.seed = (2, 2), 0
        self.train(3)

    def batches(self, count):
        return np.random.default_rng(self.seed).integers(5, size=(count, 2, *self.shape))

    def train(self, count=2):
        self.seed += 1
        for each in self.both:
            each.train(self.batches(count), self.seed)

    @rule(lr=st.floats(0, 0.1))
    def set_lr(self, lr):
        for each in self.both:
            each.optimizer.lr = lr
        self.train()

    @rule()
    def switch_mode(self):
        for each in self.both:
            each.net.train(not each.net.training)
        self.train()

    @rule()
    def freeze_or_thaw(self):
        for each in self.both:
            each.net.embedding.weight.requires_grad ^= True
        self.train()

    @rule()
    def replace_a_layer(self):
        for each in self.both:
            each.net.head = each.heads[each.net.head is each.heads[0]]
        self.train()

    @rule()
    def load_and_save(self):
        for each in self.both:
            weights, moments = each.saved
            each.save()
            each.net.load_state_dict(weights)
            each.optimizer.load_state_dict(moments)
        self.train()

    @rule(shape=st.sampled_from([(2, 2), (3, 2), (2, 1)]))
    def set_length_and_batch_size(self, shape):
        self.shape = shape
        self.train()

    @rule(seed=st.integers(0, 2**32))
    def set_seed(self, seed):
        self.seed = seed
        self.train()

    @rule(part=st.integers(0, 1))
    def give_a_bad_batch(self, part):
        (batch,) = self.batches(1)
        batch[part, -1, -1] = 5
        for each in self.both:
            mg.manual_seed(self.seed)
            with pytest.raises([IndexError, ValueError][part], match=r"(token|target) 5"):
                each.update(*batch)
            each.losses.append(mg.random.uniform().item())

    @invariant()
    def they_agree(self):
        assert_allclose(self.jitted.losses, self.plain.losses, rtol=1e-8)
        for a, b in zip(self.jitted.weights, self.plain.weights):
            assert_allclose(a.numpy(), b.numpy(), rtol=1e-7)
            assert (a.grad is None) == (b.grad is None)
            if a.grad is not None:
                assert_allclose(a.grad, b.grad, rtol=1e-7, atol=1e-14)
        for key, array in self.jitted.optimizer.state_dict().items():
            assert_allclose(array, self.plain.optimizer.state_dict()[key], rtol=1e-7, atol=1e-14)


TestStories = Stories.TestCase
TestStories.settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=10)
