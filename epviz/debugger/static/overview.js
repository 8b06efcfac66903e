// The overview strip. The kernel draws its marks once; the window on it moves without waiting.

const SNAP_PX = 5;

function svgElement(parent, tag, attributes) {
  const child = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return child;
}

function mountOverview(root, model, link, focus) {
  const strip = element(root, "epviz-strip");
  strip.title = "The whole episode. Click or drag to move there.";
  const marks = svgElement(strip, "svg", { preserveAspectRatio: "none" });
  const frame = element(strip, "epviz-window");
  const caption = element(root, "epviz-caption");
  const steps = element(caption, "epviz-steps");
  const key = element(caption, "epviz-legend");
  let dragging = false;

  const cells = () => model.get("_overview").stop - model.get("_overview").start + 1;
  const place = (start, stop) => {
    const { start: first, stop: last } = model.get("_overview");
    frame.style.left = `${(100 * ((start + stop + 1) / 2 - first)) / cells()}%`;
    frame.style.width = `${(100 * (stop - start + 1)) / cells()}%`;
    const [a, b, c, d] = [start, stop, first, last].map((t) => Math.round(t).toLocaleString("en"));
    steps.textContent = `showing steps ${a}–${b} of ${c}–${d}`;
  };
  const showWindow = () => {
    root.hidden = !model.get("_window");
    if (!root.hidden && !dragging) place(...model.get("_window"));
  };
  const showMarks = () => {
    const { size = [1, 1], layers = [] } = model.get("_overview") ?? {};
    marks.setAttribute("viewBox", `0 0 ${size.join(" ")}`);
    marks.replaceChildren();
    key.replaceChildren();
    for (const { kind, name, path } of layers) {
      svgElement(marks, "path", { d: path, class: `epviz-mark-${kind}` });
      element(key, `epviz-mark-${kind}`).textContent = name;
    }
    showWindow();
  };

  // One request at a time, and then only the latest, so that a drag leaves no backlog.
  let busy = false;
  let waiting = null;
  const request = async (...where) => {
    waiting = busy ? where : null;
    if (busy) return;
    busy = true;
    await link.call("seek", ...where);
    busy = false;
    if (waiting) request(...waiting);
    else showWindow();
  };
  const stepAt = (event) => {
    const box = strip.getBoundingClientRect();
    const share = Math.max(0, Math.min(1, (event.clientX - box.left) / box.width));
    return model.get("_overview").start + share * cells() - 0.5;
  };
  strip.addEventListener("pointerdown", (down) => {
    if (down.button !== 0) return;
    down.preventDefault();
    focus();
    strip.setPointerCapture(down.pointerId);
    const [start, stop] = model.get("_window");
    const from = stepAt(down);
    const held = start <= from && from <= stop && stop - start + 1 < cells();
    const grip = held ? from - (start + stop) / 2 : 0;
    const gesture = new AbortController();
    const listen = (name, handler) =>
      strip.addEventListener(name, handler, { signal: gesture.signal });
    listen("pointermove", (move) => {
      dragging ||= Math.abs(move.clientX - down.clientX) >= DRAG_PX;
      if (!dragging || !model.get("_window")) return;
      const { start: first, stop: last } = model.get("_overview");
      const [a, b] = model.get("_window");
      const x = stepAt(move) - grip;
      const left = Math.max(first, Math.min(x - (b - a) / 2, last - (b - a)));
      place(left, left + b - a);
      request(x, 0);
    });
    listen("pointerup", () => {
      const reach = (SNAP_PX * cells()) / strip.clientWidth;
      if (!dragging) request(from, reach);
    });
    listen("lostpointercapture", () => {
      gesture.abort();
      dragging = false;
      if (!busy) showWindow();
    });
  });

  return { showMarks, showWindow };
}
