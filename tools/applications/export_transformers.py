"""Exports one Hugging Face model as a SavedModel with a free batch and length, with its requests.

    python export_transformers.py REPOSITORY TASK FOLDER

It runs in an environment of its own, since transformers has no models for the newest TensorFlow.
"""

import pathlib
import sys

import numpy as np
import skimage.data
import tensorflow as tf
import transformers

# Padded to the longest, about half of the positions are padding.
TEXTS = [
    "The film starts slowly but earns its ending.",
    "My parcel arrived two weeks late, the box was crushed, and nobody at the help desk could tell "
    "me whether I would ever get my money back for the lamp.",
    "Great coffee, rude staff.",
    "How do I reset the password of an account that I no longer have the phone for?",
    "The battery lasts all day, even with the screen at full brightness.",
    "Rain is expected across the north on Thursday, with strong winds along the coast by evening.",
    "I would not stay here again.",
    "A warm and funny novel about three sisters who inherit a failing orchard and cannot agree on "
    "anything.",
    "The update deleted all of my saved routes.",
    "Which trains run from the airport to the old town after midnight?",
    "Shares fell after the company cut its forecast for the second time this year.",
    "Best pizza that I have had in years!",
    "The instructions were clear, but two of the screws were missing and the door does not close "
    "properly.",
    "She scored twice in the last ten minutes to win the final.",
    "Simmer the lentils until they are soft, then stir in the spinach.",
    "The sequel is louder, longer and much less interesting than the original.",
]
_PHOTOS = [skimage.data.astronaut, skimage.data.chelsea, skimage.data.coffee, skimage.data.rocket]
_TOKENS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")]
_PIXELS = [tf.TensorSpec([None, 3, 224, 224], tf.float32, "pixel_values")]


def embedding(model, input_ids, attention_mask):
    states = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    mask = tf.cast(attention_mask[:, :, None], tf.float32)
    mean = tf.reduce_sum(states * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1e-9)
    return {"embedding": tf.math.l2_normalize(mean, axis=1)}


def text_class(model, input_ids, attention_mask):
    return {"logits": model(input_ids=input_ids, attention_mask=attention_mask).logits}


def next_token(model, input_ids, attention_mask):
    positions = tf.math.cumsum(attention_mask, axis=-1, exclusive=True)
    result = model(
        input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, use_cache=False
    )
    return {"logits": result.logits[:, -1]}


def image_class(model, pixel_values):
    return {"logits": model(pixel_values=pixel_values).logits}


_TASKS = {
    "embedding": (embedding, transformers.TFAutoModel),
    "text_class": (text_class, transformers.TFAutoModelForSequenceClassification),
    "next_token": (next_token, transformers.TFAutoModelForCausalLM),
    "image_class": (image_class, transformers.TFAutoModelForImageClassification),
}


def text_requests(repository: str, task: str) -> list[dict[str, np.ndarray]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    if task == "next_token":
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batches = [tokenizer(texts, padding=True) for texts in (TEXTS[:1], TEXTS)]
    return [{spec.name: np.int32(batch[spec.name]) for spec in _TOKENS} for batch in batches]


def image_requests(repository: str) -> list[dict[str, np.ndarray]]:
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    photos = [load() for load in _PHOTOS]
    return [dict(processor(batch, return_tensors="np")) for batch in (photos[:1], photos)]


def main(repository: str, task: str, folder: pathlib.Path) -> None:
    compute, model_class = _TASKS[task]
    takes_images = task == "image_class"
    module = tf.Module()
    module.model = model_class.from_pretrained(repository, use_safetensors=True)
    module.serve = tf.function(
        lambda *inputs: compute(module.model, *inputs),
        input_signature=_PIXELS if takes_images else _TOKENS,
    )
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    for feeds in image_requests(repository) if takes_images else text_requests(repository, task):
        np.savez(folder / f"feeds_{len(next(iter(feeds.values())))}.npz", **feeds)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3]))
