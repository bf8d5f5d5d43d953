"""Writes a file of each kind that a release saves, and what that release computes from them.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make.py

A release's files are written once and never again. The tests share the data below.
"""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np

import minigrad as mg
from minigrad.models import LSTM, LanguageModel, SequenceClassifier, SequenceRegressor

TEXT = "the cat sat on the mat. " * 8
WORDS = ["ab", "abb", "aab", "a", "ba", "bba", "baa", "b"] * 3
RAGGED = [np.cos(np.arange(4 + i % 3 * 2).reshape(-1, 2) + i) for i in range(24)]
SERIES = 50 + 10 * np.sin(np.arange(60) / 2)
X = np.sin(np.arange(24, dtype=np.float32)).reshape(4, 2, 3)

# Each is a class, its options, the data for `fit`, and a prediction.
READY = {
    "language": (
        LanguageModel,
        {"embedding_size": 3, "window": 6, "dropout": 0.1},
        [TEXT],
        lambda model: [model.probabilities("the c")[token] for token in sorted(set(TEXT))],
    ),
    "classifier_tokens": (
        SequenceClassifier,
        {"cell": "rnn", "nonlinearity": "relu"},
        [WORDS, [word[0] for word in WORDS]],
        lambda model: model.predict_proba(["abbb", "b?"]),
    ),
    "classifier_numbers": (
        SequenceClassifier,
        {"cell": "gru", "dtype": np.float64},
        [RAGGED, [int(rows[0, 0] > 0) for rows in RAGGED]],
        lambda model: model.predict_proba(RAGGED[:3]),
    ),
    "regressor_series": (
        SequenceRegressor,
        {"window": 5},
        [SERIES],
        lambda model: model.forecast(SERIES, 3),
    ),
    "regressor_pairs": (
        SequenceRegressor,
        {"cell": "gru", "num_layers": 2},
        [RAGGED, [rows.sum(axis=0) for rows in RAGGED]],
        lambda model: model.predict(RAGGED[:3]),
    ),
}
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "Adam": {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.01},
    "AdamW": {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2},
    "RMSprop": {"lr": 0.1, "alpha": 0.9, "momentum": 0.5, "centered": True},
}


def layer():
    return LSTM(3, 3, num_layers=2, bidirectional=True, proj_size=2)


def descend(optimizer, w):
    for _ in range(3):
        optimizer.zero_grad()
        mg.sin(w * w).sum().backward()
        optimizer.step()
    return w.numpy()


def fit_halfway(model, data, path):
    real_step = mg.optim.AdamW.step

    def step(optimizer):
        if optimizer.counts[0] == 10:
            raise KeyboardInterrupt
        real_step(optimizer)

    with mock.patch.object(mg.optim.AdamW, "step", step):
        try:
            model.fit(*data, steps=20, batch_size=4, path=path, progress=False)
        except KeyboardInterrupt:
            return


def main():
    folder, expected = Path(__file__).with_name(mg.__version__), {}
    mg.manual_seed(0)
    for name, (kind, options, data, predict) in READY.items():
        model, path = kind(hidden_size=3, **options), folder / f"{name}.safetensors"
        if kind is LanguageModel:
            fit_halfway(model, data, path)
        else:
            model.fit(*data, steps=10, batch_size=4, path=path, progress=False)
        expected[name] = np.array(predict(model))

    lstm = layer()
    expected["layer"] = lstm(X)[0].numpy()
    mg.save(folder / "layer.safetensors", lstm.state_dict())
    (folder / "layer.pickle").write_bytes(pickle.dumps(lstm))

    for name, options in OPTIMIZERS.items():
        w = mg.tensor(X[0], requires_grad=True)
        optimizer = getattr(mg.optim, name)([w], **options)
        expected[f"{name}.saved"] = descend(optimizer, w)
        mg.save(folder / f"{name}.safetensors", optimizer.state_dict())
        expected[f"{name}.resumed"] = descend(optimizer, w)

    leaf = mg.tensor([1.0, 2.0], requires_grad=True).named("w")
    (leaf * leaf).sum().backward()
    (folder / "leaf.pickle").write_bytes(pickle.dumps(leaf))
    mg.save(folder / "expected.safetensors", expected)


if __name__ == "__main__":
    main()
