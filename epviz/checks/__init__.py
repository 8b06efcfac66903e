"""Diagnosis: findings, the reward ledger and differences between episodes."""

from epviz.checks.checking import check
from epviz.checks.differences import diff
from epviz.checks.findings import Finding

__all__ = ["Finding", "check", "diff"]
