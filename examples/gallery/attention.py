"""A decoder with additive attention (Bahdanau, Cho and Bengio, 2015).

At each step it weighs the encoder's annotations h against its state s, and feeds their mean, the
context c, to a GRU. The output here is linear, where the paper has a maxout layer.
"""

import numpy as np

import minigrad as mg
from minigrad.models import GRU, Embedding, Linear, Module, uniform


class AttentionDecoder(Module):
    def __init__(self, tokens, annotation_size, hidden_size):
        n = hidden_size
        self.E = Embedding(tokens, n)
        self.W_s = Linear(annotation_size, n)
        self.W_a, self.U_a = Linear(n, n, bias=False), Linear(annotation_size, n)
        self.v_a = uniform(n, fan=n)
        self.W, self.C = Linear(n, 3 * n), Linear(annotation_size, 3 * n, bias=False)
        self.U_z, self.U_r, self.U = (Linear(n, n, bias=False) for _ in range(3))
        self.W_o = Linear(2 * n + annotation_size, tokens)

    def forward(self, h, previous):
        """Logits and alignments, from h (batch, source, size) and tokens (steps, batch)."""
        keys = self.U_a(h)

        def step(s, y):
            e = (mg.tanh(self.W_a(s)[:, None] + keys) @ self.v_a).named("energy")
            alpha = mg.softmax(e, -1).named("alignment")
            c = mg.einsum("bj,bjd->bd", alpha, h).named("context")

            a_z, a_r, a_s = mg.split(self.W(y) + self.C(c), 3, -1)
            z = mg.sigmoid(a_z + self.U_z(s)).named("update")
            r = mg.sigmoid(a_r + self.U_r(s)).named("reset")
            s = ((1 - z) * s + z * mg.tanh(a_s + self.U(r * s))).named("s")
            return s, (self.W_o(mg.concat([s, y, c], -1)), alpha)

        return mg.scan(step, mg.tanh(self.W_s(h[:, 0])), self.E(previous))[1]


if __name__ == "__main__":  # it learns to reverse five digits; token 0 starts each answer
    mg.manual_seed(0)
    rng = np.random.default_rng(0)
    encoder, decoder = GRU(10, 16, bidirectional=True), AttentionDecoder(10, 32, 24)
    optimizer = mg.optim.Adam(encoder.parameters() + decoder.parameters(), 0.02)
    for _ in range(150):
        source = rng.integers(1, 10, (5, 32))
        target = source[::-1]
        annotations = encoder(np.eye(10)[source])[0].swapaxes(0, 1)
        logits, alignments = decoder(annotations, np.pad(target[:-1], ((1, 0), (0, 0))))
        optimizer.zero_grad()
        mg.cross_entropy(logits, target).backward()
        optimizer.step()
    accuracy = (logits.numpy().argmax(-1) == target).mean()
    print(f"{accuracy:.0%} right; where each step looks:\n{alignments.mean(1).numpy().round(1)}")
