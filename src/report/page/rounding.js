// Each boundary's error in one step, against what rounding explains there.

const hasFailed = (boundary) => boundary.score > 1;
const followsFault = (boundary) => !boundary.limit && !boundary.score && boundary.error !== 0;
const styleOf = (boundary) => (hasFailed(boundary) ? "far" : followsFault(boundary) ? "part4" : "same");

function boundaryLines(boundary) {
  const { error, limit, score } = boundary;
  if (followsFault(boundary)) return [["Error", errorText(error)]];
  const verdict = score <= 1 ? "rounding" : error > limit ? "a jump" : "its norm moves too far";
  return [
    ["Error", errorText(error)],
    ["Rounding explains", errorText(limit)],
    ["Judged", verdict],
  ];
}

function drawBoundaries(box, boundaries) {
  const { x, shapes: xShapes } = countAxis(box, 1, boundaries.length, "boundary, in the order in which a difference spreads");
  const { y, shapes: yShapes } = errorAxis(
    box,
    boundaries.flatMap(({ error, limit }) => [error, limit]),
  );
  const stops = boundaries.map((boundary, i) => ({
    x: x(i + 1),
    y: y(boundary.error),
    describe: () => [boundary.title, ...boundaryLines(boundary)],
  }));
  const limits = boundaries.map(({ limit }, i) => (limit > 0 ? { x: x(i + 1), y: y(limit) } : null));
  const first = boundaries.findIndex(hasFailed);
  return {
    shapes: [
      yShapes,
      xShapes,
      first >= 0 && markers(box, [{ x: x(first + 1), label: boundaries[first].title, style: "born" }]),
      polyline("shows", limits),
      ["part4", "same", "far"].map((style) => dots(style, stops.filter((_, i) => styleOf(boundaries[i]) === style))),
    ],
    stops,
    start: first,
  };
}

function roundingSection() {
  const all = sampled.boundaries.map(([step, title, error, limit, score]) => ({ step, title, error, limit, score }));
  if (!all.length) return false;
  const steps = distinct(all.map(({ step }) => step));
  const holder = html("div");
  const show = (step) => {
    const boundaries = all.filter((boundary) => boundary.step === step);
    const label = `Error at each boundary of step ${step}`;
    fill(holder, chart(label, CURVE_HEIGHT + 60, (box) => drawBoundaries(box, boundaries)));
  };
  const choice = html(
    "select",
    { "aria-label": "Step of the boundaries", change: () => show(Number(choice.value)) },
    steps.map((step) => html("option", { value: step }, `Step ${step}`)),
  );
  choice.value = all.find(hasFailed)?.step ?? steps[0];
  show(Number(choice.value));
  return section(
    "rounding",
    "Rounding",
    card(
      "Each boundary against what rounding explains",
      "Modules' outputs, the loss, gradients, and then updates. One below the line fails if its norm moves further than an error without a direction can move it.",
      html("div.controls", choice),
      holder,
      legend(
        ["same", "passes"],
        all.some(hasFailed) && ["far", "fails"],
        all.some(followsFault) && ["part4", "follows from a fault"],
        ["shows", "the most that rounding explains"],
      ),
    ),
  );
}
