"""Writes a model for another tool. The folder appears only once it is whole and has passed its check."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import get_args

from seqsmith.config.schema import Format, Quantization
from seqsmith.convert import checks
from seqsmith.convert import ctranslate2 as ctranslate2
from seqsmith.convert.adapter import LoraExport
from seqsmith.convert.card import write_card
from seqsmith.convert.hf import writing as hf
from seqsmith.convert.hf.tokenizer import takes_raw_text
from seqsmith.convert.loading import as_portable, from_checkpoint, open_model
from seqsmith.convert.marian import npz as marian
from seqsmith.utils import UserError, log
from seqsmith.utils.files import atomic_folder, require_empty_folder
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary

_LIBRARIES = {"hf": "transformers", "peft": "peft", "ctranslate2": "ctranslate2", "marian": "pymarian"}


def export_model(model: str | PathLike[str], format: Format, out: Path, quantization: Quantization | None) -> Path:
    """Write `model` to the new folder `out`, for transformers (hf), PEFT, CTranslate2 or Marian."""
    if format not in _LIBRARIES:
        raise UserError(f"--format is one of {', '.join(_LIBRARIES)}, not {format}")
    if quantization and (format != "ctranslate2" or quantization not in get_args(Quantization)):
        raise UserError(f"--quantization is for ctranslate2, and is one of {', '.join(get_args(Quantization))}")
    require_empty_folder(out)
    checkpoint, library = open_model(model), _LIBRARIES[format]
    lora = LoraExport(checkpoint) if format == "peft" else None
    if format in ("hf", "peft"):
        checkpoint = hf.with_languages_last(checkpoint)
    ours = from_checkpoint(checkpoint, "cpu", "fp32")
    portable = as_portable(hf.with_languages_last(lora.base) if lora else checkpoint)
    with atomic_folder(out) as folder:
        if lora:
            class_name, target, raw = hf.write_model(portable, folder, True), "PEFT", takes_raw_text(ours.vocab)
            # It is loaded first, because transformers would add an adapter that it finds in the folder.
            stock = find_spec(library) and checks.stock_model(lora.original or folder, class_name)[0]
            lora.write(folder, class_name, out.name)
            verdict = stock and checks.in_peft(ours, folder, stock, on_original=bool(lora.original))
        elif format == "hf":
            target, raw = hf.write_model(portable, folder, bool(checkpoint.state)), takes_raw_text(ours.vocab)
            verdict = find_spec(library) and checks.in_transformers(ours, folder, target, checkpoint)
        elif format == "marian":
            marian.write_model(portable, folder)
            target, raw = "Marian", isinstance(ours.vocab.source, SentencePieceVocabulary)
            verdict = find_spec(library) and checks.in_marian(ours, folder)
        else:
            ctranslate2.write_model(portable, folder, quantization)
            target, raw = "CTranslate2", False
            verdict = checks.in_ctranslate2(ours, folder, exact=quantization is None)
        write_card(checkpoint, ours, format, folder, out.name)
    absent = "too old for it" if find_spec(library) else "not installed"
    log.info(f"Wrote {out}, for {target}.")
    log.info(f"Checked in {library}: {verdict}." if verdict else f"It was not checked, because {library} is {absent}.")
    if not raw:
        log.info(f"It takes text in pieces, as `seqsmith vocab encode {out} --pieces --source` prints them.")
    return out
