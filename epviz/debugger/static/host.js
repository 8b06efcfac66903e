// Draws the kernel's figure with plotly.js, and reports the pointer, keys, width and theme.

const KEYS = new Set([
  "ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown", "Home", "End", "PageUp", "PageDown",
  " ", "Escape", "+", "=", "-", "0", "s", "c", "j", "u", "r", "[", "]", "?",
  "w", "W", "g", "G", "f", "F",
]);
const DRAG_PX = 5;
const PLAY_MS = 400;
const ASK_AGAIN_MS = 10000;
const CONFIG = {
  displayModeBar: false, showSendToCloud: false, doubleClick: false, showTips: false,
  typesetMath: false,
};

// Every widget gets its own copy of this module, so the page's one plotly.js lives on a global.
const library = (globalThis.__epvizPlotly ??= { waiting: new Set(), asker: null, loads: 0 });
library.ready ??= new Promise((resolve, reject) => Object.assign(library, { resolve, reject }));

function askForLibrary() {
  if (library.loads || !library.waiting.size) return;
  if (library.waiting.has(library.asker) && Date.now() - library.askedAt < ASK_AGAIN_MS) return;
  library.asker = [...library.waiting].at(-1);
  library.askedAt = Date.now();
  library.asker();
}

function installLibrary(source) {
  if (library.loads) return;
  library.loads += 1;
  const parts = ["const module = {exports: {}};\n", source, "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  import(url)
    .then((loaded) => library.resolve(loaded.default), library.reject)
    .finally(() => URL.revokeObjectURL(url));
}

function isDark() {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  return vscodeThemeKind === "vscode-dark" || vscodeThemeKind === "vscode-high-contrast";
}

function element(parent, className) {
  const child = parent.appendChild(document.createElement("div"));
  child.className = className;
  return child;
}

// The pointer in the figure's own units: x in env steps, y in pixels from the top lane.
function locate(plot, event) {
  const { xaxis, yaxis } = plot._fullLayout;
  const box = plot.getBoundingClientRect();
  const px = event.clientX - box.left;
  const y = yaxis.p2l(event.clientY - box.top - yaxis._offset);
  return { px, x: xaxis.p2l(px - xaxis._offset), y, onLabels: px < xaxis._offset };
}

function watchPointer(root, plot, send) {
  const band = element(root, "epviz-band");
  plot.addEventListener("pointerdown", (down) => {
    if (down.button !== 0 || !plot._fullLayout) return;
    root.focus({ preventScroll: true });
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
      if (Math.abs(to.px - from.px) >= DRAG_PX) {
        send({ type: "drag", x0: from.x, x1: to.x, y: from.y });
      } else {
        send({ type: "click", x: from.onLabels ? null : from.x, y: from.y });
      }
    });
  });
}

// The plain wheel is left to the notebook. Ctrl (or a pinch) zooms; Shift (or a swipe) pans.
function watchWheel(plot, send) {
  let pending = null;
  plot.addEventListener("wheel", (event) => {
    const zooming = event.ctrlKey || event.metaKey;
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!plot._fullLayout || !(zooming || sideways || event.shiftKey)) return;
    event.preventDefault();
    if (!pending) {
      pending = { type: "wheel", factor: 1, shift: 0, x: locate(plot, event).x };
      setTimeout(() => {
        send(pending);
        pending = null;
      }, 120);
    }
    const delta = (sideways ? event.deltaX : event.deltaY) * (event.deltaMode ? 30 : 1);
    if (zooming) pending.factor *= Math.exp(Math.max(-0.5, Math.min(0.5, delta / 100)));
    else pending.shift += delta / plot._fullLayout.xaxis._length;
  }, { passive: false });
}

// JupyterLab takes shortcuts in the capture phase, so the keys are claimed on the window first.
function watchKeys(root, send, signal) {
  window.addEventListener("keydown", (event) => {
    if (event.target !== root || event.altKey) return;
    let key = event.key;
    if (event.ctrlKey || event.metaKey) {
      if (key.toLowerCase() !== "z") return;
      key = event.shiftKey ? "r" : "u";
    }
    // A mistyped letter must not reach the notebook, where X or D D would remove this cell.
    if (!KEYS.has(key) && key.length > 1) return;
    event.preventDefault();
    event.stopPropagation();
    if (KEYS.has(key)) send({ type: "key", key, shift: event.shiftKey });
  }, { capture: true, signal });
}

function initialize({ model }) {
  // The next tick waits for the kernel's answer to the last, so that a slow one gets no backlog.
  let timer = null;
  const schedule = () => {
    clearTimeout(timer);
    if (model.get("playing")) timer = setTimeout(() => model.send({ type: "tick" }), PLAY_MS);
  };
  model.on("change:playing", schedule);
  model.on("msg:custom", (message, buffers) => {
    if (message.type === "library") installLibrary(buffers[0]);
    if (message.type === "tock") schedule();
  });
  schedule();
  return () => clearTimeout(timer);
}

function render({ model, el }) {
  const unmountOverview = mountOverview(model, el, () => root.focus({ preventScroll: true }));
  const root = element(el, "epviz-timeline");
  root.tabIndex = 0;
  root.setAttribute("role", "application");
  root.setAttribute("aria-label", "Episode timeline. Arrow keys move the cursor; ? shows help.");
  const note = element(root, "epviz-loading");
  note.textContent = "Waiting for the kernel to draw the timeline…";
  const plot = element(root, "epviz-plot");
  const life = new AbortController();
  const send = (message) => model.send(message);

  let Plotly = null;
  let figure = null;
  let queued = false;
  const fail = (error) => {
    note.hidden = false;
    note.textContent = `The timeline could not be drawn: ${error}`;
  };
  const draw = async () => {
    queued = false;
    if (!Plotly || !root.clientWidth || life.signal.aborted || !model.get("figure")) return;
    figure ??= JSON.parse(model.get("figure"));
    const shapes = [...figure.layout.shapes, ...model.get("overlay")];
    const layout = structuredClone({ ...figure.layout, shapes, width: root.clientWidth });
    layout.dragmode = false;
    layout.xaxis.fixedrange = true;
    layout.paper_bgcolor = "rgba(0,0,0,0)";
    await Plotly.react(plot, figure.data, layout, CONFIG);
    // plotly never clears its "between" layer, so a cursor line would outlive a longer list.
    for (const shape of plot.querySelectorAll(".shapelayer > [data-index]")) {
      if (shape.dataset.index >= plot.layout.shapes.length) shape.remove();
    }
    note.hidden = true;
  };
  const redraw = () => {
    if (!queued) setTimeout(() => draw().catch(fail));
    queued = true;
  };
  const newFigure = () => {
    figure = null;
    redraw();
  };
  model.on("change:figure", newFigure);
  model.on("change:overlay", redraw);

  let reported = null;
  let reportTimer = null;
  // It measures a little later, because JupyterLab hides the page for a frame to change its theme.
  // It redraws even if nothing has changed, because a hidden view has skipped the kernel's figures.
  const report = () => {
    clearTimeout(reportTimer);
    reportTimer = setTimeout(() => {
      const page = { type: "page", width: root.clientWidth || reported?.width, dark: isDark() };
      if (page.width && (page.width !== reported?.width || page.dark !== reported?.dark)) {
        reported = page;
        send(page);
      }
      redraw();
    }, reported ? 100 : 0);
  };
  const sizes = new ResizeObserver(report);
  sizes.observe(root);
  const themes = new MutationObserver(report);
  themes.observe(document.body, {
    attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"],
  });

  watchPointer(root, plot, send);
  watchWheel(plot, send);
  watchKeys(root, send, life.signal);

  const ask = () => send({ type: "library" });
  library.waiting.add(ask);
  askForLibrary();
  library.ready.then((loaded) => {
    library.waiting.delete(ask);
    Plotly = loaded;
    redraw();
  }, fail);

  return () => {
    life.abort();
    unmountOverview();
    sizes.disconnect();
    themes.disconnect();
    clearTimeout(reportTimer);
    model.off("change:figure", newFigure);
    model.off("change:overlay", redraw);
    library.waiting.delete(ask);
    askForLibrary();
    Plotly?.purge(plot);
  };
}

export default { initialize, render };
