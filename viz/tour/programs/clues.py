import numpy as np

import minigrad as mg
from minigrad import viz
from minigrad.models import LSTM, RNN, Embedding, Linear

mg.manual_seed(0)
rng = np.random.default_rng(0)
TASTES = {"chilli": "spicy", "sugar": "sweet", "lemon": "sour", "coffee": "bitter"}
NOUNS = ["cat", "cook", "guest", "child", "dog", "waiter"]
VERBS = ["sleeps", "sings", "waits", "leaves", "returns", "yawns"]
WORDS = np.array([*TASTES, *TASTES.values(), *NOUNS, *VERBS, "the", "dish", "tastes", ","])


def sentences(clauses, count):
    """A column of word numbers for each sentence."""
    clue, (the, dish, tastes, comma) = rng.integers(0, 4, count), range(20, 24)
    rows = [clue, comma]
    for _ in range(clauses):
        rows += the, rng.integers(8, 14, count), rng.integers(14, 20, count), comma
    return np.array(np.broadcast_arrays(*rows, the, dish, tastes, clue + 4))


def train(layer, clauses, updates):
    embed, head = Embedding(len(WORDS), 16), Linear(32, len(WORDS))
    weights = embed.parameters() + layer.parameters() + head.parameters()
    optimizer, curve = mg.optim.Adam(weights, lr=0.02), []

    def predict(words):
        return head(layer(embed(words[:-1]))[0][-1])

    for words in np.split(sentences(clauses, updates * 32), updates, axis=1):
        loss = mg.cross_entropy(predict(words), words[-1])
        optimizer.zero_grad()
        loss.backward()
        mg.optim.clip_grad_norm(weights, 1.0)
        optimizer.step()
        curve.append(loss.item())
    return predict, curve


curves = {}
for gap, clauses, updates in ("near", 0, 100), ("far", 10, 600):
    test = sentences(clauses, 500)
    print(f"{gap}:", " ".join(WORDS[test[:, 0]]).replace(" ,", ","))
    keeper = LSTM(16, 32, forget_bias=5)
    keeper.cells[0].b_i.assign(np.full(32, -5))
    for name, layer in {"RNN": RNN(16, 32), "usual LSTM": LSTM(16, 32), "LSTM": keeper}.items():
        predict, curves[name] = train(layer, clauses, updates)
        print(f"{name}, {gap}: {np.mean(predict(test).numpy().argmax(-1) == test[-1]):.0%}")
chart = viz.training_curves(curves)
chart.save("clues.png")

four = test[:, [0, 0, 0, 0]]
four[0] = range(4)  # one sentence, after each of the clues
(line,) = mg.timelines(predict(four))  # that of the last network
units = np.argsort(-line.values["C"][-1].std(axis=0))[:4]
print(f"kept at each step: {line.values['forget'][1:, 0, units].mean():.2%}")
viz.gates(line, WORDS[four[:-1, 0]], ["input", "forget", "C"], units=units).save("gates.png")
