import numpy as np
import pytest
from scipy import stats

from arm_plugin.metrics.intervals import difference, estimate


def tallies(totals, count):
    return np.stack([totals, np.full(len(totals), count)], 1).astype(float)


@pytest.mark.parametrize("hits", [0, 3, 250, 400])
def test_one_outcome_for_each_image_gives_wilsons_interval(hits):
    found = estimate(tallies(np.arange(400) < hits, 1), is_share=True)
    expected = stats.binomtest(hits, 400).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=5e-4)


def test_more_pairs_that_say_the_same_do_not_narrow_it():
    outcomes = np.arange(50) < 40
    assert estimate(tallies(100 * outcomes, 100), True) == estimate(tallies(outcomes, 1), True)


@pytest.mark.parametrize("images", [5, 30, 100])
def test_it_covers_the_truth_when_images_differ_in_steadiness(images):
    random = np.random.default_rng(0)
    covered = np.zeros(3)
    for _ in range(400):
        pairs = tallies(random.binomial(8, random.beta(1.8, 0.2, images)), 8)
        pixels = tallies(
            random.binomial(10**5, np.where(random.random(images) < 0.02, 0.5, 0.99)), 10**5
        )
        perfect = tallies(np.full(images, 10**5), 10**5)
        found = estimate(pairs, True), estimate(pixels, True), difference(perfect, pixels, True)
        truths = 0.9, 0.9802, 0.0198
        covered += [f["low"] <= truth <= f["high"] for f, truth in zip(found, truths, strict=True)]
    assert (covered >= 0.94 * 400).all()


def test_means_and_paired_differences_are_students():
    random = np.random.default_rng(0)
    first = random.random(20) + 1
    second = first + 0.1 * random.random(20)
    mean = estimate(tallies(first, 1), is_share=False)
    change = difference(tallies(second, 1), tallies(first, 1), is_share=False)
    for found, test in (
        (mean, stats.ttest_1samp(first, 0)),
        (change, stats.ttest_rel(second, first)),
    ):
        assert (found["low"], found["high"]) == pytest.approx(
            tuple(test.confidence_interval()), abs=1e-6
        )


def test_few_images_claim_little():
    assert estimate(tallies([2], 2), True) == dict(value=1, low=0, high=1)
    assert estimate(tallies([0, 0], 0), True) is None
    same = difference(tallies([1] * 5, 1), tallies([1] * 5, 1), True)
    assert same["value"] == 0 and same["low"] < -0.4
