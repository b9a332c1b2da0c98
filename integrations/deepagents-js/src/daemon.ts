/** A client of agentboxd's socket: JSON-RPC 2.0, one message a line. */
import { execFile } from "node:child_process";
import { once } from "node:events";
import { accessSync, constants, statSync } from "node:fs";
import { createConnection, type Socket } from "node:net";
import { promisify } from "node:util";

const MAX_LINE = 32 * 1024 * 1024;

export interface DaemonOptions {
  /** Default: where the `agentbox` command looks. */
  socketPath?: string;
  /** The `agentbox` command, which is run only to start the daemon. Default: the one on PATH. */
  program?: string;
}

export interface CallOptions {
  /** Asks the daemon to cancel the call, which still settles with the daemon's answer. */
  signal?: AbortSignal;
  onNotification?: (method: string, params: unknown) => void;
}

/** The daemon refused or failed a call. `kind` is a word for programs to test, such as "not-found". */
export class AgentboxError extends Error {
  override readonly name = "AgentboxError";

  constructor(
    message: string,
    readonly kind?: string,
  ) {
    super(message);
  }
}

interface Message {
  id?: number | null;
  method?: string;
  params?: { id?: number };
  result?: unknown;
  error?: { message: string; data?: { kind?: string } };
}

interface Pending extends CallOptions {
  resolve: (result: unknown) => void;
  reject: (error: Error) => void;
}

function errorCode(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException).code;
}

function writeFault(folder: string): string | undefined {
  try {
    accessSync(folder, constants.W_OK);
    return undefined;
  } catch (error) {
    return errorCode(error);
  }
}

function defaultSocketPath(): string {
  const { AGENTBOX_SOCKET: chosen, XDG_RUNTIME_DIR: runtime } = process.env;
  if (chosen) return chosen;
  if (runtime?.startsWith("/") && [undefined, "ENOENT"].includes(writeFault(runtime))) {
    return `${runtime}/agentbox/agentboxd.sock`;
  }
  const uid = process.geteuid?.();
  const usual = uid === 0 ? "/run" : `/run/user/${uid}`;
  return `${writeFault(usual) ? `/tmp/agentbox-${uid}` : `${usual}/agentbox`}/agentboxd.sock`;
}

async function dial(path: string): Promise<Socket> {
  // Anyone could have put a socket in /tmp.
  if (statSync(path).uid !== process.geteuid?.()) throw new Error(`${path} belongs to another user`);
  const socket = createConnection(path);
  await once(socket, "connect");
  return socket;
}

/** Connects at the first call, and again after the daemon restarts. While idle, it does not keep Node running. */
export class Daemon {
  readonly #path: string;
  readonly #program: string;
  readonly #pending = new Map<number, Pending>();
  #connection: Promise<Socket> | undefined;
  #lastId = 0;

  constructor(options: DaemonOptions = {}) {
    this.#path = options.socketPath ?? defaultSocketPath();
    this.#program = options.program ?? "agentbox";
  }

  async call<Result>(method: string, params: object, options: CallOptions = {}): Promise<Result> {
    const id = ++this.#lastId;
    const line = `${JSON.stringify({ jsonrpc: "2.0", id, method, params })}\n`;
    if (Buffer.byteLength(line) > MAX_LINE) {
      throw new AgentboxError("the request is larger than the limit of 32 MiB", "limit");
    }
    this.#connection ??= this.#connect().catch((error: unknown) => {
      this.#connection = undefined;
      throw error;
    });
    const socket = await this.#connection;
    options.signal?.throwIfAborted();
    const cancel = (): void => {
      socket.ref().write(`${JSON.stringify({ jsonrpc: "2.0", method: "cancel", params: { id } })}\n`);
    };
    options.signal?.addEventListener("abort", cancel);
    try {
      return (await new Promise<unknown>((resolve, reject) => {
        this.#pending.set(id, { ...options, resolve, reject });
        socket.ref().write(line);
      })) as Result;
    } finally {
      options.signal?.removeEventListener("abort", cancel);
      this.#pending.delete(id);
      if (this.#pending.size === 0) socket.unref();
    }
  }

  /** Lets Node exit although a call is under way. */
  async unref(): Promise<void> {
    (await this.#connection)?.unref();
  }

  /** Ends the connection, which cancels the calls that are under way. */
  async close(): Promise<void> {
    const socket = await this.#connection?.catch(() => undefined);
    if (socket && !socket.closed) await once(socket.ref().destroy(), "close");
  }

  async #connect(): Promise<Socket> {
    const socket = await dial(this.#path).catch(async (error: unknown) => {
      if (errorCode(error) !== "ENOENT" && errorCode(error) !== "ECONNREFUSED") throw error;
      await this.#startDaemon();
      return dial(this.#path);
    });
    let partial = "";
    let farewell = "the connection to agentboxd ended";
    socket.setEncoding("utf8").on("data", (chunk: string) => {
      const lines = chunk.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop() ?? "";
      for (const line of lines) {
        const message = JSON.parse(line) as Message;
        if (message.id === null && message.error) farewell = message.error.message;
        else this.#deliver(message);
      }
    });
    socket.on("error", (error) => {
      farewell += `: ${error.message}`;
    });
    socket.on("close", () => {
      this.#connection = undefined;
      for (const pending of this.#pending.values()) pending.reject(new Error(farewell));
    });
    return socket.unref();
  }

  async #startDaemon(): Promise<void> {
    const env = { ...process.env, AGENTBOX_SOCKET: this.#path };
    try {
      await promisify(execFile)(this.#program, ["list"], { env });
    } catch (cause) {
      throw new Error(`cannot start agentboxd through ${this.#program}: ${(cause as Error).message}`, {
        cause,
      });
    }
  }

  #deliver(message: Message): void {
    const pending = this.#pending.get(message.id ?? message.params?.id ?? 0);
    if (message.method) pending?.onNotification?.(message.method, message.params);
    else if (message.error)
      pending?.reject(new AgentboxError(message.error.message, message.error.data?.kind));
    else pending?.resolve(message.result);
  }
}
