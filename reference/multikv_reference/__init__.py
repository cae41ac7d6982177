"""Each level, slow and obviously right. Read it as the specification."""

from multikv_reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
