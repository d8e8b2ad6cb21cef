"use strict";
// Traces arrive as plain text. When one is opened, this splits it into coloured tokens, and adds a slider and a curve.
const SVG = "http://www.w3.org/2000/svg";
const viewer = document.querySelector(".viewer");
const traces = [...viewer.querySelectorAll("details")];
const control = (name) => viewer.querySelector(`[name=${name}]`);

function add(parent, element, attributes = {}) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function paint({ spans, data }) {
  const [values, middle, reach] = data.channels[control("colour").value] ?? [[], 0, 1];
  spans.forEach((span, place) => {
    const share = Math.max(-1, Math.min(1, ((values[place] ?? middle) - middle) / reach));
    span.style.background = `rgb(${share > 0 ? "40 140 230" : "240 140 20"} / ${0.55 * Math.abs(share)})`;
  });
}

function drawCurve(parent, data) {
  const frame = add(parent, document.createElement("div"), { class: "curve" });
  const size = { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": "The score along the text" };
  const svg = add(frame, document.createElementNS(SVG, "svg"), size);
  const [places, scores] = data.curve;
  const x = (position) => position / Math.max(data.count - 1, 1);
  const points = places.flatMap((position, i) => (scores[i] === null ? [] : [`${x(position)},${1 - scores[i]}`]));
  add(svg, document.createElementNS(SVG, "path"), { d: "M0 .5H1", class: "guide" });
  add(svg, document.createElementNS(SVG, "polyline"), { points: points.join(" ") });
  const cursor = add(svg, document.createElementNS(SVG, "path"));
  return (position) => cursor.setAttribute("d", `M${x(position)} 0V1`);
}

const opened = new Map();
function open(trace) {
  const box = trace.querySelector("[data-tokens]");
  if (!box || opened.has(trace)) return;
  const data = JSON.parse(box.dataset.tokens);
  const characters = Array.from(box.textContent);
  box.textContent = "";
  let start = 0;
  const spans = data.lengths.map((length) => {
    const span = add(box, document.createElement("span"));
    span.textContent = characters.slice(start, (start += length)).join("");
    return span;
  });
  const tools = document.createElement("div");
  box.after(tools);
  const moveCursor = data.curve ? drawCurve(tools, data) : () => {};
  const range = { type: "range", min: 0, max: spans.length - 1, value: spans.length - 1, "aria-label": "Token" };
  const slider = add(tools, document.createElement("input"), range);
  const readout = add(tools, document.createElement("output"));

  function select(place) {
    if (place < 0) return;
    const position = data.gap !== null && place > data.gap ? data.count - spans.length + place : place;
    const values = Object.entries(data.channels).filter(([, [own]]) => own[place] !== null);
    const listed = values.map(([name, [own]]) => `${name} ${own[place]}`).join(", ") || "no values";
    const token = `Token ${position + 1} of ${data.count}, ${JSON.stringify(spans[place].textContent)}`;
    readout.value = place === data.gap ? spans[place].textContent.trim() : `${token}: ${listed}`;
    slider.value = place;
    slider.setAttribute("aria-valuetext", readout.value);
    box.querySelector(".chosen")?.removeAttribute("class");
    spans[place].className = "chosen";
    moveCursor(position);
  }
  slider.addEventListener("input", () => {
    select(slider.valueAsNumber);
    box.scrollTop = spans[slider.valueAsNumber].offsetTop - box.clientHeight / 2;
  });
  box.addEventListener("click", (event) => select(spans.indexOf(event.target)));
  opened.set(trace, { spans, data });
  paint({ spans, data });
  select(spans.length - 1);
}

function filter() {
  const words = control("search").value.toLowerCase().split(/\s+/);
  const error = control("error")?.value;
  for (const trace of traces) {
    const text = [...trace.querySelectorAll("summary, p, .trace")].map((part) => part.textContent).join(" ").toLowerCase();
    trace.hidden = !words.every((word) => text.includes(word)) || Boolean(error && trace.dataset.error !== error);
  }
  control("count").value = `${traces.filter((trace) => !trace.hidden).length} of ${traces.length} traces`;
}

function sort() {
  const [key, sign] = control("sort").value.split(" ");
  const gap = (a, b) => (key === "set" ? a.localeCompare(b) : a - b);
  viewer.append(...[...traces].sort((a, b) => sign * gap(a.dataset[key], b.dataset[key])));
}

viewer.querySelector(".controls").hidden = false;
for (const trace of traces) {
  trace.addEventListener("toggle", () => open(trace));
  if (trace.open) open(trace);
}
for (const name of ["search", "error"]) control(name)?.addEventListener("input", filter);
control("sort")?.addEventListener("input", sort);
control("colour")?.addEventListener("input", () => opened.forEach(paint));
filter();
