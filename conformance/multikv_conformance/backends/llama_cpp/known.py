from multikv_conformance.backends.candidate import Workaround

WORKAROUNDS: dict[str, Workaround] = {}
