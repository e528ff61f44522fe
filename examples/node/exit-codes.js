// A framework in Node, after docs/protocol.md. It runs each command as a task, and prints how it ended.
//
//   npm install
//   node exit-codes.js connection.toml 'sleep 1' 'exit 3'
//
// It does not reconnect. If the stream breaks it exits, and the master kills its tasks.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { checkServerIdentity } from "node:tls";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { parse } from "smol-toml";

const SHAPE = [{ name: "cpus", scalar: 0.1 }, { name: "mem", scalar: 64 }];
const ENDED = ["TASK_STATE_FINISHED", "TASK_STATE_FAILED", "TASK_STATE_KILLED", "TASK_STATE_LOST"];

const { FrameworkService, OperatorService } = grpc.loadPackageDefinition(
  loadSync(["offerd/v1/framework.proto", "offerd/v1/operator.proto"], {
    includeDirs: [join(import.meta.dirname, "../../protos")],
    keepCase: true,
    enums: String,
    longs: Number,
    defaults: true,
    oneofs: true,
  }),
).offerd.v1;

/** Open a stream to the leader, which is the one master that answers GetCluster. */
async function subscribe({ masters, token, tls, ca }) {
  const { createSsl, createInsecure } = grpc.credentials;
  // Node refuses an IP address as a TLS server name, so send a stand-in and check the real host.
  const options = { "grpc.ssl_target_name_override": "offerd", "grpc.max_receive_message_length": 16 * 2 ** 20 };
  const headers = new grpc.Metadata();
  headers.set("authorization", `Bearer ${token}`);

  const causes = [];
  for (const address of masters) {
    const host = address.replace(/^\[|\]?:\d+$/g, "");
    const verify = { checkServerIdentity: (_, certificate) => checkServerIdentity(host, certificate) };
    const credentials = tls ? createSsl(ca ? Buffer.from(ca) : null, null, null, verify) : createInsecure();
    const operator = new OperatorService(address, credentials, options);
    try {
      await promisify(operator.GetCluster).call(operator, {}, headers, { deadline: Date.now() + 5000 });
      return new FrameworkService(address, credentials, options).Subscribe(headers);
    } catch (error) {
      causes.push(`${address}: ${error.details}`);
    } finally {
      operator.close();
    }
  }
  throw new Error(causes.join("\n"));
}

/** Run the commands, and say whether all succeeded. */
async function run(stream, commands) {
  const waiting = commands.map((text, index) => ({ task_id: `${index}`, command: { argv: ["sh", "-c", text] } }));
  const unfinished = new Set(waiting.map((task) => task.task_id));
  const accepts = [[]]; // The tasks of each accept, by call id. A call without an id has 0.
  let succeeded = true;
  let heartbeat, silence;

  const send = (...calls) => stream.write({ calls });
  const handlers = {
    subscribed({ heartbeat_seconds }) {
      const period = heartbeat_seconds * 1000;
      heartbeat = setInterval(send, period);
      silence = setTimeout(() => stream.destroy(new Error("the master is silent")), 3 * period);
    },
    offer({ offer_id, task_count }) {
      const tasks = waiting.splice(0, task_count);
      send({ id: accepts.push(tasks) - 1, accept: { offer_ids: [offer_id], tasks } });
    },
    refusal({ call_id, code, message }) {
      if (code !== "REFUSAL_CODE_STALE_OFFER") throw new Error(message);
      waiting.unshift(...accepts[call_id]);
    },
    update({ task_id, agent, status }) {
      // Updates may repeat, so only the first terminal one counts.
      if (!ENDED.includes(status.state) || !unfinished.delete(task_id)) return;
      console.log(`${commands[task_id]}: ${status.exit_code ?? status.reason} on ${agent}`);
      succeeded &&= status.state === "TASK_STATE_FINISHED";
      send({ acknowledge: { task_ids: [task_id] } });
      if (unfinished.size === 0) send({ teardown: {} });
    },
  };

  send(
    { hello: { name: "exit-codes", declares_requests: true, failover_seconds: 0 } },
    { set_request: { request_id: "commands", resources: SHAPE, total: commands.length } },
  );
  try {
    for await (const { events } of stream) {
      silence?.refresh();
      for (const event of events) handlers[event.kind]?.(event[event.kind]);
    }
  } finally {
    clearInterval(heartbeat);
    clearTimeout(silence);
    stream.cancel();
  }
  return succeeded;
}

try {
  const [file, ...commands] = process.argv.slice(2);
  if (commands.length === 0) throw new Error("usage: node exit-codes.js CONNECTION_FILE COMMAND...");
  const stream = await subscribe(parse(readFileSync(file, "utf8")));
  process.exitCode = (await run(stream, commands)) ? 0 : 1;
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
