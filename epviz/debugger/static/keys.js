// While the focus is in the widget, its keys are its own: in the notebook, X would cut this cell.

const SELECT_KEYS = /^(arrow|page|home|end| $)/;

function nameOf(event) {
  const control = event.ctrlKey || event.metaKey;
  const held = `${control ? "ctrl+" : ""}${event.altKey ? "alt+" : ""}`;
  // Some keyboards need AltGr or Option to type a bracket.
  const typed = event.key.length === 1 && !/[a-z0-9]/i.test(event.key) && event.altKey;
  return { held: typed ? "" : held, key: event.key.toLowerCase() };
}

function isForTheHost({ held, key }, shift) {
  if (key === "tab") return !held;
  if (key === "enter") return held === "ctrl+" || (shift && !held);
  return held === "ctrl+" && key === "s";
}

// Whether the focused control has a use for the key itself.
function isForTheControl({ key }, control) {
  if (key === "escape") return false;
  if (control.matches("input:not([type=checkbox])")) return true;
  if (control.matches("select")) return SELECT_KEYS.test(key);
  return key === " " && control.matches("button, input, summary");
}

// Hosts take their shortcuts in the capture phase, so the keys are claimed on the window first.
function watchKeys(root, model, link, signal) {
  window.addEventListener("keydown", (event) => {
    const path = event.composedPath();
    if (!path.includes(root) || !event.key) return;
    const name = nameOf(event);
    if (isForTheHost(name, event.shiftKey)) return;
    event.stopImmediatePropagation();
    if (isForTheControl(name, path[0])) return;
    const keys = model.get("_keys");
    const command = (event.shiftKey && keys[`${name.held}shift+${name.key}`]) || keys[name.held + name.key];
    if (command || (!name.held && name.key.length === 1)) event.preventDefault();
    if (command) link.call(...command);
  }, { capture: true, signal });
}
