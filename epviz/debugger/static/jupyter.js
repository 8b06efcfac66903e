// What JupyterLab and Notebook 7 need beyond the widget protocol. Other hosts skip all of it.

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
const LOOKS = 30;

function* notebookOutputs(manager) {
  for (const { outputs } of manager.context?.model?.cells ?? []) {
    for (let at = 0; at < (outputs?.length ?? 0); at++) {
      yield { outputs, at, id: outputs.get(at).data[WIDGET_VIEW]?.model_id };
    }
  }
}

// anywidget gives a model two seconds to start. On a slow page it then rejects every later message.
async function restoreHearing(inner) {
  try {
    await inner._handle_comm_msg({ content: { data: { method: "none" } } });
  } catch {
    const plainModel = Object.getPrototypeOf(Object.getPrototypeOf(inner));
    inner.comm.on_msg((message) => plainModel._handle_comm_msg.call(inner, message));
    inner.comm.send({ method: "request_state" }, {});
  }
}

// An output polls for its model for two seconds, with no last look. A slow reload makes it give up
// on a model that is there, so such outputs are drawn again.
async function redrawLostOutputs(manager) {
  const outputs = [...document.querySelectorAll(".jp-OutputArea-output")];
  if (!outputs.some((output) => output.textContent.endsWith("model not found"))) return;
  for (const { outputs, at, id } of notebookOutputs(manager)) {
    const inner = id && manager.has_model(id) && (await manager.get_model(id));
    if (!inner || inner.epvizRedrawn || Object.keys(inner.views).length) continue;
    inner.epvizRedrawn = true;
    outputs.set(at, outputs.get(at).toJSON());
  }
}

// A reloaded page has forgotten which output the kernel's updates are for, so it makes them itself.
function keepStill(model, manager, link) {
  model.on("msg:custom", ({ still }) => {
    for (const { outputs, at, id } of still ? notebookOutputs(manager) : []) {
      const old = id === model.get("_id") && outputs.get(at + 1)?.data["text/html"];
      if (!old || !old.includes("epviz-still") || old === still["text/html"]) continue;
      outputs.set(at + 1, { output_type: "display_data", data: still, metadata: {} });
    }
  });
  link.call("keep_still");
}

// Gives a function that says whether the kernel is known to have gone.
function adaptToJupyter(model, link, signal) {
  const manager = "widget_manager" in model ? model.widget_manager : null;
  if (!manager?.context) return () => false;
  let inner = null;
  manager.get_model(model.get("_id")).then(async (found) => {
    inner = found;
    await restoreHearing(inner);
    keepStill(model, manager, link);
    for (let look = 0; look < LOOKS && !signal.aborted; look += manager.restoredStatus !== false) {
      await sleep(1000);
      await redrawLostOutputs(manager);
    }
  }).catch((error) => console.warn("epviz could not adapt to this Jupyter", error));
  return () => inner?.comm_live === false || !manager.kernel || manager.kernel.status === "dead";
}
