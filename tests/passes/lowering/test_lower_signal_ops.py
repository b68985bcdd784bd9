import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import placeholder
from tests.support.lowering import assert_lowered, reasons_to_stay

COMPLEX = ["RFFT", "IRFFT", "FFT", "IFFT", "Complex", "ComplexAbs", "Real", "Imag", "Angle"]
check = functools.partial(assert_lowered, "lower_signal_ops", rtol=1e-4, atol=1e-4)


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize("length", [1, 7, 16, 521, 1000])
def test_each_transform(length):
    def build(x, y):
        z = tf.complex(x, y)
        spectra = [tf.signal.rfft(x, [length]), tf.signal.fft(z), tf.signal.ifft(z)]
        parts = [part(each) for each in spectra for part in (tf.math.real, tf.math.imag)]
        return [*parts, tf.signal.irfft(z, [length])]

    shape = [None, None, length + 2]
    calls = [[x, x[..., ::-1]] for x in (noise(2, 3, length + 2), noise(0, 1, length + 2))]
    check(build, [shape, shape], calls, COMPLEX)


def test_a_masked_spectrum_turns_back_into_sound():
    def build(x):
        spectrum = tf.signal.stft(x, 24, 8, 32)
        phase = tf.exp(1j * tf.cast(tf.math.angle(spectrum), tf.complex64))
        masked = tf.cast(tf.sigmoid(tf.abs(spectrum)), tf.complex64) * phase
        filtered = tf.math.conj(masked) / tf.complex(2.0, tf.abs(spectrum)) - spectrum
        return tf.signal.inverse_stft(filtered, 24, 8, 32), tf.signal.dct(x[:, :10])

    check(build, [[None, 64]], [[noise(1, 64)], [noise(3, 64)]], COMPLEX)


@pytest.mark.parametrize(("window", "stride"), [(640, 320), (100, 130)])
def test_audio_features(window, stride):
    def build(x):
        spectrogram = functools.partial(
            tf.raw_ops.AudioSpectrogram, input=x, window_size=window, stride=stride
        )
        power = spectrogram(magnitude_squared=True)
        return spectrogram(), tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)

    calls = [[noise(2000, 2)], [noise(window, 1)], [noise(window - 1, 1)], [noise(window, 1) * 0]]
    check(build, [[None, None]], calls, ["AudioSpectrogram", "Mfcc"])


def test_what_varies_stays():
    def build():
        size = placeholder("size", tf.int32)
        tf.abs(tf.raw_ops.RFFT(input=placeholder("x", shape=[8]), fft_length=[size]))
        tf.abs(placeholder("z", tf.complex64))
        tf.raw_ops.Mfcc(spectrogram=placeholder("power", shape=[1, 2, 9]), sample_rate=size)

    assert sorted(reasons_to_stay("lower_signal_ops", build)) == [
        "'z' can be fed",
        "its sample rate varies",
        "the length of its transform varies",
    ]
