"""What `split` and `mask` share: their settings, named as in ColossalAI's scripts, and resumable writing of shards."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from seqsmith.config.fields import Encoding, File, FileOrName, Section, optional
from seqsmith.config.schema import MAX_SEQ_LEN
from seqsmith.data.readers.paths import expand_paths
from seqsmith.utils import UserError, log
from seqsmith.utils.files import atomic_file, file_lock, make_folder, write_atomic

# Our own files stay in one hidden folder, because other tools take every file in the output folder for a shard.
_PRIVATE = ".seqsmith-shards"


class ShardSettings(Section):
    input_path: File = Field(description="The file, folder or glob to read.")
    output_path: File = Field(description="The folder to write. If the command is stopped, run it again to finish.")
    encoding: Encoding = Field(default="utf-8", description="Encoding of the input.")
    worker: int | None = optional("Processes to use; by default one for each core.", gt=0, le=4096)
    scheduler: str | None = optional("The address of a Dask scheduler whose workers see the same files.")

    def input_files(self) -> list[Path]:
        """Return the input files, leaving out any shards that an earlier run wrote among them."""
        if self.worker and self.scheduler:
            raise UserError("--worker would have no effect, because the cluster at --scheduler has its own workers")
        found = expand_paths([self.input_path], say_skipped=True)
        files = [file for file in found if not file.resolve().is_relative_to(self.output_path.resolve())]
        # Files in the output folder may be skipped only if they are our shards. Otherwise they are the user's text.
        if not files or (len(files) < len(found) and not (self.output_path / _PRIVATE).exists()):
            raise UserError("--output_path holds the input, so the shards would be read as input too")
        return files


class SplitSettings(ShardSettings):
    shard: int = Field(default=100, gt=0, le=1_000_000, description="How many shards to write.")
    text_key: str | None = optional("The field of a JSON record that holds its text, if not content or text.")


class MaskSettings(ShardSettings):
    tokenizer_path: FileOrName = Field(description="A Hugging Face tokenizer's folder or name, or any vocabulary.")
    seq_len: int = Field(default=512, gt=2, le=MAX_SEQ_LEN, description="Tokens in a row, CLS and SEP included.")
    max_predictions_per_seq: int = Field(default=80, gt=0, description="The most tokens to mask in a row.")
    dupe_factor: int = Field(default=1, gt=0, le=1000, description="Copies of each row, each masked afresh.")
    seed: int = Field(default=1, ge=0, lt=2**63, description="Seeds the masks and the order of rows.")
    dictionary: File | None = optional("A file of more Chinese words, one on each line, in jieba's format.")
    backend: Literal["python", "c++"] | None = optional("Has no effect. Accepted because ColossalAI's script takes it.")


def writing_shard(path: Path) -> AbstractContextManager[Path]:
    # The temporary name is new each time, because a cluster may run the same job twice at once.
    return atomic_file(path, path.parent / _PRIVATE / "partial" / uuid.uuid4().hex)


@contextmanager
def shard_folder(folder: Path, suffix: str, settings: dict[str, Any], origins: Mapping[str, str]) -> Iterator[set[str]]:
    """Lock the folder and yield the names of its missing shards. `origins` maps each name to a digest of its input."""
    private = folder / _PRIVATE
    make_folder(private)
    with file_lock(private / "lock", f"another command is still writing to {folder}"):
        manifest = private / "manifest.json"
        present = {path.name for path in folder.glob(f"*{suffix}")}
        try:
            earlier = json.loads(manifest.read_bytes())
        except (FileNotFoundError, ValueError):
            earlier = {"settings": settings, "origins": {}}
        changed = [f"--{name} {old}" for name, old in earlier["settings"].items() if settings.get(name) != old]
        for name in sorted(present):
            if changed or name not in origins or earlier["origins"].get(name) != origins[name]:
                how = f"with {', '.join(changed)}" if changed else "from other input"
                raise UserError(f"{folder / name} was made {how}. Nothing was changed: give another --output_path.")
        write_atomic(manifest, json.dumps({"settings": settings, "origins": origins}, indent=1))
        shutil.rmtree(private / "partial", ignore_errors=True)
        (private / "partial").mkdir(exist_ok=True)
        if present:
            log.info(f"Skipping {len(present)} of {len(origins)} shards, which are finished.")
        try:
            yield origins.keys() - present
        finally:
            shutil.rmtree(private / "partial", ignore_errors=True)
