// One sequence, compared by token: its tokens against the layers, and each token's gap in log-probability.

const LAYER_LABELS = 250; // the room for a module's name

function cellTitle(map, cell) {
  const first = cell * map.tokens_in_cell;
  const last = Math.min(map.tokens, first + map.tokens_in_cell) - 1;
  return joined(last > first ? `Tokens ${first} to ${last}` : `Token ${first}`, first >= map.prompt && "behind a cache");
}

// Both charts put a token at the same place.
function tokenColumns(whole, map) {
  const box = { ...whole, left: Math.min(LAYER_LABELS, whole.right / 3) };
  const width = (box.right - box.left) / map.gaps.length;
  const x = (cell) => box.left + cell * width;
  const label = ([cell]) =>
    svg("text.tick.middle", { x: x(cell + 0.5), y: box.bottom + 15 }, grouped(cell * map.tokens_in_cell));
  const decoding = { x: x(map.prompt / map.tokens_in_cell), label: "decoding", style: "shows" };
  const shapes = [
    everyFew(range(map.gaps.length), (box.right - box.left) / 44).map(label),
    axisTitle(box, "token"),
    markers(box, map.prompt < map.tokens ? [decoding] : []),
  ];
  return { box, width, x, shapes };
}

function drawTokenMap(whole, map) {
  const { box, width, x, shapes } = tokenColumns(whole, map);
  const height = (box.bottom - box.top) / map.layers.length;
  const size = [width - (width >= 6 ? 1 : 0), height - 1].map((length) => length.toFixed(1));
  const paths = new Map();
  const stops = range(map.gaps.length).flatMap((cell) =>
    map.layers.map((name, layer) => {
      const [error, y] = [map.errors[layer][cell], box.top + layer * height];
      const shade = shadeOf(error);
      paths.set(shade, `${paths.get(shade) ?? ""}M${point(x(cell), y)}h${size[0]}v${size[1]}h-${size[0]}z`);
      const describe = () => [cellTitle(map, cell), ["module", name || "the model"], ["relative error", errorText(error)]];
      return { x: x(cell + 0.5), y: y + height / 2, describe };
    }),
  );
  const room = Math.floor((box.left - 12) / 6.2);
  const label = (name, layer) =>
    svg(
      "text.tick.end",
      { x: box.left - 8, y: box.top + (layer + 0.5) * height + 3 },
      name.length > room ? `…${name.slice(1 - room)}` : name || "the model",
    );
  const cells = [...paths].map(([shade, d]) => svg(`path.cell.${shade}`, { d }));
  return { shapes: [cells, map.layers.map(label), shapes], stops, column: map.layers.length };
}

function drawGaps(whole, map) {
  const { box, x, shapes } = tokenColumns(whole, map);
  const { y, shapes: grid } = errorAxis(
    box,
    map.gaps.filter((gap) => gap !== null),
  );
  const points = map.gaps.map((gap, cell) => {
    const describe = () => [cellTitle(map, cell), ["gap", errorText(gap)]];
    return gap === null ? null : { x: x(cell + 0.5), y: y(gap), describe };
  });
  return { shapes: [grid, shapes, polyline("heat3", points)], stops: points.filter(Boolean) };
}

function tokensSection() {
  const map = report.tokens?.map;
  if (!map?.layers.length) return false;
  const height = MARGIN.top + MARGIN.bottom + 13 * map.layers.length;
  const heats = HEATS.map(([, shade, label]) => [shade, label]);
  return section(
    "tokens",
    "Tokens",
    card(
      "Tokens against layers",
      `Relative error of each module's output, for sequence ${map.sequence} of step ${map.step}.`,
      chart("Tokens against layers", height, (box) => drawTokenMap(box, map)),
      legend(["calm", "equal"], ...heats, ["blank", "not recorded"]),
      leftOut(map.layers.length, report.tokens.layers, "module output"),
    ),
    map.gaps.some((gap) => gap !== null) &&
      card(
        "Gap in log-probability",
        "Estimated from the logits at each token: the typical gap of any next token.",
        chart("Gap in log-probability by token", 240, (box) => drawGaps(box, map)),
      ),
  );
}
