"use strict";
// The report's data, and the words for it. The scripts are joined in the order of page.cmake.

const ERROR_FLOOR = 1e-6; // below this, fingerprints cannot measure
const UNSIZED = -1; // an error of values that differ by an unknown amount
const PARTS = ["loss", "gradients", "parameters", "buffers", "optimizer state"];

let report; // the JSON report
let sampled; // what html_view.c writes

function stepMetricsOf([step, rank, races, lossA, lossB, norm, ...errors]) {
  const [gradientNorm, ...losses] = [norm, lossA, lossB].map((value) => (value === null ? null : Number(value)));
  return { step, rank, races, losses, gradientNorm, errors };
}

function glimpseOf(numbers) {
  const [op, module, place, result, phase] = numbers.map((number) => sampled.words[number]);
  return { op, module, place, result, phase };
}

function rowOf([position, status, error, origin, remark, ...sides]) {
  const other = sides.length > 5 ? glimpseOf(sides.slice(5)) : null;
  const named = { status: sampled.words[status], remark: sampled.words[remark] };
  return { position: position + 1, error, origin, other, ...named, ...glimpseOf(sides.slice(0, 5)) };
}

function loadData() {
  const read = (id) => JSON.parse(document.getElementById(id).textContent);
  report = read("report-data");
  sampled = read("view-data");
  sampled.curve = sampled.curve.map(stepMetricsOf);
  sampled.map = sampled.map.map(stepMetricsOf);
  sampled.opTables.sort((x, y) => x.step - y.step || x.ranks[0] - y.ranks[0]);
  for (const opTable of sampled.opTables) opTable.rows = opTable.rows.map(rowOf);
}

const isAbout = (...questions) => questions.includes(report.question);
const grouped = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const range = (count) => Array.from({ length: count }, (_, i) => i);
const distinct = (numbers) => [...new Set(numbers)].sort((x, y) => x - y);
const largest = (numbers) => numbers.reduce((x, y) => Math.max(x, y), -Infinity);
const joined = (...pieces) => pieces.filter(Boolean).join(" · ");
const stepText = (step) => (step === null ? "" : `step ${step}`);

function sideName(side, rank) {
  if (isAbout("rollouts")) return side ? "Trainer" : "Sampler";
  return isAbout("diff", "explain") ? `Run ${"AB"[side]}` : `Rank ${rank}`;
}

function errorText(error, isExact = false) {
  if (error === null) return "not compared";
  if (error === UNSIZED) return "differs, size unknown";
  if (error === 0) return "equal";
  if (error < ERROR_FLOOR && !isExact) return "under 1e-6";
  const digits = isExact ? 3 : 2;
  const isPlain = error >= 0.01 && error < 100;
  return isPlain ? String(Number(error.toPrecision(digits))) : error.toExponential(digits - 1);
}

// For values that are known to differ: an estimate of 0 only means that it is too small to see.
function differenceText(error, isExact = false) {
  return errorText(error === null ? UNSIZED : error || ERROR_FLOOR / 10, isExact && error > 0);
}

function worstError(errors) {
  const known = errors.filter((error) => error !== null);
  if (!known.length) return null;
  return largest(known) || (known.includes(UNSIZED) ? UNSIZED : 0);
}

function shortPath(file) {
  const installed = file.split(/\/(?:site|dist)-packages\//);
  return installed.length > 1 ? installed.at(-1) : file.split("/").slice(-2).join("/");
}

function originsIn(step, rank) {
  const isHere = (finding) => finding.step === step && (rank === undefined || finding.rank === rank);
  return report.findings.flatMap((finding, i) => (isHere(finding) ? [i + 1] : []));
}
