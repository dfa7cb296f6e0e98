// Stacked bars. A phase has the same colour on every page; hiding one rescales the rest.

const PHASE_COLOURS = new Map(
  Object.entries({
    startup: "pale", read: 2, batch: 6, compute: 0, communicate: 4, wait: 1, evaluate: 8, checkpoint: 5, other: "grey",
  }),
);

function barChart(figure, { title, labels, parts, unit }) {
  const taken = new Set(parts.map((part) => PHASE_COLOURS.get(part.name)));
  const free = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].filter((colour) => !taken.has(colour));
  let next = 0;
  for (const part of parts) part.colour = PHASE_COLOURS.get(part.name) ?? free[next++ % free.length];

  const plot = svg("svg", { class: "plot", role: "img", "aria-label": title });
  figure.append(legend(parts, draw), plot);
  const tip = tooltip(figure);
  const sum = (chosen, row) => chosen.reduce((total, part) => total + part.values[row], 0);
  const amount = (value) => `${format(value, 3)} ${unit}`.trim();

  function read(event, row) {
    const whole = sum(parts, row);
    const rows = parts
      .filter((part) => !part.hidden && part.values[row] > 0)
      .map((part) => [part, `${amount(part.values[row])} \u00b7 ${((100 * part.values[row]) / whole).toFixed(1)}%`]);
    tip.show(`${labels[row]}: ${amount(whole)}`, rows, event.clientX, event.clientY);
  }

  function draw() {
    const width = figure.clientWidth;
    if (!width) return;
    const shown = parts.filter((part) => !part.hidden);
    const longest = extent(labels.map((label) => label.length))[1];
    // Few or long names are each worth a row; hundreds of ranks are a picture.
    const pitch = clamp(Math.floor(520 / labels.length), longest > 10 ? 18 : 1, 30);
    const labelEvery = 2 ** Math.ceil(Math.log2(Math.max(14 / pitch, 1)));
    const letters = Math.min(longest, Math.floor((width * 0.45) / LETTER));
    const [left, top] = [letters * LETTER + 10, 10];
    const bottom = top + pitch * labels.length;
    const range = [0, extent(labels.map((_, row) => sum(shown, row)))[1] || 1];
    const x = scale(range, [left, width - 20]);
    const ticks = evenTicks(range, clamp(Math.floor((width - left) / 70), 2, 10)).flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)} ${top}V${bottom + 4}` }),
      svg("text", { x: x(tick), y: bottom + 18, "text-anchor": "middle" }, amount(tick)),
    ]);
    const bars = labels.map((label, row) => {
      const gap = Math.floor(pitch / 4);
      const y = top + row * pitch;
      let reached = 0;
      const pieces = shown.map((part) => {
        const from = x(reached);
        reached += Math.max(part.values[row], 0);
        const place = { x: from, y: y + gap / 2, width: x(reached) - from, height: pitch - gap };
        return svg("rect", { class: "part", style: paint(part.colour), ...place });
      });
      const name = svg("text", { x: left - 8, y: y + pitch / 2 + 4, "text-anchor": "end" }, shorten(label, letters));
      const bar = svg("g", { class: "bar" }, ...pieces, ...(row % labelEvery ? [] : [name]));
      bar.onpointermove = bar.onpointerdown = (event) => read(event, row);
      return bar;
    });
    fill(plot, { height: bottom + 24, viewBox: `0 0 ${width} ${bottom + 24}` }, []).replaceChildren(...ticks, ...bars);
  }

  plot.onpointerleave = (event) => event.pointerType === "touch" || tip.hide();
  plot.onpointercancel = tip.hide;
  whenSized(figure, draw);
}
