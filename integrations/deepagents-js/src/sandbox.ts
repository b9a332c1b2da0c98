/** A box as a sandbox backend of LangChain Deep Agents. */
import { resolve } from "node:path";
import type {
  DeleteResult,
  EditResult,
  ExecuteResponse,
  FileDownloadResponse,
  FileInfo,
  FileOperationError,
  FileUploadResponse,
  GlobResult,
  GrepMatch,
  GrepResult,
  LsResult,
  ReadRawResult,
  ReadResult,
  SandboxBackendProtocolV2,
  WriteResult,
} from "deepagents";
import { AgentboxError, Daemon, type DaemonOptions } from "./daemon.js";
import { mediaType } from "./media.js";

const PIECE = 8 * 1024 * 1024;
const MAX_DOWNLOAD = 1024 * 1024 * 1024;
const MAX_WINDOW = 1024 * 1024;
const MAX_ITEMS = 20_000;

export interface SandboxOptions extends DaemonOptions {
  /** Seconds after which a command, and all that it started, is ended. Default: 600. */
  timeout?: number;
  /** Bytes kept of stdout, and of stderr: the head and the tail. Default: 32 KiB. */
  maxOutput?: number;
}

export interface CreateOptions extends SandboxOptions {
  /** A folder whose project is copied into the box. Default: the box starts in an empty folder. */
  project?: string;
  /** Default: "bwrap". */
  backend?: "bwrap" | "vm";
  /** The hosts that the box may reach, as for `agentbox net allow`. Default: none. */
  allow?: string[];
  /** Drop the changes that were not pulled, instead of saving them as a patch. */
  discard?: boolean;
}

export interface ConnectOptions extends SandboxOptions {
  /** A folder of a project that has an approved config. */
  project: string;
  /** Default: "default". */
  box?: string;
}

export interface Changes {
  added: string[];
  modified: string[];
  deleted: string[];
}

interface Place {
  project: string;
  box: string;
  workspace: string;
}

/** Ends a box's lease, and gives the path of the patch that was saved, if one was. */
type Release = () => Promise<string | undefined>;

interface Listing {
  entries: { path: string; type: string; size: number; modifiedMs: number }[];
  truncated: boolean;
}

interface Content {
  content: string;
  modifiedMs: number;
  lines: number;
  truncated: boolean;
  totalLines?: number;
  nextOffset?: number;
}

interface Output {
  stdout: string;
  stderr: string;
  exitCode: number;
  timedOut: boolean;
  truncated: boolean;
}

/** What the daemon refuses is for the model to read. A lost connection is for the program, and is thrown. */
function refusal(error: unknown): AgentboxError {
  if (error instanceof AgentboxError) return error;
  throw error;
}

async function reporting<Result>(work: () => Promise<Result>): Promise<Result | { error: string }> {
  return work().catch((error: unknown) => ({ error: refusal(error).message }));
}

function transferError(error: unknown): FileOperationError {
  const codes: Record<string, FileOperationError> = {
    "not-found": "file_not_found",
    denied: "permission_denied",
    "is-folder": "is_directory",
    "not-folder": "invalid_path",
    usage: "invalid_path",
  };
  const code = codes[refusal(error).kind ?? ""];
  if (!code) throw error;
  return code;
}

/** Deep Agents keeps long results and old messages in two folders at the root, where only root may write. */
function inBox(path: string): string {
  return path.replace(/^(?=\/(large_tool_results|conversation_history)(\/|$))/, "/var/tmp/deepagents");
}

function isoTime(milliseconds: number): string {
  return new Date(Math.max(0, Math.min(milliseconds, 8e15))).toISOString();
}

function fileInfos(listing: Listing): FileInfo[] {
  return listing.entries.map(({ path, type, size, modifiedMs }) => ({
    path: type === "folder" ? `${path}/` : path,
    is_dir: type === "folder",
    size,
    modified_at: isoTime(modifiedMs),
  }));
}

function count(value: number, most: number): number {
  return Math.max(0, Math.min(Math.floor(value) || 0, most));
}

export class AgentboxSandbox implements SandboxBackendProtocolV2, AsyncDisposable {
  /** The box's name, as `agentbox list` shows it. */
  readonly id: string;
  /** The folder in the box where commands start and relative paths begin. Tell it to the model. */
  readonly workspace: string;
  readonly #project: string;
  readonly #daemon: Daemon;
  readonly #options: SandboxOptions;
  readonly #release: Release | undefined;
  #disposal: Promise<string | undefined> | undefined;

  private constructor(place: Place, options: SandboxOptions, release?: Release) {
    this.id = place.box;
    this.workspace = place.workspace;
    this.#project = place.project;
    this.#daemon = new Daemon(options);
    this.#options = options;
    this.#release = release;
  }

  /** Makes a fresh box, which lasts until `dispose()` or the end of this process. */
  static async create(options: CreateOptions = {}): Promise<AgentboxSandbox> {
    const { project, backend, allow, discard } = options;
    const lender = new Daemon(options);
    const lease = new AbortController();
    let onNotification = (_method: string, _params: unknown): void => {};
    const ready = new Promise<Place>((lent) => {
      onNotification = (method, params) => method === "ready" && lent(params as Place);
    });
    const params = { project: project === undefined ? undefined : resolve(project), backend, allow, discard };
    const ended = lender
      .call<{ patch?: string }>("lease", params, { signal: lease.signal, onNotification })
      .finally(() => lender.close());
    const failed = ended.then(() => Promise.reject(new Error("the box ended before it was ready")));
    const place = await Promise.race([ready, failed]);
    await lender.unref();
    return new AgentboxSandbox(place, options, async () => {
      lease.abort();
      return (await ended).patch;
    });
  }

  /** Uses a project's own box, with the tools and the network of its config. `dispose()` leaves it running. */
  static async connect(options: ConnectOptions): Promise<AgentboxSandbox> {
    const names = { project: resolve(options.project), box: options.box ?? "default" };
    const daemon = new Daemon(options);
    const { path } = await daemon
      .call<{ path: string }>("fs.ls", { ...names, limit: 1 })
      .finally(() => daemon.close());
    return new AgentboxSandbox({ ...names, workspace: path }, options);
  }

  /** Destroys a box from `create()`. Changes that were not pulled are saved as a patch, whose path is returned. */
  dispose(): Promise<string | undefined> {
    this.#disposal ??= this.#daemon
      .close()
      .then(this.#release)
      .then((patch) => patch ?? undefined);
    return this.#disposal;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.dispose();
  }

  /** The box's changes to the project, as a patch. */
  async diff(paths?: string[]): Promise<string> {
    return (await this.#call<{ patch: string }>("diff", { paths })).patch;
  }

  /** Merges the box's changes into the project on the host. No tool of the agent's can do this. */
  async pull(paths?: string[]): Promise<Changes> {
    const result = await this.#call<Changes & { problem?: string }>("pull", { paths });
    if (result.problem) throw new AgentboxError(result.problem, "conflict");
    return result;
  }

  async execute(command: string): Promise<ExecuteResponse> {
    const { timeout = 600, maxOutput = 32 * 1024 } = this.#options;
    try {
      const result = await this.#call<Output>("exec", { command, timeout, maxOutput });
      const parts = [result.stdout, result.stderr, result.timedOut ? `[timed out after ${timeout} s]` : ""];
      const output = parts.reduce(
        (text, part) => text + (part && text && !text.endsWith("\n") ? "\n" : "") + part,
      );
      return { output, exitCode: result.exitCode, truncated: result.truncated };
    } catch (error) {
      return { output: `agentbox: ${refusal(error).message}`, exitCode: 125, truncated: false };
    }
  }

  ls(path: string): Promise<LsResult> {
    return reporting(async () => {
      const listing = await this.#call<Listing>("fs.ls", { path, limit: MAX_ITEMS });
      // The result has no way to say that it is incomplete.
      if (listing.truncated) return { error: `${path} has over ${MAX_ITEMS} entries; use glob` };
      return { files: fileInfos(listing) };
    });
  }

  read(path: string, offset = 0, limit = 500): Promise<ReadResult> {
    return reporting(async () => {
      const mimeType = mediaType(path);
      if (mimeType) return { content: (await this.#download(path)).bytes, mimeType };
      const window = { offset: count(offset, 2 ** 50), limit: count(limit, 2 ** 50), maxBytes: MAX_WINDOW };
      const { content, lines, truncated, totalLines, nextOffset } = await this.#call<Content>("fs.read", {
        path,
        ...window,
      });
      if (lines === 0 && window.limit && totalLines) return { error: `${path} has only ${totalLines} lines` };
      return {
        content: truncated ? `${content}[... the rest of this line is cut ...]` : content,
        mimeType: "text/plain",
        ...(lines && {
          startLine: window.offset + 1,
          endLine: window.offset + lines,
          totalLines,
          nextOffset,
        }),
      };
    });
  }

  readRaw(path: string): Promise<ReadRawResult> {
    return reporting(async () => {
      const { bytes, modifiedMs } = await this.#download(path);
      const binary = mediaType(path) ?? (bytes.includes(0) ? "application/octet-stream" : undefined);
      const times = { created_at: isoTime(modifiedMs), modified_at: isoTime(modifiedMs) };
      return {
        data: { content: binary ? bytes : bytes.toString(), mimeType: binary ?? "text/plain", ...times },
      };
    });
  }

  write(path: string, content: string): Promise<WriteResult> {
    return reporting(async () => {
      if (mediaType(path) && /[^\w+/=\s-]/.test(content)) return { error: `give ${path} as base64` };
      await this.#upload(path, Buffer.from(content, mediaType(path) ? "base64" : "utf8"));
      return { path, filesUpdate: null };
    });
  }

  edit(path: string, oldString: string, newString: string, replaceAll = false): Promise<EditResult> {
    return reporting(async () => {
      const params = { path, old: oldString, new: newString, all: replaceAll };
      const { replacements } = await this.#call<{ replacements: number }>("fs.edit", params);
      return { path, occurrences: replacements, filesUpdate: null };
    });
  }

  delete(path: string): Promise<DeleteResult> {
    return reporting(async () => {
      const { exitCode, stderr } = await this.#call<Output>("exec", {
        argv: ["rm", "-r", "--", inBox(path)],
      });
      return exitCode === 0 ? { path, filesUpdate: null } : { error: stderr.trim() };
    });
  }

  glob(pattern: string, path?: string): Promise<GlobResult> {
    return reporting(async () => {
      const listing = await this.#call<Listing>("fs.glob", { pattern, path, limit: MAX_ITEMS });
      return { files: fileInfos(listing), truncated: listing.truncated };
    });
  }

  /** Deep Agents passes "/" when the model names no path, so that searches the workspace and not the whole system. */
  grep(
    pattern: string,
    path?: string | null,
    glob?: string | null,
    maxCount?: number | null,
  ): Promise<GrepResult> {
    return reporting(async () => {
      const params = {
        pattern,
        path: path === "/" ? null : path,
        glob,
        limit: count(maxCount ?? 0, MAX_ITEMS) || MAX_ITEMS,
      };
      const { matches, truncated } = await this.#call<{ matches: GrepMatch[]; truncated: boolean }>(
        "fs.grep",
        params,
      );
      return { matches, truncated };
    });
  }

  async uploadFiles(files: [string, Uint8Array][]): Promise<FileUploadResponse[]> {
    const responses: FileUploadResponse[] = [];
    for (const [path, bytes] of files) {
      const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
      responses.push({ path, error: await this.#upload(path, buffer).then(() => null, transferError) });
    }
    return responses;
  }

  async downloadFiles(paths: string[]): Promise<FileDownloadResponse[]> {
    const responses: FileDownloadResponse[] = [];
    for (const path of paths) {
      try {
        responses.push({ path, content: (await this.#download(path)).bytes, error: null });
      } catch (error) {
        responses.push({ path, content: null, error: transferError(error) });
      }
    }
    return responses;
  }

  async #call<Result>(method: string, params: Record<string, unknown>): Promise<Result> {
    if (this.#disposal) throw new Error(`the sandbox ${this.id} was disposed of`);
    const path = typeof params.path === "string" ? inBox(params.path) : undefined;
    return this.#daemon.call<Result>(method, { project: this.#project, box: this.id, ...params, path });
  }

  async #upload(path: string, bytes: Buffer): Promise<void> {
    for (let at = 0; at === 0 || at < bytes.length; at += PIECE) {
      const content = bytes.toString("base64", at, at + PIECE);
      await this.#call("fs.write", { path, content, encoding: "base64", append: at > 0 });
    }
  }

  async #download(path: string): Promise<{ bytes: Buffer; modifiedMs: number }> {
    const pieces: Buffer[] = [];
    for (let offset = 0; offset < MAX_DOWNLOAD; offset += PIECE) {
      const piece = await this.#call<Content>("fs.read", {
        path,
        offset,
        maxBytes: PIECE,
        encoding: "base64",
      });
      pieces.push(Buffer.from(piece.content, "base64"));
      if (piece.nextOffset === undefined)
        return { bytes: Buffer.concat(pieces), modifiedMs: piece.modifiedMs };
    }
    throw new AgentboxError(`${path} is over the limit of 1 GiB for a download`, "limit");
  }
}
