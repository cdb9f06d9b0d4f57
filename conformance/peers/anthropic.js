// Tests the Anthropic SDK through the gateway. Usage: node anthropic.js BASE_URL
import assert from "node:assert/strict";
import Anthropic from "@anthropic-ai/sdk";

const client = new Anthropic({ baseURL: process.argv[2], apiKey: "placeholder", maxRetries: 0 });
const prompt = (content) => ({ model: "mock", messages: [{ role: "user", content }] });
const stream = (content, pieces) =>
  client.messages.stream({ ...prompt(content), max_tokens: 9 }).on("text", (piece) => pieces.push(piece));

const pieces = [];
assert.equal(await stream("hi", pieces).finalText(), "Hello, jail");
assert.deepEqual(pieces, ["Hello, ", "jail"]);
assert.equal((await client.messages.countTokens(prompt("hi"))).input_tokens, 3);

// Expect the transport's error. The SDK noticing later that the message is incomplete is not
// enough.
await assert.rejects(stream("abort", []).finalText(), Anthropic.APIConnectionError);
const refusal = await client.get("/v1/files").catch((error) => error);
assert.deepEqual([refusal.status, refusal.error.reason], [403, "llm-route-not-allowed"]);
console.log("all held");
