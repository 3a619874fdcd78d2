"""A black-box check, over HTTP, of whether two callers of one server are isolated from each other."""

from kvguard.audit.findings import Finding, Report, Verdict
from kvguard.audit.run import run_audit
from kvguard.audit.settings import AuditError, Caller, Settings

__all__ = ["AuditError", "Caller", "Finding", "Report", "Settings", "Verdict", "run_audit"]
