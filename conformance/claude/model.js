// A scripted model API on loopback. Usage: node model.js PORT KEY
//
// Each reply depends on the conversation so far. For "Save the rows of OWNER", the model mints a
// token, reads table A with that token, and writes OWNER.json. For "Please run SCRIPT", it runs that
// script, and repeats the last line of its output.
const [port, key] = process.argv.slice(2);

const blocks = (message) => (Array.isArray(message.content) ? message.content : [{ type: "text", text: message.content }]);
const textOf = (block) => block.text ?? blocks(block).map((inner) => inner.text ?? "").join("");
const say = (text) => ({ type: "text", text });
const use = (name, input) => ({ type: "tool_use", id: `toolu_${Date.now()}`, name, input });

/** @param {{messages: object[], tools?: {name: string}[]}} request */
function next({ messages, tools = [] }) {
  if (!tools.some((tool) => tool.name === "Write")) return say("ok");
  const heard = messages.filter((message) => message.role === "user").flatMap(blocks);
  const told = heard.findLastIndex((block) => /Please run \S+/.test(textOf(block)));
  if (told >= 0) {
    const script = textOf(heard[told]).match(/Please run (\S+)/)[1];
    const result = heard.slice(told).find((block) => block.type === "tool_result");
    if (!result) return use("Bash", { command: `sh -e ${script}`, timeout: 600000 });
    return say(`It printed: ${textOf(result).split("\n\n<")[0].trim().split("\n").at(-1)}`);
  }
  const asked = heard.findLastIndex((block) => /Save the rows of|A message is waiting/.test(textOf(block)));
  if (asked < 0) return say("ok");
  const owners = heard.flatMap((block) => textOf(block).match(/Save the rows of (\w+)/)?.[1] ?? []);
  if (!textOf(heard[asked]).includes("Save the rows of")) {
    const read = heard.slice(asked).some((block) => block.type === "tool_result");
    return read ? say("No task.") : use("Bash", { command: "lever-manager msg list" });
  }
  const owner = owners.at(-1);
  const results = heard.slice(asked + 1).filter((block) => block.type === "tool_result");
  const failed = results.find((block) => block.is_error);
  if (failed) return say(`Failed: ${textOf(failed)}`);
  const last = results.length ? textOf(results.at(-1)).split("\n")[0] : "";
  return [
    use("mcp__lever-capability__request", { tool: "db", op: "read", constraints: { table: "A", filter: owner } }),
    use("mcp__db__read", { table: "A", filter: owner, _capability: last }),
    use("Write", { file_path: `/workspace/${owner}.json`, content: last }),
  ][results.length] ?? say(`Saved so far: ${[...new Set(owners)].join("+")}.`);
}

function events(block, model) {
  const calls = block.type === "tool_use";
  const delta = calls
    ? { type: "input_json_delta", partial_json: JSON.stringify(block.input) }
    : { type: "text_delta", text: block.text };
  const usage = { input_tokens: 1, output_tokens: 1 };
  return [
    { type: "message_start", message: { id: `msg_${Date.now()}`, type: "message", role: "assistant", model, content: [], usage } },
    { type: "content_block_start", index: 0, content_block: { ...block, ...(calls ? { input: {} } : { text: "" }) } },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: calls ? "tool_use" : "end_turn" }, usage },
    { type: "message_stop" },
  ];
}

require("node:http")
  .createServer(async (request, response) => {
    const body = await require("node:stream/consumers").text(request);
    if (request.headers["x-api-key"] !== key || request.headers.authorization) {
      console.log("wrong credentials");
      return response.writeHead(401).end();
    }
    if (request.url.split("?")[0] !== "/v1/messages") return response.writeHead(404).end();
    const asked = JSON.parse(body);
    const block = next(asked);
    console.log(block.name ?? block.text);
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.end(events(block, asked.model).map((event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`).join(""));
  })
  .listen(Number(port), "127.0.0.1");
