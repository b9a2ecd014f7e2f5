"""Builds a tokenizer from whichever files a published model has: tokenizer.json, merges, a list or SentencePiece."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from seqsmith.convert.hf.config import Config, read_json, tokenizer_options
from seqsmith.utils import UserError
from seqsmith.utils.files import read_small
from seqsmith.vocab import Vocabulary, load_vocabulary
from seqsmith.vocab.base import SPACE_MARK
from seqsmith.vocab.bert import from_vocab_txt
from seqsmith.vocab.lists import in_id_order
from seqsmith.vocab.paired import FAIRSEQ_SPECIALS, OpusVocabulary
from seqsmith.vocab.sentencepiece import SentencePieceVocabulary

FAIRSEQ_MODEL, T5_MODEL = "sentencepiece.bpe.model", "spiece.model"
UNUSED = "<unused row "
_NEVER_MATCHED = -1000.0  # a unigram score, for pieces that no text may encode to

# These languages' ids follow from their order, which is in no file of the models. mBART-25 has the first 25.
MBART_CODES = """
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX
    ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN
    pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
""".split()
M2M_CODES = """
    af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id
    ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si
    sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
""".split()
M2M_TAGS = [f"__{code}__" for code in M2M_CODES]


def unused_rows(size: int, config: Config) -> list[str]:
    """Name the rows of the table that no token has. They still take part in the softmax."""
    return [f"{UNUSED}{row}>" for row in range(size, min(config.get("vocab_size", 0), size + 10_000))]


def frame(tokenizer: Any, before: Sequence[int], after: Sequence[int]) -> None:
    """Make the tokenizer put these special tokens around every text."""
    names = {f"token{token}": token for token in (*before, *after)}
    specials = [{"id": name, "ids": [one], "tokens": [tokenizer.id_to_token(one)]} for name, one in names.items()]
    single = [*(f"token{token}" for token in before), "$A", *(f"token{token}" for token in after)]
    pair = [*single, "$B:1", *(f"token{token}:1" for token in after)]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=specials)


def from_sentencepiece(vocab: SentencePieceVocabulary, pieces: list[str], masks: bool) -> Any:
    """Return a tokenizer that segments as `vocab` does, with ids in the order of `pieces`."""
    proto = vocab.proto()
    # SentencePiece's language tags include the space that it puts before a line. Here they are matched before that.
    pieces = [piece[1:] if re.fullmatch(f"{SPACE_MARK}>>.+<<", piece) else piece for piece in pieces]
    unknown = vocab.piece(vocab.unk or 0)
    spec, fallback = proto.normalizer_spec, proto.trainer_spec.byte_fallback
    plain = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ranked = sorted(plain, key=lambda piece: -plain[piece])
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in plain and right in plain]
        ids = {piece: token for token, piece in enumerate(pieces)}
        model: Any = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=fallback)
    elif proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        scored = [(piece, plain.get(piece, _NEVER_MATCHED)) for piece in pieces]
        model = models.Unigram(scored, pieces.index(unknown), fallback)
    else:
        raise UserError("of SentencePiece models, only BPE and unigram ones can be written for transformers")
    tokenizer, steps = Tokenizer(model), list[Any]()
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    own = [entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED]
    own = [piece if piece in pieces else piece[1:] for piece in own]
    if (masks or own) and not spec.remove_extra_whitespaces:  # the text after such a token gets no space of its own
        scheme = "first" if spec.add_dummy_prefix else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, False)
    else:
        steps += [normalizers.Prepend(SPACE_MARK)] if spec.add_dummy_prefix else []
        steps.append(normalizers.Replace(" ", SPACE_MARK))
    tokenizer.normalizer = normalizers.Sequence(steps)
    undoing = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undoing, decoders.Strip(" ", int(spec.add_dummy_prefix), 0)])
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in own])
    return tokenizer


def _from_model_file(file: Path, config: Config) -> Any:
    """Lay out a SentencePiece model's ids as the tokenizers of T5, mBART, NLLB and XLM-R do."""
    vocab, options = load_vocabulary(file), tokenizer_options(file.parent)
    if not isinstance(vocab, SentencePieceVocabulary):
        raise UserError(f"{file.name} is not a SentencePiece model")
    if file.name == T5_MODEL:
        pieces, before = vocab.pieces, []
        added = [f"<extra_id_{number}>" for number in reversed(range(options.get("extra_ids", 100)))]
    else:  # fairseq has four special tokens in place of SentencePiece's three.
        pieces, before, added = [*FAIRSEQ_SPECIALS, *vocab.pieces[3:]], [0], []
        if config.get("model_type") == "mbart":
            fifty = config.get("vocab_size", 0) > len(pieces) + len(MBART_CODES)
            added = MBART_CODES if fifty else MBART_CODES[:25]
        elif config.get("model_type") == "m2m_100":
            added = options.get("additional_special_tokens", [])
        added = [*added, "<mask>"]
    proto = vocab.proto()
    for entry in proto.pieces:  # MADLAD's tags are found within a word, after the space mark that begins it.
        entry.type = entry.NORMAL if entry.type == entry.USER_DEFINED else entry.type
    tokenizer = from_sentencepiece(SentencePieceVocabulary(proto.SerializeToString()), [*pieces, *added], masks=False)
    # Some of these classes take only the normaliser's character map from the file, and write spaces in this way.
    charsmap = proto.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Precompiled(charsmap) if charsmap else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.add_special_tokens([*(piece for piece in FAIRSEQ_SPECIALS if piece in pieces[:4]), *added])
    frame(tokenizer, before, [pieces.index("</s>")])
    return tokenizer


def published_tokenizer(folder: Path, config: Config) -> Any:
    if (folder / "tokenizer.json").exists():
        content = read_small(folder / "tokenizer.json", "a vocabulary", megabytes=256)
        return Tokenizer.from_str(content.decode("utf-8-sig"))
    if (folder / "merges.txt").exists():
        tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(tokenizer_options(folder).get("add_prefix_space")))
        tokenizer.decoder = decoders.ByteLevel()
        usual = ("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>")
        tokenizer.add_special_tokens([name for name in usual if tokenizer.token_to_id(name) is not None])
        return tokenizer
    if (folder / "vocab.txt").exists():
        return from_vocab_txt(folder / "vocab.txt")
    for name in (FAIRSEQ_MODEL, T5_MODEL):
        if (folder / name).exists():
            return _from_model_file(folder / name, config)
    return Tokenizer.from_buffer(load_vocabulary(folder).data)


def m2m_vocabulary(folder: Path, config: Config) -> Vocabulary:
    """Read M2M-100's tokenizer: SentencePiece segments, vocab.json gives the ids, and the languages follow those."""
    if (codes := tokenizer_options(folder).get("language_codes", "m2m100")) != "m2m100":
        raise UserError(f"language_codes is {codes}, and only m2m100 is supported here")
    tokens = [*in_id_order(read_json(folder / "vocab.json")), *M2M_TAGS]
    return OpusVocabulary.of(load_vocabulary(folder / FAIRSEQ_MODEL), [*tokens, *unused_rows(len(tokens), config)])
