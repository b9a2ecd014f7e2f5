"""Batched beam search. A finished hypothesis leaves the beam, which narrows by one, as in Marian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqsmith.inference.decoder import Decoder
from seqsmith.model.packed import coarse
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

_LANES = 128  # a CPU takes maxima over a multiple of so many columns seven times as fast as over others
_NARROWEST = 32  # A beam keeps this many rows when hypotheses finish, so that few shapes occur.

# From log-probabilities, the sentence of each row and the step, to a token for each row and its log-probability.
Sample = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# From a sentence's index and the tokens that a hypothesis has written, to the tokens that may not come next.
Forbid = Callable[[int, list[int]], list[int]]


class Hypothesis(NamedTuple):
    tokens: list[int]  # without EOS
    log_probability: float  # with EOS
    score: float  # what it is ranked by
    cut: bool  # it was ended at the length limit


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` of long rows without ranking them whole: the winners lie in the k blocks with the highest maxima."""
    blocks = _LANES * (1 + scores.shape[1] // 12_000)
    if (depth := scores.shape[1] // blocks) < 4 or blocks <= 2 * k:
        return scores.topk(min(k, scores.shape[1]))
    # A block is every `blocks`-th column, so that the maxima are taken over whole vectors.
    best = scores[:, : blocks * depth].unflatten(1, (depth, blocks)).amax(1).topk(k).indices
    columns = (best[:, :, None] + blocks * torch.arange(depth, device=scores.device)).flatten(1)
    remainder = torch.arange(blocks * depth, scores.shape[1], device=scores.device)
    columns = torch.cat([columns, remainder.expand(len(scores), -1)], dim=1)
    values, places = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, places)


@dataclass(frozen=True)
class Search:
    eos: int
    banned: Tensor  # ids, on the model's device
    beam: int
    length_penalty: float
    may_be_empty: bool = False
    free_cut: bool = False  # the EOS that a limit forces costs nothing, and does not count as a token


def banned_tokens(vocab: Vocabulary, device: torch.device, one_line: bool) -> Tensor:
    """Control tokens other than EOS, and if asked what would break a line and so shift every later one."""
    breaks = (token for token, text in enumerate(vocab.surfaces) if one_line and (b"\n" in text or b"\r" in text))
    return torch.tensor([*vocab.controls - {vocab.eos}, *breaks], dtype=torch.long, device=device)


def beam_search(
    decoder: Decoder, limits: Sequence[int], search: Search, sample: Sample | None = None, forbid: Forbid | None = None
) -> list[list[Hypothesis]]:
    """Up to `beam` hypotheses for each sentence, best first, none over its limit of tokens."""
    eos, beam, device = search.eos, search.beam, search.banned.device
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    # Each of these has a row for each sentence that is still in the batch.
    sentence, limit = torch.arange(len(limits), device=device), torch.tensor(limits, device=device)
    open_places = torch.full((len(limits), 1), beam, device=device)
    scores = torch.zeros(len(limits), 1, device=device)
    history = limit.new_empty(len(limits), 0)  # a row for each hypothesis

    for length in range(max(limits) + 1):
        following = decoder.advance(history[:, -1] if length else None).index_fill_(1, search.banned, -torch.inf)
        count, width = scores.shape
        if length == 0 and not search.may_be_empty:
            following[:, eos] = -torch.inf
        if forbid:  # A hypothesis at its limit must end, whatever is forbidden.
            rows = enumerate(zip(sentence.repeat_interleave(width).tolist(), history.tolist(), strict=True))
            cells = [(row, token) for row, (own, text) in rows if length < limits[own] for token in forbid(own, text)]
            following[history.new_tensor(cells).view(-1, 2).unbind(1)] = -torch.inf
        if len(forced := (limit == length).repeat_interleave(width).nonzero()[:, 0]):
            ending = 0 if search.free_cut else following[forced, eos]
            following.index_fill_(0, forced, -torch.inf)[forced, eos] = ending

        gains, tokens = sample(following.float(), sentence, length) if sample else top_k(following, beam)
        candidates = (scores.view(-1, 1) + gains).view(count, -1)
        scores, places = candidates.topk(min(beam, candidates.shape[1]))
        tokens = tokens.view(count, -1).gather(1, places)
        parents = places // gains.shape[1] + width * torch.arange(count, device=device)[:, None]

        scores.masked_fill_(torch.arange(scores.shape[1], device=device) >= open_places, -torch.inf)
        ended = (tokens == eos) & scores.isfinite()
        owners = sentence[ended.nonzero()[:, 0]].tolist()
        for owner, text, total in zip(owners, history[parents[ended]].tolist(), scores[ended].tolist(), strict=True):
            cut = length == limits[owner]
            score = total / (length + 1 - (cut and search.free_cut)) ** search.length_penalty
            finished[owner].append(Hypothesis(text, total, score, cut))
        open_places -= ended.sum(1, keepdim=True)
        scores.masked_fill_(ended, -torch.inf)
        if beam > _NARROWEST:  # A wide beam sheds the places of finished hypotheses, which would cost as much as any.
            beam = min(beam, max(_NARROWEST, coarse(int(open_places.max()))))

        going = scores.isfinite().any(1)
        if not (remaining := int(going.sum())):
            break
        # Finished sentences leave in groups, because each new number of rows costs the CPU new kernels.
        kept = None
        if coarse(remaining) < count:
            kept = going.argsort(descending=True, stable=True)[: coarse(remaining)]
            sentence, limit, open_places = sentence[kept], limit[kept], open_places[kept]
            scores, tokens, parents = scores[kept], tokens[kept], parents[kept]
        if beam > 1 or kept is not None:
            decoder.select(parents.flatten(), kept)
        history = torch.cat([history[parents.flatten()], tokens.view(-1, 1)], dim=1)
    if not all(finished):
        raise UserError("the model's outputs are not finite: it has diverged, or --precision is too narrow")
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]
