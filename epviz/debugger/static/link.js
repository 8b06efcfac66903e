// The line to the kernel. Each command is answered, so silence can be noticed and made good.

const PATIENCE_MS = 1500;
const LONGEST_WAIT_MS = 30000;
const TAKE_OVER_MS = 10000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function connect(model) {
  const page = Math.random(); // Other pages hear the answers too.
  const waiting = new Map();
  let sent = 0;
  let quietSince = 0;
  let nextPing = PATIENCE_MS;
  let status = "";
  const heard = () => {
    quietSince = Date.now();
    nextPing = PATIENCE_MS;
  };

  const call = (...command) => new Promise((resolve) => {
    if (!waiting.size) heard();
    waiting.set(++sent, resolve);
    try {
      model.send({ id: [page, sent], command });
    } catch {
      // The kernel has gone, which `trouble` will say.
    }
  });

  model.on("msg:custom", (message, buffers) => {
    if (buffers?.length) installLibrary(buffers[0]);
    status = message.status ?? status;
    if (message.done?.[0] !== page) return;
    status = "";
    heard();
    for (const [number, resolve] of waiting) {
      if (number > message.done[1]) break; // Answers come in order, so earlier ones were lost.
      waiting.delete(number);
      resolve();
    }
  });

  // What the user should know about the wait, if anything. Call it now and then.
  const trouble = () => {
    const quiet = waiting.size ? Date.now() - quietSince : 0;
    if (quiet > nextPing) {
      nextPing = quiet + Math.min(quiet, LONGEST_WAIT_MS);
      call("ping");
    }
    const silence = "Waiting for the kernel. If it has stopped, run the cell again.";
    return status || (quiet > PATIENCE_MS ? silence : "");
  };
  return { call, trouble, pending: () => waiting.size };
}

// Every widget may get its own copy of this module, so the page's one plotly.js lives on a global.
const library = (globalThis.__epvizLibrary ??= { askedAt: 0, loaded: null });

function installLibrary(source) {
  if (library.loaded) return;
  const parts = ["const module = {exports: {}};\n", source, "\n;export default module.exports;"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  library.loaded = import(url).then((found) => found.default).finally(() => URL.revokeObjectURL(url));
}

// One widget asks at a time. It asks again if the answer is lost, and another takes over if it dies.
async function loadLibrary(link, signal) {
  let asking = false;
  while (!library.loaded && !signal.aborted) {
    if (!asking && Date.now() - library.askedAt > TAKE_OVER_MS) {
      asking = true;
      library.askedAt = Date.now();
      link.call("library").then(() => {
        asking = false;
        library.askedAt = 0;
      });
    }
    await sleep(50);
  }
  return library.loaded;
}
