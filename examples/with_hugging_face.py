"""datasets, transformers and accelerate. The model is tiny and random, so nothing is downloaded."""

import tempfile
import warnings
from pydoc_data.topics import topics

import accelerate
import datasets
import tokenizers
import transformers

import loadtune


def main():
    texts = [line for text in topics.values() for line in text.splitlines() if line.strip()][:256]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(
        texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"])
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    dataset = datasets.Dataset.from_dict(
        {**tokenizer(texts), "labels": [len(t) % 2 for t in texts]}
    )
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    model = transformers.BertForSequenceClassification(config)

    # The model's output carries the loss, so no step is needed.
    result = loadtune.autotune(dataset, batch_size=16, collate_fn=collator, model=model)
    print(result)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            num_train_epochs=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **result.trainer_kwargs,
        )
        trainer = transformers.Trainer(model, arguments, collator, dataset)
        trainer.train()
    assert trainer.get_train_dataloader().num_workers == result.loader_kwargs["num_workers"]

    # A stream gets at most one worker for each shard.
    stream = dataset.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=32)
    streamed = loadtune.autotune(stream, batch_size=16, collate_fn=collator, model=model)
    assert streamed.config.num_workers <= 2 and streamed.speedup is not None

    # Accelerate keeps pinned settings. Live tuning does not survive it, and loadtune says so.
    accelerator, pinned = (
        accelerate.Accelerator(),
        loadtune.Config(num_workers=1, prefetch_factor=4),
    )
    loader = accelerator.prepare(
        loadtune.DataLoader(dataset, 16, collate_fn=collator, config=pinned)
    )
    assert (loader.num_workers, loader.prefetch_factor, len(list(loader))) == (1, 4, 16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerator.prepare(loadtune.DataLoader(dataset, 16, collate_fn=collator))
    assert any("live tuning does not run" in str(warning.message) for warning in caught)
    print("Trained with the Trainer.")


if __name__ == "__main__":
    main()
