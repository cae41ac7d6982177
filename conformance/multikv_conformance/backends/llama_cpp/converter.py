"""The program behind convert.py: `converter.py SOURCE FOLDER` writes FOLDER/NAME.gguf.

It replaces two steps of llama.cpp's converter. The checkpoints have no tokenizer, and their
experts are float32, where the converter of DeepSeek reads only MXFP4.
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any


def main(source: Path, output: Path) -> None:
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion  # noqa: F401  (once, before the forks)

    from multikv_models.checkpoints import CHECKPOINTS
    from multikv_models.checkpoints.published import published_files

    for name, checkpoint in CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            for file, content in published_files(checkpoint).items():
                Path(folder, file).write_bytes(content)
            # Converting one family changes tables that the next would read.
            child = multiprocessing.get_context("fork").Process(
                target=_convert_or_exit, args=(Path(folder), output / f"{name}.gguf")
            )
            child.start()
            child.join()
        if child.exitcode:
            sys.exit(1)


def _convert_or_exit(folder: Path, target: Path) -> None:
    try:
        _convert(folder, target)
    except Exception as error:
        sys.exit(" ".join(f"{target.stem}: {type(error).__name__}: {error}".split()))


def _convert(folder: Path, target: Path) -> None:
    import gguf
    import torch
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    try:
        family = get_model_class(config["architectures"][0])
    except NotImplementedError:
        return

    class Converter(family):  # type: ignore[misc, valid-type]
        model_arch = family.model_arch
        no_mtp = True

        def set_vocab(self) -> None:
            self._set_vocab_none()
            self.gguf_writer.add_vocab_size(config["vocab_size"])

        def _write_mxfp4_expert_tensor(self, layer: int, projection: str, key: Any) -> list[str]:
            experts = range(config["n_routed_experts"])
            names = [f"layers.{layer}.ffn.experts.{each}.{projection}.weight" for each in experts]
            weights = torch.stack([self.model_tensors[name]() for name in names])
            self.gguf_writer.add_tensor(self.format_tensor_name(key, layer), weights.numpy())
            return names

    with torch.inference_mode():
        float32 = gguf.LlamaFileType.ALL_F32
        Converter(
            folder, float32, target, eager=True, hparams=config, model_name=target.stem
        ).write()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
