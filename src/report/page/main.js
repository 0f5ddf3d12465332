// Puts the page together.

function switchTheme() {
  const root = document.documentElement;
  const isDark = getComputedStyle(root).colorScheme === "dark";
  root.dataset.theme = isDark ? "light" : "dark";
}

function topBar(sections) {
  const link = (target) => {
    const follow = (event) => {
      event.preventDefault();
      goTo(target.id);
    };
    return html("a", { href: `#${target.id}`, click: follow }, target.getAttribute("aria-label"));
  };
  return html(
    "header",
    html(
      "div.bar-content",
      html("span.wordmark", "first", html("b", "diff")),
      html("nav", { "aria-label": "Sections" }, sections.map(link)),
      html("button.plain", { id: "theme", click: switchTheme }, "Theme"),
    ),
  );
}

function footer(text) {
  const keys = [
    ["n", "next origin"],
    ["p", "previous origin"],
    ["/", "search ops"],
    ["t", "theme"],
    ["← →", "move in a chart"],
    ["Enter", "open its step or op"],
  ];
  return html(
    "footer",
    html("details", html("summary", "The text report"), text),
    html(
      "p.keys",
      keys.map(([key, action]) => html("span", html("kbd", key), action)),
      html("span", `firstdiff ${sampled.version}`),
    ),
  );
}

function stepThroughOrigins(by) {
  chooseOrigin(chosenOrigin + by);
  goTo("origin");
}

function onKey(event) {
  const actions = {
    n: () => stepThroughOrigins(1),
    p: () => stepThroughOrigins(-1),
    t: switchTheme,
    "/": () => ops.search?.focus(),
  };
  const isTyping = event.target.matches("input[type=search], select");
  if (Object.hasOwn(actions, event.key) && !isTyping && !event.ctrlKey && !event.metaKey && !event.altKey) {
    event.preventDefault();
    actions[event.key]();
  }
}

document.addEventListener("DOMContentLoaded", () => {
  loadData();
  const text = document.getElementById("text");
  const parts = [
    stepsSection,
    roundingSection,
    ranksSection,
    tokensSection,
    parametersSection,
    originSection,
    evidenceSection,
    hypothesesSection,
    opsSection,
    environmentSection,
    warningsSection,
    uncheckedSection,
  ];
  const sections = [verdictSection(text.textContent), ...parts.map((part) => part())].filter(Boolean);
  document.body.prepend(topBar(sections), html("main", sections, footer(text)));
  showOpsAroundOrigin(1);
  document.addEventListener("keydown", onKey);
});
