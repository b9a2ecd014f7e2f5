"""Batched beam search. A finished hypothesis leaves the beam, which narrows by one, as in Marian.

A step reads nothing from the device, so the host can queue the next one while a GPU works. Only a check every few steps
waits: it collects the finished hypotheses, and lets finished sentences leave the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqsmith.inference.decoder import Decoder
from seqsmith.model.packed import round_to_bucket, to_device
from seqsmith.utils import UserError
from seqsmith.vocab import Vocabulary

_LANES = 128  # a CPU takes maxima seven times faster when the number of columns is a multiple of this
_MIN_BEAM_ROWS = 32  # a beam sheds the rows of finished hypotheses only down to this many, so that few shapes occur
_STEPS_PER_CHECK = 4
_CPU_STEPS_PER_CHECK = 1  # a CPU has nothing to wait for, and would only spend time on finished sentences

# Takes log-probabilities, each row's sentence and the step. Returns each row's log-probability and sampled token.
Sample = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# Takes log-probabilities, each row's sentence and each row's tokens so far. Sets those that may not come next to -inf.
Forbid = Callable[[Tensor, Tensor, Tensor], None]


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
    columns = (best[:, :, None] + torch.arange(0, blocks * depth, blocks, device=scores.device)).flatten(1)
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


def banned_tokens(vocab: Vocabulary, device: torch.device, one_line: bool, stop: int | None = None) -> Tensor:
    """Return the control tokens other than `stop`, which is EOS by default.

    With `one_line`, add line breaks, which would misalign the output.
    """
    breaks = (token for token, text in enumerate(vocab.surfaces) if one_line and (b"\n" in text or b"\r" in text))
    return torch.tensor(
        [*vocab.controls - {vocab.eos if stop is None else stop}, *breaks], dtype=torch.long, device=device
    )


def _read_finished(
    steps: list[tuple[Tensor, ...]], limits: Sequence[int], search: Search, finished: list[list[Hypothesis]]
) -> None:
    """Add to `finished` the hypotheses that ended in these steps. A step says which ended, their scores and history."""
    ended, scores, history = map(torch.cat, zip(*steps, strict=True))
    rows = ended.nonzero()[:, 0]
    for (sentence, *tokens), total in zip(history[rows].tolist(), scores[rows].tolist(), strict=True):
        length = tokens.index(search.eos)
        cut = length == limits[sentence]
        scored_length = length if cut and search.free_cut else length + 1
        finished[sentence].append(Hypothesis(tokens[:length], total, total / scored_length**search.length_penalty, cut))


def beam_search(
    decoder: Decoder, limits: Sequence[int], search: Search, sample: Sample | None = None, forbid: Forbid | None = None
) -> list[list[Hypothesis]]:
    """Return up to `beam` hypotheses for each sentence, best first. `limits` gives each sentence's most tokens."""
    eos, beam, device = search.eos, search.beam, search.banned.device
    steps_per_check = _CPU_STEPS_PER_CHECK if device.type == "cpu" else _STEPS_PER_CHECK
    limit, cut_lengths, longest = to_device(torch.tensor(limits), device), set(limits), max(limits)
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    unread: list[tuple[Tensor, ...]] = []  # the steps since the last check
    # These two have a row for each sentence that is still in the batch.
    open_places = torch.full((len(limits), 1), beam, device=device)  # how many hypotheses have yet to finish
    scores = torch.zeros(len(limits), 1, device=device)  # [sentences, beam]
    history = torch.arange(len(limits), device=device)[:, None]  # for each hypothesis, its sentence and then its tokens

    for length in range(longest + 1):
        if not unread:
            history = functional.pad(history, (0, steps_per_check))
        (count, width), sentence = scores.shape, history[:, 0]
        log_probs = decoder.advance(history[:, length] if length else None).index_fill_(1, search.banned, -torch.inf)
        if length == 0 and not search.may_be_empty:
            log_probs[:, eos].fill_(-torch.inf)
        ending = log_probs[:, eos].clone() if length in cut_lengths and not search.free_cut else 0
        if forbid:
            forbid(log_probs, sentence, history[:, 1 : length + 1])
        gains, tokens = sample(log_probs.float(), sentence, length) if sample else top_k(log_probs, beam)
        if length in cut_lengths:  # A hypothesis at its limit must end, whatever is forbidden.
            forced = limit[sentence] == length
            tokens.masked_fill_(forced[:, None], eos)
            gains.masked_fill_(forced[:, None], -torch.inf)
            gains[:, 0] = torch.where(forced, ending, gains[:, 0])

        candidates = (scores.view(-1, 1) + gains).view(count, -1)
        scores, places = candidates.topk(min(beam, candidates.shape[1]))
        tokens = tokens.view(count, -1).gather(1, places)
        parents = places // gains.shape[1] + torch.arange(0, count * width, width, device=device)[:, None]
        history = history.index_select(0, parents.flatten())
        history[:, length + 1] = tokens.flatten()

        scores.masked_fill_(torch.arange(scores.shape[1], device=device) >= open_places, -torch.inf)
        ended = (tokens == eos) & (scores > -torch.inf)
        unread.append((ended.flatten(), scores.flatten(), history))
        open_places -= ended.sum(1, keepdim=True)
        scores = scores.masked_fill(ended, -torch.inf)

        kept = None
        if len(unread) == steps_per_check or length == longest:
            _read_finished(unread, limits, search, finished)
            unread.clear()
            alive = (scores > -torch.inf).any(1)
            if not (remaining := int(alive.sum())):
                break
            if beam > _MIN_BEAM_ROWS:  # Drop the rows of finished hypotheses, which cost as much as live ones.
                beam = min(beam, max(_MIN_BEAM_ROWS, round_to_bucket(int(open_places.max()))))
            # Finished sentences leave in groups, because each new number of rows costs the CPU new kernels.
            if round_to_bucket(remaining) < count:
                kept = alive.argsort(descending=True, stable=True)[: round_to_bucket(remaining)]
                scores, open_places, parents = scores[kept], open_places[kept], parents[kept]
                history = history.unflatten(0, (count, -1))[kept].flatten(0, 1)
        if beam > 1 or kept is not None:
            decoder.select(parents.flatten(), kept)
    if not all(finished):
        raise UserError("the model's outputs are not finite: it has diverged, or --precision is too narrow")
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]
