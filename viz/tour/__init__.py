"""The tour: one HTML page that tells why an RNN forgets and how an LSTM remembers."""

from __future__ import annotations

import string
from importlib import resources

from tqdm import tqdm

import minigrad as mg
from minigrad.viz.tour.sections import STAGES, fill_in


def page(seed: int = 0, progress: bool = False) -> str:
    """Run every experiment and return the page. This calls `mg.manual_seed`."""
    folder = resources.files(__name__)
    template, style, script = (
        (folder / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    blanks = {"style": style, "script": script, "seed": str(seed), "version": mg.__version__}
    hidden = None if progress else True  # None hides the bar only where there is no terminal
    for section in tqdm(fill_in(seed), "Experiments", total=STAGES, leave=False, disable=hidden):
        blanks |= section
    return string.Template(template).substitute(blanks)
