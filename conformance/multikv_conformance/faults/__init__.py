"""Faults, most of them reported in engines, each made as a small change to a correct backend.

The judges see only a backend, and never import this package.
"""

from multikv_conformance.faults.listing import FAULTS, Fault, faulty_backend, find_fault

__all__ = ["FAULTS", "Fault", "faulty_backend", "find_fault"]
