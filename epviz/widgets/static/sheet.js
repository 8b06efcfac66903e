// Shows a panel's HTML. Folds stay as the user left them when the HTML changes.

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
  const show = () => {
    el.innerHTML = model.get("html");
    for (const fold of el.querySelectorAll("details[data-fold]")) {
      fold.open = folds.get(fold.dataset.fold) ?? fold.open;
    }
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
  el.addEventListener("pointermove", (event) => {
    if (!event.target.dataset?.channels) return;
    const readout = event.target.closest(".epviz-leaf").querySelector(".epviz-pixel");
    readout.textContent = pixelUnder(event.target, event);
  });
  model.on("change:html", show);
  show();
  return () => model.off("change:html", show);
}

export default { render };
