"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Values on hover. The browser's own tooltips are slow to come, and a phone has none.
const tip = document.getElementById("tip");
for (const title of all(".graph g > title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}

function showTip(event) {
  const part = event.target.closest("[data-tip]");
  tip.hidden = !part;
  if (!part) return;
  tip.textContent = part.dataset.tip;
  const right = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = event.clientY - tip.offsetHeight - 16;
  tip.style.left = `${Math.max(8, Math.min(event.clientX + 12, right))}px`;
  tip.style.top = `${above > 0 ? above : event.clientY + 24}px`;
}
addEventListener("pointermove", showTip);
addEventListener("pointerdown", showTip);
addEventListener("touchmove", () => (tip.hidden = true));
addEventListener("wheel", () => (tip.hidden = true));

// The unrolled figure, a frame at a time: each step, the loss, and each step again on the way back.
const stepper = document.getElementById("stepper");
const [back, next] = all("button", stepper);
const captions = all("li", stepper);
const last = captions.length - 1;
const steps = last / 2;

// A gradient that is written inside a box is known by its colour.
const colour = stepper.querySelector(".backward text").getAttribute("fill");
for (const text of all(`g:not(.legend) > text[fill="${colour}"]`, stepper)) {
  text.classList.add("backward");
}

function frameOf(part) {
  const step = part.closest("g").getAttribute("class").match(/step-(\d+)/);
  if (!step) return steps;
  return part.classList.contains("backward") ? last + 1 - step[1] : step[1] - 1;
}

let frame = last;
function show(wanted) {
  frame = wanted;
  for (const part of all("[class*=step-], .tail, .backward", stepper)) {
    part.classList.toggle("later", frameOf(part) > frame);
  }
  stepper.querySelector("output").innerHTML = captions[frame].innerHTML;
  back.disabled = frame === 0;
  next.textContent = frame === last ? "Start ↺" : "Next →";
}

back.onclick = () => show(frame - 1);
next.onclick = () => show((frame + 1) % captions.length);
stepper.querySelector("figcaption").hidden = false;
show(last);

// Each of the LSTM's equations lights up its part of the cell.
for (const equation of all("[data-part]")) {
  equation.onpointerenter = equation.onfocus = () => {
    for (const part of all("#cell [data-tip]")) {
      part.classList.toggle("chosen", part.dataset.tip.startsWith(`${equation.dataset.part} at `));
    }
  };
}
