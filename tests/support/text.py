"""A tokenizer of a few words, and two texts of different lengths."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<eos>", "the", "cat", "saw", "dog", "<b>$x$"]
TEXTS = ["the cat saw the dog", "the <b>$x$"]


def words():
    found = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<eos>"))
    found.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return found


def tokenizer(**options):
    return hf.PreTrainedTokenizerFast(tokenizer_object=words(), eos_token="<eos>", **options)


def encoded(texts=TEXTS, **options):
    return tokenizer(pad_token="<eos>", **options)(texts, padding=True, return_tensors="pt")
