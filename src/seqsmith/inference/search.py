"""Batched beam search. A finished hypothesis leaves the beam, which narrows by one, as in Marian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqsmith.inference.decoder import Decoder
from seqsmith.model.packed import round_to_bucket
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

_LANES = 128  # a CPU takes maxima seven times faster when the number of columns is a multiple of this
_MIN_BEAM_ROWS = 32  # a beam sheds the rows of finished hypotheses only down to this many, so that few shapes occur

# Takes log-probabilities, each row's sentence and the step. Returns each row's log-probability and sampled token.
Sample = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# Takes a sentence's index and a hypothesis's tokens so far. Returns the tokens that may not come next.
Forbid = Callable[[int, list[int]], list[int]]


class Hypothesis(NamedTuple):
    tokens: list[int]  # without EOS
    log_probability: float  # with EOS
    score: float  # the log-probability after the length penalty, by which hypotheses are ranked
    cut: bool  # whether it was ended at the length limit


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)`, faster for long rows: only the k blocks with the highest maxima are searched."""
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
    free_cut: bool = False  # an EOS forced by the length limit adds nothing to the log-probability or the length


def banned_tokens(vocab: Vocabulary, device: torch.device, one_line: bool) -> Tensor:
    """Return the control tokens other than EOS. With `one_line`, add line breaks, which would misalign the output."""
    breaks = (token for token, text in enumerate(vocab.surfaces) if one_line and (b"\n" in text or b"\r" in text))
    return torch.tensor([*vocab.controls - {vocab.eos}, *breaks], dtype=torch.long, device=device)


def beam_search(
    decoder: Decoder, limits: Sequence[int], search: Search, sample: Sample | None = None, forbid: Forbid | None = None
) -> list[list[Hypothesis]]:
    """Return up to `beam` hypotheses for each sentence, best first. `limits` gives each sentence's most tokens."""
    eos, beam, device = search.eos, search.beam, search.banned.device
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    # Each of these has a row for each sentence that is still in the batch.
    sentence, limit = torch.arange(len(limits), device=device), torch.tensor(limits, device=device)
    open_places = torch.full((len(limits), 1), beam, device=device)  # how many hypotheses have yet to finish
    scores = torch.zeros(len(limits), 1, device=device)  # [sentences, beam]
    history = limit.new_empty(len(limits), 0)  # [hypotheses, length]

    for length in range(max(limits) + 1):
        log_probs = decoder.advance(history[:, -1] if length else None).index_fill_(1, search.banned, -torch.inf)
        count, width = scores.shape
        if length == 0 and not search.may_be_empty:
            log_probs[:, eos] = -torch.inf
        if forbid:
            owners, cells = sentence.repeat_interleave(width).tolist(), []
            for row, (owner, text) in enumerate(zip(owners, history.tolist(), strict=True)):
                if length < limits[owner]:  # A hypothesis at its limit must end, whatever is forbidden.
                    cells += [(row, token) for token in forbid(owner, text)]
            log_probs[history.new_tensor(cells).view(-1, 2).unbind(1)] = -torch.inf
        if len(forced := (limit == length).repeat_interleave(width).nonzero()[:, 0]):
            ending = 0 if search.free_cut else log_probs[forced, eos]
            log_probs.index_fill_(0, forced, -torch.inf)[forced, eos] = ending

        gains, tokens = sample(log_probs.float(), sentence, length) if sample else top_k(log_probs, beam)
        candidates = (scores.view(-1, 1) + gains).view(count, -1)
        scores, places = candidates.topk(min(beam, candidates.shape[1]))
        tokens = tokens.view(count, -1).gather(1, places)
        parents = places // gains.shape[1] + width * torch.arange(count, device=device)[:, None]

        scores.masked_fill_(torch.arange(scores.shape[1], device=device) >= open_places, -torch.inf)
        ended = (tokens == eos) & scores.isfinite()
        owners = sentence[ended.nonzero()[:, 0]].tolist()
        for owner, text, total in zip(owners, history[parents[ended]].tolist(), scores[ended].tolist(), strict=True):
            cut = length == limits[owner]
            scored_length = length if cut and search.free_cut else length + 1
            finished[owner].append(Hypothesis(text, total, total / scored_length**search.length_penalty, cut))
        open_places -= ended.sum(1, keepdim=True)
        scores.masked_fill_(ended, -torch.inf)
        if beam > _MIN_BEAM_ROWS:  # Drop the rows of finished hypotheses, which cost as much as live ones.
            beam = min(beam, max(_MIN_BEAM_ROWS, round_to_bucket(int(open_places.max()))))

        alive = scores.isfinite().any(1)
        if not (remaining := int(alive.sum())):
            break
        # Finished sentences leave in groups, because each new number of rows costs the CPU new kernels.
        kept = None
        if round_to_bucket(remaining) < count:
            kept = alive.argsort(descending=True, stable=True)[: round_to_bucket(remaining)]
            sentence, limit, open_places = sentence[kept], limit[kept], open_places[kept]
            scores, tokens, parents = scores[kept], tokens[kept], parents[kept]
        if beam > 1 or kept is not None:
            decoder.select(parents.flatten(), kept)
        history = torch.cat([history[parents.flatten()], tokens.view(-1, 1)], dim=1)
    if not all(finished):
        raise UserError("the model's outputs are not finite: it has diverged, or --precision is too narrow")
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]
