"""Any model of transformers on any backend's store."""

from multikv_models.cache.store_cache import StoreCache

__all__ = ["StoreCache"]
