// Tests the MCP SDK through the gateway. Usage: node mcp.js GATEWAY_URL LEVER_AGENT
import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { CreateMessageRequestSchema, LoggingMessageNotificationSchema } from "@modelcontextprotocol/sdk/types.js";

const [gateway, agent] = process.argv.slice(2);

async function connect(transport) {
  const client = new Client({ name: "peer", version: "1" }, { capabilities: { sampling: {} } });
  await client.connect(transport);
  return client;
}
const brokered = (tool) => connect(new StreamableHTTPClientTransport(new URL(`${gateway}/mcp/${tool}/`)));
const names = async (client) => (await client.listTools()).tools.map((tool) => tool.name).sort();
async function call(client, name, args, options) {
  const result = await client.callTool({ name, arguments: args }, undefined, options);
  assert.ok(!result.isError, JSON.stringify(result));
  return result.content[0].text;
}

const args = ["serve-capability", "--bootstrap", "bootstrap.json", "--dir", "id"];
const capability = await connect(new StdioClientTransport({ command: agent, args }));
assert.deepEqual(await names(capability), ["delegate", "request"]);
const mint = (tool, op, constraints) => call(capability, "request", { tool, op, constraints });

// List and call on a tool with `gate: fine`.
const fine = await brokered("fine");
assert.deepEqual(Object.keys(fine.getServerCapabilities()), ["tools"]);
const slow = "trigger-long-running-operation";
assert.deepEqual(await names(fine), ["echo", "get-sum", slow]);
for (const tool of (await fine.listTools()).tools) assert.equal(tool.inputSchema.properties._capability.type, "string");
const sum = await mint("fine", "get-sum", { a: "2" });
assert.match(await call(fine, "get-sum", { a: 2, b: 3, _capability: sum }), /is 5/);
await assert.rejects(call(fine, "get-sum", { a: 1, b: 3, _capability: sum }), /constraint-unmet/);
await assert.rejects(call(fine, "echo", { message: "hi" }), /no-token/);
await assert.rejects(fine.listResources(), /method-not-allowed/);

// Progress over SSE. The second call would take ten minutes, so its first event proves that nothing is buffered.
const _capability = await mint("fine", slow);
const steps = [];
await call(fine, slow, { duration: 0.3, steps: 3, _capability }, { onprogress: (step) => steps.push(step.progress) });
assert.deepEqual(steps.slice(0, 2), [1, 2]);
const cancel = new AbortController();
const options = { signal: cancel.signal, onprogress: () => cancel.abort("enough") };
await assert.rejects(call(fine, slow, { duration: 600, steps: 6000, _capability }, options), /enough/);
await fine.ping();

// Test a tool with `gate: coarse`, the MCP session's event stream, and a request from the server.
const coarse = await brokered("coarse");
const any = { _capability: await mint("coarse", "*") };
assert.ok((await names(coarse)).includes("get-tiny-image"));
const logged = new Promise((resolve) => coarse.setNotificationHandler(LoggingMessageNotificationSchema, resolve));
await call(coarse, "toggle-simulated-logging", any);
await logged;
const sample = { model: "mock", role: "assistant", content: { type: "text", text: "sampled" } };
coarse.setRequestHandler(CreateMessageRequestSchema, () => sample);
assert.match(await call(coarse, "trigger-sampling-request", { prompt: "hi", ...any }), /sampled/);
await coarse.transport.terminateSession();

// The reference tool.
const db = await brokered("db");
assert.deepEqual(await names(db), ["read"]);
const rows = await call(db, "read", { table: "B", filter: "carol", _capability: await mint("db", "read") });
assert.deepEqual(JSON.parse(rows), [{ id: 2, owner: "carol" }]);

await Promise.all([capability, fine, coarse, db].map((client) => client.close()));
console.log("all held");
