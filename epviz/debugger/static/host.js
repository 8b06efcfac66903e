// Puts the parts of the screen together, and reports the page's width and whether it is dark.

const PLAY_MS = 400;
const WATCH_MS = 250;
const VIEW_GONE = "epviz-view-gone";
const STOPPED = "The kernel has stopped, so nothing here answers. Run the cell again.";

// It goes by the colour behind the widget, since hosts name their themes in many ways, and some
// give widgets a white ground in any theme.
function isOnDarkGround(root) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const colours = [];
  for (let node = root.parentNode; node; node = node.parentNode ?? node.host) {
    if (node instanceof Element) colours.unshift(getComputedStyle(node).backgroundColor);
  }
  for (const colour of ["white", ...colours]) {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
  }
  const [red, green, blue] = context.getImageData(0, 0, 1, 1).data;
  return 0.3 * red + 0.6 * green + 0.1 * blue < 128;
}

// The width is that of the first of `rulers` that is shown.
function watchPage(root, rulers, link, redraw, signal) {
  let reported = null;
  let timer = null;
  const measure = () => {
    const shown = rulers.find((ruler) => ruler.clientWidth);
    const [width, dark] = [shown?.clientWidth ?? reported?.width, isOnDarkGround(root)];
    root.classList.toggle("epviz-dark", dark);
    if (width && (width !== reported?.width || dark !== reported?.dark)) {
      reported = { width, dark };
      link.call("resize", width, dark);
    }
    redraw(); // A hidden view has skipped the kernel's figures.
  };
  // A little later, because JupyterLab hides the page for a frame to change its theme.
  const soon = () => {
    clearTimeout(timer);
    timer = setTimeout(measure, reported ? 100 : 0);
  };
  const observers = [new ResizeObserver(soon), new MutationObserver(soon)];
  [root, ...rulers].forEach((node) => observers[0].observe(node));
  for (const node of [document.body, document.documentElement]) {
    observers[1].observe(node, { attributes: true });
  }
  // Two views of a widget share one layout, so the one that stays says its width again.
  const reclaim = () => {
    reported &&= { ...reported, dark: null };
    soon();
  };
  window.addEventListener(VIEW_GONE, reclaim, { signal });
  signal.addEventListener("abort", () => {
    window.dispatchEvent(new Event(VIEW_GONE));
    clearTimeout(timer);
    observers.forEach((observer) => observer.disconnect());
  });
}

// The next tick waits for the kernel's answer to the last, so that a slow one gets no backlog.
function playOn(model, link, signal) {
  let ticking = false;
  const play = async () => {
    if (ticking) return;
    ticking = true;
    while (model.get("_playing") && !signal.aborted) {
      await sleep(PLAY_MS);
      await link.call("tick");
    }
    ticking = false;
  };
  model.on("change:_playing", play);
  play();
}

function mount(root, model, link, hasStopped, signal) {
  root.classList.add("epviz");
  root.tabIndex = -1;
  const on = (part, handler) => {
    model.on(`change:_${part}`, handler);
    signal.addEventListener("abort", () => model.off(`change:_${part}`, handler));
    handler();
  };
  const show = mountSheets(root, link);
  const sheet = (part) => {
    const holder = element(root, `epviz-sheet epviz-${part}-part`);
    on(part, () => show(holder, model.get(`_${part}`)));
    return holder;
  };

  const [toolbar] = ["toolbar", "navigation", "controls", "notice"].map(sheet);
  const strip = element(root, "epviz-overview");
  const status = element(element(root, "epviz-status"), "");
  const redrawCharts = mountCharts(sheet("sections"), model, link, signal);
  ["sections", "charts", "band"].forEach((part) => on(part, redrawCharts));
  const stage = element(root, "epviz-stage");
  const timeline = element(stage, "epviz-timeline");
  stage.append(sheet("frame"));
  ["tabs", "panel"].forEach(sheet);

  const overview = mountOverview(strip, model, link, () => timeline.focus({ preventScroll: true }));
  on("overview", overview.showMarks);
  on("window", overview.showWindow);
  const redraw = mountTimeline(timeline, model, link, signal);
  on("figure", redraw);
  on("overlay", redraw);
  watchPage(root, [timeline, toolbar], link, () => [redraw(), redrawCharts()], signal);
  watchKeys(root, model, link, signal);

  window.addEventListener("pointerdown", (event) => {
    const menu = root.querySelector(".epviz-popover")?.parentElement;
    if (menu && !event.composedPath().includes(menu)) link.call("dismiss");
  }, { capture: true, signal });

  status.ariaLive = "polite";
  const watch = setInterval(() => {
    const stopped = hasStopped();
    const text = stopped ? STOPPED : link.trouble();
    root.classList.toggle("epviz-stopped", stopped);
    if (status.textContent !== text) status.textContent = text;
  }, WATCH_MS);
  signal.addEventListener("abort", () => clearInterval(watch));
}

export default () => {
  let link = null;
  let hasStopped = null;
  const living = (start) => (context) => {
    const life = new AbortController();
    start(context, life.signal);
    return () => life.abort();
  };
  return {
    initialize: living(({ model }, signal) => {
      link = connect(model);
      hasStopped = adaptToJupyter(model, link, signal);
      playOn(model, link, signal);
    }),
    render: living(({ model, el }, signal) => mount(el, model, link, hasStopped, signal)),
  };
};
