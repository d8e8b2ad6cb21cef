"use strict";
// Traces arrive as plain text. When one is opened, this splits it into coloured tokens, and adds a slider and a curve.
const SVG = "http://www.w3.org/2000/svg";
const LISTED = 6; // until the reader asks for all
const viewer = document.querySelector(".viewer");
const traces = [...viewer.querySelectorAll("details")];
const control = (name) => viewer.querySelector(`[name=${name}]`);

function add(parent, element, attributes = {}) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function paint({ spans, data }) {
  const option = control("colour")?.selectedOptions[0];
  if (!option) return;
  spans.forEach((span, place) => {
    const value = data.values[option.value]?.[place] ?? null;
    const scaled = option.value === "score" ? Math.log(value / (1 - value)) : value;
    const share = value === null ? 0 : Math.max(-1, Math.min(1, (scaled - option.dataset.middle) / option.dataset.reach));
    span.style.background = `rgb(${share > 0 ? "40 140 230" : "240 140 20"} / ${0.55 * Math.abs(share)})`;
  });
}

function drawCurve(parent, data) {
  const frame = add(parent, document.createElement("div"), { class: "curve" });
  const size = { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": "The score along the text" };
  const svg = add(frame, document.createElementNS(SVG, "svg"), size);
  const [places, scores] = data.curve;
  const x = (position) => (position + 1) / data.count; // where its token ends
  const level = (position, i) => [places[i - 1] ?? -1, position].map((end) => `${x(end)},${1 - scores[i]}`);
  const points = places.flatMap((position, i) => (scores[i] === null ? [] : level(position, i)));
  add(svg, document.createElementNS(SVG, "path"), { d: "M0 .5H1", class: "guide" });
  add(svg, document.createElementNS(SVG, "polyline"), { points: points.join(" ") });
  const cursor = add(svg, document.createElementNS(SVG, "path"));
  return (position) => cursor.setAttribute("d", `M${x(position - 0.5)} 0V1`);
}

const opened = new Map();
function open(trace) {
  const box = trace.querySelector("[data-tokens]");
  if (!box || opened.has(trace)) return;
  const data = JSON.parse(box.dataset.tokens);
  const characters = Array.from(box.textContent);
  box.textContent = "";
  let start = 0;
  const spans = data.lengths.map((length, place) => {
    const span = add(box, document.createElement("span"), data.values.label?.[place] ? { "data-labelled": "" } : {});
    span.textContent = characters.slice(start, (start += length)).join("");
    return span;
  });
  const tools = document.createElement("div");
  box.after(tools);
  const moveCursor = data.curve ? drawCurve(tools, data) : () => {};
  const range = { type: "range", min: 0, max: spans.length - 1, value: spans.length - 1, "aria-label": data.unit, autocomplete: "off" };
  const slider = add(tools, document.createElement("input"), range);
  const readout = add(tools, document.createElement("output"));

  function select(place) {
    if (place < 0) return;
    const position = data.gap !== null && place > data.gap ? data.count - spans.length + place : place;
    const values = Object.entries(data.values).filter(([, own]) => own[place] !== null);
    const listed = values.map(([name, own]) => `${name === "margin" ? "log-odds alone" : name} ${own[place]}`).join(", ") || "no values";
    const token = `${data.unit} ${position + 1} of ${data.count}, ${JSON.stringify(spans[place].textContent.slice(0, 40))}`;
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

function list() {
  const [key, sign] = control("sort")?.value.split(" ") ?? [];
  const gap = (a, b) => (key === "set" ? a.localeCompare(b) : a - b);
  const sorted = key ? traces.toSorted((a, b) => sign * gap(a.dataset[key], b.dataset[key])) : traces;
  const words = control("search").value.toLowerCase().split(/\s+/);
  const filters = [...viewer.querySelectorAll("[data-filter]")].filter((each) => each.value);
  const found = sorted.filter((trace) => {
    const text = [...trace.querySelectorAll("summary, p, .trace")].map((part) => part.textContent).join(" ").toLowerCase();
    return words.every((word) => text.includes(word)) && filters.every((each) => trace.dataset[each.name] === each.value);
  });
  const shown = control("all").checked ? found : found.slice(0, LISTED);
  for (const trace of traces) trace.hidden = !shown.includes(trace);
  if ([...viewer.querySelectorAll("details")].some((trace, i) => trace !== sorted[i])) viewer.lastElementChild.before(...sorted);
  control("count").value = `${shown.length} of ${found.length} traces`;
  control("all").parentElement.hidden = found.length <= LISTED;
}

function recolour() {
  for (const legend of viewer.querySelectorAll(".legend")) legend.hidden = legend.dataset.scale !== control("colour").value;
  opened.forEach(paint);
}

for (const controls of viewer.querySelectorAll(".controls")) {
  controls.hidden = false;
  controls.addEventListener("input", (event) => (event.target.name === "colour" ? recolour() : list()));
}
for (const trace of traces) {
  trace.addEventListener("toggle", () => open(trace));
  if (trace.open) open(trace);
}
list();
recolour();
