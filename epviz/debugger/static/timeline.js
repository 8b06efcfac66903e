// Draws the kernel's figure with plotly.js, and reports the pointer.

const DRAG_PX = 5;
const CONFIG = {
  displayModeBar: false, showSendToCloud: false, doubleClick: false, showTips: false,
  typesetMath: false,
};

// The pointer in the figure's own units. A timeline's are env steps, and pixels from the top lane.
function locate(plot, event) {
  const { xaxis, yaxis } = plot._fullLayout;
  const box = plot.getBoundingClientRect();
  const px = event.clientX - box.left;
  const y = yaxis.p2l(event.clientY - box.top - yaxis._offset);
  return { px, x: xaxis.p2l(px - xaxis._offset), y, onLabels: px < xaxis._offset };
}

// `report` gets where the pointer went down, and after a drag also where it came up.
function watchDrags(root, plot, report) {
  const band = element(root, "epviz-band");
  plot.addEventListener("pointerdown", (down) => {
    if (down.button !== 0 || !plot._fullLayout) return;
    root.closest("[tabindex]").focus({ preventScroll: true });
    const from = locate(plot, down);
    const gesture = new AbortController();
    const listen = (name, handler) =>
      window.addEventListener(name, handler, { signal: gesture.signal, capture: true });
    const finish = () => {
      gesture.abort();
      band.style.display = "none";
    };
    listen("pointermove", (move) => {
      const { px } = locate(plot, move);
      const width = Math.abs(px - from.px);
      band.style.display = width < DRAG_PX ? "none" : "block";
      band.style.left = `${Math.min(px, from.px)}px`;
      band.style.width = `${width}px`;
    });
    listen("pointercancel", finish);
    listen("pointerup", (up) => {
      finish();
      const to = locate(plot, up);
      report(from, Math.abs(to.px - from.px) >= DRAG_PX ? to : null);
    });
  });
}

// The plain wheel is left to the notebook. Ctrl (or a pinch) zooms; Shift (or a swipe) pans.
function watchWheel(plot, link) {
  let pending = null;
  plot.addEventListener("wheel", (event) => {
    const zooming = event.ctrlKey || event.metaKey;
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!plot._fullLayout || !(zooming || sideways || event.shiftKey)) return;
    event.preventDefault();
    if (!pending) {
      pending = { factor: 1, shift: 0, x: locate(plot, event).x };
      setTimeout(() => {
        link.call("wheel", pending.factor, pending.x, pending.shift);
        pending = null;
      }, 120);
    }
    const delta = (sideways ? event.deltaX : event.deltaY) * (event.deltaMode ? 30 : 1);
    if (zooming) pending.factor *= Math.exp(Math.max(-0.5, Math.min(0.5, delta / 100)));
    else pending.shift += delta / plot._fullLayout.xaxis._length;
  }, { passive: false });
}

// Gives a function that draws it again.
function mountTimeline(root, model, link, signal) {
  root.tabIndex = 0;
  root.setAttribute("role", "application");
  root.setAttribute("aria-label", "Episode timeline. Arrow keys move the cursor; ? shows help.");
  const note = element(root, "epviz-loading");
  note.textContent = "Drawing the timeline…";
  const plot = element(root, "epviz-plot");
  watchDrags(root, plot, (from, to) => {
    if (to) link.call("drag", from.x, to.x, from.y);
    else link.call("click", from.onLabels ? null : from.x, from.y);
  });
  watchWheel(plot, link);

  let loading = null;
  let parsed = {};
  let queued = false;
  const draw = async () => {
    root.hidden = !model.get("_figure");
    const Plotly = root.hidden ? null : await (loading ??= loadLibrary(link, signal));
    queued = false;
    const json = model.get("_figure");
    if (!Plotly || !json || !root.clientWidth || signal.aborted) return;
    if (parsed.json !== json) parsed = { json, ...JSON.parse(json) };
    const shapes = [...parsed.layout.shapes, ...model.get("_overlay")];
    const layout = structuredClone({ ...parsed.layout, shapes, width: root.clientWidth });
    layout.dragmode = false;
    layout.xaxis.fixedrange = true;
    layout.paper_bgcolor = "rgba(0,0,0,0)";
    await Plotly.react(plot, parsed.data, layout, CONFIG);
    // plotly never clears its "between" layer, so a cursor line would outlive a longer list.
    for (const shape of plot.querySelectorAll(".shapelayer > [data-index]")) {
      if (shape.dataset.index >= plot.layout.shapes.length) shape.remove();
    }
    note.hidden = true;
  };
  const fail = (error) => {
    note.hidden = false;
    note.textContent = `The timeline could not be drawn: ${error}`;
  };
  signal.addEventListener("abort", async () => (await loading)?.purge(plot));
  root.hidden = !model.get("_figure");
  return () => {
    if (!queued) setTimeout(() => draw().catch(fail));
    queued = true;
  };
}
