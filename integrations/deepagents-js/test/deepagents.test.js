// Run by tests/e2e/test_agents.py, which names a project and a backend.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { AIMessage } from "@langchain/core/messages";
import { fakeModel } from "@langchain/core/testing";
import { tool } from "@langchain/core/tools";
import { createDeepAgent } from "deepagents";
import { AgentboxSandbox } from "../dist/index.js";

const { PROJECT: project, BACKEND: backend } = process.env;
const anyBackend = { skip: backend === "vm" && "this does not depend on the backend" };
const boxes = () => JSON.parse(execFileSync("agentbox", ["list", "--json"])).boxes.map((box) => box.name);

const sandbox = await AgentboxSandbox.create({ project, backend });
after(() => sandbox.dispose());

test("an agent fixes the failing test, and the host is unchanged until pull", async () => {
  const file_path = `${sandbox.workspace}/sum.sh`;
  const steps = [
    ["execute", { command: "./test.sh" }, /FAILED.*exit code 1/s],
    ["ls", { path: sandbox.workspace }, /sum\.sh \(\d+ bytes\)/],
    ["glob", { pattern: "**/*.sh" }, /sum\.sh\n.*test\.sh/],
    ["grep", { pattern: "total - number" }, /sum\.sh.*5: +total=/s],
    ["read_file", { file_path }, /total - number/],
    ["edit_file", { file_path, old_string: "total", new_string: "x" }, /occurs \d times/],
    ["edit_file", { file_path, old_string: "total - number", new_string: "total + number" }, /Successfully/],
    ["write_file", { file_path: `${sandbox.workspace}/NOTES`, content: "It subtracted.\n" }, /Successfully/],
    ["execute", { command: "./test.sh" }, /passed.*exit code 0/s],
  ];
  const model = fakeModel();
  for (const [name, args] of steps) model.respondWithTools([{ name, args }]);
  model.respond(new AIMessage("Fixed."));
  const before = readFileSync(`${project}/sum.sh`, "utf8");

  const agent = createDeepAgent({ model, backend: sandbox });
  const { messages } = await agent.invoke({ messages: [{ role: "user", content: "Fix the test." }] });
  const answers = messages.filter((message) => message.type === "tool");
  assert.equal(answers.length, steps.length);
  for (const [index, answer] of answers.entries()) assert.match(answer.text, steps[index][2]);

  assert.equal(readFileSync(`${project}/sum.sh`, "utf8"), before);
  assert.match(await sandbox.diff(), /^\+.*total \+ number/m);
  const { added, modified } = await sandbox.pull();
  assert.deepEqual([added, modified], [["NOTES"], ["sum.sh"]]);
  assert.equal(execFileSync("./test.sh", { cwd: project, encoding: "utf8" }), "passed\n");
});

test("a long result of another tool is kept in the box", async () => {
  const report = tool(() => `${"filler\n".repeat(20_000)}the end\n`, { name: "report", schema: {} });
  const model = fakeModel()
    .respondWithTools([{ name: "report", args: {}, id: "long" }])
    .respondWithTools([
      { name: "read_file", args: { file_path: "/large_tool_results/long.txt", offset: 20_000 } },
    ])
    .respond(new AIMessage("Read."));
  const agent = createDeepAgent({ model, backend: sandbox, tools: [report] });
  const { messages } = await agent.invoke({ messages: [{ role: "user", content: "Report." }] });
  assert.match(messages.at(-2).text, /the end/);
});

test("the network is off", async () => {
  let connections = 0;
  const server = createServer((socket) => socket.end(String(++connections))).listen(0, "127.0.0.1");
  await once(server, "listening");
  const result = await sandbox.execute(`bash -c 'cat < /dev/tcp/127.0.0.1/${server.address().port}'`);
  server.close();
  assert.deepEqual([result.exitCode, connections], [1, 0]);
});

test("files of any size and kind go both ways", anyBackend, async () => {
  const bytes = randomBytes(9 << 20);
  const uploads = await sandbox.uploadFiles([
    ["/tmp/a.png", bytes],
    ["/tmp/empty", new Uint8Array()],
    ["/etc/passwd", bytes.subarray(0, 1)],
  ]);
  assert.deepEqual(
    uploads.map(({ error }) => error),
    [null, null, "permission_denied"],
  );
  const downloads = await sandbox.downloadFiles(["/tmp/a.png", "/tmp/none", "/tmp"]);
  assert.deepEqual(
    downloads.map(({ error }) => error),
    [null, "file_not_found", "is_directory"],
  );
  assert.ok(bytes.equals(downloads[0].content));
  assert.equal((await sandbox.read("/tmp/a.png")).mimeType, "image/png");
  assert.equal((await sandbox.read("/tmp/empty")).content, "");

  await sandbox.write("/tmp/text", "1\n2 é\n3\n");
  assert.deepEqual(await sandbox.read("/tmp/text", 1, 1), {
    content: "2 é\n",
    mimeType: "text/plain",
    startLine: 2,
    endLine: 2,
    totalLines: 3,
    nextOffset: 2,
  });
  assert.equal((await sandbox.readRaw("/tmp/text")).data.content, "1\n2 é\n3\n");
  assert.equal((await sandbox.delete("/tmp/text")).path, "/tmp/text");
  assert.match((await sandbox.read("/tmp/text")).error, /No such file/);
  assert.match((await sandbox.edit("/tmp/empty", "", "x".repeat(33 << 20))).error, /limit of 32 MiB/);
});

test("each task has a fresh box, and dispose() saves its work", anyBackend, async () => {
  await sandbox.write("/tmp/mine", "");
  const other = await AgentboxSandbox.create({ project, timeout: 1, maxOutput: 100 });
  assert.match((await other.read("/tmp/mine")).error, /No such file/);
  const result = await other.execute("seq 1000 | tee work; sleep 60");
  assert.match(result.output, /^1\n2\n.*bytes cut.*1000\n\[timed out after 1 s\]$/s);
  assert.deepEqual([result.exitCode, result.truncated], [124, true]);
  assert.match(readFileSync(await other.dispose(), "utf8"), /^\+1000$/m);
  assert.ok(!boxes().includes(other.id));
  await assert.rejects(other.execute("true"), /disposed/);
  await assert.rejects(AgentboxSandbox.create({ project: `${project}/none` }), /No such file/);
});

test("a program that forgets dispose() exits, and its box goes", anyBackend, async () => {
  const entry = JSON.stringify(import.meta.resolve("../dist/index.js"));
  const script = `import { AgentboxSandbox as S } from ${entry}; console.log((await S.create()).id);`;
  const id = execFileSync(process.execPath, ["--input-type=module", "-e", script], {
    encoding: "utf8",
  }).trim();
  assert.ok(id);
  while (boxes().includes(id)) await sleep(50);
});

test("connect() uses the project's own box, and leaves it", anyBackend, async () => {
  const own = await AgentboxSandbox.connect({ project });
  assert.equal((await own.execute("echo $AGENTBOX $PWD")).output, `default ${own.workspace}\n`);
  await own.dispose();
  assert.ok(boxes().includes("default"));
});
