// Shows the kernel's HTML, and turns clicks and typing in it into commands.
// New HTML is merged into the old, so the focus, typed text and a click that has begun all survive.

const REPEAT_MS = 20;

function element(parent, className) {
  const child = parent.appendChild(document.createElement("div"));
  child.className = className;
  return child;
}

// Nodes are reused only for the same purpose. Else one more Enter could do something different.
function identity(node) {
  const data = node.dataset ?? {};
  const purpose = data.key ?? data.do ?? data.change ?? node.name ?? node.classList?.[0];
  return `${node.nodeName} ${purpose}`;
}

function mergeChildren(old, fresh) {
  const incoming = [...fresh.childNodes];
  const ids = incoming.map(identity);
  let current = old.firstChild;
  const drop = () => {
    const next = current.nextSibling;
    current.remove();
    current = next;
  };
  incoming.forEach((node, at) => {
    while (current && !ids.includes(identity(current), at)) drop();
    if (current && identity(current) === ids[at]) {
      merge(current, node);
      current = current.nextSibling;
    } else {
      old.insertBefore(node, current);
    }
  });
  while (current) drop();
}

function merge(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (!old.dataset?.chart) mergeChildren(old, fresh); // What is in a chart is plotly's.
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

function valueOf(field) {
  if (field.tagName !== "SELECT") return field.value;
  const chosen = [...field.selectedOptions].map((option) => Number(option.value));
  return field.multiple ? chosen : chosen[0];
}

function mountSheets(root, link) {
  const folds = new Map();
  const typing = new WeakSet(); // Fields with text that the kernel has not been sent.
  const focused = () => root.getRootNode().activeElement;
  const send = (call, ...more) => call && link.call(...JSON.parse(call), ...more).then(settle);
  const fields = (form) => Object.fromEntries(new FormData(form));

  // Once the kernel has seen everything, the fields show what it says.
  const settle = () => {
    if (link.pending()) return;
    for (const option of root.querySelectorAll("option")) {
      if (option.selected !== option.defaultSelected) option.selected = option.defaultSelected;
    }
    for (const input of root.querySelectorAll("input")) {
      if (typing.has(input)) continue;
      if (input.type === "checkbox") input.checked = input.defaultChecked;
      else if (input.value !== input.defaultValue) input.value = input.defaultValue;
    }
  };

  // An element may ask for a command again and again while it is there. Each waits for the answer
  // to the last, so the user's own commands get in between.
  let repeating = false;
  const repeat = async () => {
    if (repeating) return;
    repeating = true;
    for (let asker; (asker = root.querySelector("[data-repeat]")) && root.isConnected; ) {
      await link.call(asker.dataset.repeat);
      await sleep(REPEAT_MS);
    }
    repeating = false;
  };
  new IntersectionObserver(repeat).observe(root); // A view may be put on the page later, or again.

  const show = (part, html) => {
    const template = document.createElement("template");
    template.innerHTML = html ?? "";
    for (const fold of template.content.querySelectorAll("details")) {
      fold.open = folds.get(fold.dataset.key) ?? fold.open;
    }
    const before = root.contains(focused()) ? focused() : null;
    const form = part.querySelector(".epviz-form");
    mergeChildren(part, template.content);
    settle();
    repeat();
    if (!before) return;
    const opened = part.querySelector(".epviz-form");
    if (opened && opened !== form && part.contains(before) === before.isConnected) {
      opened.querySelector("input").focus({ preventScroll: true });
    } else if (!before.isConnected) {
      // Lost, the focus would hand the next keys to the notebook.
      const controls = [...part.querySelectorAll("button, input, select, summary")];
      const same = controls.filter((control) => identity(control) === identity(before));
      (same.length === 1 ? same[0] : root).focus({ preventScroll: true });
    }
  };

  root.addEventListener("click", (event) => {
    const control = event.target.closest("[data-do], [data-copy], summary");
    if (!control || control.ariaDisabled) return;
    if (control.dataset.do) {
      event.preventDefault();
      send(control.dataset.do);
    } else if ("copy" in control.dataset) {
      copy(control);
    } else {
      folds.set(control.parentElement.dataset.key, !control.parentElement.open);
    }
  });
  root.addEventListener("input", ({ target }) => {
    if (target.dataset.typeIn) send(target.dataset.typeIn, target.value);
    else typing.add(target);
  });
  root.addEventListener("change", ({ target }) => {
    typing.delete(target);
    if (target.form) send(target.form.dataset.draft, fields(target.form));
    else send(target.dataset.change, valueOf(target));
  });
  root.addEventListener("focusout", ({ target }) => typing.delete(target));
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    send(event.target.dataset.submit, fields(event.target));
  });
  root.addEventListener("pointermove", (event) => {
    if (!event.target.dataset?.channels) return;
    const readout = event.target.closest(".epviz-leaf").querySelector(".epviz-pixel");
    readout.textContent = pixelUnder(event.target, event);
  });
  return show;
}
