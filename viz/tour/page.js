"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

for (const button of all(".copy")) {
  button.onclick = async () => {
    const code = button.parentNode.querySelector("code");
    getSelection().selectAllChildren(code); // for Ctrl-C, where the browser refuses
    await navigator.clipboard.writeText(code.textContent);
    getSelection().removeAllRanges();
    button.textContent = "Copied";
  };
  button.onblur = () => (button.textContent = "Copy");
}

// A figure never shrinks its text. Where it does not fit, it scrolls, and says so.
for (const svg of all(".graph svg")) {
  svg.style.minWidth = `${0.95 * svg.viewBox.baseVal.width}px`;
  svg.style.maxWidth = `${1.15 * svg.viewBox.baseVal.width}px`;
}
for (const box of all(".scroll")) {
  const sign = () => box.parentNode.classList.toggle("cut", box.scrollWidth > box.clientWidth);
  new ResizeObserver(sign).observe(box);
}

// Values by pointer or keyboard. The browser's own tooltips are slow to come, and a phone has none.
for (const figure of all(".graph")) {
  const seen = new Set();
  for (const title of all("g > title", figure)) {
    const part = title.parentNode;
    part.dataset.tip = title.textContent;
    title.remove();
    if (part.matches(".node:not(.backward)") && !seen.has(part.dataset.tip)) {
      seen.add(part.dataset.tip);
      part.setAttribute("tabindex", 0);
      part.setAttribute("aria-label", part.dataset.tip);
    }
  }
}

const tip = document.getElementById("tip");
function showTip(event) {
  const part = event.target.closest?.("[data-tip]");
  tip.hidden = !part;
  if (!part) return;
  if (event.type === "focusin") part.scrollIntoView({ block: "nearest", inline: "nearest" });
  tip.textContent = part.dataset.tip;
  const { clientX: x, clientY: y } = event;
  const { left, bottom } = x === undefined ? part.getBoundingClientRect() : { left: x, bottom: y };
  const most = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(left, most))}px`;
  tip.style.top = `${scrollY + bottom + 16}px`;
}
for (const type of ["pointermove", "pointerdown", "focusin"]) addEventListener(type, showTip);
for (const type of ["focusout", "keydown", "wheel", "touchmove"]) {
  addEventListener(type, () => (tip.hidden = true));
}

// An unrolled figure, a frame at a time: each step, the loss, and each step again on the way back.
for (const stepper of all(".stepper")) {
  stepper.prepend(document.getElementById("controls").content.cloneNode(true));
  const [back, next] = all("button", stepper);
  const box = stepper.querySelector(".scroll");
  const printed = stepper.parentNode.querySelector("samp").textContent;
  const captions = printed.match(/^(Forward|The loss|Backward).*/gm);
  const last = captions.length - 1;

  // A gradient that is written inside a box is known by its colour.
  const colour = stepper.querySelector(".backward text").getAttribute("fill");
  const purple = `text[fill="${colour}"]`;
  for (const text of all(`${purple}, ${purple} ~ text`, stepper)) text.classList.add("backward");

  function frameOf(part) {
    const group = part.closest("g");
    const step = group.getAttribute("class").match(/step-(\d+)/);
    if (group.textContent.includes("(step ")) return last; // a weight's gradient, as its terms
    if (part.matches(".backward")) return step ? last + 1 - step[1] : last / 2;
    return step ? step[1] - 1 : last / 2;
  }

  let frame;
  function show(wanted) {
    frame = Math.max(0, Math.min(wanted, last));
    for (const part of all("[class*=step-], .tail, .backward", stepper)) {
      part.classList.toggle("later", frameOf(part) > frame);
    }
    const step = Math.min(frame, last - frame) + 1;
    const now = all(frame === last / 2 ? ".node.tail" : `.cluster.step-${step}`, stepper);
    for (const part of all("g", stepper)) part.classList.toggle("now", now.includes(part));
    const [inner, outer] = [now.at(-1), box].map((each) => each.getBoundingClientRect());
    box.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
    stepper.querySelector("output").textContent = `${captions[frame].replace("-", "−")}.`;
    back.setAttribute("aria-disabled", frame === 0); // a disabled button would lose the focus
    next.textContent = frame === last ? "Start ↺" : "Next →";
  }

  back.onclick = () => show(frame - 1);
  next.onclick = () => show((frame + 1) % captions.length);
  stepper.tabIndex = 0;
  stepper.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    show(frame + move);
  };
  show(0);
}

// Each of the LSTM's equations lights up its part of the cell.
for (const equation of all("[data-part]")) {
  equation.onpointermove = equation.onfocus = () => {
    for (const part of all("#cell [data-tip]")) {
      part.classList.toggle("now", part.dataset.tip.startsWith(`${equation.dataset.part} at `));
    }
  };
}
