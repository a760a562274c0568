// The top of the page: the runs, how their settings differ, their warnings and their charts.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const MOST_MARKED_POINTS = 20;

/** Draw it all, or draw it again in a new theme. `showStep(run, step)` goes to episodes. */
function showOverview(overview, showStep) {
  const { runs, settings } = overview;
  byId("runs").replaceChildren(...runs.map(runHeading));

  const differing = settings.filter(([, values]) => new Set(values).size > 1);
  byId("differences").hidden = runs.length < 2;
  const title = `Settings that differ: ${differing.length || "none"}`;
  byId("differences").replaceChildren(settingsTable(title, differing, runs));
  byId("all-settings").replaceChildren(settingsTable("Setting", settings, runs));

  const warnings = runs.flatMap((run, number) =>
    run.warnings.map((warning) => warningLine(warning, runs, number, showStep)),
  );
  byId("warnings").replaceChildren(...warnings);

  const panels = [...overview.usualPanels, ...overview.otherPanels];
  const sources = [...new Set(panels.flatMap((panel) => Object.values(panel.metrics)))];
  const chartOf = (panel) => chartPanel(panel, runs, sources.filter(Boolean), showStep);
  for (const chart of document.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  byId("usual-charts").replaceChildren(...overview.usualPanels.map(chartOf));
  byId("other-charts").replaceChildren(...overview.otherPanels.map(chartOf));
  byId("other-metrics").hidden = !overview.otherPanels.length;
}

function runHeading(run, number) {
  const isUnfinished = run.plannedSteps > run.lastStep;
  const steps = isUnfinished
    ? `step ${run.lastStep} of ${run.plannedSteps}`
    : counted(run.lastStep, "step");
  const model = run.model.split("/").slice(-2).join("/");
  const facts = [run.algorithm, model, steps].filter(Boolean).join(" · ");
  const name = element("strong", run.name);
  return element("div", swatch(colourOf("run", number)), name, element("span.faint", facts));
}

function settingsTable(title, settings, runs) {
  const heads = runs.map((run, number) => element("th", swatch(colourOf("run", number)), run.name));
  const cell = (value) => (value === null ? element("td.faint", "not set") : element("td", value));
  const rows = settings.map(([key, values]) => element("tr", element("td", key), values.map(cell)));
  const head = element("thead", element("tr", element("th", title), heads));
  return element("table", head, element("tbody", rows));
}

function warningLine(warning, runs, number, showStep) {
  const link = element("a", warning.when);
  link.href = "#episodes";
  link.addEventListener("click", () => showStep(number, warning.spans[0][0]));
  const run = runs.length > 1 ? [swatch(colourOf("run", number)), `${runs[number].name}, `] : [];
  return element("p.warning", run, link, `: ${warning.text}`);
}

function chartPanel(panel, runs, sources, showStep) {
  const lines = linesOf(panel, runs, sources);
  const stride = Math.max(...lines.map((line) => line.curve.stride));
  const averaged = Math.max(panel.window, stride);
  const remark = averaged > 1 ? element("span.faint", `mean of ${averaged} steps`) : null;
  const chart = element("div.chart");
  whenInView(chart, () => drawChart(chart, panel, lines, runs, showStep));
  const legend = element("div.legend", sourceKeys(panel, runs, sources), remark);
  return element("div.panel", element("h3", panel.title), chart, legend);
}

/** The colour tells the run. In a panel by source it tells the source, and the dashes the run. */
function linesOf(panel, runs, sources) {
  return Object.entries(panel.metrics).flatMap(([metric, source]) =>
    runs.flatMap((run, number) => {
      if (!Object.hasOwn(run.curves, metric)) return [];
      const name = [source, runs.length > 1 ? run.name : ""].filter(Boolean).join(", ");
      const color = source ? colourOf("source", sources.indexOf(source)) : colourOf("run", number);
      const dash = source ? DASHES[number % DASHES.length] : "solid";
      return [{ curve: run.curves[metric], run: number, name, color, dash }];
    }),
  );
}

function sourceKeys(panel, runs, sources) {
  const own = Object.values(panel.metrics).filter(Boolean);
  if (!own.length) return [];
  const keys = own.map((name) =>
    element("span", swatch(colourOf("source", sources.indexOf(name))), name),
  );
  const samples = ["──", "╌╌", "┈┈", "─·─"]; // of DASHES
  const dashes = runs.map((run, number) =>
    element("span.faint", `${samples[number % samples.length]} ${run.name}`),
  );
  return runs.length > 1 ? [...keys, ...dashes] : keys;
}

function drawChart(chart, panel, lines, runs, showStep) {
  const traces = [
    ...lines.flatMap((line) => lineTraces(line, panel.window)),
    ...runs.flatMap((run, number) => warningTraces(run, number, panel)),
  ];
  const lastStep = Math.max(...runs.map((run) => run.lastStep));
  const firstStep = Math.min(...runs.map((run) => run.firstStep));
  const padding = 0.03 * (lastStep - firstStep) || 1;
  const axis = { gridcolor: themed("line"), zeroline: false };
  const layout = {
    margin: { l: 54, r: 14, t: 10, b: 28 }, // fixed, since fitting them draws a chart twice
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11, color: themed("faint") },
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 60,
    xaxis: { ...axis, range: [firstStep - padding, lastStep + padding], showgrid: false },
    yaxis: { ...axis, exponentformat: "e", nticks: 6 },
    // Warnings lie along the top, whatever the metric's range.
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    modebar: { bgcolor: "transparent", color: themed("faint"), activecolor: themed("accent") },
  };
  if (lastStep - firstStep < 8) layout.xaxis.dtick = 1;
  // Some of Plotly's own buttons need the network, so the one that stays is named.
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d"]] };
  Plotly.newPlot(chart, traces, layout, { ...config, showTips: false });
  chart.on("plotly_click", ({ points: [point] }) => showStep(point.data.meta.run, point.x));
}

/** A long curve is drawn faintly, under its moving mean. */
function lineTraces({ curve, run, name, color, dash }, windowSteps) {
  const trace = {
    x: curve.steps,
    y: curve.values,
    mode: curve.steps.length > MOST_MARKED_POINTS ? "lines" : "lines+markers",
    line: { color, dash, width: 2 },
    marker: { size: 5 },
    meta: { run, name: plotlyText(name) },
    hovertemplate: `${name ? "%{meta.name}<br>" : ""}step %{x}: %{y:.4~g}<extra></extra>`,
  };
  const reach = Math.floor(windowSteps / curve.stride / 2);
  if (!reach || curve.values.length <= 2 * reach) return [trace];
  const faint = { line: { color: `${color}40`, width: 1 }, hoverinfo: "skip", hovertemplate: "" };
  return [{ ...trace, ...faint }, { ...trace, y: movingMean(curve.values, reach) }];
}

function movingMean(values, reach) {
  return values.map((_, at) => {
    const near = values.slice(Math.max(0, at - reach), at + reach + 1).filter((x) => x !== null);
    return near.length ? near.reduce((sum, x) => sum + x) / near.length : null;
  });
}

/** Every chart marks where a warning starts. That of its own metric also shows how it lasted. */
function warningTraces(run, number, panel) {
  const color = colourOf("run", number);
  return run.warnings.flatMap(({ metric, text, spans }) => {
    const start = {
      x: [spans[0][0]],
      y: [1],
      yaxis: "y2",
      cliponaxis: false,
      mode: "markers",
      marker: { symbol: "triangle-down", size: 11, color },
      meta: { run: number, name: plotlyText(text.split(/, (?:so|though) /)[0]) },
      hovertemplate: "warning at step %{x}<br>%{meta.name}<extra></extra>",
    };
    if (!Object.hasOwn(panel.metrics, metric)) return [start];
    const band = {
      x: spans.flatMap(([first, last]) => [first - 0.5, first - 0.5, last + 0.5, last + 0.5, null]),
      y: spans.flatMap(() => [0, 1, 1, 0, null]),
      yaxis: "y2",
      mode: "none",
      fill: "toself",
      fillcolor: `${themed("warning")}22`,
      hoverinfo: "skip",
    };
    return [band, start];
  });
}

/** Plotly reads a few HTML tags in its labels, links among them. */
function plotlyText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}
