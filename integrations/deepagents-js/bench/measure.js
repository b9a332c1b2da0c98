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

const content = `${"x".repeat(63)}\n`.repeat(64);
const shell = new ShellSandbox();
const work = {
  exec: () => ours.execute("true"),
  write: () => ours.write("/tmp/small.txt", content),
  "shell write": () => shell.write("/tmp/small.txt", content),
  read: () => ours.read("/tmp/small.txt"),
  "shell read": () => shell.read("/tmp/small.txt"),
};

// In turns, so that a busy machine's drift reaches all alike.
const samples = Object.fromEntries(Object.keys(work).map((name) => [name, []]));
for (let run = 0; run < runs; run++) {
  for (const name of Object.keys(work)) {
    const start = performance.now();
    const result = await work[name]();
    samples[name].push((performance.now() - start) / 1000);
    assert.ok(!result.error && !result.exitCode, JSON.stringify(result));
  }
}
const median = (list) => list.sort((a, b) => a - b)[list.length >> 1];
const times = Object.fromEntries(Object.entries(samples).map(([name, list]) => [name, median(list)]));
await ours.dispose();
console.log(JSON.stringify(times));
