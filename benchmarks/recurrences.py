"""Recurrences from papers, beyond the gallery's, each as its paper writes it.

This is ordinary minigrad code. JAX runs the same source, through contenders/jax_as_minigrad.
"""

import numpy as np

import minigrad as mg
from minigrad.models import Cell, Dropout, Embedding, Linear, Module, uniform


def zeros(*shape):
    return np.zeros(shape, np.float32)


def parameter(values):
    return mg.tensor(values, requires_grad=True, dtype=np.float32)


class LSTM(Cell):
    def __init__(self, inputs, hidden):
        self.hidden = hidden
        self.W, self.U = Linear(inputs, 4 * hidden), Linear(hidden, 4 * hidden, bias=False)

    def initial_state(self, batch):
        return zeros(batch, self.hidden), zeros(batch, self.hidden)

    def step(self, state, x):
        h, c = state
        i, f, g, o = mg.split(self.W(x) + self.U(h), 4, -1)
        c = mg.sigmoid(f) * c + mg.sigmoid(i) * self.candidate(g)
        h = mg.sigmoid(o) * mg.tanh(c)
        return (h, c), h

    def candidate(self, g):
        return mg.tanh(g)


class DropoutLSTM(LSTM):
    """Semeniuta et al., 2016: a fresh mask on the candidate at each step."""

    def __init__(self, inputs, hidden, p):
        super().__init__(inputs, hidden)
        self.dropout = Dropout(p)

    def candidate(self, g):
        return self.dropout(mg.tanh(g))


class ZoneoutLSTM(LSTM):
    """Krueger et al., 2017: each unit keeps its old value with probability p."""

    def __init__(self, inputs, hidden, p):
        super().__init__(inputs, hidden)
        self.p = p

    def step(self, state, x):
        updated, _ = super().step(state, x)
        h, c = (
            mg.where(mg.random.bernoulli(self.p, old.shape), old, new)
            for old, new in zip(state, updated)
        )
        return (h, c), h


class MinLSTM(Cell):
    """Feng et al., 2024."""

    def __init__(self, inputs, hidden):
        self.hidden = hidden
        self.W_f, self.W_i, self.W_h = (Linear(inputs, hidden) for _ in range(3))

    def initial_state(self, batch):
        return zeros(batch, self.hidden)

    def step(self, h, x):
        f, i = mg.sigmoid(self.W_f(x)), mg.sigmoid(self.W_i(x))
        h = f / (f + i) * h + i / (f + i) * self.W_h(x)
        return h, h


class RWKV(Module):
    """Peng et al., 2023: time mixing, with the sums a and b kept divided by exp(p)."""

    def __init__(self, inputs, hidden):
        self.mu_r, self.mu_k, self.mu_v = (uniform(inputs, fan=1) for _ in range(3))
        self.W_r, self.W_k, self.W_v = (Linear(inputs, hidden, bias=False) for _ in range(3))
        self.log_w, self.u = uniform(hidden, fan=1), uniform(hidden, fan=1)
        self.W_o = Linear(hidden, hidden, bias=False)

    def forward(self, xs):
        def step(state, pair):
            (a, b, p), (x, before) = state, pair
            r = self.W_r(self.mu_r * x + (1 - self.mu_r) * before)
            k = self.W_k(self.mu_k * x + (1 - self.mu_k) * before)
            v = self.W_v(self.mu_v * x + (1 - self.mu_v) * before)

            q = mg.maximum(p, self.u + k)
            past, now = mg.exp(p - q), mg.exp(self.u + k - q)
            wkv = (past * a + now * v) / (past * b + now)

            decayed = p - mg.exp(self.log_w)
            q = mg.maximum(decayed, k)
            past, now = mg.exp(decayed - q), mg.exp(k - q)
            return (past * a + now * v, past * b + now, q), self.W_o(mg.sigmoid(r) * wkv)

        empty = zeros(xs.shape[1], len(self.u))
        shifted = mg.pad(xs[:-1], ((1, 0), (0, 0), (0, 0)))
        return mg.scan(step, (empty, empty, empty - 1e30), (xs, shifted))[1]


class LRU(Cell):
    """Orvieto et al., 2023, with the complex state as its two parts."""

    def __init__(self, inputs, hidden):
        self.nu = parameter(np.log(-np.log(np.linspace(0.9, 0.999, hidden))))
        self.theta, self.D = uniform(hidden, fan=1), uniform(inputs, fan=1)
        self.B_re, self.B_im = (Linear(inputs, hidden, bias=False) for _ in range(2))
        self.C_re, self.C_im = (Linear(hidden, inputs, bias=False) for _ in range(2))

    def initial_state(self, batch):
        return zeros(batch, len(self.nu)), zeros(batch, len(self.nu))

    def step(self, state, u):
        re, im = state
        radius, phase = mg.exp(-mg.exp(self.nu)), mg.exp(self.theta)
        a, b, gamma = radius * mg.cos(phase), radius * mg.sin(phase), mg.sqrt(1 - radius**2)
        re, im = a * re - b * im + gamma * self.B_re(u), a * im + b * re + gamma * self.B_im(u)
        return (re, im), self.C_re(re) - self.C_im(im) + self.D * u


class LTC(Cell):
    """Hasani et al., 2021: liquid time constants, by six steps of the fused solver."""

    def __init__(self, inputs, hidden):
        self.W, self.U = Linear(inputs, hidden), Linear(hidden, hidden, bias=False)
        self.A, self.log_tau = uniform(hidden, fan=1), uniform(hidden, fan=1)

    def initial_state(self, batch):
        return zeros(batch, len(self.A))

    def step(self, h, x):
        drive, dt = self.W(x), 1 / 6
        for _ in range(6):
            f = mg.sigmoid(drive + self.U(h))
            h = (h + dt * f * self.A) / (1 + dt * (mg.exp(-self.log_tau) + f))
        return h, h


class CfC(Cell):
    """Hasani et al., 2022: a closed form in the time t since the last sample."""

    def __init__(self, inputs, hidden):
        self.hidden = hidden
        self.W, self.U = Linear(inputs, hidden), Linear(hidden, hidden, bias=False)
        self.f, self.g, self.h = (Linear(hidden, hidden) for _ in range(3))

    def initial_state(self, batch):
        return zeros(batch, self.hidden)

    def step(self, state, sample):
        x, t = sample
        backbone = 1.7159 * mg.tanh(2 / 3 * (self.W(x) + self.U(state)))
        gate = mg.sigmoid(-self.f(backbone) * t)
        state = gate * mg.tanh(self.g(backbone)) + (1 - gate) * mg.tanh(self.h(backbone))
        return state, state


class ODERNN(Cell):
    """Rubanova et al., 2019: between samples, Euler's method follows a learnt field."""

    def __init__(self, inputs, hidden):
        self.hidden = hidden
        self.inner, self.outer = Linear(hidden, hidden), Linear(hidden, hidden)
        self.W, self.U = Linear(inputs, hidden), Linear(hidden, hidden, bias=False)

    def initial_state(self, batch):
        return zeros(batch, self.hidden)

    def step(self, h, sample):
        x, t = sample

        def euler(h, _):
            return h + t / 5 * self.outer(mg.tanh(self.inner(h))), None

        h, _ = mg.scan(euler, h, steps=5)
        h = mg.tanh(self.W(x) + self.U(h))
        return h, h


class Hierarchy(Cell):
    """One LSTM reads a sentence's words, starting from another's summary of those before it."""

    def __init__(self, inputs, hidden):
        self.words, self.sentences = LSTM(inputs, hidden), LSTM(hidden, hidden)

    def initial_state(self, batch):
        return self.sentences.initial_state(batch)

    def step(self, context, sentence):
        (summary, _), _ = mg.scan(self.words.step, context, sentence)
        return self.sentences.step(context, summary)


class Heads(Module):
    """Queries, keys and values for each of four heads."""

    def __init__(self, inputs, hidden):
        self.heads, self.size = 4, hidden // 4
        self.W_q, self.W_k, self.W_v = (Linear(inputs, hidden, bias=False) for _ in range(3))

    def project(self, x):
        by_head = *x.shape[:-1], self.heads, self.size
        return (W(x).reshape(by_head) for W in (self.W_q, self.W_k, self.W_v))

    def initial_state(self, batch):
        return zeros(batch, self.heads, self.size, self.size)


class LinearAttention(Heads):
    """Katharopoulos et al., 2020."""

    def initial_state(self, batch):
        return super().initial_state(batch), zeros(batch, self.heads, self.size)

    def step(self, state, x):
        (S, z), (q, k, v) = state, self.project(x)
        q, k = mg.elu(q) + 1, mg.elu(k) + 1
        S, z = S + mg.einsum("bhk,bhv->bhkv", k, v), z + k
        return (S, z), mg.einsum("bhk,bhkv->bhv", q, S) / (q * z).sum(-1, keepdims=True)


class ChunkwiseAttention(Heads):
    """Hua et al., 2022; Yang et al., 2024: attention within a chunk, and a state between them."""

    def step(self, S, chunk):
        Q, K, V = (each.transpose(1, 2, 0, 3) for each in self.project(chunk))
        return S + K.mT @ V, Q @ S + mg.tril(Q @ K.mT) @ V


class TestTimeTraining(Heads):
    """Sun et al., 2024: the state is a linear model, which takes a gradient step on each token."""

    def step(self, W, x):
        q, k, v = self.project(x)

        def loss(W):
            return ((mg.einsum("bhk,bhkv->bhv", k, W) - v) ** 2).sum()

        W = W - 0.5 / self.size * mg.grad(loss, W)
        return W, mg.einsum("bhk,bhkv->bhv", q, W)


class TuringHead(Module):
    """Where to look: by content, then mixed with the last place, shifted and sharpened."""

    def __init__(self, hidden, width):
        self.key, self.shift = Linear(hidden, width), Linear(hidden, 3)
        self.strength, self.gate, self.sharpness = (Linear(hidden, 1) for _ in range(3))

    def forward(self, h, M, before):
        k, g = mg.tanh(self.key(h)), mg.sigmoid(self.gate(h))
        lengths = mg.norm(M, axis=-1) * mg.norm(k, axis=-1, keepdims=True)
        cosine = mg.einsum("bnm,bm->bn", M, k) / (lengths + 1e-6)
        w = g * mg.softmax(mg.softplus(self.strength(h)) * cosine, -1) + (1 - g) * before
        s = mg.softmax(self.shift(h), -1)
        w = sum(s[:, i, None] * mg.roll(w, i - 1, -1) for i in range(3))
        w = w ** (1 + mg.softplus(self.sharpness(h)))
        return w / w.sum(-1, keepdims=True)


class NeuralTuringMachine(Cell):
    """Graves et al., 2014, with the paper's memory of 128 × 20, and one head of each kind."""

    def __init__(self, inputs, hidden, slots=128, width=20):
        self.controller = LSTM(inputs + width, hidden)
        self.reader, self.writer = TuringHead(hidden, width), TuringHead(hidden, width)
        self.erase, self.add = Linear(hidden, width), Linear(hidden, width)
        self.memory = uniform((slots, width), fan=width)

    def initial_state(self, batch):
        slots, width = self.memory.shape
        M, w = mg.broadcast_to(self.memory, (batch, slots, width)), zeros(batch, slots)
        w[:, 0] = 1
        return self.controller.initial_state(batch), M, w, w, zeros(batch, width)

    def step(self, state, x):
        controller, M, w_read, w_write, r = state
        controller, h = self.controller.step(controller, mg.concat([x, r], -1))
        w_write = self.writer(h, M, w_write)
        e, a = mg.sigmoid(self.erase(h)), mg.tanh(self.add(h))
        M = M * (1 - w_write[:, :, None] * e[:, None]) + w_write[:, :, None] * a[:, None]
        w_read = self.reader(h, M, w_read)
        r = mg.einsum("bn,bnm->bm", w_read, M)
        return (controller, M, w_read, w_write, r), mg.concat([h, r], -1)


class CRF(Module):
    """Lafferty et al., 2001: −log p(tags) along a chain, by the forward algorithm."""

    def __init__(self, inputs, tags):
        self.emission, self.transition = Linear(inputs, tags), uniform((tags, tags), fan=1)

    def forward(self, x, tags):
        def step(log_alpha, emitted):
            return mg.logsumexp(log_alpha[:, :, None] + self.transition, 1) + emitted, None

        scores = self.emission(x)
        log_alpha, _ = mg.scan(step, scores[0], scores[1:])
        emitted = mg.take_along_axis(scores, tags[..., None], -1).sum()
        moved = self.transition[tags[:-1], tags[1:]].sum()
        return (mg.logsumexp(log_alpha, -1).sum() - emitted - moved) / tags.size


class Decoder(Module):
    def __init__(self, tokens, hidden):
        self.embedding, self.cell = Embedding(tokens, 30), LSTM(30, hidden)
        self.head = Linear(hidden, tokens)

    def predict(self, state, token):
        state, h = self.cell.step(state, self.embedding(token))
        return state, self.head(h)

    def scheduled_sampling(self, tokens, p):
        """Bengio et al., 2015: with probability p, read the last guess and not the true token."""

        def step(carried, truth):
            state, guess = carried
            token = mg.where(mg.random.bernoulli(p, truth.shape), guess, truth)
            state, logits = self.predict(state, token)
            return (state, mg.argmax(logits, -1)), logits

        start = self.cell.initial_state(tokens.shape[1]), tokens[0]
        return mg.cross_entropy(mg.scan(step, start, tokens[:-1])[1], tokens[1:])

    def greedy(self, first, steps):
        def step(carried, _):
            state, logits = self.predict(*carried)
            token = mg.argmax(logits, -1)
            return (state, token), token

        return mg.scan(step, (self.cell.initial_state(len(first)), first), steps=steps)[1]


class RTRL(Module):
    """Williams and Zipser, 1989: the gradient of Σ |h|² / 2, from P = ∂h/∂W carried forward."""

    def __init__(self, inputs, hidden):
        self.W = uniform((hidden, hidden + inputs), fan=hidden)

    def forward(self, xs):
        def step(state, x):
            def cell(W, h):
                return mg.tanh(W @ mg.concat([h, x]))

            h, P, gradient = state
            through_h = mg.jacobian(lambda h: cell(self.W, h), h)
            P = mg.einsum("ij,jkl->ikl", through_h, P) + mg.jacobian(lambda W: cell(W, h), self.W)
            h = cell(self.W, h)
            return (h, P, gradient + mg.einsum("i,ikl->kl", h, P)), None

        n, width = self.W.shape
        return mg.scan(step, (zeros(n), zeros(n, n, width), zeros(n, width)), xs)[0][2]
