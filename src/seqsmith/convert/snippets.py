"""The few lines of code that show, in a model card, how to use an export in its own library."""

import json
from pathlib import Path

from seqsmith.config.schema import Format
from seqsmith.convert.hf.layouts import M2M_CODES
from seqsmith.convert.hf.tokenizer import takes_raw_text
from seqsmith.inference.model import TrainedModel
from seqsmith.tasks.languages import Direction
from seqsmith.vocab.paired import OpusVocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary
from seqsmith.vocab.tokenizer_json import TokenizerVocabulary

_TEXT = "Put your text here."


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _direction(model: TrainedModel) -> Direction:
    """Return a pair of languages that the model has: one that it was trained on, or else English to German."""
    languages = model.task.languages
    if languages.pairs or not languages.convention:
        return next(iter(languages.pairs), Direction())
    source, target = (
        next((code for code in codes if code.split("_")[0] in usual), next(iter(codes), ""))
        for codes, usual in ((languages.sources, ("en", "eng")), (languages.targets, ("de", "deu")))
    )
    return Direction(source, target)


def _for_transformers(model: TrainedModel, folder: Path) -> list[str]:
    stacks, languages, pair = model.settings.model.stacks, model.task.languages, _direction(model)
    auto = {"encoder": "AutoModelForMaskedLM", "decoder": "AutoModelForCausalLM"}.get(stacks, "AutoModelForSeq2SeqLM")
    lines = [f"from transformers import {auto}, AutoTokenizer", "", 'tokenizer = AutoTokenizer.from_pretrained(".")']
    if (folder / "config.json").exists():  # If peft is installed, this also loads an adapter in the folder.
        lines.append(f'model = {auto}.from_pretrained(".")')
    else:
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        lines.insert(0, "from peft import PeftModel")
        lines.append(f"base = {auto}.from_pretrained({_literal(base)})")
        lines += [f"base.resize_token_embeddings({model.vocab.size})", 'model = PeftModel.from_pretrained(base, ".")']
    text, options = _literal(model.task.instruction_for(pair) + _TEXT), ""
    if model.task.command == "fill":
        text = 'f"Put your {tokenizer.mask_token} here."'
    elif languages.convention and languages.convention.as_text:
        text = _literal(f"{languages.as_text(pair)} {_TEXT}".strip())
    elif languages.convention:
        tags = map(languages.convention.tag.format, pair[:2])
        source, target = (f"tokenizer.convert_tokens_to_ids({_literal(tag)})" for tag in tags)
        if languages.name == "m2m" and pair.source not in M2M_CODES:  # Its `src_lang` refuses a new language.
            lines.append(f"tokenizer.prefix_tokens = [{source}]")
        else:
            lines.append(f"tokenizer.src_lang = {_literal(pair.source)}")
        options = f", {'decoder_start_token_id' if languages.starts_decoder else 'forced_bos_token_id'}={target}"
    if model.settings.model.chat_template:
        lines.append(f'messages = [{{"role": "user", "content": {text}}}]')
        call = "apply_chat_template(messages, add_generation_prompt=True, return_dict=True"
        lines.append(f'inputs = tokenizer.{call}, return_tensors="pt")')
    else:
        lines.append(f'inputs = tokenizer({text}, return_tensors="pt")')
    if stacks == "encoder":
        lines.append("output = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)")
    else:
        written = "0, inputs.input_ids.shape[1] :" if stacks == "decoder" else "0"
        limit = min(100, model.task.room // 2)
        lines.append(f"output = model.generate(**inputs, max_new_tokens={limit}{options})[{written}]")
    return [*lines, "print(tokenizer.decode(output, skip_special_tokens=True))"]


def _for_ctranslate2(model: TrainedModel, folder: Path) -> list[str]:
    vocab, stacks, text = model.vocab, model.settings.model.stacks, _literal(_TEXT)
    if isinstance(vocab, TokenizerVocabulary):
        lines = ["import tokenizers", "", 'tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")']
        lines.append(f"pieces = tokenizer.encode({text}, add_special_tokens=False).tokens")
        joined = "tokenizer.decode([tokenizer.token_to_id(piece) for piece in output])"
    elif isinstance(source := vocab.source, SentencePieceVocabulary | OpusVocabulary):
        file = "vocab.model"
        if source is not vocab or isinstance(source, OpusVocabulary):
            file = "source.spm"
            (folder / file).write_bytes(getattr(source, "segmenter", source).data)
        lines = ["import sentencepiece", "", f'tokenizer = sentencepiece.SentencePieceProcessor("{file}")']
        lines.append(f"pieces = tokenizer.encode({text}, out_type=str)")
        joined = "tokenizer.decode(output)" if file == "vocab.model" else '"".join(output).replace("▁", " ").strip()'
    else:
        lines, joined = ["", f"pieces = {text}.split()"], '" ".join(output)'
    form, limit = model.task.directed(_direction(model)).format, min(100, model.task.room // 2)
    before, after = (
        (form.target_prefix, ()) if model.task.command == "generate" else (form.source_prefix, form.source_suffix)
    )
    framed = [[*map(_literal, map(vocab.source.piece, tokens))] for tokens in (before, after)]
    lines.append(f"batch = [[{', '.join([*framed[0], '*pieces', *framed[1]])}]]")
    if stacks == "encoder":
        return ["import ctranslate2", *lines, 'print(ctranslate2.Encoder(".").forward_batch(batch).last_hidden_state)']
    if stacks == "decoder":
        call = f"generate_batch(batch, max_length={limit}, include_prompt_in_result=False)"
        lines.append(f'output = ctranslate2.Generator(".").{call}[0].sequences[0]')
    else:
        forced = [*map(vocab.piece, form.target_prefix[0 if model.task.languages.starts_decoder else 1 :])]
        prefix = f", target_prefix=[{_literal(forced)}]" if forced else ""
        lines.append(
            f'(result,) = ctranslate2.Translator(".").translate_batch(batch{prefix}, max_decoding_length={limit})'
        )
        repeated = len(form.target_prefix) - 1  # The result begins with the tokens that were forced.
        lines.append(f"output = result.hypotheses[0][{repeated}:]" if repeated else "output = result.hypotheses[0]")
    return ["import ctranslate2", *lines, f"print({joined})"]


def snippet(model: TrainedModel, format: Format, folder: Path) -> str:
    """Return the Markdown that shows how to use the export in `folder`, and add any file that the code needs."""
    if format == "marian":
        language, lines = "console", ["marian-decoder -c model.npz.decoder.yml < source.txt"]
    else:
        language, lines = "python", (_for_ctranslate2 if format == "ctranslate2" else _for_transformers)(model, folder)
    note = "" if takes_raw_text(model.vocab) else " It takes the pieces that `seqsmith vocab encode . --pieces` prints."
    return "\n".join([f"Run this in the model's folder.{note}", "", f"```{language}", *lines, "```"])
