"""Makes the vocabularies that Marian's flags name, and reads how they are cut and sampled."""

import io
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from sentencepiece import SentencePieceTrainer

from seqsmith.compat.flags import Flags, encoding, typed
from seqsmith.compat.sampling import sampling_rate, sampling_settings
from seqsmith.config import Flat
from seqsmith.data.text_sample import Sample
from seqsmith.utils import UserError, log
from seqsmith.utils.files import make_folder, write_atomic
from seqsmith.utils.lines import read_lines
from seqsmith.vocab import is_marian_list, learn_vocabulary, load_vocabulary
from seqsmith.vocab.lists import MarianVocabulary

_PIECES = 32_000  # in a SentencePiece model, unless --dim-vocabs says otherwise


def _sizes(flags: Flags) -> list[tuple[Path, int]]:
    """Return each side's vocabulary with the most entries that it may have, or 0 for any number."""
    sizes = [typed("--dim-vocabs", size, int) for size in flags["dim-vocabs"] or [0]]
    return list(zip(map(Path, flags["vocabs"]), (sizes[0], sizes[-1]), strict=True))


def _texts(flags: Flags, vocabulary: Path) -> Iterator[str]:
    for side in (side for side, name in enumerate(flags["vocabs"]) if Path(name) == vocabulary):
        for line in read_lines(Path(flags["train-sets"][0 if flags["tsv"] else side]), encoding(flags)):
            yield (line.partition("\t")[2 * side] if flags["tsv"] else line).strip()


def _learn_with_options(texts: Iterable[str], size: int, options: str) -> bytes:
    """Learn a SentencePiece model as Marian does, with the user's options for the trainer."""
    model = io.BytesIO()
    try:
        own = {name: value or "true" for name, _, value in (one[2:].partition("=") for one in shlex.split(options))}
        chosen: Flags = {"vocab_size": size, "bos_id": -1, "eos_id": 0, "unk_id": 1, "minloglevel": 2} | own
        SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **chosen)
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(f"no vocabulary can be learnt with --sentencepiece-options: {error}") from None
    return model.getvalue()


def make_vocabularies(flags: Flags) -> None:
    for path, size in _sizes(flags):
        if path.exists():
            continue
        log.info(f"Making the vocabulary {path}.")
        if path.suffix == ".spm":
            sample = (text for (text,) in Sample.of((text,) for text in _texts(flags, path)))
            if options := flags["sentencepiece-options"]:
                data = _learn_with_options(sample, size or _PIECES, options)
            else:
                data = learn_vocabulary(sample, "unigram", size or _PIECES).data
        else:
            data = MarianVocabulary.learn(_texts(flags, path), size or None).data
        make_folder(path.parent)
        write_atomic(path, data)


def vocabulary_settings(flags: Flags) -> Flat:
    """Return our settings for --dim-vocabs and --sentencepiece-alphas, once the vocabularies exist."""
    alphas = [typed("--sentencepiece-alphas", alpha, float) for alpha in flags["sentencepiece-alphas"] or []]
    vocabs, sizes, rates = [], [], []
    for (path, size), alpha in zip(_sizes(flags), [*alphas, 0, 0], strict=False):  # A side may have no alpha.
        vocabs.append(vocab := load_vocabulary(path))
        sizes.append(min(size or vocab.size, vocab.size))
        rates.append(sampling_rate(vocab, alpha) if alpha and path.suffix == ".spm" else 0)
    if sizes == (found := [vocab.size for vocab in vocabs]):
        return sampling_settings(*rates)
    if not all(map(is_marian_list, vocabs)):
        raise UserError(f"--dim-vocabs cuts only lists of tokens here. These have {found[0]} and {found[1]} entries.")
    return sampling_settings(*rates) | {"vocab.source_size": sizes[0], "vocab.size": sizes[1]}
