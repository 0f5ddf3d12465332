// The loss, the gradient norm and the error of training state, step by step.

const CURVE_HEIGHT = 250;
const MOST_MARKERS = 8;

function stepMarkers(box, x) {
  const isDrawn = (step) => step !== null && x(step) >= box.left && x(step) <= box.right;
  const born = distinct(report.findings.slice(0, MOST_MARKERS).map((finding) => finding.step)).filter(isDrawn);
  const label = (step) => (report.findings.length > 1 ? `origin ${originsIn(step)[0]}` : `born at ${step}`);
  const all = born.map((step) => ({ x: x(step), label: label(step), style: "born" }));
  if (report.loss && isDrawn(report.loss.step)) {
    const { step } = report.loss;
    all.splice(1, 0, {
      x: x(step),
      label: born.includes(step) ? "loss differs too" : `loss differs at ${step}`,
      style: "shows",
    });
  }
  return markers(box, all);
}

// Enough digits that two losses which differ do not look alike.
function lossTexts(losses) {
  const texts = (digits) => losses.map((loss) => (loss === null ? "none" : loss.toPrecision(digits)));
  return texts(
    range(13)
      .map((i) => i + 5)
      .find((digits) => new Set(texts(digits)).size > 1) ?? 5,
  );
}

function curveStops(x, yOf, describe) {
  const stop = (reading) => ({
    x: x(reading.step),
    y: yOf(reading),
    describe: () => [`Step ${reading.step}`, ...describe(reading)],
    activate: () => openStep(reading.step, reading.rank),
  });
  const start = sampled.curve.findIndex((reading) => reading.step === report.findings[0]?.step);
  return { stops: sampled.curve.map(stop), start };
}

const stepAxis = (box) => countAxis(box, sampled.curve[0].step, sampled.curve.at(-1).step, "step");
const lossSides = () => [0, 1].filter((side) => sampled.curve.some((reading) => reading.losses[side] !== null));
const curveName = (side) => sideName(side, sampled.curveRanks[side]);

function lossLabel(tick) {
  const size = Math.abs(tick);
  return size >= 1e6 || (size && size < 1e-3) ? tick.toExponential() : String(tick);
}

function drawLoss(box) {
  const values = sampled.curve.flatMap((reading) => reading.losses).filter(Number.isFinite);
  const [least, most] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const padding = Math.max((most - least) * 0.06, Math.abs(most) * 1e-4) || 1;
  const scale = linear(least - padding, most + padding, box.bottom, box.top);
  const { x, shapes } = stepAxis(box);
  const at = (side) => (reading) =>
    Number.isFinite(reading.losses[side]) ? { x: x(reading.step), y: scale(reading.losses[side]) } : null;
  const overflow = (side) => (reading) =>
    reading.losses[side] !== null &&
    !Number.isFinite(reading.losses[side]) &&
    svg(`text.cross.middle.side${side}`, { x: x(reading.step), y: box.top + 10 + 10 * side }, "×");
  const describe = ({ losses }) => lossSides().map((side) => [curveName(side), lossTexts(losses)[side]]);
  return {
    shapes: [
      roundTicks(least - padding, most + padding, 7).map((tick) => gridLine(box, scale(tick), lossLabel(tick))),
      shapes,
      stepMarkers(box, x),
      lossSides().map((side) => [polyline(`side${side}`, sampled.curve.map(at(side))), sampled.curve.map(overflow(side))]),
    ],
    ...curveStops(x, (reading) => (at(0)(reading) ?? at(1)(reading))?.y ?? box.top + 6, describe),
  };
}

function lossCaption() {
  const isOneRank = sampled.totals.ranks > 1 && !isAbout("replicas") && sampled.map.length > 0;
  const where = isOneRank ? ` Rank ${sampled.curveRanks[0]} is drawn.` : "";
  if (isAbout("replicas")) return "Ranks that read different data rightly have different losses.";
  if (!isAbout("diff")) return `The sum of each step's losses.${where}`;
  if (!report.loss && !report.loss_agrees) return `The sum of each step's losses.${where}`;
  if (!report.loss) return `No loss differs${report.tolerance ? " beyond the tolerance" : ""}.${where}`;
  const delay = report.loss.step - (report.findings[0]?.step ?? Infinity);
  const lag = delay > 0 ? `, ${counted(delay, "step")} after the difference is born` : "";
  return `It first differs at step ${report.loss.step}${lag}.${where}`;
}

function lossCard() {
  const hasOverflow = sampled.curve.some(({ losses }) => losses.some((loss) => loss !== null && !Number.isFinite(loss)));
  const keys = lossSides().map((side) => [`side${side}`, curveName(side)]);
  return (
    lossSides().length > 0 &&
    card(
      "Loss",
      lossCaption() + (hasOverflow ? " A cross is NaN or Inf." : ""),
      chart("Loss by step", CURVE_HEIGHT, drawLoss),
      legend(...keys),
    )
  );
}

// The scale is logarithmic, so that a spike does not flatten the rest.
function drawGradientNorm(box) {
  const isDrawn = (norm) => norm > 0 && Number.isFinite(norm);
  const powers = sampled.curve.map((reading) => reading.gradientNorm).filter(isDrawn).map(Math.log10);
  const least = Math.floor(Math.min(...powers, ...(powers.length ? [] : [0])));
  const most = Math.ceil(Math.max(...powers, least + 1));
  const scale = linear(least, most, box.bottom, box.top);
  const { x, shapes } = stepAxis(box);
  const at = ({ step, gradientNorm }) => (isDrawn(gradientNorm) ? { x: x(step), y: scale(Math.log10(gradientNorm)) } : null);
  const overflow = ({ step, gradientNorm }) =>
    gradientNorm === Infinity && svg("text.cross.middle.side0", { x: x(step), y: box.top + 10 }, "×");
  const describe = ({ gradientNorm }) => [["Gradient norm", gradientNorm?.toPrecision(4) ?? "none"]];
  return {
    shapes: [
      roundTicks(least, most, 7, 1).map((power) => gridLine(box, scale(power), lossLabel(Number(`1e${power}`)))),
      shapes,
      stepMarkers(box, x),
      polyline("side0", sampled.curve.map(at)),
      sampled.curve.map(overflow),
    ],
    ...curveStops(x, (reading) => at(reading)?.y ?? box.top + 6, describe),
  };
}

function gradientNormCard() {
  return (
    sampled.curve.some((reading) => reading.gradientNorm !== null) &&
    card(
      "Gradient norm",
      `Of all of the rank's gradients, ${report.level?.is_light ? "after" : "before"} any clipping.`,
      chart("Gradient norm by step", CURVE_HEIGHT, drawGradientNorm),
    )
  );
}

const comparedParts = () =>
  range(PARTS.length).filter((part) => sampled.curve.some(({ errors }) => errors[part] !== null));

function partLines(errors) {
  return PARTS.map((name, part) => errors[part] !== null && [name, errorText(errors[part])]);
}

function drawStateErrors(box) {
  const { x, shapes: xShapes } = stepAxis(box);
  const { y, shapes: yShapes } = errorAxis(
    box,
    sampled.curve.flatMap((reading) => reading.errors),
  );
  const at =
    (part) =>
    ({ step, errors }) =>
      errors[part] === null ? null : { x: x(step), y: y(errors[part]) };
  const lines = comparedParts()
    .reverse()
    .map((part) => polyline(`part${part}`, sampled.curve.map(at(part))));
  return {
    shapes: [yShapes, xShapes, stepMarkers(box, x), lines],
    ...curveStops(
      x,
      ({ errors }) => y(worstError(errors) ?? 0),
      ({ errors }) => partLines(errors),
    ),
  };
}

function stateErrorCard() {
  return (
    comparedParts().length > 0 &&
    card(
      "Relative error across steps",
      "|A − B| / |A| for each kind of state, estimated.",
      chart("Relative error by step", CURVE_HEIGHT, drawStateErrors),
      legend(...comparedParts().map((part) => [`part${part}`, PARTS[part]]), BAND_KEY),
    )
  );
}

function stepsSection() {
  const cards = [lossCard(), gradientNormCard(), stateErrorCard(), driftCurveCard()].filter(Boolean);
  return (
    cards.length > 0 &&
    section("steps", "Steps", html("div.columns", cards), leftOut(sampled.curve.length, sampled.totals.steps, "step"))
  );
}
