"""Writes two files of inputs for one Hugging Face model, in the exporter's environment.

    python sample_inputs.py REPOSITORY TASK SEARCH.npz UNSEEN.npz

Texts are sentences of Python's language reference, and images are crops of scikit-image's photos.
"""

import random
import re
import sys
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import transformers

_CROPS = 6
_PHOTOS = (
    ("astronaut", "coffee", "camera", "immunohistochemistry", "brick", "coins"),
    ("chelsea", "rocket", "hubble_deep_field", "grass", "retina", "clock"),
)


def texts(repository: str) -> list[dict]:
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;()'-]{25,150}\.(?= )", prose)))
    random.Random(0).shuffle(sentences)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    options = {"padding": "max_length", "truncation": True, "max_length": 35}
    parts = [tokenizer(sentences[start::2], **options) for start in (0, 1)]
    return [{key: np.int32(part[key]) for key in ("input_ids", "attention_mask")} for part in parts]


def images(repository: str) -> list[dict]:
    processor, rng = transformers.AutoImageProcessor.from_pretrained(repository), random.Random(0)

    def crop(name: str) -> np.ndarray:
        photo = np.atleast_3d(getattr(skimage.data, name)())
        size = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.randint(0, side - size) for side in photo.shape[:2])
        return np.broadcast_to(photo[top : top + size, left : left + size], (size, size, 3))

    parts = [[crop(name) for name in names for _ in range(_CROPS)] for names in _PHOTOS]
    return [dict(processor(part, return_tensors="np")) for part in parts]


if __name__ == "__main__":
    repository, task, *paths = sys.argv[1:]
    made = (images if task == "image_class" else texts)(repository)
    for path, arrays in zip(paths, made, strict=True):
        np.savez(path, **arrays)
