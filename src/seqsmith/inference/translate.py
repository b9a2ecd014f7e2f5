"""Translates text with an engine. An engine searches over token ids, and ours is here too."""

from collections.abc import Callable, Iterator, Sequence

from seqsmith.config import DecodingSettings
from seqsmith.data.transforms import Translation
from seqsmith.inference.constraints import banned_sequences, make_forbid
from seqsmith.inference.decoder import AnyStop, Decoder, PromptDecoder, SourceDecoder
from seqsmith.inference.search import Hypothesis, Search, banned_tokens, beam_search
from seqsmith.model.batching import in_batches
from seqsmith.model.transformer import Transformer
from seqsmith.tasks.base import Task

_NO_WINDOW = 1 << 30
_BATCH_TOKENS = 8192  # source tokens times the beam

# From sources with their special tokens, and the most tokens that each may get, to their ranked hypotheses.
Engine = Callable[[list[list[int]], list[int], DecodingSettings], list[list[Hypothesis]]]


def search_costs(sources: list[list[int]], beam: int) -> list[int]:
    """Return how much of a batch each source takes up."""
    return [max(8, len(source)) * max(2, beam) for source in sources]


def torch_engine(model: Transformer, task: Task) -> Engine:
    stop = task.format.stop
    banned = banned_tokens(task.vocab, model.device, True, stop)

    def decoder_of(sources: list[list[int]], start: list[int], settings: DecodingSettings) -> Decoder:
        starts = [start] * len(sources)
        if task.stacks != "decoder":
            return SourceDecoder(model, sources, start).penalised(settings, starts)
        # A language model has the source as its prompt. The limits keep the two within any positions that it has.
        decoder = PromptDecoder(model, sources, _NO_WINDOW).penalised(settings, starts)
        return AnyStop(decoder, task.format.stops, model.device)

    def engine(sources: list[list[int]], limits: list[int], settings: DecodingSettings) -> list[list[Hypothesis]]:
        never = banned[banned != task.vocab.unk] if settings.allow_unknown and task.vocab.unk is not None else banned
        search = Search(stop, never, settings.beam, settings.length_penalty, free_cut=settings.strict_length)
        sequences, start = banned_sequences(settings, task.vocab), task.format_in(settings).prompt([]) or [stop]

        def work(batch: list[int]) -> list[list[Hypothesis]]:
            decoder = decoder_of([sources[index] for index in batch], start, settings)
            forbid = make_forbid(settings, sequences, stop, [start] * len(batch), model.device)
            return beam_search(decoder, [limits[index] for index in batch], search, forbid=forbid)

        sizes = search_costs(sources, settings.beam)
        return in_batches(work, range(len(sources)), sizes, _BATCH_TOKENS, model, settings.beam)

    return engine


def translate(
    engine: Engine, task: Task, settings: DecodingSettings, texts: Sequence[str]
) -> list[Iterator[Translation]]:
    """Return the translations of each text, best first. Each text must be short enough for the model."""
    encoded = list(map(tuple, task.vocab.source.encode(texts)))
    distinct = list(dict.fromkeys(encoded))
    limits = [task.output_limit(len(one), settings) for one in distinct]

    def as_text(found: Hypothesis) -> Translation:
        return Translation(task.vocab.decode([found.tokens])[0].strip(), found.score, found.cut, found.log_probability)

    ranked = engine(list(map(task.format.source, distinct)), limits, settings)
    hypotheses = dict(zip(distinct, ranked, strict=True))
    return [map(as_text, hypotheses[tokens]) for tokens in encoded]
