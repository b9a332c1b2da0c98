"""agentbox for Python. Box needs only the standard library; the backend is in agentbox_deepagents.sandbox."""

from .client import AgentboxError, Box, Connection

__all__ = ["AgentboxError", "Box", "Connection"]
