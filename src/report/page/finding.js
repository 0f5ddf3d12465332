// One origin in full: what it is, what to try, its chain, and both sides' source and stacks.

const PYTHON_TOKENS = new RegExp(
  "(#.*$)|(\"(?:\\\\.|[^\"\\\\])*\"|'(?:\\\\.|[^'\\\\])*')|\\b(and|as|assert|break|class|continue|def|del|elif|else|" +
    "except|finally|for|from|if|import|in|is|lambda|not|or|pass|raise|return|try|while|with|yield|None|True|False)\\b",
);

let chosenOrigin = 0;

function highlighted(line) {
  const styles = [null, "comment", "string", "keyword"];
  return line.split(PYTHON_TOKENS).map((text, i) => text && (i % 4 ? html(`span.${styles[i % 4]}`, text) : text));
}

// Without a listing, the stack still has the line itself.
function sourceAround(run, frame) {
  // A packet puts each run's files in a folder of their own.
  const names = [frame.file, `run${run === "a" ? 1 : 2}/${frame.file.replace(/^\//, "")}`];
  const holds = ({ file, first, lines }) =>
    names.includes(file) && frame.line >= first && frame.line < first + lines.length;
  const fitting = sampled.listings.filter((listing) => holds(listing) && (listing.run ?? run) === run);
  const listing = fitting.find(({ line }) => line === frame.line) ?? fitting[0];
  if (!listing) return frame.source ? [[frame.line, frame.source]] : [];
  const lines = listing.lines
    .map((text, i) => [listing.first + i, text])
    .filter(([n]) => Math.abs(n - frame.line) <= 7);
  while (lines.at(-1)[0] > frame.line && !lines.at(-1)[1]) lines.pop();
  return lines;
}

const frameText = (frame) => `${shortPath(frame.file)}:${frame.line}`;

function sourceView(run, frame) {
  if (!frame) return html("p.caption.padded", "It has no Python stack.");
  const lines = sourceAround(run, frame);
  const indent = Math.min(...lines.map(([, text]) => text.search(/\S/)).filter((column) => column >= 0));
  const row = ([number, text]) => {
    const code = html("code", highlighted(text.slice(indent)));
    // A line that wraps goes on deeper than it began, so that the structure stays readable.
    code.style.setProperty("--hang", `${Math.min(24, Math.max(0, text.search(/\S/) - indent) + 4)}ch`);
    return html(number === frame.line ? "div.marked" : "div", html("span.number", number), code);
  };
  return [
    html("div.address", { title: frame.file }, html("b", frameText(frame)), frame.function && ` in ${frame.function}`),
    lines.length ? html("div.source", lines.map(row)) : html("p.caption.padded", "Its source was not kept."),
  ];
}

function stackView(title, frames, shown, choose) {
  const isShown = (frame) => frame.file === shown?.file && frame.line === shown?.line;
  const item = (frame) => {
    const attributes = {
      title: frame.file,
      "aria-pressed": isShown(frame),
      click: (event) => choose(frame, event.currentTarget),
    };
    const isFramework = /-packages\/torch\/|\/lib\/python3[^/]*\/(?!(site|dist)-packages)/.test(frame.file);
    return html(
      "li",
      html(
        isFramework ? "button.framework" : "button",
        attributes,
        html("b", frame.function),
        html("span", frameText(frame)),
      ),
    );
  };
  const list = html("ol.stack", frames.map(item));
  requestAnimationFrame(() => {
    const chosen = list.querySelector("[aria-pressed=true]");
    if (chosen) list.scrollTop = chosen.offsetTop - list.clientHeight / 2;
  });
  return frames.length > 0 && [html("h4", title), list];
}

function signature(spot) {
  const list = (tensors) => tensors.slice(0, 4).join(", ") + (tensors.length > 4 ? ", …" : "");
  const outputs = spot.outputs.length ? ` → ${list(spot.outputs)}` : "";
  const node = spot.backward_function ? `, in ${spot.backward_function}` : "";
  return html("div.signature", html("b", spot.op), spot.inputs.length > 0 && `(${list(spot.inputs)})`, outputs, node);
}

function spotPane(title, side, spot, hasStacks) {
  const heading = (detail) => html("h4.pane-title", html(`span.swatch.side${side}`), title, html("small", detail));
  if (!spot) return html("div.pane.absent", heading(""), html("p.caption.padded", "It has no matching call."));
  const first = spot.user_line ?? spot.library_line ?? spot.stack[0];
  const source = html("div.listing", sourceView(spot.run, first));
  const stacks = html("div.stacks");
  const choose = (frame, button) => {
    for (const each of stacks.querySelectorAll("button")) each.setAttribute("aria-pressed", each === button);
    fill(source, sourceView(spot.run, frame));
  };
  fill(
    stacks,
    stackView("Forward op's stack, innermost first", spot.forward_stack, first, choose),
    stackView("Stack, innermost first", spot.stack, spot.forward_stack.length ? null : first, choose),
  );
  const where = joined(
    spot.step !== null && spot.step >= 0 && stepText(spot.step),
    `rank ${spot.rank}`,
    report.compared.ranks > 1 && spot.host,
  );
  return html("div.pane", heading(where), signature(spot), source, hasStacks && stacks.childElementCount > 0 && stacks);
}

function sidePanes(finding) {
  const spots = [finding.a, finding.b];
  const sides = isAbout("diff", "explain") && (finding.a || finding.b) ? [0, 1] : [0, 1].filter((side) => spots[side]);
  return sides.map((side) => spotPane(sideName(side, spots[side]?.rank), side, spots[side], true));
}

function relatedPanes(finding) {
  const isOrigin = (place) =>
    [finding.a, finding.b].some((spot) => ["run", "rank", "serial", "op"].every((key) => spot?.[key] === place[key]));
  return finding.related
    .filter(({ place }) => place && !isOrigin(place))
    .map(({ label, place }) => {
      const side = place.run === "b" ? 1 : 0;
      return spotPane(isAbout("diff", "explain") ? `${label}, in run ${"AB"[side]}` : label, side, place, false);
    });
}

function chainView(finding) {
  const skipped = finding.chain_length - finding.chain.length;
  const link = (hop, i) => {
    const last = finding.chain[i - 1] ?? finding;
    const moved = joined(hop.rank !== last.rank && `rank ${hop.rank}`, hop.step !== last.step && stepText(hop.step));
    return [
      skipped > 0 && i === Math.floor(finding.chain.length / 2) && html("li.skipped", `${grouped(skipped)} more`),
      html(
        "li",
        html("b", hop.name),
        html("small", joined(hop.module, moved)),
        hop.relative_error !== null &&
          errorBar(hop.relative_error || ERROR_FLOOR / 10, differenceText(hop.relative_error)),
      ),
    ];
  };
  return (
    finding.chain.length > 1 && [html("h3", "How it reaches training state"), html("ol.chain", finding.chain.map(link))]
  );
}

function factsOf(finding) {
  const size = { rounding: ", no more than rounding", beyond_rounding: ", more than rounding" }[finding.size] ?? "";
  const facts = [
    ["Kind", finding.kind],
    ["Step", finding.step],
    ["Rank", finding.rank],
    ["Phase", finding.phase],
    ["Module", finding.module || null],
    [
      "Relative error",
      finding.relative_error === null ? null : differenceText(finding.relative_error, finding.error_is_exact) + size,
    ],
    ["Confidence", finding.confidence],
    ["Also covers", finding.repeats ? counted(finding.repeats, "more place") : null],
  ];
  return html(
    "dl.facts",
    facts
      .filter(([, value]) => value !== null)
      .map(([name, value]) => html("div", html("dt", name), html("dd", value))),
  );
}

function originCard(index) {
  const finding = report.findings[index];
  const related = relatedPanes(finding);
  const sides = sidePanes(finding);
  return html(
    "div.card.origin",
    html(
      "h3.summary",
      html("span.badge", index + 1),
      html("span.cause", finding.cause),
      html("span", prose(finding.summary)),
    ),
    factsOf(finding),
    finding.notes.length > 0 && sentences(finding.notes),
    finding.next && html("p.try", html("b", "Try: "), prose(finding.next)),
    chainView(finding),
    sides.length > 0 && [html("h3", "Source"), html("div.panes", sides)],
    related.length > 0 && [html("h3", "Other places that take part"), html("div.panes", related)],
  );
}

function chooseOrigin(index) {
  if (!report.findings[index]) return;
  chosenOrigin = index;
  document.querySelectorAll(".origins button").forEach((button, i) => button.setAttribute("aria-pressed", i === index));
  document.querySelector("#origin .card").replaceWith(originCard(index));
  showOpsAroundOrigin(index + 1);
}

function originSection() {
  return report.findings.length > 0 && section("origin", "Origin", originCard(0));
}
