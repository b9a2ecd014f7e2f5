"""Finds the files and the vocabulary of a model that a user names, without loading its weights."""

from functools import partial
from pathlib import Path

from seqsmith.config.fields import is_hub_name
from seqsmith.config.schema import Format
from seqsmith.convert.hf.config import NOTICES, read_json
from seqsmith.convert.hf.tokenizer import read_tokenizer
from seqsmith.convert.marian.options import read_vocabularies, vocabulary_files
from seqsmith.utils import UserError, log
from seqsmith.vocab import Vocabulary, load_vocabulary

_DESCRIPTIONS = ["config.json", "generation_config.json", "tokenizer*.json", "vocab.*", "merges.txt", "*.spm"]
_DESCRIPTIONS += ["added_tokens.json", "*.index.json", "special_tokens_map.json", "chat_template.jinja"]
_DESCRIPTIONS += ["spiece.model", "sentencepiece.bpe.model", "README.md", *NOTICES]


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    log.info(f"{name} is not a path here, so it is taken from Hugging Face.")
    repository, _, revision = name.partition("@")
    download = partial(snapshot_download, repository, revision=revision or None, ignore_patterns=["*/*"])
    try:
        for files in (["model*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],):
            folder = Path(download(allow_patterns=_DESCRIPTIONS + files))
            if not files or any(folder.glob(files[0])):
                break
    except Exception as error:  # The hub and its HTTP client each have exceptions of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} does not exist here, and Hugging Face did not give it: {reason}") from None
    return folder


def locate(name: Path, weights: bool = True) -> tuple[Path, Format | None]:
    """Return a model's file or folder, and its format if that is not ours. A Hugging Face name is downloaded."""
    path = name.expanduser() if name.parts[:1] == ("~",) else name
    if is_hub_name(name):
        path = _download(name.as_posix(), weights)
    if path.suffix.lower() == ".npz" and path.is_file():
        return path, "marian"
    if not path.is_dir() or (path / "checkpoint.json").exists() or (path / "checkpoints").exists():
        return path, None
    if (path / "config.json").exists():
        return path, "ctranslate2" if (path / "model.bin").exists() else "hf"
    models = [path / "model.npz"] if (path / "model.npz").exists() else list(path.glob("*.npz"))
    return (models[0], "marian") if len(models) == 1 else (path, None)


def open_vocabulary(name: Path) -> Vocabulary:
    """Open a vocabulary file, or the vocabulary of any model."""
    path, kind = locate(name, weights=False)
    if kind == "marian":
        return read_vocabularies(vocabulary_files(path), path.parent)
    return read_tokenizer(path, read_json(path / "config.json"))[0] if kind == "hf" else load_vocabulary(path)
