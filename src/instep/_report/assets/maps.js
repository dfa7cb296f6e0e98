// Maps on one colour scale, in a row. Pointing at a cell reads it in all of them.

const RAMPS = {
  rising: [[255, 250, 220], [253, 205, 110], [238, 125, 60], [180, 45, 80], [70, 20, 90]],
  centred: [[25, 70, 160], [120, 170, 225], [247, 247, 247], [240, 150, 110], [170, 25, 40]],
};

function mapChart(figure, { title, maps, latitudes, longitudes, centred }) {
  const ramp = centred ? RAMPS.centred : RAMPS.rising;
  let [low, high] = extent(maps.flatMap((map) => map.rows.flat().filter((value) => value !== null)));
  if (!(low <= high)) return;
  if (centred) [low, high] = [-Math.max(-low, high), Math.max(-low, high)];
  const colour = (value) => {
    const at = (high > low ? (value - low) / (high - low) : 0.5) * (ramp.length - 1);
    const step = Math.min(Math.floor(at), ramp.length - 2);
    return ramp[step].map((from, channel) => from + (ramp[step + 1][channel] - from) * (at - step));
  };
  const degrees = (value, signs) => `${format(Math.abs(value), 5)}\u00b0${signs[+(value < 0)]}`;
  const place = (row, cell) => `${degrees(latitudes[row], "NS")} ${degrees(((longitudes[cell] + 540) % 360) - 180, "EW")}`;
  const span = (values) => Math.abs(values.at(-1) - values[0]) || 1;
  const narrowing = Math.cos(((latitudes[0] + latitudes.at(-1)) / 2) * (Math.PI / 180));
  const shape = clamp((span(longitudes) * narrowing) / span(latitudes), 0.5, 4);

  const panels = maps.map(({ name, rows }) => {
    const size = { width: longitudes.length, height: latitudes.length };
    const canvas = html("canvas", { ...size, role: "img", "aria-label": `${title}: ${name}`, style: `aspect-ratio:${shape}` });
    const pixels = rows.flat().flatMap((value) => (value === null ? [0, 0, 0, 0] : [...colour(value), 255]));
    canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), size.width), 0, 0);
    canvas.onpointermove = canvas.onpointerdown = (event) => {
      const index = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
      const row = index(event.offsetY / canvas.clientHeight, size.height);
      const cell = index(event.offsetX / canvas.clientWidth, size.width);
      const known = maps.filter((map) => map.rows[row][cell] !== null);
      const values = known.map((map) => [{ name: map.name, colour: "pale" }, format(map.rows[row][cell])]);
      tip.show(place(row, cell), values, event.clientX, event.clientY);
    };
    canvas.onpointerleave = (event) => event.pointerType === "touch" || tip.hide();
    return html("div", {}, name, canvas);
  });
  const gradient = `background:linear-gradient(to right,${ramp.map((rgb) => `rgb(${rgb})`)})`;
  const corners = html("span", { class: "hint" }, `${place(0, 0)} to ${place(latitudes.length - 1, longitudes.length - 1)}`);
  figure.append(
    html("div", { class: "maps" }, ...panels),
    html("div", { class: "legend" }, format(low, 4), html("i", { class: "ramp", style: gradient }), format(high, 4), corners),
  );
  const tip = tooltip(figure);
}
