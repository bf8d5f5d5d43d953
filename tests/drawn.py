"""Reads a figure's DOT back, as Graphviz lays it out."""

import itertools
import json
import math
import re
from xml.etree import ElementTree

import pytest

pygraphviz = pytest.importorskip("pygraphviz")


def texts(figure, tag="text"):
    """The words in the SVG, which must be well-formed."""
    root = ElementTree.fromstring(figure.svg())
    return ["".join(each.itertext()) for each in root.findall(f".//{{*}}{tag}")]


def is_tiled(figure):
    return "nop2" in figure.source


def tooltip(figure, title):
    return next(text for text in texts(figure, "title") if text.startswith(title + "\n"))


def gradient_norm(figure, title):
    return float(tooltip(figure, title).rpartition("gradient norm ")[2])


class Drawn:
    def __init__(self, figure):
        self.graph = pygraphviz.AGraph(string=figure.source)
        self.wires = [e for e in self.graph.edges() if "backward" not in (e.attr["class"] or "")]

    def of_kind(self, *kinds):
        return [node for node in self.graph.nodes() if node.attr["kind"] in kinds]

    def sources(self, node):
        return [tail for tail, head in self.wires if head == node]

    def faults(self):
        """Parts that overlap, labels that stick out, and wires through parts."""
        solid = [n for n in self.graph.nodes() if n.attr["shape"] != "point"]
        boxes = {node: _box(node) for node in solid}
        for a, b in itertools.combinations(solid, 2):
            if _meet(boxes[a], boxes[b]):
                yield f"{a.attr['label']} overlaps {b.attr['label']}"
        for wire in self.wires:
            points = [_numbers(p) for p in wire.attr["pos"].split() if not p.startswith("e,")]
            for (x0, y0), (x1, y1) in itertools.pairwise(points):
                stretch = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
                yield from (f"{wire} crosses {n}" for n in solid if _meet(stretch, boxes[n]))
        painted = json.loads(self.graph.draw(format="json", prog="nop2"))
        for node in painted["objects"]:
            for text in node.get("_ldraw_", []) if "kind" in node else []:
                if text["op"] == "T":
                    reach = text["pt"][0] + text["width"] - _numbers(node["pos"])[0]
                    if reach > float(node["width"]) * 36:
                        yield f"{text['text']} is clipped"

    def loose_ends(self):
        """The wires whose painted line does not run from their tail to their head."""
        for wire in self.wires:
            points = wire.attr["pos"].split()
            ends = (points[1], points[0]) if points[0].startswith("e,") else (points[0], points[-1])
            for node, point in zip(wire, map(_numbers, ends)):
                left, bottom, right, top = _box(node)
                nearest = min(max(point[0], left), right), min(max(point[1], bottom), top)
                if math.dist(point, nearest) > 1:
                    yield wire


def _numbers(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def _box(node):
    x, y = _numbers(node.attr["pos"])
    across, up = float(node.attr["width"]) * 36, float(node.attr["height"]) * 36
    return x - across, y - up, x + across, y + up


def _meet(a, b, slack=0.5):
    return all(a[i] < b[i + 2] - slack and b[i] < a[i + 2] - slack for i in (0, 1))
