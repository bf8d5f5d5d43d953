"""Connectionist temporal classification (Graves et al., 2006): a loss that needs no alignment.

A path has a label or a blank at each step, and spells what is left when repeats are merged and
blanks dropped. α sums the probability of all paths that have spelt each prefix of the labels.
The paper's backward variables are not written here: they are this loop's gradient.
"""

import numpy as np

import minigrad as mg

NEVER = -1e30  # log 0, but finite, so that a sum of impossible paths still has a gradient


def shifted(x, by, fill=NEVER):
    return mg.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, :-by]


def ctc_loss(log_probs, labels, lengths=None, label_lengths=None):
    """−log p(labels) for each row, from (steps, batch, classes) and (batch, most). 0 is blank."""
    batch, most = labels.shape
    spaced = mg.stack([labels, 0 * labels], -1).reshape(batch, 2 * most)
    spaced = mg.pad(spaced, ((0, 0), (1, 0)))  # a blank before, between and after the labels
    may_skip = spaced != shifted(spaced, 2, fill=0)  # only a blank between different labels

    def step(log_alpha, log_y):
        skip = mg.where(may_skip, shifted(log_alpha, 2), NEVER)
        arriving = mg.logsumexp(mg.stack([log_alpha, shifted(log_alpha, 1), skip], -1), -1)
        return (arriving + mg.take_along_axis(log_y, spaced, -1)).named("log α"), None

    start = np.full(spaced.shape, NEVER, log_probs.dtype)
    start[:, 0] = 0
    log_alpha, _ = mg.scan(step, start, log_probs, lengths=lengths)

    ends = 2 * (np.full(batch, most) if label_lengths is None else np.asarray(label_lengths))
    finished = mg.logaddexp(log_alpha, shifted(log_alpha, 1))  # on the last blank, or last label
    return -mg.take_along_axis(finished, ends[:, None], -1)[:, 0]


if __name__ == "__main__":
    even = mg.tensor(np.log(np.full((3, 1, 2), 0.5)))
    paths = 8 * mg.exp(-ctc_loss(even, np.array([[1]]))).item()
    print(f"{paths:.0f} of the 8 paths of three steps spell 'a': a-- -a- --a aa- -aa aaa")
