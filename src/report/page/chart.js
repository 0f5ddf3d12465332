// What the charts share: scales, axes, markers, and a cursor for the pointer and the keyboard.

const MARGIN = { left: 62, right: 14, top: 24, bottom: 36 };
const LANE = 22; // the height of the lanes below and above a logarithmic scale
const BAND_KEY = ["band", "float32 rounding"];

function linear(low, high, from, to) {
  return (value) => (high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from));
}

function roundTicks(low, high, count, leastGap = 0) {
  if (high <= low) return [low];
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return range(Math.max(0, Math.floor(high / gap) - first + 1)).map((i) => Number(((first + i) * gap).toPrecision(12)));
}

const point = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;

function dots(style, points) {
  return svg(`path.dots.${style}`, { d: points.map(({ x, y }) => `M${point(x, y)}h0`).join("") });
}

// A null breaks the line.
function polyline(style, points) {
  const piece = (at, i) => (at ? `${points[i - 1] ? "L" : "M"}${point(at.x, at.y)}` : "");
  const shown = points.filter((at, i) => at && (points.length <= 48 || !(points[i - 1] || points[i + 1])));
  return [svg(`path.line.${style}`, { d: points.map(piece).join("") }), dots(style, shown)];
}

function gridLine(box, y, label) {
  const line = svg("line.grid", { x1: box.left, x2: box.right, y1: y, y2: y });
  return [line, svg("text.tick.end", { x: box.left - 8, y: y + 4 }, label)];
}

function axisTitle(box, title) {
  return svg("text.tick.middle", { x: (box.left + box.right) / 2, y: box.bottom + 32 }, title);
}

function countAxis(box, low, high, title) {
  const x = linear(low, high, box.left + 10, box.right - 10);
  const ticks = roundTicks(low, high, Math.max(2, (box.right - box.left) / 60), 1);
  const label = (tick) => svg("text.tick.middle", { x: x(tick), y: box.bottom + 17 }, grouped(tick));
  return { x, shapes: [ticks.map(label), axisTitle(box, title)] };
}

// Equal values have no logarithm, and some differences have no size: each kind gets a lane.
function errorAxis(box, errors) {
  const hasUnsized = errors.includes(UNSIZED);
  const top = Math.min(6, Math.max(0, Math.ceil(Math.log10(largest([1, ...errors])))));
  const scale = linear(-7, top, box.bottom - 6 - LANE, box.top + 6 + (hasUnsized ? LANE : 0));
  const y = (error) => {
    if (error === 0) return box.bottom - 6;
    if (error === UNSIZED) return box.top + 6;
    return scale(error < ERROR_FLOOR ? -7 : Math.min(top, Math.log10(error)));
  };
  const band = { x: box.left, width: box.right - box.left, y: scale(-5), height: scale(-7) - scale(-5) + 6 };
  const powers = range(top + 7)
    .map((i) => i - 6)
    .filter((power) => power > -6 && power % 2 === 0);
  const shapes = [
    svg("rect.band", band),
    powers.map((power) => gridLine(box, scale(power), power ? `1e${power}` : "1")),
    gridLine(box, scale(-7), "<1e-6"),
    gridLine(box, y(0), "equal"),
    hasUnsized && gridLine(box, y(UNSIZED), "unsized"),
  ];
  return { y, shapes };
}

// Each marker is { x, label, style }. A label that would cover an earlier one is left out.
function markers(box, all) {
  const taken = [];
  return all.map(({ x, label, style }) => {
    const width = label.length * 6.8;
    const isFree = (from) =>
      from >= 0 && from + width <= box.right + MARGIN.right && taken.every(([a, b]) => from > b || from + width < a);
    const from = (style === "born" ? [x - width - 6, x + 6] : [x + 6, x - width - 6]).find(isFree);
    if (from !== undefined) taken.push([from, from + width]);
    return [
      svg(`line.marker.${style}`, { x1: x, x2: x, y1: box.top - 6, y2: box.bottom }),
      from !== undefined && svg(`text.flag.${style}`, { x: from, y: box.top - 10 }, label),
    ];
  });
}

function nearestStop(stops, x, y) {
  const distance = (stop) => Math.abs(stop.x - x) * 4 + Math.abs(stop.y - y);
  return stops.reduce((best, stop, i) => (distance(stop) < distance(stops[best]) ? i : best), 0);
}

function fillTip(tip, [title, ...lines]) {
  const line = ([name, value]) => html("div.pair", html("span", name), html("b", value));
  fill(tip, html("strong", title), lines.filter(Boolean).map(line));
}

// `draw(box)` gives { shapes, stops, start, column }. A stop is { x, y, describe, activate }, and
// `column` is how many stops one column has.
function chart(label, height, draw) {
  const tip = html("div.tip", { role: "status" });
  const cursor = svg("circle.cursor", { r: 7 });
  const picture = svg("svg", { height, "aria-hidden": true });
  const description = `${label}. The arrow keys move through it.`;
  const figure = html("div.chart", { tabindex: 0, role: "application", "aria-label": description }, picture, tip);
  let drawn = { stops: [] };
  let current = 0;
  let drawnWidth = 0;

  function show(index) {
    if (!drawn.stops.length) return;
    current = Math.max(0, Math.min(drawn.stops.length - 1, index));
    const { x, y, describe } = drawn.stops[current];
    figure.classList.add("active");
    cursor.setAttribute("transform", `translate(${point(x, y)})`);
    fillTip(tip, describe());
    const left = x + 16 + tip.offsetWidth > drawnWidth ? x - 16 - tip.offsetWidth : x + 16;
    tip.style.left = `${Math.max(0, left)}px`;
    tip.style.top = `${Math.max(0, Math.min(y - 20, height - tip.offsetHeight))}px`;
  }

  function redraw() {
    if (!figure.clientWidth || figure.clientWidth === drawnWidth) return;
    drawnWidth = figure.clientWidth;
    const { left, top } = MARGIN;
    drawn = draw({ left, top, right: drawnWidth - MARGIN.right, bottom: height - MARGIN.bottom });
    current = Math.max(0, drawn.start ?? 0);
    fill(picture, drawn.shapes, cursor);
  }

  function pointAt(event) {
    const corner = figure.getBoundingClientRect();
    show(nearestStop(drawn.stops, event.clientX - corner.left, event.clientY - corner.top));
  }

  const hide = () => figure.classList.remove("active");
  const activate = () => drawn.stops[current]?.activate?.();
  figure.addEventListener("pointermove", pointAt);
  figure.addEventListener("click", (event) => {
    pointAt(event);
    activate();
  });
  figure.addEventListener("pointerleave", hide);
  figure.addEventListener("blur", hide);
  figure.addEventListener("focus", () => show(current));
  figure.addEventListener("keydown", (event) => {
    const column = drawn.column ?? 1;
    const moves = { ArrowLeft: -column, ArrowRight: column, ArrowUp: -1, ArrowDown: 1 };
    const jumps = { PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity };
    if (event.key in moves) show(drawn.stops[current + moves[event.key]] ? current + moves[event.key] : current);
    else if (event.key in jumps) show(current + jumps[event.key]);
    else if (event.key === "Enter") activate();
    else if (event.key === "Escape") hide();
    else return;
    event.preventDefault();
  });
  new ResizeObserver(redraw).observe(figure);
  return figure;
}
