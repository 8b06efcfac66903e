"""Diagnosis: findings, the reward ledger and differences between episodes."""

from epviz.checks.differences import diff
from epviz.checks.findings import Finding
from epviz.checks.scan import check

__all__ = ["Finding", "check", "diff"]
