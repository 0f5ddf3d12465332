// Building elements. Data only ever becomes a text node or a plain attribute, never markup.

// What could reorder or hide the text around it is shown as an escape, as it is in a terminal.
function visible(text) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return String(text).replace(/(?![\t\n])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, escape);
}

function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...kept.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

function dress(element, classes, children) {
  const hasAttributes = children[0]?.constructor === Object;
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(hasAttributes ? children.shift() : {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, visible(value));
  }
  return fill(element, children);
}

// html("p.note", { title: "..." }, child, ...). The attributes are optional; a function listens.
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElement(tag), classes, children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

// The report's sentences quote commands and code in backticks.
function prose(text) {
  return text.split(/`([^`]+)`/).map((piece, i) => (i % 2 ? html("code", piece) : piece));
}

const sentences = (list) =>
  html(
    "ul.sentences",
    list.map((sentence) => html("li", prose(sentence))),
  );

function section(id, title, ...children) {
  return html("section", { id, "aria-label": title, tabindex: -1 }, html("h2", title), children);
}

function card(title, caption, ...children) {
  return html("div.card", html("h3", title), caption && html("p.caption", caption), children);
}

function table(headings, rows) {
  const head = html(
    "tr",
    headings.map((heading) => html("th", { scope: "col" }, heading)),
  );
  return html("div.scroll", { tabindex: 0 }, html("table", html("thead", head), html("tbody", rows)));
}

function legend(...entries) {
  const key = ([style, label]) => html("li", html(`span.swatch.${style}`), label);
  return html("ul.legend", entries.filter(Boolean).map(key));
}

function leftOut(shown, total, noun) {
  return total > shown && html("p.caption", `${grouped(shown)} of ${counted(total, noun)} are shown.`);
}

function goTo(id) {
  const target = document.getElementById(id);
  target?.focus({ preventScroll: true });
  target?.scrollIntoView();
}
