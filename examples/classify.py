"""Tell rising tones from falling ones, in recordings of different lengths."""

import numpy as np

import minigrad as mg
from minigrad.models import SequenceClassifier

rng = np.random.default_rng(0)


def tone(label):
    pitch = np.linspace(0.3, 2.0, rng.integers(10, 25))
    wave = np.sin(np.cumsum(pitch) + rng.uniform(0, 2 * np.pi))
    return (wave if label == "rising" else wave[::-1]) + rng.normal(0, 0.1, len(wave))


labels = rng.choice(["rising", "falling"], 400)
tones = [tone(label) for label in labels]

mg.manual_seed(0)
model = SequenceClassifier("gru", hidden_size=16)
model.fit(tones[:300], labels[:300], steps=150, progress=False)

accuracy = (model.predict(tones[300:]) == labels[300:]).mean()
print(f"{accuracy:.0%} of 100 new tones are right")
