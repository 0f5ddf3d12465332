// The ops of one step: their errors as a chart, and a table that can be searched.

const ROWS_AT_ONCE = 25;
const STATUS_STYLES = { equal: "same", rounding: "close", different: "far", only_a: "side0", only_b: "side1" };

// The elements that change, and what they show.
const ops = { opTable: null, selected: null, rows: [], first: 0 };

function errorBar(error, text) {
  const bar = html(`span.fill.${shadeOf(error)}`);
  const share = error === UNSIZED ? 1 : (Math.log10(Math.max(error, ERROR_FLOOR / 2)) + 7) / 7;
  bar.style.width = `${error ? 100 * Math.min(1, share) : 0}%`;
  return html("span.error", html("span.bar", bar), text);
}

function statusText(row) {
  const only = (side) => `only ${isAbout("diff") ? "in run " + "AB"[side] : "on rank " + ops.opTable.ranks[side]}`;
  const words = { uncompared: "", equal: "equal", racing: "in a race", only_a: only(0), only_b: only(1) };
  return words[row.status] ?? differenceText(row.error);
}

function rowError(row) {
  if (row.status === "equal") return 0;
  if (row.status === "uncompared") return null;
  return row.error === null ? UNSIZED : row.error || ERROR_FLOOR / 10;
}

function phaseBands(box, x) {
  const rows = ops.opTable.rows;
  const starts = rows.filter((row, i) => row.phase !== rows[i - 1]?.phase);
  return starts.map((row, i) => {
    const [from, to] = [x(row.position), x(starts[i + 1]?.position ?? rows.at(-1).position)];
    return (
      to - from > 64 && [
        svg("line.grid", { x1: from, x2: from, y1: box.top, y2: box.bottom }),
        svg("text.hint", { x: from + 5, y: box.bottom - 13 }, row.phase),
      ]
    );
  });
}

function drawOps(box) {
  const rows = ops.opTable.rows.filter((row) => rowError(row) !== null);
  const { x, shapes: xShapes } = countAxis(box, 1, ops.opTable.length, "ops, in order");
  const { y, shapes: yShapes } = errorAxis(box, rows.map(rowError));
  const at = (row) => ({ x: x(row.position), y: y(rowError(row)) });
  const describe = (row) => () => [
    `${grouped(row.position)} ${row.op}`,
    row.module && ["module", row.module],
    row.place && ["line", row.place],
    ["error", statusText(row)],
  ];
  const named = ops.opTable.rows.filter((row) => row.origin);
  const born = named.filter((row) => named.find(({ origin }) => origin === row.origin) === row).slice(0, MOST_MARKERS);
  const shapes = [
    yShapes,
    xShapes,
    phaseBands(box, x),
    markers(
      box,
      born.map((row) => ({ x: x(row.position), label: `origin ${row.origin}`, style: "born" })),
    ),
    Object.entries(STATUS_STYLES).map(([status, style]) =>
      dots(`small.${style}`, rows.filter((row) => row.status === status).map(at)),
    ),
  ];
  const stops = rows.map((row) => ({ ...at(row), describe: describe(row), activate: () => selectRow(row) }));
  return { shapes, stops, start: rows.indexOf(ops.selected) };
}

function opsChart() {
  const has = (status) => ops.opTable.rows.some((row) => row.status === status);
  const key = (status, label) => has(status) && [STATUS_STYLES[status], label ?? statusText({ status })];
  return (
    !ops.opTable.ranks.includes(-1) && [
      chart("Relative error along the ops of a step", 270, drawOps),
      legend(
        key("equal"),
        key("rounding", "within its dtype's rounding"),
        key("different", "more than rounding"),
        key("only_a"),
        key("only_b"),
        BAND_KEY,
      ),
    ]
  );
}

function opRow(row) {
  const tags = [
    row.origin > 0 && html("span.tag.born", `origin ${row.origin}`),
    row.remark && html("span.tag", row.remark),
  ];
  const both = (field) => [
    row[field],
    field === "op" && tags,
    row.other &&
      row.other[field] !== row[field] &&
      html("small", `${sideName(1, ops.opTable.ranks[1])}: ${row.other[field]}`),
  ];
  const isSized = ["rounding", "different"].includes(row.status);
  return html(
    row === ops.selected ? "tr.selected" : "tr",
    html("td.quiet", grouped(row.position)),
    html("td.code", both("op")),
    html("td.code", both("module")),
    html("td.quiet", row.phase),
    html("td.code.quiet", both("place")),
    html("td.code.quiet", both("result")),
    html(`td.status.${row.status}`, isSized ? errorBar(rowError(row), statusText(row)) : statusText(row)),
  );
}

function showRows(first) {
  const count = ops.rows.length;
  ops.first = Math.max(0, Math.min(first, count - ROWS_AT_ONCE));
  const shown = ops.rows.slice(ops.first, ops.first + ROWS_AT_ONCE);
  const headings = ["#", "Op", "Module", "Phase", "Line", "Result", isAbout("races") ? "Status" : "Relative error"];
  fill(ops.table, count > 0 && table(headings, shown.map(opRow)));
  fill(
    ops.count,
    count
      ? `${grouped(ops.first + 1)} to ${grouped(ops.first + shown.length)} of ${counted(count, "op")}`
      : "No op matches.",
  );
  ops.earlier.setAttribute("aria-disabled", ops.first === 0);
  ops.later.setAttribute("aria-disabled", ops.first + shown.length === count);
}

function filterRows() {
  const words = ops.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (side) => (side ? `${side.op} ${side.module} ${side.place} ${side.phase}`.toLowerCase() : "");
  const isWanted = (row) =>
    (!ops.onlyOdd.checked || rowError(row)) &&
    words.every((word) => textOf(row).includes(word) || textOf(row.other).includes(word));
  ops.rows = ops.opTable.rows.filter(isWanted);
  showRows(ops.rows.indexOf(ops.selected) - Math.floor(ROWS_AT_ONCE / 3));
}

function selectRow(row) {
  ops.selected = row;
  ops.search.value = "";
  ops.onlyOdd.checked &&= Boolean(row && rowError(row));
  filterRows();
}

function opTableCaption({ rows, length }) {
  const replicas = isAbout("replicas") ? "Values rightly differ between ranks that read different data. " : "";
  const thinned = `Of its ${counted(length, "op")}, ${grouped(rows.length)} are kept: those near the origin, and the worst of each stretch.`;
  return `${replicas}Views and allocations are left out. ${rows.length < length ? thinned : ""}`;
}

function showOpTable(opTable, row) {
  ops.opTable = opTable;
  ops.selected = row ?? opTable.rows.find((each) => each.origin) ?? opTable.rows.find(rowError);
  ops.choice.value = sampled.opTables.indexOf(opTable);
  fill(ops.caption, opTableCaption(opTable));
  fill(ops.chart, opsChart());
  filterRows();
}

function showOpsAroundOrigin(number) {
  for (const opTable of sampled.opTables) {
    const row = opTable.rows.find((each) => each.origin === number);
    if (row) {
      showOpTable(opTable, row);
      return selectRow(row);
    }
  }
}

function openStep(step, rank) {
  const opTable = sampled.opTables.find((each) => each.step === step && each.ranks.includes(rank));
  if (opTable) {
    showOpTable(opTable);
    goTo("ops");
  }
}

function opTableName({ step, ranks, rows }) {
  const present = distinct(ranks.filter((rank) => rank >= 0));
  const origins = distinct(rows.map((row) => row.origin).filter(Boolean));
  const alone = isAbout("diff") && ranks.includes(-1) && `only run ${ranks[0] < 0 ? "B" : "A"} has it`;
  return joined(`Step ${step}, rank ${present.join(" and ")}`, origins.length && `origin ${origins.join(", ")}`, alone);
}

function opsSection() {
  if (!sampled.opTables.length) return false;
  const options = sampled.opTables.map((opTable, i) => html("option", { value: i }, opTableName(opTable)));
  Object.assign(ops, {
    choice: html(
      "select",
      { "aria-label": "Step", change: () => showOpTable(sampled.opTables[ops.choice.value]) },
      options,
    ),
    search: html("input", {
      id: "search",
      type: "search",
      placeholder: "Search by module, op or line   /",
      "aria-label": "Search ops",
      input: filterRows,
    }),
    onlyOdd: html("input", { type: "checkbox", change: filterRows }),
    earlier: html("button.plain", { click: () => showRows(ops.first - ROWS_AT_ONCE) }, "Earlier"),
    later: html("button.plain", { click: () => showRows(ops.first + ROWS_AT_ONCE) }, "Later"),
    count: html("span.caption", { role: "status" }),
    caption: html("p.caption"),
    chart: html("div"),
    table: html("div"),
  });
  showOpTable(sampled.opTables.findLast(({ ranks }) => !ranks.includes(-1)) ?? sampled.opTables[0]);
  const title = isAbout("races") ? "The ops of a step" : "Relative error along the ops of a step";
  return section(
    "ops",
    "Ops",
    html(
      "div.card",
      html("div.card-head", html("div", html("h3", title), ops.caption), ops.choice),
      ops.chart,
      html(
        "div.controls",
        ops.search,
        html("label", ops.onlyOdd, isAbout("races") ? "Only races" : "Only differences"),
        html("div.pager", ops.count, ops.earlier, ops.later),
      ),
      ops.table,
    ),
  );
}
