"""datasets and transformers. The model is tiny and random, so nothing is downloaded."""

import tempfile
from pydoc_data.topics import topics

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
    labels = [len(text) % 2 for text in texts]
    dataset = datasets.Dataset.from_dict({**tokenizer(texts), "text": texts, "labels": labels})
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    model = transformers.BertForSequenceClassification(config)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            num_train_epochs=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collator, dataset)
        # The Trainer brings its loader, model, loss and number of epochs.
        result = loadtune.autotune(trainer)
        print(result)
        result.apply(trainer).train()
    assert trainer.get_train_dataloader().result == result

    # With no Trainer, the model's output carries the loss, and "text" is left out all the same.
    # A stream gets at most one worker for each shard.
    stream = dataset.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=32)
    streamed = loadtune.autotune(stream, batch_size=16, collate_fn=collator, model=model)
    assert streamed.config.num_workers <= 2 and streamed.speedup is not None
    print("Trained with the Trainer.")


if __name__ == "__main__":
    main()
