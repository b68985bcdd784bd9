"""What the oldest supported TensorFlow lacks."""

import keras
import pytest

HAS_KERAS_3 = not keras.__version__.startswith("2.")
needs_keras_3 = pytest.mark.skipif(not HAS_KERAS_3, reason="TensorFlow 2.15 comes with Keras 2")
