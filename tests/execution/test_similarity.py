import numpy as np
import pytest

from graphrewrite.execution.similarity import Similarity, measure

SCORES = np.random.default_rng(0).standard_normal((50, 20)).astype(np.float32)


def test_the_cosine_is_that_of_the_worst_example():
    moved = SCORES.copy()
    moved[7] += 0.5
    a, b = SCORES[7], moved[7]
    worst = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert measure([SCORES], [moved]).cosine == pytest.approx(worst)


def test_single_values_are_measured_together():
    a, b = (
        [np.float32([[1e-9]]), np.float32([[1], [2]])],
        [np.float32([[-1e-9]]), np.float32([[2], [1]])],
    )
    assert measure(a, b) == Similarity(cosine=pytest.approx(0.8))


def test_top1_is_the_share_of_rows_that_keep_their_class():
    moved = SCORES.copy()
    moved[:5] *= -1
    assert measure([SCORES], [moved]).top1 == 0.9


def test_either_of_two_tied_classes_is_right():
    assert measure([np.float32([[1, 1, 0]])], [np.float32([[0.9, 1, 0]])]).top1 == 1


def test_labels_agree_or_not():
    a, b = np.array([b"cat", b"dog"], object), np.array([b"cat", b"cow"], object)
    assert measure([a], [b]) == Similarity(top1=0.5)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_no_measure_excuses_a_value_that_is_not_finite(fault):
    broken = SCORES.copy()
    broken[3, 3] = fault
    assert measure([SCORES], [broken]) == Similarity()
    assert measure([broken], [broken]) == Similarity(1, 1)


def test_no_measure_excuses_another_shape():
    assert measure([SCORES], [SCORES[1:]]) == Similarity()


def test_zeros_are_not_similar_to_anything_else():
    assert measure([SCORES], [0 * SCORES]).cosine == 0


def test_ranked_ids_count_as_a_set_in_each_row():
    a, b = np.array([[1, 2, 3, 3], [5, 6, 7, 8]]), np.array([[3, 2, 1, 9], [8, 7, 6, 5]])
    assert measure([a], [b]).top1 == 1 / 8
    assert measure([a], [b], is_ranking=True).top1 == 7 / 8
