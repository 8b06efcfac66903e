// Draws the Run screen's figures into the elements that name them, and reports the pointer.

function watchChart(holder, plot, link) {
  const { name, number } = holder.dataset;
  watchDrags(holder, plot, (from, to) => {
    if (to) link.call("drag_chart", from.x, to.x);
    else if (!from.onLabels) link.call("click_chart", name, Number(number), from.x, from.y);
  });
}

// Gives a function that draws what has changed.
function mountCharts(root, model, link, signal) {
  const drawn = new Map();
  let loading = null;
  let queued = false;
  const draw = async () => {
    const Plotly = await (loading ??= loadLibrary(link, signal));
    queued = false;
    for (const [holder, { plot }] of drawn) {
      if (holder.isConnected && !signal.aborted) continue;
      Plotly?.purge(plot);
      drawn.delete(holder);
    }
    const band = model.get("_band");
    for (const holder of signal.aborted ? [] : root.querySelectorAll("[data-chart]")) {
      const [json, width] = [model.get("_charts")?.[holder.dataset.chart], holder.clientWidth];
      if (!json || !width) continue;
      if (!drawn.has(holder)) {
        drawn.set(holder, { plot: element(holder, "epviz-figure-plot") });
        watchChart(holder, drawn.get(holder).plot, link);
      }
      const old = drawn.get(holder);
      if (old.json === json && old.look === `${width} ${band}`) continue;
      Object.assign(old, { json, look: `${width} ${band}` });
      const { data, layout } = JSON.parse(json);
      const veil = { type: "rect", yref: "paper", y0: 0, y1: 1, line: { width: 0 }, opacity: 0.65 };
      const [left, right] = layout.xaxis.range;
      const shapes = !band ? [] : [
        { ...veil, x0: left, x1: band[0], fillcolor: layout.hoverlabel.bgcolor },
        { ...veil, x0: band[1], x1: right, fillcolor: layout.hoverlabel.bgcolor },
        { ...veil, x0: band[0], x1: band[1], line: { color: layout.font.color, width: 1 } },
      ];
      await Plotly.react(old.plot, data, { ...layout, shapes, width }, CONFIG);
    }
  };
  const redraw = () => {
    if (queued || !(drawn.size || root.querySelector("[data-chart]"))) return;
    queued = true;
    setTimeout(() => draw().catch((error) => console.error("epviz could not draw a chart", error)));
  };
  signal.addEventListener("abort", redraw);
  return redraw;
}
