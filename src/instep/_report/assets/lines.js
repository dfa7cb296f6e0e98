// Line charts: hover or use the arrow keys to read values, drag to zoom, click a name to hide it.

function lineChart(figure, first) {
  const plot = svg("svg", { class: "plot zoomable", role: "img", tabindex: 0, "aria-label": first.title });
  const hint = html("span", { class: "hint" }, "Drag to zoom");
  const reset = html("button", { class: "hint", type: "button" }, "Reset zoom");
  const overlay = svg("g");
  let keys = html("div");
  figure.append(keys, plot);
  const tip = tooltip(figure);
  let chart, zoom, view, dragFrom, focus;

  const drawable = (x, y) => x !== null && y !== null && !(chart.logX && x <= 0) && !(chart.logY && y <= 0);
  const pointsOf = (line) => line.x.map((x, i) => (drawable(x, line.y[i]) ? [x, line.y[i]] : null));

  function load(next) {
    chart = next;
    for (const line of chart.lines) line.points = pointsOf(line);
    const fresh = legend(chart.lines.length > 1 || chart.lines[0].name !== chart.yLabel ? chart.lines : [], draw);
    fresh.append(hint, reset);
    keys.replaceWith(fresh);
    keys = fresh;
  }

  function layOut(lines) {
    const width = figure.clientWidth;
    const height = width > 700 ? (chart.large ? 380 : 300) : 250;
    const all = lines.flatMap((line) => line.points.filter(Boolean));
    const inside = all.filter(([x]) => !zoom || (x >= zoom[0] && x <= zoom[1]));
    const xs = [...new Set(inside.map(([x]) => x))].sort((a, b) => a - b);
    const xRange = zoom ?? padded(all.length ? extent(xs) : [1, 2], 0.015, chart.logX);
    const [low, high] = inside.length ? extent(inside.map(([, y]) => y)) : [1, 2];
    const floored = chart.fromZero && !chart.logY && !zoom && low >= 0;
    const yRange = padded([floored ? 0 : low, high], 0.07, chart.logY);
    if (floored) yRange[0] = 0;
    const yTicks = chart.logY ? powerTicks(yRange, 6, 10) : evenTicks(yRange, 6);
    const left = 12 + LETTER * Math.max(2, ...yTicks.map((tick) => format(tick).length));
    const box = { left, right: width - 6, top: 24, bottom: height - (chart.xLabel ? 40 : 24) };
    const x = scale(xRange, [box.left, box.right], chart.logX);
    const y = scale(yRange, [box.bottom, box.top], chart.logY);
    return { ...box, width, height, lines, xs, xRange, yTicks, x, y };
  }

  function xTicks() {
    const whole = view.xs.every(Number.isInteger);
    const labels = chart.labels && briefTimes(chart.labels);
    const dated = labels && calendarTicks(chart.labels, view.xs, (view.right - view.left) / 90);
    const label = (tick) => dated?.get(tick) ?? (labels ? (labels[Math.round(tick)] ?? "") : format(tick));
    const longest = Math.max(5, ...[view.xs[0], view.xs.at(-1)].map((v) => (labels?.[v] ?? "").length));
    const most = clamp(Math.floor((view.right - view.left) / (longest * LETTER + 20)), 1, 12);
    // Rows are often hours or months, which go by twelves.
    const steps = chart.labels && (view.xs.length > 10 * most ? [1.2, 2.4, 4.8, 10] : [1, 2, 3, 6, 10]);
    const even = chart.logX
      ? powerTicks(view.xRange, most, whole ? 2 : 10)
      : evenTicks(view.xRange, most, whole, steps ?? undefined);
    const ticks = dated ? [...dated.keys()] : even;
    let reached = -Infinity;
    return ticks.flatMap((tick) => {
      const half = (label(tick).length * LETTER) / 2;
      const x = clamp(view.x(tick), half, view.width - half);
      if (x - half < reached) return [];
      reached = x + half;
      return [
        svg("path", { class: "grid", d: `M${view.x(tick)} ${view.bottom}v5` }),
        svg("text", { x, y: view.bottom + 18, "text-anchor": "middle" }, label(tick)),
      ];
    });
  }

  const yTitle = () => shorten(chart.yLabel, view.width > 500 || !chart.marker ? 40 : 20) + (chart.logY ? ", log scale" : "");

  function axes() {
    const middle = (view.left + view.right) / 2;
    return [
      ...view.yTicks.flatMap((tick) => [
        svg("path", { class: "grid", d: `M${view.left} ${view.y(tick)}H${view.right}` }),
        svg("text", { x: view.left - 8, y: view.y(tick) + 4, "text-anchor": "end" }, format(tick)),
      ]),
      svg("path", { class: "grid", d: `M${view.left} ${view.bottom}H${view.right}` }),
      ...xTicks(),
      svg("text", { x: 0, y: 14 }, yTitle()),
      svg("text", { x: middle, y: view.height - 4, "text-anchor": "middle" }, chart.xLabel ?? ""),
    ];
  }

  function marker() {
    if (!chart.marker) return [];
    const x = view.x(chart.marker[0]);
    if (!(x >= view.left && x <= view.right)) return [];
    const length = chart.marker[1].length * LETTER;
    const from = clamp(x, yTitle().length * LETTER + 10, view.right - length);
    return [
      svg("path", { class: "upright", d: `M${x} ${view.top}V${view.bottom}` }),
      svg("text", { x: from, y: view.top - 10 }, chart.marker[1]),
    ];
  }

  const dot = ([x, y], r) => svg("circle", { class: "dot", cx: view.x(x), cy: view.y(y), r });

  // A band goes out along its lower edge and back along its upper one.
  function curve({ points, style, colour }) {
    const steps = points.map((p, i) =>
      p ? `${points[i - 1] ? "L" : "M"}${view.x(p[0]).toFixed(1)} ${view.y(p[1]).toFixed(1)}` : "",
    );
    const sparse = style === "points" || (style === "solid" && points.length <= 12 && !chart.labels);
    const dotted = points.filter((p, i) => p && (sparse || !(points[i - 1] || points[i + 1])));
    const path = style === "points" ? [] : [svg("path", { class: `curve ${style}`, d: steps.join("") })];
    return svg("g", { style: paint(colour) }, ...path, ...dotted.map((p) => dot(p, style === "points" ? 4.5 : 3.2)));
  }

  function draw() {
    if (!figure.clientWidth) return;
    view = layOut(chart.lines.filter((line) => !line.hidden));
    const frame = [view.left, view.top, view.right - view.left, view.bottom - view.top];
    const [x, y, width, height] = frame;
    const clipped = (...children) => svg("svg", { x, y, width, height, viewBox: frame.join(" ") }, ...children);
    const shadeFrom = chart.shaded ? clamp(view.x(chart.marker[0]), view.left, view.right) : view.right;
    fill(plot, { height: view.height, viewBox: `0 0 ${view.width} ${view.height}` }, []).replaceChildren(
      svg("rect", { class: "ahead", x: shadeFrom, y, width: view.right - shadeFrom, height }),
      ...axes(),
      ...marker(),
      clipped(...view.lines.map(curve)),
      overlay,
    );
    hint.hidden = Boolean(zoom);
    reset.hidden = !zoom;
    leave();
  }

  function leave() {
    overlay.replaceChildren();
    tip.hide();
  }

  function read(index) {
    if (!view.xs.length) return;
    focus = clamp(index, 0, view.xs.length - 1);
    const at = view.xs[focus];
    const hits = view.lines.flatMap((line) => line.points.filter((p) => p?.[0] === at).map((p) => [line, p]));
    overlay.replaceChildren(
      svg("path", { class: "upright", d: `M${view.x(at)} ${view.top}V${view.bottom}` }),
      ...hits.filter(([line]) => !line.style.startsWith("band")).map(([line, p]) => svg("g", { style: paint(line.colour) }, dot(p, 4.5))),
    );
    const frame = plot.getBoundingClientRect();
    const title = chart.labels?.[at] ?? `${chart.xLabel} ${format(at, 6)}`;
    const values = (line) => hits.filter(([own]) => own === line).map(([, p]) => format(p[1]));
    const rows = [...new Set(hits.map(([line]) => line))].map((line) => [line, values(line).join(" to ")]);
    tip.show(title, rows, frame.left + view.x(at), frame.top + view.height * 0.4);
  }

  function zoomTo(range) {
    zoom = range;
    draw();
  }

  const pixelOf = (event) => clamp(event.clientX - plot.getBoundingClientRect().left, view.left, view.right);

  function readNear(pixel) {
    const distances = view.xs.map((x) => Math.abs(view.x(x) - pixel));
    read(distances.indexOf(extent(distances)[0]));
  }

  plot.onpointerdown = (event) => {
    if (event.button) return;
    dragFrom = pixelOf(event);
    plot.setPointerCapture(event.pointerId);
    readNear(dragFrom);
  };
  plot.onpointermove = (event) => {
    const pixel = pixelOf(event);
    if (dragFrom === undefined) return readNear(pixel);
    const span = { x: Math.min(pixel, dragFrom), width: Math.abs(pixel - dragFrom) };
    if (span.width < 8) return;
    leave();
    overlay.append(svg("rect", { class: "brush", ...span, y: view.top, height: view.bottom - view.top }));
  };
  plot.onpointerup = (event) => {
    const pixels = [dragFrom ?? pixelOf(event), pixelOf(event)].sort((a, b) => a - b);
    const [low, high] = pixels.map(view.x.invert);
    dragFrom = undefined;
    const held = view.xs.filter((x) => x >= low && x <= high);
    if (pixels[1] - pixels[0] >= 8 && held.length > 1) zoomTo([low, high]);
    else readNear(pixelOf(event));
  };
  plot.onpointercancel = () => {
    dragFrom = undefined;
    leave();
  };
  // A finger leaves as soon as it lifts, and its reading should stay.
  plot.onpointerleave = (event) => event.pointerType === "touch" || leave();
  plot.onblur = leave;
  plot.ondblclick = reset.onclick = () => zoomTo(undefined);
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") zoomTo(undefined);
    if (!move) return;
    event.preventDefault();
    read((focus ?? -move) + move);
  };

  load(first);
  whenSized(figure, draw);
  return (next) => {
    const hidden = new Set(chart.lines.filter((line) => line.hidden).map((line) => line.name));
    for (const line of next.lines) line.hidden = hidden.has(line.name);
    load(next);
    zoomTo(undefined);
  };
}

// Without the zone, and without the seconds or the time of day where every one is zero.
function briefTimes(times) {
  if (!times.every((time) => /^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d/.test(time))) return times;
  const without = (all, end) => (all.every((time) => end.test(time)) ? all.map((time) => time.replace(end, "")) : all);
  return [/(Z|[+-]\d\d:\d\d)$/, /:00$/, /[ T]00:00$/].reduce(without, times);
}

const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const WEEKDAYS = "Sun Mon Tue Wed Thu Fri Sat".split(" ");

// The rows at which the finest hours, days, months or years begin that leave room, with their names.
function calendarTicks(times, rows, most) {
  // Read as UTC, so that they stay on the data's own clock whatever the reader's is.
  const clock = (row) => new Date(`${times[row].slice(0, 10)}T${times[row].slice(11, 19) || "00:00:00"}Z`);
  if (!rows.every((row) => /^\d{4}-\d\d-\d\d/.test(times[row]))) return null;
  const day = (t) => `${t.getUTCDate()} ${MONTHS[t.getUTCMonth()]}`;
  const weekday = (t) => `${WEEKDAYS[t.getUTCDay()]} ${day(t)}`;
  const hour = (t) => (t.getUTCHours() || t.getUTCMinutes() ? t.toISOString().slice(11, 16) : weekday(t));
  const month = (t) => `${MONTHS[t.getUTCMonth()]} ${t.getUTCFullYear()}`;
  const steps = [
    ...[1, 3, 6, 12].map((n) => [(t) => t / 36e5 / n, hour]),
    ...[1, 2].map((n) => [(t) => t / 864e5 / n, weekday]),
    ...[7, 14].map((n) => [(t) => (t / 864e5 + 3) / n, day]),
    ...[1, 3, 6].map((n) => [(t) => (t.getUTCFullYear() * 12 + t.getUTCMonth()) / n, month]),
    ...[1, 2, 5, 10, 20, 50].map((n) => [(t) => t.getUTCFullYear() / n, (t) => `${t.getUTCFullYear()}`]),
  ];
  const moments = rows.map(clock);
  // A climate model's 30 February is no date.
  if (moments.some((t, i) => t.getUTCDate() !== Number(times[rows[i]].slice(8, 10)))) return null;
  for (const [count, name] of steps) {
    const begins = rows.flatMap((row, i) =>
      i && Math.floor(count(moments[i])) > Math.floor(count(moments[i - 1])) ? [[row, name(moments[i])]] : [],
    );
    if (begins.length <= most && begins.length < rows.length - 1) return begins.length > 1 ? new Map(begins) : null;
  }
  return null;
}

function forecastChart(figure, { title, columns, examples, zone, large }) {
  const pickers = figure.appendChild(html("div", { class: "pickers" }));
  const offer = (select, names) => select.replaceChildren(...names.map((name) => html("option", {}, name)));
  const [series, column, start] = ["Series", "Column", "From"].map((name) => {
    const select = html("select", { name: name.toLowerCase() });
    pickers.append(html("label", {}, name, select));
    return select;
  });
  const names = [...new Set(examples.map((example) => example.series))];
  const windows = () => examples.filter((example) => example.series === names[series.selectedIndex]);
  const lookback = (example) => example.times.length - example.forecasts[0].values[0].length;
  const offerWindows = () => offer(start, windows().map((example) => briefTimes(example.times)[lookback(example)]));

  function chosen() {
    const example = windows()[start.selectedIndex];
    const truth = example.truth[column.selectedIndex];
    const rows = example.times.map((_, row) => row);
    const ahead = (values) => rows.slice(-values.length);
    const forecasts = example.forecasts.map(({ name, colour, values }) => {
      const y = values[column.selectedIndex];
      return { name, colour, style: "solid", x: ahead(y), y };
    });
    const last = truth.slice(0, lookback(example)).findLast((value) => value !== null) ?? null;
    const x = forecasts[0].x;
    const band = (name, style, colour, low, high) => {
      const y = low ? [...low[column.selectedIndex], ...[...high[column.selectedIndex]].reverse()] : [null];
      return y.includes(null) ? [] : [{ name, colour, style, x: [...x, ...[...x].reverse()], y }];
    };
    const bands = example.forecasts.flatMap((own) => [
      ...band("90% interval", "band", own.colour, own.low, own.high),
      ...band("50% interval", "band inner", own.colour, own.inner_low, own.inner_high),
    ]);
    const lines = [
      ...bands,
      ...(large ? [] : [{ name: "persistence", colour: "grey", style: "dashed", x, y: x.map(() => last) }]),
      { name: large ? "observed" : "truth", colour: "ink", style: "solid", x: rows, y: truth },
      ...forecasts,
    ];
    const marker = [lookback(example) - 0.5, "forecast"];
    const axes = { labels: example.times, xLabel: zone ? `time in ${zone}` : "", yLabel: columns[column.selectedIndex] };
    for (const select of [series, column, start]) select.parentNode.hidden = large && select.length < 2;
    return { title, lines, marker, shaded: true, large, ...axes };
  }

  offer(series, names);
  offer(column, columns);
  offerWindows();
  const show = lineChart(figure, chosen());
  pickers.onchange = (event) => {
    if (event.target === series) offerWindows();
    show(chosen());
  };
}
