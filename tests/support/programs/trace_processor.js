// Runs the trace processor of Perfetto's web UI, which expects to be a browser's worker.
// usage: node trace_processor.js UI_FOLDER < REQUESTS > REPLIES, both in Perfetto's RPC protocol
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const inUi = (name) => fs.readFileSync(path.join(process.argv[2], name));
const replies = [];
const port = { postMessage: (reply) => replies.push(reply) };
const worker = vm.createContext({
  WorkerGlobalScope: class {},
  location: { href: "worker:/" },
  console: new console.Console(process.stderr),
  fetch: async (name) => ({ ok: true, arrayBuffer: async () => inUi(name) }),
  XMLHttpRequest: class {
    open(_, name) {
      this.response = inUi(name);
    }
    send() {}
  },
  Uint8Array,
  URL,
  TextDecoder,
  performance,
  crypto: require("crypto").webcrypto,
});
vm.runInContext(`self = globalThis; ${inUi("engine_bundle.js")}`, worker);
worker.onmessage({ data: port });
// Nothing else is pending once the processor has loaded.
process.once("beforeExit", () => {
  port.onmessage({ data: fs.readFileSync(0) });
  process.stdout.write(Buffer.concat(replies));
});
