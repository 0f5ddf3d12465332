// The verdict, and the parts of the page that are lists and tables.

const ORIGINS_AT_ONCE = 8;

function scopeFacts() {
  const { ops: opCount, steps, ranks, unfingerprinted } = report.compared;
  const runs = [report.runs.a, report.runs.b].filter(Boolean);
  const name = (side) =>
    runs.length > 1 ? [html(`span.swatch.side${side}`), `Run ${"AB"[side]}`] : isAbout("explain") ? "From" : "Run";
  const extent = joined(
    opCount && counted(opCount, "op"),
    steps && counted(steps, "step"),
    ranks && counted(ranks, "rank"),
  );
  const facts = [
    ...runs.map((run, side) => [name(side), html("code", run)]),
    extent && [isAbout("diff") ? "Compared" : "Checked", extent],
    report.coverage && [
      "Saw",
      `${report.coverage.unseen_regions ? "at most " : ""}${Math.floor(report.coverage.share * 1000) / 10}% of the work`,
    ],
    unfingerprinted > 0 && ["Not fingerprinted", counted(unfingerprinted, "tensor")],
    report.offset !== 0 && [
      "Offset",
      `step s of B is step s ${report.offset < 0 ? "−" : "+"} ${Math.abs(report.offset)} of A; steps are A's`,
    ],
    report.tolerance && ["Tolerance", report.tolerance],
    sampled.restarted && ["Restarted", "the charts show the last attempt"],
  ];
  return html(
    "dl.scope",
    facts.filter(Boolean).map(([title, value]) => html("div", html("dt", title), html("dd", value))),
  );
}

function originButton(finding, index) {
  const spot = finding.a ?? finding.b;
  const size =
    finding.relative_error !== null &&
    `relative error ${differenceText(finding.relative_error, finding.error_is_exact)}`;
  const doubt = finding.confidence !== "high" && `${finding.confidence} confidence`;
  const where = joined(
    finding.kind !== "fault" && finding.kind,
    stepText(finding.step),
    `rank ${finding.rank}`,
    finding.phase,
    finding.module,
    spot?.user_line && frameText(spot.user_line),
    size,
    doubt,
  );
  const open = () => {
    chooseOrigin(index);
    goTo("origin");
  };
  return html(
    "li",
    html(
      "button",
      { click: open, "aria-pressed": index === 0 },
      html("span.badge", index + 1),
      html("span.cause", finding.cause),
      html("span.words", prose(finding.summary), html("small", where)),
    ),
  );
}

// The text report's first line is the verdict in words, for every question.
function verdictSection(text) {
  const [, word, headline] = /^(?:(\w+): )?(.*)/.exec(text);
  document.title = `firstdiff: ${visible(headline)}`;
  const buttons = report.findings.map(originButton);
  const later =
    buttons.length > ORIGINS_AT_ONCE &&
    html(
      "details",
      html("summary", counted(buttons.length - ORIGINS_AT_ONCE, "more origin")),
      html("ol.origins", buttons.slice(ORIGINS_AT_ONCE)),
    );
  return html(
    "section",
    { id: "verdict", "aria-label": "Verdict", tabindex: -1 },
    html(
      "h1",
      html(`span.verdict.${report.verdict}`, word ?? report.verdict),
      " ",
      headline.charAt(0).toUpperCase() + headline.slice(1),
    ),
    scopeFacts(),
    buttons.length > 0 && html("ol.origins", buttons.slice(0, ORIGINS_AT_ONCE)),
    later,
    leftOut(buttons.length, sampled.totals.findings, "origin"),
    report.lacking.length > 0 && html("div.notice", html("b", "What the evidence lacks"), sentences(report.lacking)),
  );
}

function observationRow({ rank, op, a, b, relative_error: error, role, cites }) {
  const value = (numbers) => (numbers === null ? "unknown" : [numbers].flat().join(", "));
  return html(
    "tr",
    html("td", rank),
    html("td.code", op),
    html("td.code", value(a)),
    html("td.code", value(b)),
    html("td", error === null ? "unknown" : errorBar(error, differenceText(error, true))),
    html("td", role),
    html(
      "td.code.quiet",
      cites.map((cite) => html("div", cite)),
    ),
  );
}

function evidenceSection() {
  const titles = { observed: "Observed", inferred: "Inferred", unknown: "Unknown", limits: "Limits of the evidence" };
  const lists = Object.entries(titles)
    .filter(([key]) => report[key]?.length)
    .map(([key, title]) => card(title, "", sentences(report[key])));
  const headings = ["Rank", "Op", "Run A", "Run B", "Relative error", "Role", "Cites"];
  const observations =
    report.observations?.length > 0 &&
    card("What each rank saw", "", table(headings, report.observations.map(observationRow)));
  return (
    (observations || lists.length > 0) && section("evidence", "Evidence", observations, html("div.columns", lists))
  );
}

function hypothesisItem({ summary, test, workaround, source }) {
  const isAddress = /^https?:\/\/[!-~]+$/.test(source);
  const link = isAddress ? html("a", { href: source, rel: "noreferrer", target: "_blank" }, source) : source;
  const remark = (label, text) => text && html("p", html("b", `${label}: `), text);
  return html(
    "li",
    html("p.claim", prose(summary)),
    remark("Test", prose(test)),
    remark("Workaround", workaround && prose(workaround)),
    remark("Source", link),
  );
}

function hypothesesSection() {
  return (
    report.hypotheses?.length > 0 &&
    section(
      "hypotheses",
      "Hypotheses",
      card("Unproven, the likeliest first", "", html("ol.hypotheses", report.hypotheses.map(hypothesisItem))),
    )
  );
}

// Marks the words of `value` that lie between what it shares with `other` at its start and end.
function markedAgainst(value, other) {
  if (value === null) return html("span.quiet", "(none)");
  const [own, theirs] = [value, other ?? ""].map((text) => text.split(/([\s/=])/));
  let [start, end] = [0, 0];
  while (start < own.length && own[start] === theirs[start]) start++;
  while (start + end < Math.min(own.length, theirs.length) && own.at(-1 - end) === theirs.at(-1 - end)) end++;
  const piece = (from, to) => own.slice(from, to).join("");
  return [piece(0, start), html("mark", piece(start, own.length - end)), piece(own.length - end)];
}

function environmentSection() {
  const contrasts = report.other_differences;
  const row = ({ key, a, b }) =>
    html(
      "tr",
      html("td.code", key),
      html("td.code.long", markedAgainst(a, b)),
      html("td.code.long", markedAgainst(b, a)),
    );
  if (!contrasts.length && !(isAbout("diff") && report.compared.ranks)) return false;
  return section(
    "environment",
    "Environment",
    card(
      "What else differs",
      !contrasts.length &&
        "No difference was found in the first rank's command, versions, settings, variables or source.",
      contrasts.length > 0 &&
        table(["", ...(isAbout("replicas") ? ["One rank", "The other"] : ["Run A", "Run B"])], contrasts.map(row)),
      leftOut(contrasts.length, sampled.totals.contrasts, "difference"),
    ),
  );
}

function uncheckedSection() {
  if (!report.audit) return false;
  const { unchecked, collectives, compiled_regions: compiled, further_shapes: shapes } = report.audit;
  const lines = [
    ...unchecked.map(({ ops, summary }) => `${ops.join(", ")}: ${summary}`),
    collectives && counted(collectives, "collective"),
    compiled && `${counted(compiled, "call")} of compiled code`,
    shapes && `${counted(shapes, "call")} of lines that have many shapes`,
    !report.compared.steps && "updates: no torch.optim optimizer ended a checked step",
  ].filter(Boolean);
  return lines.length > 0 && section("unchecked", "Not checked", sentences(lines));
}

function warningsSection() {
  const warnings = report.warnings.slice(report.lacking.length);
  return (
    warnings.length > 0 &&
    section(
      "warnings",
      "Warnings",
      html("div.notice", sentences(warnings), leftOut(report.warnings.length, sampled.totals.warnings, "warning")),
    )
  );
}
