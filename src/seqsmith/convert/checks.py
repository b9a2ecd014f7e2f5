"""Runs an export in its own library beside the model that it came from, on a few made-up lines."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from seqsmith.checkpoint import Checkpoint
from seqsmith.convert.ctranslate2 import library
from seqsmith.convert.hf.conventions import special_tokens
from seqsmith.convert.hf.original import Original
from seqsmith.convert.hf.tokenizer import takes_raw_text
from seqsmith.convert.marian.options import companion
from seqsmith.inference.model import TrainedModel
from seqsmith.model.packed import Batch
from seqsmith.tasks import is_paired
from seqsmith.utils import UserError
from seqsmith.utils.sequences import Example
from seqsmith.vocab import Vocabulary
from seqsmith.vocab.paired import sides_of
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary

_TOLERANCE = 0.02  # nats, on one token
_QUANTISED_TOLERANCE = 0.5
_CPU = torch.device("cpu")


def _lines(vocab: Vocabulary) -> list[str]:
    """Return a few lines made of the vocabulary's own pieces, so that they suit any language."""
    usable = [token for token, text in enumerate(vocab.surfaces) if token not in vocab.controls and len(text) > 1]
    draws = np.random.default_rng(0).choice(usable or sorted(set(range(vocab.size)) - vocab.controls), (8, 6))
    lines = (" ".join(line.replace("\ufffd", "").split()) for line in vocab.decode(draws.tolist()))
    return [line for line in lines if line]


def _examples(model: TrainedModel) -> list[Example]:
    columns = [_lines(model.vocab.source), _lines(model.vocab)] if is_paired(model.settings) else [_lines(model.vocab)]
    encoded = (
        model.task.sliced(sides, model.task.room) for sides in model.task.encode(list(zip(*columns, strict=False)))
    )
    return [example for sides in encoded if all(sides) for example in model.task.scored(sides)]


def _verdict(ours: list[torch.Tensor], theirs: list[Any], what: str, exact: bool = True, of: str = "model") -> str:
    """Refuse values that differ by more than the tolerance, and otherwise say how close they are."""
    pairs = zip(ours, theirs, strict=True)
    gaps = torch.cat([(own - torch.as_tensor(other)).abs().flatten() for own, other in pairs])
    gap, how = (float(gaps.max()), "") if exact else (float(gaps.mean()), " on average")
    if not gap < (_TOLERANCE if exact else _QUANTISED_TOLERANCE):
        raise UserError(f"the export's {what} differ from the {of}'s by {gap:.3g}{how}, so it was not kept")
    return f"its {what} are within {gap:.1g} of the {of}'s{how}"


def _log_probabilities(model: TrainedModel, examples: list[Example]) -> list[torch.Tensor]:
    return [model.transformer.log_probabilities(Batch.of([example], _CPU))[0] for example in examples]


def stock_model(folder: Path, class_name: str) -> tuple[Any, Any, list[str]]:
    """Return a folder's model and tokenizer as transformers loads them, and the weights that it misses."""
    import transformers

    logging = transformers.utils.logging
    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # It would list the pooler, which is there on purpose, as unexpected.
    try:
        with torch.random.fork_rng([]):
            kind = getattr(transformers, class_name)
            stock, loading = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()
    return stock, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), loading["missing_keys"]


def _stock_log_probabilities(stock: Any, examples: list[Example], zero_start: bool) -> list[torch.Tensor]:
    found = []
    for example in examples:
        inputs = {"input_ids": torch.tensor(np.array([example.target]))}
        if example.source is not None:
            inputs = {"input_ids": torch.tensor(np.array([example.source])), "decoder_input_ids": inputs["input_ids"]}
            if zero_start and stock.config.model_type == "marian":
                inputs["decoder_input_ids"][0, 0] = stock.generation_config.decoder_start_token_id
        table = stock(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits[0].log_softmax(-1)
        found.append(table[np.arange(len(table)) if example.rows is None else example.rows, np.array(example.labels)])
    return found


def _refuse_changes(found: dict[str, Any], expected: dict[str, Any]) -> None:
    for name, value in expected.items():
        if found[name] != value:
            raise UserError(
                f"the export's {name} is {found[name]!r:.60}, and the original's {value!r:.60}, so it was not kept"
            )


def _compare_with_record(stock: Any, tokenizer: Any, original: Original, template: str | None) -> None:
    """Compare what transformers makes of the export with what the import recorded, which training does not change."""
    expected: dict[str, Any] = special_tokens(original.tokenizer) | {"chat_template": template}
    expected |= {name: original.tokenizer[name] for name in original.tokenizer.keys() & {"model_max_length"}}
    found = {name: getattr(tokenizer, name, None) for name in expected}
    if isinstance(found["chat_template"], dict):
        found["chat_template"] = found["chat_template"].get("default")
    if context := original.config.get("max_position_embeddings"):  # A run with longer examples may have raised it.
        expected["context length"] = context
        found["context length"] = min(context, stock.config.max_position_embeddings)
    _refuse_changes(found, expected)


def _behaviour(stock: Any, tokenizer: Any, original: Original) -> dict[str, Any]:
    """Return the generation settings of a model in transformers, and the tokens that it puts around a text."""
    found = {name: getattr(stock.generation_config, name, None) for name in original.generation.get("given", ())}
    # Without a class of its own, a language model's tokenizer is whatever transformers guesses.
    framed = original.tokenizer.get("tokenizer_class") or stock.config.is_encoder_decoder
    return found | {"empty text": tokenizer("")["input_ids"] if framed else None}


@torch.inference_mode()
def in_transformers(model: TrainedModel, folder: Path, class_name: str, checkpoint: Checkpoint) -> str:
    """Compare an export with the model here, and one of an imported model also with its original."""
    import transformers

    if not hasattr(transformers, class_name):
        return ""
    stock, tokenizer, missing = stock_model(folder, class_name)
    if missing:
        raise UserError(f"transformers finds {min(missing)} missing, so the export was not kept")
    examples, config, original = _examples(model), model.settings.model, Original(checkpoint.original)
    exported = _stock_log_probabilities(stock, examples, config.zero_start)
    verdicts = [_verdict(_log_probabilities(model, examples), exported, "log-probabilities")]
    if takes_raw_text(model.vocab):
        lines, source = _lines(model.vocab.source), model.vocab.source
        ids = tokenizer(lines, add_special_tokens=False)["input_ids"]
        for line, own, other in zip(lines, source.encode(lines), ids, strict=True):
            # The same pieces in another order, as `00 0` and `0 00`, are a tie that each library breaks in its own way.
            if sorted(own) != sorted(other):
                raise UserError(f"the exported tokenizer segments {line!r} differently, so the export was not kept")
        verdicts.append("its tokenizer gives the same pieces")
    if original.tokenizer and "seqsmith" not in original.config:
        _compare_with_record(stock, tokenizer, original, config.chat_template)
        kept = "special tokens, chat template and context length"
        if not checkpoint.state:  # Nothing has been trained, so the original must compute the same.
            behaviour = _behaviour(stock, tokenizer, original)
            del stock
            stock, tokenizer, _ = stock_model(checkpoint.path, class_name)
            _refuse_changes(behaviour, _behaviour(stock, tokenizer, original))
            before = _stock_log_probabilities(stock, examples, config.zero_start)
            verdicts[0] = _verdict(before, exported, "log-probabilities", of="original")
            kept = f"generation settings, {kept}"
        verdicts.append(f"its {kept} are the original's")
    return ", and ".join(verdicts)


@torch.no_grad()
def in_peft(model: TrainedModel, folder: Path, stock: Any, on_original: bool) -> str:
    """Put the exported adapter on `stock`, which is its base in transformers, and compare that with the model here."""
    import peft

    with torch.random.fork_rng([]):
        if on_original and len(stock.get_input_embeddings().weight) < model.vocab.size:
            stock.resize_token_embeddings(model.vocab.size, mean_resizing=False)
        adapted, examples = peft.PeftModel.from_pretrained(stock, str(folder), torch_device="cpu"), _examples(model)
    theirs = _stock_log_probabilities(adapted.get_base_model(), examples, model.settings.model.zero_start)
    verdict = _verdict(_log_probabilities(model, examples), theirs, "log-probabilities")
    return f"on the original model, {verdict}" if on_original else verdict


@torch.inference_mode()
def in_ctranslate2(model: TrainedModel, folder: Path, exact: bool) -> str:
    examples, vocab, stacks = _examples(model), model.vocab, model.settings.model.stacks
    options = {"compute_type": "float32"}  # which every CPU has
    if stacks == "encoder":
        encoder = library().Encoder(str(folder), **options)
        ours = [model.transformer.encode(Batch.of([one], _CPU).target)[: len(one.target)] for one in examples]
        found = (encoder.forward_batch([np.asarray(one.target).tolist()]).last_hidden_state for one in examples)
        return _verdict(ours, [np.array(states)[0] for states in found], "hidden states", exact)
    texts = [[vocab.piece(int(token)) for token in (*one.target, one.labels[-1])] for one in examples]
    if stacks == "decoder":
        results = library().Generator(str(folder), **options).score_batch(texts)
    else:
        sources = [[vocab.source.piece(int(token)) for token in np.asarray(one.source)] for one in examples]
        targets = [text[0 if model.task.languages.starts_decoder else 1 : -1] for text in texts]
        results = library().Translator(str(folder), **options).score_batch(sources, targets)
    theirs = [result.log_probs[-len(one.labels) :] for one, result in zip(examples, results, strict=True)]
    return _verdict(_log_probabilities(model, examples), theirs, "log-probabilities", exact)


def in_marian(model: TrainedModel, folder: Path) -> str:
    """Score pairs with Marian, in a process of its own because Marian ends its process on an error."""
    sides, options = sides_of(model.vocab), companion(folder / "model.npz")
    pairs = list(zip(*map(_lines, sides), strict=False))
    encoded, files = model.task.encode(pairs), []
    with TemporaryDirectory() as scratch:
        for side, vocab in enumerate(sides):
            raw = isinstance(vocab, SentencePieceVocabulary)
            lines = (
                pair[side] if raw else " ".join(map(vocab.piece, ids[side]))
                for pair, ids in zip(pairs, encoded, strict=True)
            )
            files.append(Path(scratch, str(side)))
            files[-1].write_bytes("".join(f"{line}\n" for line in lines).encode())
        flags = ["-m", "model.npz", "-v", *options["vocabs"], "-t", *files, "--cpu-threads", "1", "--workspace", "256"]
        command = [sys.executable, "-m", "pymarian", "score", *flags]
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode or len(done.stdout.split()) != len(pairs):
        raise UserError(f"Marian cannot use the export, so it was not kept: {done.stderr.strip()[-300:]}")
    ours = torch.tensor(model.score([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
    return _verdict([ours], [list(map(float, done.stdout.split()))], "log-probabilities")
