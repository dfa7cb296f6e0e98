// What both kinds of chart share: elements, scales, ticks, the legend and the tooltip.
// Users' names only ever become text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const paint = (colour) => `color:var(--${typeof colour === "number" ? `c${colour % 10}` : colour})`;
const swatch = (item) => html("i", { class: `key ${item.style ?? ""}`, style: paint(item.colour) });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const shorten = (text, most) => (text.length > most ? `${text.slice(0, Math.max(most - 1, 1))}\u2026` : text);
const LETTER = 7; // about the width of one character of a label, in pixels

function format(value, digits = 12) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

function extent(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

function scale([low, high], [from, to], logarithmic) {
  const [warp, unwarp] = logarithmic ? [Math.log, Math.exp] : [(v) => v, (v) => v];
  const slope = (to - from) / (warp(high) - warp(low));
  const place = (value) => from + (warp(value) - warp(low)) * slope;
  place.invert = (pixel) => unwarp(warp(low) + (pixel - from) / slope);
  return place;
}

// Widen a range by a share of itself, and give a single value some room.
function padded([low, high], share, logarithmic) {
  if (logarithmic) return padded([Math.log(low), Math.log(high)], share).map((v) => Math.exp(clamp(v, -700, 700)));
  const room = (high - low) * share || Math.abs(low) * 0.05 || 1;
  return [low - room, high + room];
}

function evenTicks([low, high], most, whole, multiples = [1, 2, 5, 10]) {
  const rough = Math.max((high - low) / most, whole ? 1 : 0);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * multiples.find((multiple) => multiple * decade >= rough * 0.999);
  const first = Math.ceil(low / step - 1e-9);
  const length = clamp(Math.floor(high / step + 1e-9) - first + 1, 0, 50);
  return Array.from({ length }, (_, i) => (first + i) * step + 0);
}

function powerTicks([low, high], most, base) {
  const powers = [];
  const exponent = (value) => Math.log(value) / Math.log(base);
  for (let e = Math.floor(exponent(low)); e <= exponent(high) + 1e-9; e++) powers.push(base ** e);
  const within = (multiples) =>
    powers.flatMap((p) => multiples.map((m) => p * m)).filter((v) => v >= low && v <= high);
  const fine = within(base === 10 ? [1, 2, 5] : [1]);
  if (fine.length < 2) return evenTicks([low, high], most, base === 2);
  const coarse = fine.length <= most + 1 ? fine : within([1]);
  return coarse.filter((_, i) => i % Math.ceil(coarse.length / (most + 1)) === 0);
}

// A button for each item, which hides or shows it.
function legend(items, redraw) {
  const buttons = items.map((item) => {
    const button = html("button", { type: "button", "aria-pressed": !item.hidden }, swatch(item), item.name);
    button.onclick = () => {
      item.hidden = !item.hidden;
      button.setAttribute("aria-pressed", !item.hidden);
      redraw();
    };
    return button;
  });
  return html("div", { class: "legend" }, ...buttons);
}

function tooltip(figure) {
  const box = figure.appendChild(html("div", { class: "tip", role: "status", hidden: "" }));
  return {
    hide: () => (box.hidden = true),
    show(title, rows, clientX, clientY) {
      const lines = rows.map(([item, text]) => html("div", {}, swatch(item), item.name, html("b", {}, text)));
      box.replaceChildren(html("strong", {}, title), ...lines);
      box.hidden = false;
      const frame = figure.getBoundingClientRect();
      const x = clientX - frame.left;
      const left = x > frame.width / 2 ? x - box.offsetWidth - 14 : x + 14;
      box.style.left = `${clamp(left, 0, frame.width - box.offsetWidth)}px`;
      box.style.top = `${Math.max(clientY - frame.top - box.offsetHeight / 2, 0)}px`;
    },
  };
}

// Draw now, and again whenever the width changes. A chart in a closed fold has none yet.
function whenSized(figure, draw) {
  let width = figure.clientWidth;
  if (width) draw();
  new ResizeObserver(() => {
    if (!figure.clientWidth || figure.clientWidth === width) return;
    width = figure.clientWidth;
    requestAnimationFrame(draw);
  }).observe(figure);
}
