"""The transformers `Cache`: each row of a batch is a request, and each forward pass a step."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor

from multikv_contract import (
    Backend,
    BadInput,
    Chunk,
    EventRefused,
    Layout,
    Options,
    OutOfTurn,
    Policy,
    RollbackTooFar,
    Step,
    Topology,
    Unsupported,
)
from multikv_models.cache.anatomy import Anatomy, Model
from multikv_models.cache.parts import Watched
from multikv_models.cache.transfer import Transfer
from multikv_models.forward.config import version_advice

_REQUESTS = 8
_DRAFTS = 64
_NO_TOKEN = 2**30  # above every vocabulary
_WHOLE = 16  # `taps` takes a state for every token, so states cross a longer step at its ends


class StoreCache(Watched):
    """A cache for `model` that keeps everything in a pool of `backend`'s.

    Before each call of the model it reads the requests' rows and states from the store, and
    afterwards it writes the new ones and drops its tensors. Without `memory_bytes`, the pool holds
    eight requests of `max_len` tokens. docs/transformers.md says what is refused.
    """

    _requests: list[str]
    _prompt: list[int]

    def __init__(
        self,
        model: Model,
        backend: Backend,
        *,
        max_len: int = 2048,
        memory_bytes: int | None = None,
        block_tokens: int = 16,
        policy: Policy = "published",
        layout: Layout = "block",
    ) -> None:
        sizes = {"max_len": max_len, "memory_bytes": memory_bytes, "block_tokens": block_tokens}
        for field, size in sizes.items():
            if size is not None and (not isinstance(size, int) or size < 1):
                raise BadInput(f"must be a whole number above 0, not {size!r}", field)
        if isinstance(backend, str | type):
            raise BadInput("must be a backend, such as OptimizedBackend()", "backend")
        self._family = model.config.model_type
        try:
            self._anatomy = Anatomy(model, chunks=False)
        except Unsupported as refusal:
            cause = f"{self._family} cannot run on a store: {refusal}{version_advice()}"
            raise Unsupported(cause) from None
        super().__init__(model.config)
        topology = self._anatomy.topology(self._family, [block_tokens])
        rewinds = not self._anatomy.states  # a pass shows a state only after its last token
        options = Options(
            policy=policy,
            layout=layout,
            memory_bytes=memory_bytes or 2**48,
            max_len=max_len,
            step_tokens=max_len,
            prefix_caching=rewinds,
            draft_tokens=_DRAFTS if rewinds else 0,
        )
        self._options = options if memory_bytes else _with_room(backend, topology, options)
        self._backend, self._plan = backend, backend.plan(topology, self._options)
        index = backend.index(topology, self._plan)
        memory = torch.empty(self._options.memory_bytes, dtype=torch.uint8, device=backend.device)
        self._store = backend.store(topology, self._plan, index, memory)
        self._transfer = Transfer(self._anatomy, index, self._store, backend.device)
        self._serials = count()
        self.reset()
        hooks = [
            model.register_forward_pre_hook(_hook(self._before), with_kwargs=True),
            model.register_forward_hook(_hook(self._after), with_kwargs=True),
        ]
        for hook in hooks:
            weakref.finalize(self, hook.remove)

    def admit(self, prompt: Tensor | Sequence[int]) -> int:
        """Ends the current requests and starts one. Returns its prefix hit, in tokens.

        Pass the whole prompt to `generate` as usual: it computes only what follows the hit.
        """
        ids = torch.as_tensor(prompt)
        if ids.dim() == 0 or ids.numel() != ids.shape[-1]:
            raise BadInput(f"must be one sequence, not of shape {list(ids.shape)}", "prompt")
        self._require_idle()
        self._end()
        request, tokens = self._new_name(), ids.flatten().tolist()
        self._length = self._hit = self._allocator.admit(request, tokens)
        self._requests, self._prompt = [request], tokens
        return self._hit

    def preempt(self) -> None:
        """Releases the requests' blocks, until `resume`."""
        self._settle()
        for request in self._requests:
            self._allocator.preempt(request)
        self._length, self._preempted = 0, bool(self._requests)

    def resume(self) -> int:
        """Returns the tokens that are still cached. `generate` computes the others again."""
        if not self._preempted:
            raise OutOfTurn("the cache is not preempted")
        try:
            hits = {self._allocator.resume(request) for request in self._requests}
        except EventRefused:
            hits = set()
        if len(hits) == 1:
            self._length, self._preempted = hits.pop(), False
        else:
            self._end()  # the rows of a batch have one length
        return self._length

    def reset(self) -> None:
        """Forgets every request and every cached prefix."""
        self._allocator = self._backend.allocator(self._plan, self._options)
        self._requests = []
        self._step: Step | None = None
        self._anatomy.restore(self, [], 0)
        self._end()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length if self._step is None else super().get_seq_length(layer_idx)

    @property
    def is_initialized(self) -> bool:
        return self._length > 0 if self._step is None else super().is_initialized

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return not self._anatomy.states

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._require_step()
        return super().update(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Tensor:
        self._require_step()
        return super().update_conv_state(*args, **kwargs)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on the last tokens of each pass are drafts, which `crop` can drop."""
        if not self.is_croppable:
            raise Unsupported(f"assisted decoding cannot roll back the states of {self._family}")
        self._drafting = True

    def crop(self, tokens_to_remove: int) -> None:
        if not -self._drafts <= tokens_to_remove <= 0:
            raise RollbackTooFar(
                f"crop({tokens_to_remove}): only drafts of assisted decoding can be dropped, "
                f"and there are {self._drafts}"
            )
        self._settle(-tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._requests)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """The chosen rows go on as forks, which share their blocks."""
        self._settle()
        parents = self._requests
        if parents:
            rows = torch.arange(len(parents))[torch.as_tensor(indices).cpu()].tolist()
            children = [self._new_name() for _ in rows]
            for row, child in zip(rows, children, strict=True):
                self._allocator.fork(parents[row], child)
            for parent in parents:
                self._allocator.free(parent)
            self._requests = children

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Unsupported("a StoreCache cannot be copied or saved; `admit` reuses a prefix")

    def _before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._settle()
        rows = self._tokens(args, kwargs)
        is_new = not self._requests
        drafts = min(len(rows[0]) - 1, _DRAFTS) if self._drafting else 0
        try:
            for tokens in rows if is_new else ():
                request = self._new_name()
                self._allocator.admit(request, tokens[:1])  # one token cannot hit
                self._requests.append(request)
            pairs = zip(self._requests, rows, strict=True)
            step = self._allocator.step([Chunk(name, tuple(own), drafts) for name, own in pairs])
        except EventRefused:
            if is_new:
                self._end()
            raise
        self._step, self._drafts = step, drafts
        first = _within(step, range(2)) if self._is_long(step) else step
        self._store.begin(first)
        self._anatomy.restore(self, self._transfer.load(first), self._length)

    def _after(self, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        step = self._require_step()
        end, tokens = step.ends[0], step.ends[0] - self._length
        added = self._anatomy.extract(self, self._length, end)
        step = replace(step, copies=())
        if is_long := self._is_long(step):
            self._store.begin(step)
        self._transfer.save_rows(added)
        if is_long:
            self._store.begin(_within(step, range(tokens - 1, tokens)))
            tokens = 1
        last = {(row + 1) * tokens - 1: kept for row, kept in enumerate(added)}
        self._transfer.save_states(len(added) * tokens, last)
        self._anatomy.restore(self, [], 0)
        self._length, self._step = end, None

    def _tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[int]]:
        """What the allocator files each row under: its ids, if they alone decide its contents."""
        ids = args[0] if args else kwargs.get("input_ids")
        given = kwargs.get("inputs_embeds") if ids is None else ids
        if given is None or given.dim() < 2 or not given.numel():
            raise BadInput("must be [batch, tokens], with a token at least", "input_ids")
        batch, tokens = given.shape[:2]
        if self._preempted:
            raise OutOfTurn("the cache is preempted; call `resume` first")
        if self._requests and batch != len(self._requests):
            cause = f"has {batch} rows, and the cache {len(self._requests)}; `reset` empties it"
            raise BadInput(cause, "input_ids")
        promised = self._prompt[self._length : self._length + tokens]
        if promised and (ids is None or ids[:, : len(promised)].tolist() != [promised] * batch):
            raise BadInput("is not the prompt that was admitted", "input_ids")
        others = {key: value for key, value in kwargs.items() if value is not None}
        if self._is_unpadded(others.get("attention_mask"), others.get("position_ids"), tokens):
            others.pop("attention_mask", None)
        usual = torch.arange(self._length, self._length + tokens)
        if "position_ids" in others and (others["position_ids"].cpu() == usual).all():
            del others["position_ids"]
        plain = (v is ids or v is self or isinstance(v, int) for v in (*args, *others.values()))
        if ids is not None and all(plain):
            return list(ids.tolist())
        return [[_NO_TOKEN + next(self._serials)] * tokens for _ in range(batch)]

    def _is_unpadded(self, mask: object, positions: Tensor | None, tokens: int) -> bool:
        """Refuses a mask or positions that do not continue what is cached."""
        other = f"does not follow the {self._length} tokens in the cache; `admit` or `reset` it"
        if mask is None:
            if positions is not None and positions.dim() == 2 and positions.min() < self._length:
                raise BadInput(other, "position_ids")
            return True
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            return False
        if mask.shape[1] != self._length + tokens:
            raise BadInput(other, "attention_mask")
        if not mask[:, : self._hit].all():
            raise BadInput("hides tokens of the prefix hit", "attention_mask")
        if not mask.all() and any(rows.stream for rows in self._anatomy.rows):
            raise Unsupported(f"the indexer of {self._family} cannot take a padded batch")
        return bool(mask.all())

    def _is_long(self, step: Step) -> bool:
        return bool(self._anatomy.states) and step.ends[0] - step.starts[0] > _WHOLE

    def _new_name(self) -> str:
        return f"sequence {next(self._serials)}"

    def _settle(self, rejected: int = 0) -> None:
        self._require_idle()
        for request in self._requests if self._drafts else ():
            self._allocator.rollback(request, rejected)
        self._length, self._drafts = self._length - rejected, 0

    def _end(self) -> None:
        for request in self._requests:
            self._allocator.free(request)
        self._requests = []
        self._prompt = []
        self._length = self._hit = self._drafts = 0
        self._preempted = self._drafting = False

    def _require_idle(self) -> None:
        if self._step is not None:
            raise OutOfTurn("a forward pass did not finish, so the cache needs a `reset`")

    def _require_step(self) -> Step:
        if self._step is None:
            raise OutOfTurn("a StoreCache works only in a call `model(...)` of its own model")
        return self._step


def _hook(method: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> Callable[..., None]:
    """Calls a cache's method when the model is given that cache, and does not keep it alive."""
    weak = weakref.WeakMethod(method)

    def hook(_model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], *_: object) -> None:
        bound: Any = weak()
        if bound and any(value is bound.__self__ for value in (*args, *kwargs.values())):
            bound(args, kwargs)

    return hook


def _with_room(backend: Backend, topology: Topology, options: Options) -> Options:
    plan = backend.plan(topology, options)
    memory = sum(
        (group.block_bytes or plan.block_bytes or 0) * (_REQUESTS * group.blocks_per_request + 2)
        for group in plan.groups
    )
    return replace(options, memory_bytes=memory)


def _within(step: Step, tokens: range) -> Step:
    """The step of only these tokens of each chunk. The chunks have one length."""
    length = step.ends[0] - step.starts[0]
    chosen = [chunk * length + token for chunk in range(len(step.starts)) for token in tokens]
    return replace(
        step,
        starts=[start + tokens.start for start in step.starts],
        ends=[start + tokens.stop for start in step.starts],
        slots=[slots[chosen] for slots in step.slots],
    )
