// For `replicas`: how far apart the copies of each parameter are.

const MOST_DRIFT_LINES = 6;
const MOST_DRIFT_STEPS = 96;
const PARAMETERS_AT_ONCE = 25;

const hasDiffered = (parameter) => parameter.drifted || parameter.since >= 0;

// Gaps are thinned in a long run, so a step between two has the earlier one's. One that was too
// small to measure is still a gap.
function gapAt(parameter, step) {
  const hasHealed = !parameter.drifted && step > (parameter.gaps.at(-1)?.[0] ?? parameter.since);
  if (parameter.since < 0 || step < parameter.since || hasHealed) return 0;
  const [, error] = parameter.gaps.findLast(([at]) => at <= step) ?? [step, UNSIZED];
  return error || ERROR_FLOOR / 10;
}

const lastGap = (parameter) => (parameter.drifted ? gapAt(parameter, Infinity) || UNSIZED : 0);

function driftSteps() {
  const starts = distinct(sampled.parameters.filter((each) => each.since >= 0).map((each) => each.since));
  const measured = sampled.parameters.flatMap((parameter) => parameter.gaps.map(([step]) => step));
  const all = distinct([...sampled.curve.map((reading) => reading.step), ...measured]);
  const spread = everyFew(all, MOST_DRIFT_STEPS).map(([step]) => step);
  return distinct([...spread, ...starts.slice(0, MOST_MARKERS), ...all.slice(-1)]);
}

function worstParameters() {
  return sampled.parameters.filter(hasDiffered).sort((x, y) => x.since - y.since || lastGap(y) - lastGap(x));
}

function drawDrift(box, parameters) {
  const steps = driftSteps();
  const { x, shapes: xShapes } = countAxis(box, steps[0], steps.at(-1), "step");
  const gaps = (step) => parameters.map((parameter) => gapAt(parameter, step));
  const { y, shapes: yShapes } = errorAxis(box, steps.flatMap(gaps));
  const line = (parameter, i) =>
    polyline(
      `part${i}`,
      steps.map((step) => ({ x: x(step), y: y(gapAt(parameter, step)) })),
    );
  const stop = (step) => ({
    x: x(step),
    y: y(worstError(gaps(step))),
    describe: () => [`After step ${step}`, ...parameters.map((each) => [each.name, errorText(gapAt(each, step))])],
  });
  const shapes = [yShapes, xShapes, stepMarkers(box, x), parameters.map(line)];
  return { shapes, stops: steps.map(stop), start: steps.indexOf(parameters[0].since) };
}

function driftCurveCard() {
  const parameters = worstParameters().slice(0, MOST_DRIFT_LINES);
  return (
    parameters.length > 0 &&
    driftSteps().length > 0 &&
    card(
      "Drift across steps",
      "The largest relative error between two replicas, for the first parameters to drift.",
      chart("Drift by step", CURVE_HEIGHT, (box) => drawDrift(box, parameters)),
      legend(...parameters.map((parameter, i) => [`part${i}`, parameter.name]), BAND_KEY),
    )
  );
}

function driftCells() {
  const ranks = distinct(sampled.parameters.flatMap((parameter) => parameter.groups.flat()));
  const blamed = new Map(ranks.map((rank) => [rank, []]));
  const differing = sampled.parameters.filter(hasDiffered);
  differing.forEach((parameter, i) => {
    for (const rank of parameter.odd.length ? parameter.odd : parameter.groups.flat()) blamed.get(rank)?.push(i);
  });
  return driftSteps().flatMap((step) => {
    const gaps = differing.map((parameter) => gapAt(parameter, step));
    return ranks.map((rank) => {
      const own = blamed
        .get(rank)
        .map((i) => gaps[i])
        .filter(Boolean);
      const error = worstError([0, ...own]);
      const describe = () => [
        ["parameters adrift", grouped(own.length)],
        ["largest", errorText(error)],
      ];
      return { step, rank, whole: shadeOf(error), shades: [shadeOf(error)], describe };
    });
  });
}

function rankList(ranks) {
  return ranks.length > 8 ? `${ranks.slice(0, 6).join(", ")}, … ${ranks.at(-1)}` : ranks.join(", ");
}

function parameterRow(parameter) {
  const groups = parameter.groups
    .slice(0, 3)
    .map((group) => `{${rankList(group)}}`)
    .join(" ");
  const state = parameter.state.length > 0 && html("small", `also ${parameter.state.join(", ")}`);
  return html(
    "tr",
    html("td.code", parameter.name, state),
    html("td", errorBar(lastGap(parameter), errorText(lastGap(parameter)))),
    html("td", parameter.since >= 0 && stepText(parameter.since)),
    html("td", rankList(parameter.odd) || (parameter.drifted && "no majority")),
    html("td", parameter.synchronised ? "yes" : "not seen"),
    html("td", groups + (parameter.groups.length > 3 ? " …" : ""), html("small", parameter.reason)),
  );
}

function parametersSection() {
  if (!sampled.parameters.length) return false;
  const all = [...worstParameters(), ...sampled.parameters.filter((parameter) => !hasDiffered(parameter))];
  const headings = ["Parameter", "Drift at the end", "Since", "Odd ranks", "Gradient reduced", "Must agree on"];
  const list = html("div");
  const search = html("input", { type: "search", placeholder: "Search by name", "aria-label": "Search parameters" });
  const show = (count) => {
    const found = all.filter(({ name }) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    const more = html("button.plain", { click: () => show(count * 4) }, `Show more of the ${grouped(found.length)}`);
    fill(list, table(headings, found.slice(0, count).map(parameterRow)), found.length > count && more);
  };
  search.addEventListener("input", () => show(PARAMETERS_AT_ONCE));
  show(PARAMETERS_AT_ONCE);
  return section(
    "parameters",
    "Parameters",
    card(
      "Drift by parameter",
      "",
      html("div.controls", search),
      list,
      leftOut(all.length, sampled.totals.parameters, "parameter"),
    ),
  );
}
