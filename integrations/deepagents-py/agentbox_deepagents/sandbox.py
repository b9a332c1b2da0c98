"""A box as a sandbox backend of LangChain Deep Agents."""

# deepagents is not installed where the linters run.
# mypy: disable-error-code="import, misc"

import re
from datetime import datetime, timezone

from deepagents.backends import protocol

from .client import AgentboxError, Box, Json

MAX_ITEMS = 20000
MAX_WINDOW = 1 << 20
MAX_MEDIA = 10 << 20
# The files that a model is given whole.
MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|hei[cf]|mp3|wav|aiff|aac|ogg|flac|mp4|webm|mpe?g|mov|pdf)$", re.I)
TRANSFER_ERRORS = {
    "not-found": "file_not_found",
    "denied": "permission_denied",
    "is-folder": "is_directory",
    "not-folder": "invalid_path",
    "usage": "invalid_path",
}


def file_infos(listing: Json) -> list[protocol.FileInfo]:
    return [
        protocol.FileInfo(
            path=entry["path"] + ("/" if entry["type"] == "folder" else ""),
            is_dir=entry["type"] == "folder",
            size=entry["size"],
            modified_at=datetime.fromtimestamp(
                min(max(entry["modifiedMs"] / 1000, 0), 1e11), timezone.utc
            ).isoformat(),
        )
        for entry in listing["entries"]
    ]


def in_box(path: str) -> str:
    """Deep Agents keeps long results and old messages in folders of /, where only root may write."""
    return re.sub(r"^(?=/(large_tool_results|conversation_history)(/|$))", "/var/tmp/deepagents", path)


class AgentboxSandbox(protocol.SandboxBackendProtocol):
    """What the daemon refuses goes to the model as an error; a lost connection is raised."""

    def __init__(self, box: Box, *, timeout: float = 600, max_output: int = 32 << 10) -> None:
        self.box, self.timeout, self.max_output = box, timeout, max_output

    @property
    def id(self) -> str:
        return self.box.name

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        seconds = self.timeout if timeout is None else timeout
        try:
            result = self.box.call(
                "exec", command=command, timeout=seconds or None, maxOutput=self.max_output
            )
        except AgentboxError as error:
            return protocol.ExecuteResponse(output=f"agentbox: {error}", exit_code=125)
        output = result["stdout"]
        for part in (result["stderr"], f"[timed out after {seconds} s]" if result["timedOut"] else ""):
            output += ("\n" if part and output and not output.endswith("\n") else "") + part
        return protocol.ExecuteResponse(
            output=output, exit_code=result["exitCode"], truncated=result["truncated"]
        )

    def ls(self, path: str) -> protocol.LsResult:
        try:
            listing = self.box.call("fs.ls", path=in_box(path), limit=MAX_ITEMS)
        except AgentboxError as error:
            return protocol.LsResult(error=str(error))
        if listing["truncated"]:
            return protocol.LsResult(error=f"{path} has over {MAX_ITEMS} entries; use glob")
        return protocol.LsResult(entries=file_infos(listing))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        try:
            if MEDIA.search(file_path):
                return self._read_media(file_path)
            return self._read_lines(file_path, max(offset, 0), max(limit, 0))
        except AgentboxError as error:
            return protocol.ReadResult(error=str(error))

    def _read_media(self, path: str) -> protocol.ReadResult:
        result = self.box.call("fs.read", path=in_box(path), encoding="base64", maxBytes=MAX_MEDIA)
        if "nextOffset" in result:
            return protocol.ReadResult(error=f"{path} is over the limit of 10 MiB for a model")
        return protocol.ReadResult(file_data=protocol.FileData(content=result["content"], encoding="base64"))

    def _read_lines(self, path: str, offset: int, limit: int) -> protocol.ReadResult:
        result = self.box.call("fs.read", path=in_box(path), offset=offset, limit=limit, maxBytes=MAX_WINDOW)
        content = result["content"] + (
            "[... the rest of this line is cut ...]" if result["truncated"] else ""
        )
        data = protocol.FileData(content=content, encoding="utf-8")
        if result["lines"]:
            return protocol.ReadResult(
                file_data=data,
                start_line=offset + 1,
                end_line=offset + result["lines"],
                total_lines=result.get("totalLines"),
                next_offset=result.get("nextOffset"),
            )
        if limit and result.get("totalLines"):
            return protocol.ReadResult(error=f"{path} has only {result['totalLines']} lines")
        return protocol.ReadResult(file_data=data, no_lines_requested=not limit)

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self.box.upload(in_box(file_path), content.encode(errors="replace"))
        except AgentboxError as error:
            return protocol.WriteResult(error=str(error))
        return protocol.WriteResult(path=file_path)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        try:
            result = self.box.call(
                "fs.edit", path=in_box(file_path), old=old_string, new=new_string, all=replace_all
            )
        except AgentboxError as error:
            return protocol.EditResult(error=str(error))
        return protocol.EditResult(path=file_path, occurrences=result["replacements"])

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            result = self.box.call("exec", argv=["rm", "-r", "--", in_box(file_path)])
        except AgentboxError as error:
            return protocol.DeleteResult(error=str(error))
        if result["exitCode"]:
            return protocol.DeleteResult(error=result["stderr"].strip())
        return protocol.DeleteResult(path=file_path)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        """By the protocol, a bare name matches at any depth, and a leading slash means the search's root."""
        pattern = pattern if "/" in pattern else f"**/{pattern}"
        try:
            root = in_box(path) if path else self.box.workspace
            listing = self.box.call("fs.glob", pattern=pattern, path=root, limit=MAX_ITEMS)
        except AgentboxError as error:
            return protocol.GlobResult(error=str(error))
        files = [info for info in file_infos(listing) if not info["is_dir"]]
        return protocol.GlobResult(matches=files, truncated=listing["truncated"])

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        limit = min(max_count or MAX_ITEMS, MAX_ITEMS)
        try:
            result = self.box.call(
                "fs.grep", pattern=pattern, path=path and in_box(path), glob=glob, limit=limit
            )
        except AgentboxError as error:
            return protocol.GrepResult(error=str(error))
        return protocol.GrepResult(matches=result["matches"], truncated=result["truncated"])

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        responses = [protocol.FileUploadResponse(path=path) for path, _ in files]
        for response, (path, content) in zip(responses, files):
            try:
                self.box.upload(in_box(path), content)
            except AgentboxError as error:
                response.error = TRANSFER_ERRORS.get(error.kind or "", str(error))
        return responses

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        responses = [protocol.FileDownloadResponse(path=path) for path in paths]
        for response in responses:
            try:
                response.content = self.box.download(in_box(response.path))
            except AgentboxError as error:
                response.error = TRANSFER_ERRORS.get(error.kind or "", str(error))
        return responses
