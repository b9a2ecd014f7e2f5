"""Which tokens of an old vocabulary each token of a new one comes from."""

from typing import NamedTuple

from seqsmith.vocab.base import Vocabulary


class Lineage(NamedTuple):
    parts: list[list[int]]  # for each new token: the old tokens that spelt it, or the one that it is
    same: list[bool]  # whether it is that one


def lineage(old: Vocabulary, new: Vocabulary) -> Lineage:
    if type(old) is type(new) and new.pieces[: old.size] == old.pieces:
        added = [old.spell(piece) for piece in new.pieces[old.size :]]
        return Lineage([[token] for token in range(old.size)] + added, [True] * old.size + [False] * len(added))

    # Tokenizers write a piece in their own ways, so tokens are matched by the text that they stand for.
    by_text = {text: token for token, text in enumerate(old.surfaces) if token not in old.controls}
    roles = {new.unk: old.unk, new.bos: old.bos, new.eos: old.eos}
    parts, same = [], []
    for token, (piece, text) in enumerate(zip(new.pieces, new.surfaces, strict=True)):
        match = roles.get(token, old.find(piece)) if token in new.controls else by_text.get(text)
        spelt = [] if match is not None or token in new.controls else old.encode_after(text.decode(errors="ignore"))
        parts.append(spelt if match is None else [match])
        same.append(match is not None)
    return Lineage(parts, same)
