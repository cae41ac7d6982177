"""vLLM 0.35.0: without pinned memory, as under WSL, two block copies in one step go wild.

`copy_kv_cache_blocks_inplace` builds its table of sources, targets and sizes from a transposed
array, so numpy makes it column-major. `async_tensor_h2d` makes it row-major only on its way through
pinned memory. `_copy_runs_kernel` assumes that, and otherwise takes sizes for addresses.
Expected: a contiguous table.

Here a tensor only says that it is on a GPU, and the launch is recorded.
"""

import os
from collections import defaultdict
from unittest.mock import Mock, patch

os.environ["VLLM_TARGET_DEVICE"] = "empty"

import torch
from vllm.utils import torch_utils
from vllm.v1.worker import utils


class OnGpu(torch.Tensor):
    device = torch.device("cuda")


def main() -> int:
    layer = torch.zeros(2, 8, 16, dtype=torch.uint8)[0].as_subclass(OnGpu)
    launch = Mock()
    with (
        patch.object(torch_utils, "PIN_MEMORY", False),
        patch.multiple(
            utils,
            async_tensor_h2d=lambda data, device: torch_utils.async_tensor_h2d(data, "cpu"),
            _copy_runs_kernel=defaultdict(lambda: launch),
        ),
    ):
        utils.copy_kv_cache_blocks_inplace([layer], 8, [(1, 2), (3, 4)])
    runs = launch.call_args.args[0]
    if not runs.is_contiguous():
        target = int(runs.as_strided((runs.numel(),), (1,))[runs.shape[1]])
        print(
            f"FAULT: the table has the strides {runs.stride()}, so a copy goes to address {target}"
        )
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
