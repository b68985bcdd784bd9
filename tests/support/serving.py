"""Warm-up files and images, made and read without graphrewrite."""

import struct

import numpy as np
import tensorflow as tf

WARMUP = "assets.extra/tf_serving_warmup_requests"


def write_warmup(folder, logs):
    (folder / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARMUP)) as file:
        for log in logs:
            file.write(log.SerializeToString())


def warmup_records(folder):
    return list(tf.data.TFRecordDataset(str(folder / WARMUP)).as_numpy_iterator())


def pixels(height, width, channels=3):
    rng = np.random.default_rng(height * width)
    return rng.integers(0, 256, (height, width, channels), dtype=np.uint8)


def bmp(rgb):
    height, width, _ = rgb.shape
    rows = b"".join(
        row[:, ::-1].tobytes().ljust(-(-width * 3 // 4) * 4, b"\0") for row in rgb[::-1]
    )
    info = struct.pack("<IiiHHIIiiII", 40, width, height, 1, 24, 0, len(rows), 0, 0, 0, 0)
    return struct.pack("<2sIHHI", b"BM", 54 + len(rows), 0, 0, 54) + info + rows


def gif():
    """Two frames of 1 x 1: orange, and then blue."""
    frame = b",\0\0\0\0\1\0\1\0\0\2\2%b\1\0"
    return b"GIF89a\1\0\1\0\x80\0\0\xff\x80\0\0\0\xff" + frame % b"\x44" + frame % b"\x4c" + b";"


def encoded_images():
    """Every format, in several sizes, grey, in colour and with transparency."""
    jpegs = [tf.io.encode_jpeg(pixels(*size)) for size in [(20, 31), (9, 5, 1)]]
    pngs = [tf.io.encode_png(pixels(*size)) for size in [(7, 8), (12, 3, 1), (6, 6, 4), (5, 4, 2)]]
    return [*(image.numpy() for image in jpegs + pngs), gif(), bmp(pixels(10, 7))]


def resized(images, size, channels=3):
    decoded = (tf.io.decode_image(i, channels=channels, expand_animations=False) for i in images)
    return np.stack([tf.image.resize(image, size) for image in decoded])
