"""A stand-in KV connector, which vLLM's own factory loads. It moves no bytes.

By default it is a store of whole blocks that loads asynchronously. `synchronous` loads within the
step, and `prefill_decode` receives a whole prompt with every group, as NIXL does.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


@dataclass
class Loads(KVConnectorMetadata):  # type: ignore[misc]
    """For each request: the tokens to load from and to, its blocks, and whether the step waits."""

    begun: dict[str, tuple[int, int, tuple[list[int], ...], bool]] = field(default_factory=dict)


class StandInConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """The adapter tells it the groups and who is `running`, and takes the blocks in `sends`."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None  # the worker's half

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.keeps: set[str] = set()
        self.unit, self.is_even = 1, True
        self.running: Container[str] = ()
        self.sends: dict[str, tuple[list[int], ...]] = {}
        self.spent: set[str] = set()  # requests that have nothing more to load
        self._settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._kind = self._settings.get("connector")
        self._starts: dict[str, int] = {}
        self._finished: set[str] = set()
        self._loads = Loads()

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """It restores a state that lags behind, and not a second kind of full attention."""
        return self._kind == "prefill_decode" and self.keeps <= {"all", "state"} and self.is_even

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        if self._kind == "prefill_decode":
            return self._kv_cache_config.transfer_group_ids
        return super().get_loaded_kv_cache_group_ids(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(request.kv_transfer_params["remote"]) and self._kind != "synchronous"

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int | None, bool]:
        name, remote = request.request_id, request.kv_transfer_params["remote"]
        is_first, self._starts[name] = name not in self._starts, computed
        if not remote or name in self.spent:
            return 0, False
        if is_first and "slow_lookup" in self._settings:
            return None, False
        end = min(remote, request.num_tokens - 1) // self.unit * self.unit
        if self._kind == "prefill_decode":  # only full attention can run its last token twice
            end = request.num_prompt_tokens - (self.keeps != {"all"})
        return max(end - computed, 0), end > computed and self._kind != "synchronous"

    def update_state_after_alloc(self, request: Any, blocks: Any, tokens: int) -> None:
        if tokens:
            name, ordered = request.request_id, self._kind == "synchronous"
            start = self._starts[name]
            self._loads.begun[name] = start, start + tokens, blocks.get_block_ids(), ordered
        if self._kind == "prefill_decode":
            self.spent.add(request.request_id)

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        loads, self._loads = self._loads, Loads()
        return loads

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """A store also saves what an aborted request has computed."""
        name, status = request.request_id, request.status.name
        assert name not in self._finished, f"the connector is told twice that {name} has finished"
        self._finished.add(name)
        is_whole = status in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        is_saved = status == "FINISHED_ABORTED" and self._kind != "prefill_decode"
        sends = request.kv_transfer_params["sends"] and self._kv_transfer_config.is_kv_producer
        if sends and (is_whole or (is_saved and name in self.running)):
            self.sends[name] = block_ids
        return name in self.sends, None
