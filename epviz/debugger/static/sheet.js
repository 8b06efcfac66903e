// Shows a panel's HTML. Folds and the focus stay as the user left them when the HTML changes.

const CONTROLS = "button:enabled, input, select, summary";
const nameOf = (control) =>
  control.ariaLabel || control.name || control.dataset.change || control.textContent;

// Gives a function that puts the focus back. Lost, it would hand the next keys to the notebook.
function keepFocus(el) {
  const active = document.activeElement;
  if (!el.contains(active)) return () => {};
  const place = [...el.querySelectorAll(CONTROLS)].indexOf(active);
  const oldForm = el.querySelector("form")?.outerHTML;
  const inForm = active.closest("form");
  return () => {
    const form = el.querySelector("form");
    if (form && !inForm && form.outerHTML !== oldForm) {
      form.querySelector("input").focus({ preventScroll: true });
      return;
    }
    const controls = [...el.querySelectorAll(CONTROLS)];
    const distance = (control) => Math.abs(controls.indexOf(control) - place);
    const [same] = controls
      .filter((control) => nameOf(control) === nameOf(active))
      .sort((a, b) => distance(a) - distance(b));
    // Never a neighbour: one more Enter would do something else.
    (same ?? el).focus({ preventScroll: true });
  };
}

function pixelUnder(image, event) {
  const box = image.getBoundingClientRect();
  const column = Math.floor(((event.clientX - box.left) / box.width) * image.naturalWidth);
  const row = Math.floor(((event.clientY - box.top) / box.height) * image.naturalHeight);
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.drawImage(image, -column, -row);
  const channels = context.getImageData(0, 0, 1, 1).data.slice(0, Number(image.dataset.channels));
  return `[${row}, ${column}] = ${channels.join(", ")}`;
}

async function copy(button) {
  const code = button.parentElement.querySelector("pre");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected: press Ctrl+C";
  }
}

function render({ model, el }) {
  const folds = new Map();
  el.classList.add("epviz-sheet");
  el.tabIndex = -1;
  const show = () => {
    const restoreFocus = keepFocus(el);
    el.innerHTML = model.get("html");
    for (const fold of el.querySelectorAll("details[data-fold]")) {
      fold.open = folds.get(fold.dataset.fold) ?? fold.open;
    }
    restoreFocus();
  };
  el.addEventListener("click", (event) => {
    const control = event.target.closest("[data-action], [data-copy], summary");
    if (!control) return;
    if (control.dataset.action) {
      event.preventDefault();
      model.send({ action: control.dataset.action });
    } else if ("copy" in control.dataset) {
      copy(control);
    } else {
      folds.set(control.parentElement.dataset.fold, !control.parentElement.open);
    }
  });
  el.addEventListener("change", ({ target }) => {
    if (target.dataset.change) model.send({ action: `${target.dataset.change}=${target.value}` });
  });
  el.addEventListener("submit", (event) => {
    event.preventDefault();
    const fields = JSON.stringify(Object.fromEntries(new FormData(event.target)));
    model.send({ action: `${event.target.dataset.submit}=${fields}` });
  });
  // JupyterLab would take Enter and letters as commands, in the capture phase. X removes a cell.
  const life = new AbortController();
  window.addEventListener("keydown", (event) => {
    const field = event.target;
    if (!el.contains(field) || event.ctrlKey || event.metaKey || event.altKey) return;
    const enter = event.key === "Enter" && !event.shiftKey;
    if (enter || event.key.length === 1) event.stopPropagation();
    if (!enter || field.tagName !== "INPUT") return;
    event.preventDefault();
    if (field.form) field.form.requestSubmit();
    else field.blur();
  }, { capture: true, signal: life.signal });
  el.addEventListener("pointermove", (event) => {
    if (!event.target.dataset?.channels) return;
    const readout = event.target.closest(".epviz-leaf").querySelector(".epviz-pixel");
    readout.textContent = pixelUnder(event.target, event);
  });
  model.on("change:html", show);
  show();
  return () => {
    life.abort();
    model.off("change:html", show);
  };
}

export default { render };
