"""Writes English texts, and trains a tokenizer for them."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers.implementations import BertWordPieceTokenizer


def texts_and_tokenizer(folder: Path, count: int) -> None:
    """Each text is as long as a film review, and joins phrases of Python's reference manual."""
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(topics.values(), vocab_size=8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    words = " ".join(topics.values()).split()
    draw = random.Random(0)
    texts = []
    for _ in range(count):
        starts = draw.sample(range(len(words)), draw.randint(8, 28))
        texts.append(" ".join(word for start in starts for word in words[start : start + 10]))
    columns = {"text": texts, "label": [number % 2 for number in range(count)]}
    (folder / "texts.json").write_text(json.dumps(columns), "utf-8")
