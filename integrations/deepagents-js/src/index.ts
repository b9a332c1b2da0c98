export { AgentboxError, Daemon, type DaemonOptions } from "./daemon.js";
export {
  AgentboxSandbox,
  type Changes,
  type ConnectOptions,
  type CreateOptions,
  type SandboxOptions,
} from "./sandbox.js";
