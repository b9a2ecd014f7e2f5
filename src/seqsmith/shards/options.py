"""The settings of `split` and `mask`. They keep the names that ColossalAI's scripts gave them."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from seqsmith.errors import UserError
from seqsmith.settings.schema import MAX_SEQ_LEN, Encoding, File, FileOrName, Section, optional
from seqsmith.text.paths import expand


class ShardSettings(Section):
    input_path: File = Field(description="A file, a folder or a glob.")
    output_path: File = Field(description="The folder to write. The same command again completes it.")
    encoding: Encoding = Field(default="utf-8", description="Encoding of the input.")
    worker: int | None = optional("Processes to use; by default one for each core.", gt=0, le=4096)
    scheduler: str | None = optional("The address of a Dask scheduler whose workers see the same files.")

    def input_files(self) -> list[Path]:
        """Less any shards of an earlier run that lie among them."""
        if self.worker and self.scheduler:
            raise UserError("--worker would have no effect, because the cluster at --scheduler has its own workers")
        found = expand([self.input_path], say_skipped=True)
        files = [file for file in found if not file.resolve().is_relative_to(self.output_path.resolve())]
        # Only shards that were written here may be passed over. Anything else is the user's text.
        if len(files) < len(found) and not (self.output_path / ".seqsmith-shards").exists():
            files = []
        if not files:
            raise UserError("--output_path holds the input, so the shards would be read as input too")
        return files


class SplitSettings(ShardSettings):
    shard: int = Field(default=100, gt=0, le=1_000_000, description="How many shards to write.")
    text_key: str | None = optional("The field of a JSON record that holds its text, if not content or text.")


class MaskSettings(ShardSettings):
    tokenizer_path: FileOrName = Field(description="A Hugging Face tokenizer's folder or name, or any vocabulary.")
    seq_len: int = Field(default=512, gt=2, le=MAX_SEQ_LEN, description="Tokens in a row, CLS and SEP included.")
    max_predictions_per_seq: int = Field(default=80, gt=0, description="The most tokens chosen in a row.")
    dupe_factor: int = Field(default=1, gt=0, le=1000, description="Copies of each row, each masked afresh.")
    seed: int = Field(default=1, ge=0, lt=2**63, description="Seeds the masks and the order of rows.")
    dictionary: File | None = optional("More Chinese words, one a line, in jieba's format.")
    backend: Literal["python", "c++"] | None = optional("Accepted for ColossalAI's sake: there is one back end.")
