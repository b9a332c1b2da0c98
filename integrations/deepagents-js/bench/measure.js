// Run by tests/bench/agents.py with a project and a number of runs. Prints median times in seconds, as JSON.
import assert from "node:assert/strict";
import { BaseSandbox } from "deepagents";
import { AgentboxSandbox } from "../dist/index.js";

const [project, runs] = process.argv.slice(2);
const ours = await AgentboxSandbox.connect({ project });

/** The peer: Deep Agents' own base class, with everything done by commands in the same box. */
class ShellSandbox extends BaseSandbox {
  id = "shell";

  execute(command) {
    return ours.execute(command);
  }

  async uploadFiles([[path, bytes]]) {
    const content = Buffer.from(bytes).toString("base64");
    const { exitCode } = await this.execute(`printf %s '${content}' | base64 -d > '${path}'`);
    return [{ path, error: exitCode ? "invalid_path" : null }];
  }
}

async function median(work) {
  const times = [];
  for (let run = 0; run < runs; run++) {
    const start = performance.now();
    const result = await work();
    times.push((performance.now() - start) / 1000);
    assert.ok(!result.error && !result.exitCode, JSON.stringify(result));
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

const content = `${"x".repeat(63)}\n`.repeat(64);
const times = { exec: await median(() => ours.execute("true")) };
for (const [name, sandbox] of Object.entries({ ours, shell: new ShellSandbox() })) {
  times[name] = {
    write: await median(() => sandbox.write("/tmp/small.txt", content)),
    read: await median(() => sandbox.read("/tmp/small.txt")),
  };
}
await ours.dispose();
console.log(JSON.stringify(times));
