"""The plain RNN, with its output layer and squared loss, learns to echo its input two steps late.

S_t = tanh(W_x X_t + W_s S_{t-1} + b_1)    O_t = W_o S_t + b_2    L_t = ½ ‖Y_t − O_t‖²
"""

import numpy as np

import minigrad as mg
from minigrad.models import RNN, Linear, online_bptt

X = np.random.default_rng(0).normal(size=(30, 8, 1))  # (steps, batch, features)
Y = np.concatenate([np.zeros((2, 8, 1)), X[:-2]])


def squared_loss(target, output):
    return ((target - output) ** 2).sum() / 2


def one_update_for_the_sum(rnn, head, update):
    S, _ = rnn(X)
    update(squared_loss(Y, head(S)))


def one_update_for_each_step(rnn, head, update):
    for t, S_t in online_bptt(rnn, X, window=4):
        update(squared_loss(Y[t], head(S_t)))


def train(one_pass, passes, lr):
    """L = Σ L_t, after training."""
    mg.manual_seed(0)
    rnn, head = RNN(1, 8), Linear(8, 1)  # the head holds W_o and b_2
    parameters = rnn.parameters() + head.parameters()
    optimizer = mg.optim.SGD(parameters, lr)

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        mg.optim.clip_grad_norm(parameters, 10.0)
        optimizer.step()

    for _ in range(passes):
        one_pass(rnn, head, update)
    return squared_loss(Y, head(rnn(X)[0])).item()


summed = train(one_update_for_the_sum, passes=150, lr=0.003)
online = train(one_update_for_each_step, passes=10, lr=0.01)
print(f"L for a silent network: {squared_loss(Y, 0):.1f}")
print(f"L after 150 updates for the sum: {summed:.1f}")
print(f"L after 10 passes of an update for each step: {online:.1f}")
