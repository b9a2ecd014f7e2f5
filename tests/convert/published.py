"""Tiny random models of each family, in the files that the published ones have."""

import io
import json

import sentencepiece
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES as MBART_25
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART_50

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
_BART = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _SIZES.items()}
_BART |= {"d_model": 32, "max_position_embeddings": 200, "scale_embedding": True}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_FLAN = _T5 | {"num_heads": 2, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_ONE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_CHAT = _ONE | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": [0, 2], "max_position_embeddings": 8192}
_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_NLLB = ["deu_Latn", "eng_Latn", "fra_Latn"]

# For each: its class, its config, and its tokenizer's class.
FAMILIES = {
    "t5": ("T5ForConditionalGeneration", _T5 | {"task_specific_params": {"translation_en_to_de": {}}}, "T5Tokenizer"),
    "mt5": ("MT5ForConditionalGeneration", _FLAN, "T5Tokenizer"),
    "madlad": ("T5ForConditionalGeneration", _FLAN, "T5Tokenizer"),
    "nllb": ("M2M100ForConditionalGeneration", _BART, "NllbTokenizer"),
    "m2m": ("M2M100ForConditionalGeneration", _BART, "M2M100Tokenizer"),
    "mbart": ("MBartForConditionalGeneration", _BART, "MBartTokenizer"),
    "mbart50": ("MBartForConditionalGeneration", _BART | {"decoder_start_token_id": 2}, "MBart50Tokenizer"),
    "qwen2": ("Qwen2ForCausalLM", _CHAT | {"tie_word_embeddings": True}, "PreTrainedTokenizerFast"),
    "qwen3": ("Qwen3ForCausalLM", _CHAT | {"head_dim": 16}, "PreTrainedTokenizerFast"),
    "llama3": ("LlamaForCausalLM", _CHAT | {"rope_parameters": _ROPE}, "PreTrainedTokenizerFast"),
    "xlm-r": ("XLMRobertaForMaskedLM", _ONE | {"type_vocab_size": 1}, "XLMRobertaTokenizer"),
}


def _sentencepiece(file, texts, kind="unigram", **options):
    model, sizes = io.BytesIO(), {"vocab_size": 150, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, model_type=kind, **sizes, **options
    )
    file.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(token) for token in range(len(processor))]


def _tokenizer_files(name, folder, texts):
    """Write the vocabulary, and return its size and the tokenizer's options."""
    if name in ("t5", "mt5", "madlad"):
        tags = ["<2de>", "<2en>"] if name == "madlad" else []
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "user_defined_symbols": tags}
        extra = 4 if name == "t5" else 0
        return len(_sentencepiece(folder / "spiece.model", texts, **ids)) + extra + 3, {"extra_ids": extra}
    if name in ("qwen2", "qwen3", "llama3"):
        tokenizer, specials = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        tokenizer.train_from_iterator(texts, 330, show_progress=False, special_tokens=specials)
        if name == "llama3":
            tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [(specials[0], 0)])
        tokenizer.save(str(folder / "tokenizer.json"))
        roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "model_max_length": 8192}
        return tokenizer.get_vocab_size() + 5, roles | {"chat_template": TEMPLATE}
    pieces = _sentencepiece(folder / "sentencepiece.bpe.model", texts, "bpe" if name in ("nllb", "m2m") else "unigram")
    if name == "m2m":  # Its list has an order of its own, and lacks some of the pieces.
        listed = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces[3:-1])]
        (folder / "vocab.json").write_text(json.dumps({piece: token for token, piece in enumerate(listed)}))
        return len(listed) + 100 + 8, {"additional_special_tokens": [f"__{code}__" for code in M2M["m2m100"]]}
    languages = {"nllb": _NLLB, "mbart": MBART_25, "mbart50": MBART_50}.get(name, [])
    return len(pieces) + len(languages) + 2, {"additional_special_tokens": languages} if name == "nllb" else {}


def published(name, folder, pairs):
    """Write the folder, and return the model as transformers has it."""
    folder.mkdir()
    class_name, config, tokenizer_class = FAMILIES[name]
    texts = [text for pair in pairs[:200] for text in pair] + ["translate English to German:"] * 5
    size, options = _tokenizer_files(name, folder, texts)
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"tokenizer_class": tokenizer_class}))
    if name == "nllb":  # It is published with a tokenizer.json, which transformers makes.
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    stock = kind(kind.config_class(vocab_size=size, **config)).eval().requires_grad_(False)
    for weight in stock.parameters():
        weight.add_(torch.randn_like(weight) * 0.2)
    if name in ("mt5", "madlad"):
        stock.lm_head.weight = torch.nn.Parameter(torch.randn_like(stock.lm_head.weight), requires_grad=False)
    stock.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# A model\n")
    (folder / "LICENSE").write_text("Keep this notice.\n")
    return stock
