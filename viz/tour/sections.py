"""Runs the experiments, and says what came of them. Each section fills some blanks in page.html."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

import minigrad as mg
from minigrad import viz
from minigrad.models import LSTMCell
from minigrad.tensors import Array
from minigrad.viz.charts import line_chart
from minigrad.viz.tour import experiments
from minigrad.viz.tour.experiments import CLAUSES, TASTES, WORDS, Curve, Reader, TinyRNN
from minigrad.viz.tour.markup import body, code, folded, image, number, picture, source, table

Blanks = dict[str, str]  # HTML, by the name that it has in page.html
Trial = tuple[str, str]  # a model's name, and "near" or "far"


def fill_in(seed: int) -> Iterator[Blanks]:
    """The blanks, a section at a time."""
    mg.manual_seed(seed)
    rng = np.random.default_rng(seed)
    yield _unrolled(rng)
    yield _slope()
    yield _scaled(rng)
    yield _clipping(seed)
    yield _fading(rng)
    yield _cell(rng)

    readers, curves, accuracy = {}, {}, {}
    for trial, reader, curve, share in trials(seed):
        readers[trial], curves[trial], accuracy[trial] = reader, curve, share
        yield {}  # these are the slow part, so each moves the progress bar
    yield _clues(rng, curves, accuracy)
    yield _holding(rng, readers["LSTM", "far"])


STAGES = 14  # how often `fill_in` yields


def trials(seed: int) -> Iterator[tuple[Trial, Reader, Curve, float]]:
    """Each model, trained on each kind of sentence, with its losses and its accuracy."""
    mg.manual_seed(seed)
    rng = np.random.default_rng(seed)
    for gap, clauses in CLAUSES.items():
        for name, reader in experiments.readers().items():
            yield (name, gap), reader, *experiments.train(reader, rng, clauses)


def _unrolled(rng: Generator) -> Blanks:
    rnn, figure = experiments.unrolled(rng)
    captions = "".join(f"<li>{caption}</li>" for caption in _captions(rnn.loss()))
    terms, gradient, differences, chart = experiments.three_ways(rnn)
    rows = {f"step {k}": term for k, term in enumerate(terms, 1)}
    rows |= {"sum": terms.sum(axis=0), "engine": gradient.numpy(), "nudging": differences}
    return {
        "unrolled_figure": figure.svg(),
        "unrolled_captions": captions,
        "unrolled_code": code(
            source(TinyRNN.step), source(TinyRNN.loss), body(experiments.unrolled)
        )
        + folded("The weights and data", code(source(TinyRNN.__init__))),
        "terms_table": table(
            ["entry", "1, 1", "1, 2", "2, 1", "2, 2"],
            ([name, *(f"{x:z.4f}" for x in np.ravel(row))] for name, row in rows.items()),
        ).replace("-", "−"),
        "terms_gap": number(np.abs(rows["sum"].ravel() - differences).max()),
        "terms_chart": picture(chart, "The size of each of the three terms, and of their sum"),
        "terms_code": code(body(experiments.three_ways)),
    }


def _captions(loss: mg.Tensor) -> Iterator[str]:
    """One for each frame of the unrolled figure: its steps, the loss, and its steps in reverse."""

    def pair(vector: Array) -> str:
        return "(" + ",&nbsp;".join(f"{x:z.2f}" for x in vector.ravel()).replace("-", "−") + ")"

    (line,) = mg.timelines(loss)
    for t, S in enumerate(line.values["S"], 1):
        yield f"<b>Forward, step {t}.</b> The state becomes S<sub>{t}</sub> = {pair(S)}."
    yield f"<b>The loss</b> is the sum over the steps, {loss.item():.3f}. Its own gradient is 1."
    for t, gradient in reversed([*enumerate(line.gradients["S"], 1)]):
        later = f" and from step {t + 1}" if t < line.steps else " alone"
        yield (
            f"<b>Backward, step {t}.</b> The gradient of S<sub>{t}</sub> comes from "
            f"L<sub>{t}</sub>{later}. It is {pair(gradient)}."
        )


def _slope() -> Blanks:
    a, y, slope = (x.numpy() for x in experiments.tanh_and_slope())
    chart = line_chart([("tanh(a)", np.c_[a, y]), ("tanh′(a)", np.c_[a, slope])], "a", "")
    return {
        "slope_chart": picture(chart, "tanh, and its slope, which peaks at 1"),
        "slope_at_2": number(np.interp(2, a, slope)),
        "slope_code": code(body(experiments.tanh_and_slope)),
    }


def _scaled(rng: Generator) -> Blanks:
    lines, chart = experiments.scaled(rng)
    small, middle, large = (line.norms("S")[0] / line.norms("S")[-1] for line in lines.values())
    return {
        "scaled_small": number(small),
        "scaled_middle": number(middle),
        "scaled_large": number(large),
        "scaled_chart": picture(chart, "The gradient at each of 50 steps, for three scales"),
        "scaled_code": code(body(experiments.scaled)),
    }


def _clipping(seed: int) -> Blanks:
    def outcome(curve: Curve) -> str:
        if math.isfinite(curve[-1]):
            return f"went from {number(curve[0])} to <b>{number(curve[-1])}</b>"
        return f"<b>overflowed at update {len(curve)}</b>"

    clipped, free = (experiments.learn_to_add(seed, clip) for clip in (True, False))
    chart = viz.training_curves({"clipped": clipped, "not clipped": free}, log=True)
    chart.axes[0].set_ylim(min(clipped) / 3, 1000 * max(clipped))
    return {
        "clipping_free": outcome(free),
        "clipping_clipped": outcome(clipped),
        "clipping_chart": picture(chart, "The loss at each update, with and without clipping"),
        "clipping_code": code(source(experiments.learn_to_add)),
    }


def _fading(rng: Generator) -> Blanks:
    powers = experiments.powers(rng)
    peak = np.abs(powers[1]).max()
    chart = viz.Chart((6.4, 1.35), layout="constrained")
    for axes, (t, power) in zip(chart.subplots(1, len(powers)), powers.items()):
        axes.imshow(power, "RdBu_r", vmin=-peak, vmax=peak)
        axes.set_title(f"t = {t}", size=10)
        axes.set_axis_off()
    return {
        "fading_first": number(peak),
        "fading_last": number(np.abs(powers[40]).max()),
        "fading_chart": picture(chart, "Powers of the matrix, fading to white"),
        "fading_code": code(body(experiments.powers)),
    }


def _cell(rng: Generator) -> Blanks:
    return {
        "cell_figure": experiments.one_step(rng).svg(),
        "cell_code": code(source(LSTMCell.step), body(experiments.one_step)),
    }


def _clues(rng: Generator, curves: dict[Trial, Curve], accuracy: dict[Trial, float]) -> Blanks:
    def verdict(name: str) -> str:
        near, far = (_verb(accuracy[name, gap]) for gap in CLAUSES)
        if near == far:
            return f"<b>{near} both</b>"
        return f"<b>{near} the near clue and {far} the far one</b>"

    def example(gap: str) -> str:
        clue, *middle, answer = experiments.sentence(rng, CLAUSES[gap])
        return f"<mark>{clue}</mark> {' '.join(middle)} <u>{answer}</u>".replace(" ,", ",")

    names = [name for name, gap in accuracy if gap == "far"]
    chart = viz.training_curves({name: curves[name, "far"] for name in names})
    helpers = experiments.sentence, experiments.encode, Reader
    return {
        "clues_near": example("near"),
        "clues_far": example("far"),
        "clues_table": table(
            ["right answers", "near clue", "far clue"],
            ([name, *(f"{accuracy[name, gap]:.0%}" for gap in CLAUSES)] for name in names),
        ),
        "clues_rnn": verdict("RNN"),
        "clues_lstm": verdict("LSTM"),
        "clues_usual": verdict("usual LSTM"),
        "clues_chart": picture(chart, "Each model's loss on the far clue, at each update"),
        "clues_code": code(source(experiments.readers), source(experiments.train))
        + folded("The sentences, and the model around the cell", code(*map(source, helpers))),
    }


def _verb(accuracy: float) -> str:
    return "learnt" if accuracy >= 0.9 else "failed" if accuracy <= 0.4 else "partly learnt"


def _holding(rng: Generator, reader: Reader) -> Blanks:
    passage, scores, line, units, chart = experiments.holding(reader, rng)
    forget, admit = (line.values[name][:, 0, units] for name in ("forget", "input"))
    chances = mg.softmax(scores, -1).numpy()
    C = line.values["C"][:, :, units]
    unit = C.std(axis=1).mean(axis=0).argmax()
    by_clue = line_chart(zip(TASTES, C[:, :, unit].T), "word", "C")
    return {
        "holding_unit": picture(by_clue, "One unit's cell state at each word, after each clue"),
        "holding_chart": image(chart, "The input gate, forget gate and cell state at each word"),
        "holding_words": str(len(passage)),
        "holding_input_clue": f"{admit[0].mean():.2f}",
        "holding_input_rest": f"{admit[1:].mean():.2f}",
        "holding_forget": f"{forget[1:].mean():.2%}",
        "holding_table": table(
            ["first word", "next word", "probability"],
            ([clue, WORDS[row.argmax()], f"{row.max():.1%}"] for clue, row in zip(TASTES, chances)),
        ),
        "holding_code": code(body(experiments.holding)),
    }
