// Run by tests/e2e/test_agents.py, which names a project whose box is running.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { PROJECT: project, BACKEND: backend } = process.env;
const agentbox = (...words) => execFileSync("agentbox", ["-C", project, ...words], { encoding: "utf8" });

async function connect(mode) {
  const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode } });
  await client.connect(
    new StdioClientTransport({ command: "agentbox", args: ["mcp"], cwd: project, env: process.env }),
  );
  return client;
}

const client = await connect(backend === "vm" ? "legacy" : { pin: "2026-07-28" });
after(() => client.close());

async function call(name, args = {}, { fails = false, ...options } = {}) {
  const { content, isError } = await client.callTool({ name, arguments: args }, options);
  assert.equal(isError, fails, content[0].text);
  return content[0].text;
}

test("both kinds of revision list the same tools", async () => {
  for (const mode of ["legacy", "auto"]) {
    const other = await connect(mode);
    const { tools } = await other.listTools();
    assert.equal(other.getNegotiatedProtocolVersion(), mode === "auto" ? "2026-07-28" : "2025-11-25");
    await other.close();
    assert.equal(
      tools.map((tool) => tool.name).join(" "),
      "exec jobs job_logs job_kill read write edit ls glob grep diff snapshot restore fork status",
    );
  }
});

test("a client fixes the failing test, and the host is unchanged until pull", async () => {
  const before = readFileSync(`${project}/sum.sh`, "utf8");
  assert.match(await call("exec", { command: "./test.sh" }, { fails: true }), /FAILED.*\[exit status 1\]$/s);
  assert.match(await call("ls"), /^sum\.sh\t\d+ bytes$/m);
  assert.equal(await call("glob", { pattern: "**/*.sh" }), "sum.sh\ntest.sh\n");
  assert.match(await call("grep", { pattern: "total [-+] " }), /^sum\.sh:5: +total=/);
  assert.match(await call("read", { path: "sum.sh", line: 5, limit: 1 }), /^5\t +total=.*\n.*from line 6\]$/);
  await call("edit", { path: "sum.sh", old: "total - number", new: "total + number" });
  assert.match(await call("exec", { command: "./test.sh" }), /^passed\n\[exit status 0\]$/m);
  assert.match(await call("diff"), /^\+ +total=\$\(\(total \+ number\)\)$/m);

  assert.equal(readFileSync(`${project}/sum.sh`, "utf8"), before);
  agentbox("pull");
  assert.equal(execFileSync("./test.sh", { cwd: project, encoding: "utf8" }), "passed\n");
  assert.match(await call("diff"), /no changes/);
});

test("long output keeps its head and tail, as valid UTF-8", async () => {
  const text = await call("exec", {
    command: "echo first; yes é | head -c 3000000; printf '\\377last'; echo oops >&2",
  });
  assert.match(
    text,
    /^first\né\n.*\[\.\.\. \d+ bytes cut \.\.\.\].*\ufffdlast\n\[stderr\]\noops\n\[exit status 0\]$/s,
  );
  assert.ok(Buffer.byteLength(text) < 20_000);
  await call("write", { path: "/tmp/long", content: `${"x".repeat(400)}\n`.repeat(2000) });
  for (const result of [
    await call("read", { path: "/tmp/long" }),
    await call("grep", { pattern: "x", path: "/tmp/long" }),
  ]) {
    assert.ok(Buffer.byteLength(result) < 42_000);
    assert.match(result, /goes on|bytes cut/);
  }
});

test("a long command reports progress, delays no other call, and ends when cancelled", async () => {
  const stop = new AbortController();
  const events = new EventEmitter();
  const onprogress = ({ message }) => events.emit(message.split(" ")[0]);
  const command = "sleep 600 & echo $! > /tmp/pid; echo compiling; wait";
  const running = assert.rejects(call("exec", { command }, { signal: stop.signal, onprogress }));
  await once(events, "compiling");
  await call("exec", { command: "kill -0 $(cat /tmp/pid)" });
  stop.abort();
  await running;
  await call("exec", { command: "while kill -0 $(cat /tmp/pid); do sleep 0.1; done", timeout: 30 });
  assert.match(
    await call("exec", { command: "sleep 9", timeout: 0.1 }, { fails: true }),
    /timed out after 0.1/,
  );
});

test("jobs", async () => {
  const job = Number(
    (await call("exec", { command: "echo serving; sleep 600", background: true })).match(/\d+/),
  );
  assert.match(await call("jobs"), new RegExp(`job ${job}: running`));
  while (!/^serving$/m.test(await call("job_logs", { job }))) await sleep(50);
  assert.match(await call("job_kill", { job }), /exited/);
});

test("snapshots and forks", {
  skip: backend === "vm" && "the tools are alike on both backends",
}, async () => {
  await call("write", { path: "note", content: "one" });
  await call("snapshot", { name: "first" });
  assert.match(await call("snapshot"), /"first"/);
  await call("write", { path: "note", content: "two" });
  await call("fork", { name: "try" });
  await call("restore", { name: "first" });
  assert.equal(await call("read", { path: "note" }), "1\tone\n");
  assert.equal(await call("read", { path: "note", fork: "try" }), "1\ttwo\n");
  assert.equal(JSON.parse(await call("status", { fork: "try" })).name, "default-fork-try");
  await call("fork", { name: "try", remove: true });
  await call("fork", { name: "default", remove: true }, { fails: true });
  assert.equal(JSON.parse(await call("status")).state, "running");
});

test("only the declared arguments reach the daemon", async () => {
  for (const extra of [{ root: true }, { project: "/" }, { box: "other" }, { ssh: true }]) {
    assert.match(await call("exec", { command: "true", ...extra }, { fails: true }), /has no argument/);
  }
  assert.match(await call("read", {}, { fails: true }), /needs the argument "path"/);
  assert.match(await call("read", { path: 1 }, { fails: true }), /must be of type string/);
  assert.match(await call("read", { path: `${project}/sum.sh` }, { fails: true }), /No such file/);
  await assert.rejects(call("pull"), /no tool "pull"/);
});
