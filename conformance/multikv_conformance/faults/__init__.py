"""Faults that engines have shipped, each rebuilt as a small change to a correct backend.

The judges see only a backend, and never import this package.
"""

from multikv_conformance.faults.listing import FAULTS, Fault, faulty_backend, find_fault

__all__ = ["FAULTS", "Fault", "faulty_backend", "find_fault"]
