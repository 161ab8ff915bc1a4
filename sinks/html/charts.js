// Draws the charts in view first, and keeps each in step with its width and the colour scheme.

const CONFIG = { displaylogo: false, doubleClick: "reset", showTips: false, showAxisRangeEntryBoxes: false };
const TOOLS = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]];
const [LEGEND_INDENT, LEGEND_LINE] = [120, 21];
const SEARCH_PAUSE_MS = 150;
const LONGEST_IDLE_WAIT_MS = 500;

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function colours() {
  const style = getComputedStyle(document.documentElement);
  const [text, card, faint] = ["--text", "--card", "--faint"].map((name) => style.getPropertyValue(name).trim());
  return { font: { color: text }, paper_bgcolor: card, modebar: { bgcolor: card, color: faint, activecolor: text } };
}

/** Where a legend does not fit on one line, its chart grows by the rest. */
function sizeOf(box, { data, layout }) {
  const width = box.clientWidth;
  const entries = layout.showlegend ? data.filter((trace) => trace.name).map(({ name }) => 50 + 7 * name.length) : [];
  const isOneLine = entries.reduce((sum, pixels) => sum + pixels, LEGEND_INDENT) <= width;
  const columns = Math.max(1, Math.floor((width - LEGEND_INDENT) / Math.max(...entries)));
  const lines = isOneLine || !entries.length ? 1 : Math.ceil(entries.length / columns);
  return { width, height: layout.height + LEGEND_LINE * (lines - 1) };
}

async function draw(box, { data, layout, slices }, size) {
  const modeBarButtons = layout.xaxis?.fixedrange ? false : TOOLS;
  const config = { ...CONFIG, modeBarButtons, displayModeBar: modeBarButtons && (slices ? true : "hover") };
  await Plotly.newPlot(box, data, { ...layout, ...colours(), ...size }, config);
  if (slices) await followZoom(box, new Slices(slices));
}

async function followZoom(box, slices) {
  let drawnFor;
  async function redraw() {
    const wanted = [box.layout.xaxis.range, box.querySelector(".nsewdrag").width.baseVal.value];
    if (String(wanted) === drawnFor) return;
    drawnFor = String(wanted);
    const arrays = Object.entries(slices.bars(...wanted)).map(([name, values]) => [name, [values]]);
    await Plotly.restyle(box, Object.fromEntries(arrays), [0]);
  }

  box.on("plotly_relayout", redraw);
  if (box.closest("#flame-graph")) {
    box.on("plotly_click", ({ points: [{ pointIndex }], event }) => {
      if (event.detail < 2) Plotly.relayout(box, { "xaxis.range": slices.rangeOf(pointIndex) });
    });
  }
  let typing;
  onSearch(box, (matches) => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      slices.highlight(matches);
      drawnFor = null;
      redraw();
    }, SEARCH_PAUSE_MS);
  });
  await redraw();
}

function pixelsFromView(box) {
  const { top, bottom } = box.getBoundingClientRect();
  return Math.max(0, top - innerHeight, -bottom);
}

function untilIdle() {
  return new Promise((go) => window.requestIdleCallback?.(go, { timeout: LONGEST_IDLE_WAIT_MS }) ?? setTimeout(go, 50));
}

unpack(document.getElementById("charts").textContent).then((specs) => {
  const boxes = Array.from(document.querySelectorAll(".chart"));
  // One at a time, so that the page can be read and scrolled meanwhile.
  let queue = Promise.resolve();
  const enqueue = (work) => (queue = queue.then(() => new Promise(setTimeout)).then(work).catch(reportError));

  async function fit(box) {
    const spec = specs[boxes.indexOf(box)];
    const size = sizeOf(box, spec);
    if (!size.width || size.width === box.layout?.width) return;
    box.style.height = `${size.height}px`;
    await (box.layout ? Plotly.relayout(box, size) : draw(box, spec, size));
    box.dataset.drawn = "true";
  }

  // Those out of view wait until the browser has nothing else to do. They are still drawn, for printing and searching.
  const stale = [];
  const nearestFirst = () => stale.sort((a, b) => pixelsFromView(a) - pixelsFromView(b));
  async function fitNearest() {
    if (pixelsFromView(nearestFirst()[0])) await untilIdle();
    await fit(nearestFirst().shift());
  }

  const observer = new ResizeObserver((entries) => {
    stale.push(...entries.map(({ target }) => target));
    entries.forEach(() => enqueue(fitNearest));
  });
  boxes.forEach((box) => observer.observe(box));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    for (const box of boxes) enqueue(() => box.dataset.drawn && Plotly.relayout(box, colours()));
  });
});
