"""What the model makes of a few validation texts, for the report."""

from collections.abc import Iterator, Sequence

from seqsmith.data.readers.record import Record
from seqsmith.inference.model import MASK, TrainedModel
from seqsmith.inference.translate import translate

_COUNT, _WORDS, _NEW_TOKENS = 3, 24, 16


def samples(model: TrainedModel, valid: Sequence[Record]) -> Iterator[dict[str, str]]:
    settings, chosen = model.settings, valid[len(valid) // (2 * _COUNT) :: max(1, len(valid) // _COUNT)][:_COUNT]
    if settings.task == "translation":
        inputs, references = ([record.texts[side] for record in chosen] for side in (0, 1))
        found = translate(model.engine, settings.model, model.vocab, inputs, model.decoding(beam=1))
        outputs = [ranked[0].text for ranked in found]
    elif settings.task == "denoising" and not settings.noise.infilling:
        return
    else:
        inputs, references = [], []
        for text in (record.texts[0].partition("\n")[0].replace(MASK, "") for record in chosen):
            gap = " " if len(text.split()) > len(text) / 16 else ""  # or it is in a script without spaces
            words = (text.split() if gap else list(text))[:_WORDS]
            middle = len(words) // 2
            inputs.append(gap.join(words[:middle] + ([] if settings.task == "lm" else [MASK, *words[middle + 1 :]])))
            references.append(gap.join(words))
        short = {} if settings.task == "mlm" else {"beam": 1, "max_new_tokens": _NEW_TOKENS}
        outputs = model.generate(inputs, 1, 0, **short) if settings.task == "lm" else model.fill(inputs, **short)
    for given, reference, output in zip(inputs, references, outputs, strict=True):
        yield {"input": given, "reference": reference, "output": output}
