// Runs the official MCP server on a free loopback port. By default the server listens on every
// address.
import { Server } from "node:http";

const listen = Server.prototype.listen;
Server.prototype.listen = function () {
  this.on("request", (request) => {
    const push = request.push;
    request.push = (chunk) => {
      if (chunk?.includes("notifications/cancelled")) console.log("cancelled");
      return push.call(request, chunk);
    };
  });
  return listen.call(this, 0, "127.0.0.1", () => console.log(`port ${this.address().port}`));
};
await import("@modelcontextprotocol/server-everything/dist/transports/streamableHttp.js");
