"""The ways that a call or a job fails."""

from __future__ import annotations


class CreelError(Exception):
    """The base of every error that comes from a cluster, or from looking for one."""


class Unreachable(CreelError):
    """No resource manager replied, so the call may or may not have taken effect."""


class Refused(CreelError):
    """The resource manager said no. `code` is stable, and `field` names any that is at fault."""

    def __init__(self, detail: str, status: int = 0, code: str = "", field: str = "") -> None:
        super().__init__(f"{field}: {detail}" if field else detail)
        self.status, self.code, self.field = status, code, field


class JobFailed(CreelError):
    """A job ended, and did not succeed."""
