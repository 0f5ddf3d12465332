// Ranks against steps. A cell is { step, rank, shades, describe }: its shades stand side by side.

const HEATS = [
  [1e-5, "heat1", "up to 1e-5"],
  [1e-3, "heat2", "1e-3"],
  [1e-1, "heat3", "0.1"],
  [Infinity, "heat4", "more"],
];

function shadeOf(error) {
  if (error === null) return "blank";
  if (error === UNSIZED) return "unsized";
  return error === 0 ? "calm" : HEATS.find(([limit]) => error <= limit)[1];
}

// In the order in which a step computes them.
const STAGES = [
  ["its loss", (errors) => errors[0]],
  ["its gradients", (errors) => errors[1]],
  ["the state after it", (errors) => worstError(errors.slice(2))],
];

function stateCell({ step, rank, errors }, stages) {
  const whole = shadeOf(worstError(errors));
  const shades = stages.length ? stages.map(([, errorOf]) => shadeOf(errorOf(errors))) : [whole];
  return { step, rank, whole, shades, describe: () => partLines(errors) };
}

function raceCell({ step, rank, races }) {
  const whole = races ? "heat4" : "calm";
  return { step, rank, whole, shades: [whole], describe: () => [["racing accesses", grouped(races)]] };
}

function everyFew(values, room) {
  const stride = Math.ceil(values.length / Math.max(1, room));
  return values.map((value, i) => [value, i]).filter(([, i]) => i % stride === 0);
}

function drawMap(box, cells, steps, ranks) {
  const width = Math.min(160, (box.right - box.left) / steps.length);
  const height = (box.bottom - box.top) / ranks.length;
  const [gapX, gapY] = [width >= 24 ? 4 : width >= 6 ? 1 : 0, height >= 12 ? 3 : height >= 5 ? 1 : 0];
  const paths = new Map();
  const rings = [];
  const stops = cells.map((cell) => {
    const [x, y] = [box.left + steps.indexOf(cell.step) * width, box.top + ranks.indexOf(cell.rank) * height];
    const shades = width >= 18 ? cell.shades : [cell.whole];
    const part = (width - gapX) / shades.length;
    shades.forEach((shade, i) => {
      const square = `M${point(x + i * part, y)}h${part.toFixed(1)}v${(height - gapY).toFixed(1)}h${(-part).toFixed(1)}z`;
      paths.set(shade, (paths.get(shade) ?? "") + square);
    });
    const origins = originsIn(cell.step, cell.rank);
    if (origins.length)
      rings.push(svg("rect.ring", { x: x - 1, y: y - 1, width: width - gapX + 2, height: height - gapY + 2, rx: 2 }));
    const title = joined(`Step ${cell.step}, rank ${cell.rank}`, origins.length && `origin ${origins.join(", ")}`);
    const centre = { x: x + (width - gapX) / 2, y: y + (height - gapY) / 2 };
    return { ...centre, describe: () => [title, ...cell.describe()], activate: () => openStep(cell.step, cell.rank) };
  });
  const used = { ...box, right: box.left + width * steps.length };
  const stepLabel = ([step, i]) =>
    svg("text.tick.middle", { x: box.left + (i + 0.5) * width - gapX / 2, y: box.bottom + 15 }, step);
  const rankLabel = ([rank, i]) =>
    svg("text.tick.end", { x: box.left - 8, y: box.top + (i + 0.5) * height + 3 }, `rank ${rank}`);
  const shapes = [
    [...paths].map(([shade, d]) => svg(`path.cell.${shade}`, { d })),
    rings,
    everyFew(steps, (used.right - used.left) / 44).map(stepLabel),
    everyFew(ranks, (box.bottom - box.top) / 15).map(rankLabel),
    axisTitle(used, "step"),
  ];
  const first = report.findings[0];
  const start = cells.findIndex((cell) => cell.step === first?.step && cell.rank === first?.rank);
  return { shapes, stops, start, column: ranks.length };
}

function mapParts() {
  const heats = [["calm", "equal"], ...HEATS.map(([, shade, label]) => [shade, label]), ["unsized", "size unknown"]];
  if (isAbout("races")) {
    const keys = [
      ["calm", "no race"],
      ["heat4", "a race"],
    ];
    return { cells: sampled.map.map(raceCell), keys, title: "Where races occur", caption: "" };
  }
  if (isAbout("replicas")) {
    const caption =
      "The largest drift among the parameters for which a rank is the odd one out. With no majority, every rank that holds the parameter is shaded.";
    return { cells: driftCells(), keys: heats, title: "Which ranks drift", caption };
  }
  const stages = STAGES.filter(([, errorOf]) => sampled.map.some(({ errors }) => errorOf(errors) !== null));
  const order =
    stages.length > 1
      ? ` Where there is room, a step shows from left to right: ${stages.map(([name]) => name).join(", ")}.`
      : "";
  const caption = `Relative error of training state.${order}`;
  return {
    cells: sampled.map.map((reading) => stateCell(reading, stages)),
    keys: heats,
    title: "Where it starts, and how it spreads",
    caption,
  };
}

function ranksSection() {
  const { cells, keys, title, caption } = mapParts();
  if (!cells.length) return false;
  const steps = distinct(cells.map((cell) => cell.step));
  const ranks = distinct(cells.map((cell) => cell.rank));
  const height = MARGIN.top + MARGIN.bottom + ranks.length * Math.max(3, Math.min(26, Math.floor(390 / ranks.length)));
  const picture = chart("Ranks against steps", height, (box) => drawMap(box, cells, steps, ranks));
  return section(
    "ranks",
    "Ranks",
    card(
      report.verdict === "diverged" ? title : "What was checked",
      caption,
      picture,
      legend(...keys, report.findings.length > 0 && ["ring", "an origin"]),
      leftOut(steps.length, sampled.totals.steps, "step"),
      leftOut(ranks.length, sampled.totals.ranks, "rank"),
    ),
  );
}
